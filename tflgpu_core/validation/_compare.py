"""Compares one tensor with the CPU's. docs/validation.md gives the rules and the reasons for the numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tflgpu_kernels._formula import NDArray

Role = Literal["output", "pre_activation", "op", "op_in_float"]


@dataclass(frozen=True)
class Tolerance:
    relative: float
    absolute: float
    most_disagreement: float  # The CPU's own disagreement excuses no relative error beyond this.
    relative_step: float  # A quantised op may be off by one step, or by this share of its largest value.


TOLERANCES = {"fp32": Tolerance(1e-3, 1e-6, 1e-2, 0.0), "fp16": Tolerance(2e-2, 1e-4, 5e-2, 2**-9)}
# Below this variation, a tensor would look the same whatever the ops in front of it did.
_FLAT_RELATIVE, _FLAT_ABSOLUTE = 1e-2, 1e-4
_FLAT_SHARE = 0.9
_SATURATED = (0.0, 1.0, -1.0, 6.0)
# A few runs show only roughly how far apart correct runs of a quantised model can end.
_CHAOS_MARGIN = 3.0


@dataclass(frozen=True)
class Comparison:
    output: int  # The position among the model's outputs or, in the roles of ops, the op's index.
    tensor: str
    role: Role
    elements: int
    error_l2: float
    reference_l2: float
    relative_l2: float
    max_abs_error: float
    allowed_l2: float
    cpu_disagreement_l2: float
    nearly_constant: bool
    passed: bool
    fault: str  # What is wrong, if it did not pass.


@dataclass(frozen=True)
class Subject:
    """A tensor that the device computed, and the rules by which it can be judged."""

    output: int
    tensor: str
    role: Role
    actual: NDArray

    def against_floats(self, expected: NDArray, peers: Sequence[NDArray], tolerance: Tolerance) -> Comparison:
        norm, disagreement = _norm(expected), _disagreement(peers)
        allowed = tolerance.relative * norm + tolerance.absolute * math.sqrt(expected.size)
        if math.isfinite(disagreement):
            allowed = max(allowed, min(disagreement, tolerance.most_disagreement * norm))
        return self._judge(expected, allowed, disagreement)

    def against_integers(self, expected: NDArray, peers: Sequence[NDArray], share: float) -> Comparison:
        """Labels and indices are equal or not, so each that differs counts as 1. `share` of them may."""
        allowed = math.sqrt(int(share * expected.size))
        return self._judge(expected, allowed, _disagreement(peers, as_labels=True), as_labels=True)

    def against_steps(self, expected: NDArray, tolerance: Tolerance) -> Comparison:
        largest = float(np.abs(_widen(expected)).max(initial=0))
        steps = max(1, int(tolerance.relative_step * largest))
        return self._judge(expected, steps * math.sqrt(expected.size), 0.0, most_steps=steps)

    def against_chaos(
        self, expected: NDArray, peers: Sequence[NDArray], step: float, tolerance: Tolerance
    ) -> Comparison:
        """A coarse bound for the far end of a quantised model, where one rounding has changed many others."""
        disagreement = _disagreement(peers)
        spread = _CHAOS_MARGIN * disagreement if math.isfinite(disagreement) else 0.0
        floor = tolerance.relative * _norm(expected) + max(step, tolerance.absolute) * math.sqrt(
            expected.size
        )
        return self._judge(expected, spread + floor, disagreement)

    def _judge(
        self,
        expected: NDArray,
        allowed: float,
        disagreement: float,
        *,
        as_labels: bool = False,
        most_steps: float = math.inf,
    ) -> Comparison:
        norm = math.sqrt(expected.size) if as_labels else _norm(expected)
        error = worst = math.inf
        if not (fault := _incomparable(self.actual, expected)):
            difference = _difference(self.actual, expected, as_labels)
            error, worst = _norm(difference), float(difference.max(initial=0))
            if worst > most_steps:
                fault = f"it is off by up to {worst:.0f} steps, where {most_steps:.0f} is allowed"
            elif error > allowed and as_labels:
                fault = f"{np.count_nonzero(difference):,} of its {expected.size:,} values differ"
            elif error > allowed:
                fault = f"its L2 error is {error:.3g} on a norm of {norm:.3g}, where {allowed:.3g} is allowed"
        return Comparison(
            self.output,
            self.tensor,
            self.role,
            elements=expected.size,
            error_l2=error,
            reference_l2=norm,
            relative_l2=error / norm if norm else math.inf if error else 0.0,
            max_abs_error=worst,
            allowed_l2=allowed,
            cpu_disagreement_l2=disagreement,
            nearly_constant=is_nearly_constant(expected)
            or (not as_labels and _variation(expected) <= allowed),
            passed=not fault,
            fault=fault,
        )


def is_nearly_constant(array: NDArray) -> bool:
    if array.dtype.kind not in "fc":
        return _variation(array) == 0
    return _variation(array) <= _FLAT_RELATIVE * _norm(array) + _FLAT_ABSOLUTE * math.sqrt(array.size)


def is_mostly_flat(array: NDArray) -> bool:
    """Whether the tensor is nearly constant but for a few elements, as a mask or a sure softmax is."""
    if is_nearly_constant(array):
        return True
    if array.dtype.kind != "f" or array.size == 1:
        return False
    values = _widen(array[np.isfinite(array)])
    return bool(np.mean(np.abs(values - np.median(values)) <= _FLAT_ABSOLUTE) >= _FLAT_SHARE)


def _variation(array: NDArray) -> float:
    """The distance from a constant tensor or, for a lone number, from where activations saturate."""
    if array.dtype.kind not in "biufc":
        return float(array.size)
    values = _widen(array)
    values = values[np.isfinite(values)]
    if values.size == 1:
        return float(np.abs(values - (_SATURATED if array.dtype.kind == "f" else 0)).min())
    return _norm(values - values.mean()) if values.size else 0.0


def _widen(array: NDArray) -> NDArray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel()


def _norm(array: NDArray) -> float:
    """Of the finite elements; the others are compared for equality."""
    values = _widen(array)
    return float(np.linalg.norm(values[np.isfinite(values)]))


def _incomparable(actual: NDArray, expected: NDArray) -> str:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"it is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind not in "fc":
        return ""
    special = ~(np.isfinite(actual) & np.isfinite(expected))
    if count := np.count_nonzero(special & (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))):
        return f"it differs from the CPU in NaN or infinity at {count:,} of {expected.size:,} values"
    return ""


def _difference(first: NDArray, second: NDArray, as_labels: bool) -> NDArray:
    if as_labels:
        return np.asarray(first != second, np.float64)
    first, second = _widen(first), _widen(second)
    finite = np.isfinite(second)
    return np.asarray(np.abs(first[finite] - second[finite]))


def _disagreement(peers: Sequence[NDArray], as_labels: bool = False) -> float:
    """The largest distance between two of the CPU's results."""
    distances = (
        math.inf if _incomparable(first, second) else _norm(_difference(first, second, as_labels))
        for first, second in itertools.combinations(peers, 2)
    )
    return max(distances, default=0.0)
