"""Reads, checks and writes .tflite files. Private."""

__all__: list[str] = []
