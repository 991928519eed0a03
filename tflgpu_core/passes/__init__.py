"""Graph transformations, one per file. Private."""

__all__: list[str] = []
