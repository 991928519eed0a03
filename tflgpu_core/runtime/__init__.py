"""Devices, the memory plan and execution. Private."""

__all__: list[str] = []
