"""Prefect's server, and the deployments that are served on it. Private."""

__all__: list[str] = []
