"""Inputs, CPU references and comparison. Private."""

__all__: list[str] = []
