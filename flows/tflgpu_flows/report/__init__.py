"""The dashboard: a static site that is built from the result tables. Private."""

__all__: list[str] = []
