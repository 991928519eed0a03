"""Control flow and resource variables. Private."""

__all__: list[str] = []
