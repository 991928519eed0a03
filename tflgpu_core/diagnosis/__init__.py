"""Finds the op or the pass behind a mismatch, and cuts a reproducer. Private."""

__all__: list[str] = []
