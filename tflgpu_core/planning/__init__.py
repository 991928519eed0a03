"""Decides where each op runs, and lowers each partition. Private."""

__all__: list[str] = []
