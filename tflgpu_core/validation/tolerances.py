"""How far a result may be from the CPU's: the defaults per precision, and a zoo's own."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflgpu_core.errors import UsageError

_STEPS = {"FLOAT16": 2**-10, "BFLOAT16": 2**-7}  # At most, as a share of the value.


@dataclass(frozen=True)
class ToleranceOverride:
    """Replaces a default. With no `output` or no `precision`, it applies to all of them."""

    relative: float | None = None
    absolute: float | None = None
    output: str | int | None = None  # A name, or a position among the model's outputs.
    precision: str | None = None


@dataclass(frozen=True)
class Tolerance:
    relative: float
    absolute: float
    most_disagreement: float  # The CPU's own disagreement excuses no relative error beyond this.
    relative_step: float  # A quantised op may be off by one step, or by this share of its largest value.
    rounding: float  # The relative error that one correct kernel may have before it rounds or decides.
    suspect: float  # A relative error in an output that may be a fault which faded on its way there.
    most_spill: float  # The rounding of large values excuses no relative error beyond this in a small part.
    largest: float  # Beyond this a stored value overflows.
    binding: bool = False  # A user has set it, so nothing excuses an error beyond it.

    def for_type(self, type_name: str) -> Tolerance:
        """Two right results that are stored as narrow floats may be a step of those apart."""
        if type_name not in _STEPS or self.binding:
            return self
        return replace(self, relative=max(self.relative, _STEPS[type_name]))


TOLERANCES = {
    "fp32": Tolerance(1e-3, 1e-6, 1e-2, 0.0, 1e-5, 2e-5, 1e-2, float(np.finfo(np.float32).max)),
    "fp16": Tolerance(2e-2, 1e-4, 5e-2, 2**-9, 5e-3, math.inf, 0.5, float(np.finfo(np.float16).max)),
}


@dataclass(frozen=True)
class Tolerances:
    outputs: list[Tolerance]
    inner: Tolerance  # For single ops and kernels.


def resolve_tolerances(
    precision: str, overrides: Sequence[ToleranceOverride], output_names: Sequence[Collection[str]]
) -> Tolerances:
    """Naming an output wins over naming a precision, that over naming neither, and then the later one."""
    if precision not in TOLERANCES:
        raise UsageError(f"there is no tolerance for the precision {precision!r}")
    default = whole = TOLERANCES[precision]
    outputs = [default] * len(output_names)
    for override in sorted(overrides, key=lambda item: (item.output is not None, item.precision is not None)):
        positions = _positions(override.output, output_names)
        if override.precision in (None, precision):
            whole = _apply(override, whole) if override.output is None else whole
            for position in positions:
                outputs[position] = _apply(override, outputs[position])
    relative, absolute = max(default.relative, whole.relative), max(default.absolute, whole.absolute)
    return Tolerances(outputs, replace(default, relative=relative, absolute=absolute))


def _apply(override: ToleranceOverride, tolerance: Tolerance) -> Tolerance:
    return replace(
        tolerance,
        relative=tolerance.relative if override.relative is None else override.relative,
        absolute=tolerance.absolute if override.absolute is None else override.absolute,
        most_disagreement=0.0,
        suspect=math.inf,
        binding=True,
    )


def _positions(output: str | int | None, output_names: Sequence[Collection[str]]) -> list[int]:
    found = [at for at, names in enumerate(output_names) if output in (None, at) or output in names]
    if not found and output is not None:
        known = "; ".join(" or ".join([str(at), *map(repr, names)]) for at, names in enumerate(output_names))
        raise UsageError(f"a tolerance is for the output {output!r}, but the model's outputs are {known}")
    return found
