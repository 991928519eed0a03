"""Bounds on what a model file may ask for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    file_bytes: int = 16 << 30
    archive_bytes: int = 16 << 30  # What one member of an archive may expand to.
