"""Compares one tensor with the CPU's, by the rules in docs/reference/validation.md.

The absolute tolerance only keeps a tensor near zero from failing on rounding. It cannot earn a pass, because
a tensor that small is nearly constant. Such a tensor must still agree, but is no evidence: a segmenter
answers noise with an empty mask, and so would a broken program.

For labels, `error_l2` is the square root of the number that differ, and `reference_l2` that of their number.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tflgpu_core.validation.tolerances import Tolerance
from tflgpu_kernels.primitives.formula import NDArray

Role = Literal["output", "in_turns", "op", "op_in_float", "disputed", "kernel", "repeat", "overflow"]

# Below this variation, a tensor would look the same whatever the ops in front of it did.
_FLAT_RELATIVE, _FLAT_ABSOLUTE = 1e-2, 1e-4
_FLAT_SHARE = 0.9
_SATURATED = (0.0, 1.0, -1.0, 6.0)


@dataclass(frozen=True)
class Place:
    """Which tensor, and when. The fields are columns of the `accuracy` table."""

    role: Role
    tensor: str
    output_index: int | None = None
    subgraph: int | None = None
    op_index: int | None = None
    step: int = 0
    after_reset: bool = False
    iteration: int | None = None
    part: str | None = None  # Which of the tensor's elements, if not all.


@dataclass(frozen=True)
class Comparison:
    """Every field but the first is a column of the `accuracy` table."""

    place: Place
    elements: int
    error_l2: float
    reference_l2: float
    relative_l2: float
    max_abs_error: float
    mean_abs_error: float
    max_error_steps: float | None
    cosine: float | None
    top1_agreement: float | None
    top5_agreement: float | None
    nan_count: int
    inf_count: int
    reference_nan_count: int
    reference_inf_count: int
    allowed_l2: float
    cpu_disagreement_l2: float
    nearly_constant: bool
    passed: bool
    fault: str  # What is wrong, if it did not pass or is disputed.


@dataclass(frozen=True)
class Subject:
    """A tensor that the device computed, and the rules by which it can be judged."""

    place: Place
    actual: NDArray
    quantum: float = 0.0  # One quantisation step in the tensor's own units, if it lies on a grid.

    def against_floats(
        self, expected: NDArray, tolerance: Tolerance, disagreement: float = 0.0
    ) -> Comparison:
        size = norm(expected)
        allowed = tolerance.relative * size + tolerance.absolute * math.sqrt(expected.size)
        if math.isfinite(disagreement):
            allowed = max(allowed, min(disagreement, tolerance.most_disagreement * size))
        return self.within(expected, allowed, disagreement)

    def against_labels(self, expected: NDArray, share: float, disagreement: float = 0.0) -> Comparison:
        """Labels and indices are equal or not, so each that differs counts as 1. `share` of them may."""
        return self.within(expected, math.sqrt(int(share * expected.size)), disagreement, as_labels=True)

    def against_bits(self, expected: NDArray) -> Comparison:
        is_label = expected.dtype.kind not in "fc" and not self.quantum
        row = self.within(expected, 0.0, as_labels=is_label)
        if row.passed or is_label or math.isinf(row.error_l2):
            return row
        count, size = np.count_nonzero(_difference(self.actual, expected, False)), expected.size
        worst = f"{row.max_abs_error:.3g}"
        return replace(
            row, fault=f"it must be exact, but {count:,} of its {size:,} values are off, by up to {worst}"
        )

    def against_steps(self, expected: NDArray, tolerance: Tolerance) -> Comparison:
        largest = float(np.abs(_widen(expected)).max(initial=0))
        steps = max(1, int(tolerance.relative_step * largest))
        return self.within(expected, steps * math.sqrt(expected.size), most_steps=steps)

    def against_spread(
        self, expected: NDArray, tolerance: Tolerance, disagreement: float, margin: float, noise: float = 0.0
    ) -> Comparison:
        """A coarse bound, for where one rounding has changed many others."""
        spread = margin * disagreement if math.isfinite(disagreement) else 0.0
        floor = max(self.quantum, tolerance.absolute) * math.sqrt(expected.size) + noise
        return self.within(expected, spread + tolerance.relative * norm(expected) + floor, disagreement)

    def within(
        self,
        expected: NDArray,
        allowed: float,
        disagreement: float = 0.0,
        *,
        as_labels: bool = False,
        most_steps: float = math.inf,
    ) -> Comparison:
        actual, size = self.actual, math.sqrt(expected.size) if as_labels else norm(expected)
        error = worst = mean = math.inf
        if not (fault := _incomparable(actual, expected)):
            difference = _difference(actual, expected, as_labels)
            error, worst = norm(difference), float(difference.max(initial=0))
            mean = float(difference.sum()) / max(difference.size, 1)
            if worst > most_steps:
                fault = f"it is off by up to {worst:.0f} steps, where {most_steps:.0f} is allowed"
            elif error > allowed and as_labels:
                fault = f"{np.count_nonzero(difference):,} of its {expected.size:,} values differ"
            elif error > allowed:
                fault = f"its L2 error is {error:.3g} on a norm of {size:.3g}, where {allowed:.3g} is allowed"
        numeric = math.isfinite(error) and not as_labels
        is_output = self.place.role == "output" and self.place.part is None
        scores = numeric and is_output and _holds_scores(expected)
        return Comparison(
            self.place,
            expected.size,
            error,
            size,
            error / size if size else math.inf if error else 0.0,
            worst,
            mean,
            worst / self.quantum if self.quantum else None,
            _cosine(actual, expected) if numeric else None,
            _top_agreement(actual, expected, 1) if scores else None,
            _top_agreement(actual, expected, 5) if scores else None,
            *_count_special(actual),
            *_count_special(expected),
            allowed,
            disagreement,
            nearly_constant=is_nearly_constant(expected)
            or (not as_labels and _variation(expected) <= allowed),
            passed=not fault,
            fault=fault,
        )


def disagreement_of(peers: Sequence[NDArray], as_labels: bool = False) -> float:
    """The largest distance between two of the CPU's results."""
    distances = (
        math.inf if _incomparable(first, second) else norm(_difference(first, second, as_labels))
        for first, second in itertools.combinations(peers, 2)
    )
    return max(distances, default=0.0)


def is_nearly_constant(array: NDArray) -> bool:
    if array.dtype.kind not in "fc":
        return _variation(array) == 0
    return _variation(array) <= _FLAT_RELATIVE * norm(array) + _FLAT_ABSOLUTE * math.sqrt(array.size)


def is_mostly_flat(array: NDArray) -> bool:
    """Whether the tensor is nearly constant but for a few elements, as a mask or a sure softmax is."""
    if is_nearly_constant(array):
        return True
    if array.dtype.kind != "f" or array.size == 1:
        return False
    values = _finite(array)
    return bool(np.mean(np.abs(values - np.median(values)) <= _FLAT_ABSOLUTE) >= _FLAT_SHARE)


def norm(array: NDArray) -> float:
    """Of the finite elements; the others are compared for equality."""
    return float(np.linalg.norm(_finite(array)))


def _variation(array: NDArray) -> float:
    """The distance from a constant tensor or, for a lone number, from where activations saturate."""
    if array.dtype.kind not in "biufc":
        return float(array.size)
    values = _finite(array)
    if values.size == 1:
        return float(np.abs(values - (_SATURATED if array.dtype.kind == "f" else 0)).min())
    return norm(values - values.mean()) if values.size else 0.0


def _widen(array: NDArray) -> NDArray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False).ravel()


def _finite(array: NDArray) -> NDArray:
    finite = np.isfinite(array)
    return _widen(array if finite.all() else array[finite])


def _count_special(array: NDArray) -> tuple[int, int]:
    if array.dtype.kind not in "fc":
        return 0, 0
    return int(np.count_nonzero(np.isnan(array))), int(np.count_nonzero(np.isinf(array)))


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
    """Of tensors that are comparable, and so finite in the same places."""
    if as_labels:
        return np.asarray(first != second, np.float64)
    return np.asarray(np.abs(_finite(first) - _finite(second)))


def _cosine(actual: NDArray, expected: NDArray) -> float | None:
    first, second = _finite(actual), _finite(expected)
    sizes = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float(np.vdot(first, second).real) / sizes if sizes else None


def _holds_scores(array: NDArray) -> bool:
    """Whether it is shaped as a classifier's output: one row of classes, or a batch of them."""
    rows = array.ndim == 2 or (array.ndim > 0 and array.size == array.shape[-1])
    return rows and array.size > 0 and array.shape[-1] > 1 and array.dtype.kind in "iuf"


def _top_agreement(actual: NDArray, expected: NDArray, count: int) -> float | None:
    """The share of our best classes that are among the CPU's best, or tie with one of them."""
    if expected.shape[-1] <= count:
        return None
    ours, theirs = (_widen(array).reshape(-1, expected.shape[-1]) for array in (actual, expected))
    picked = np.take_along_axis(theirs, np.argsort(ours)[:, -count:], axis=1)
    return float(np.mean(picked >= np.sort(theirs)[:, -count, None]))


def failed(rows: Iterable[Comparison], *roles: str) -> list[Comparison]:
    """The comparisons that did not hold: in these roles, or in any."""
    return [row for row in rows if not row.passed and (not roles or row.place.role in roles)]
