"""How far a result may be from the CPU's: the defaults per precision, and a zoo's own."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ToleranceOverride:
    """Replaces a default. With no `output` or no `precision`, it applies to all of them."""

    relative: float | None = None
    absolute: float | None = None
    output: str | int | None = None  # A name, or a position among the model's outputs.
    precision: str | None = None
