"""Runs on a Dask cluster. Private."""

__all__: list[str] = []
