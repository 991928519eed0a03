"""The constants with which kernels multiply 8-bit operands."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tflgpu_kernels.primitives.formula import INT32, NDArray
from tflgpu_kernels.primitives.kinds import Pair
from tflgpu_kernels.schedules.kernel import KernelSpec


def zero_point_rows(zero_points: Pair, spec: KernelSpec, count: int = 1) -> dict[str, int | NDArray]:
    """`count` copies of the input's zero point, which stand for what is outside, and the weights' own."""
    (x, weights), (x_zero, weights_zero) = spec.operands[:2], zero_points
    rows: dict[str, int | NDArray] = {"x_zero": np.full(count, x_zero, x.dtype)}
    return rows | ({"weights_zero": np.full(1, weights_zero, weights.dtype)} if weights_zero else {})


class SignedWeights(NamedTuple):
    """Constant weights `[sets, depth, filters]` as int8, with the zero point that they then have."""

    steps: NDArray
    zero_point: int

    @classmethod
    def of(cls, weights: NDArray, zero_point: int, sets: int, depth: int) -> SignedWeights:
        if weights.dtype.kind == "u":
            weights, zero_point = (weights ^ np.uint8(128)).view(np.int8), zero_point - 128
        return cls(weights.reshape(sets, depth, -1), zero_point)

    @property
    def pointers(self) -> dict[str, int | NDArray]:
        return {"weights_zero": np.full(1, self.zero_point, np.int8)} if self.zero_point else {}

    def starts(self, input_zero: int) -> NDArray:
        """What each filter's sum starts from, if the input keeps this zero point."""
        totals = self.steps.sum(axis=1, dtype=np.int64) - self.steps.shape[1] * self.zero_point
        return np.asarray(-input_zero * totals).astype(INT32)

    def words(self, per_word: int) -> NDArray:
        """Neighbours along the depth as one integer, the first in its low byte. Padding counts as zero."""
        sets, depth, filters = self.steps.shape
        words = np.full((sets, -(-depth // per_word), filters, per_word), self.zero_point, np.int8)
        for place in range(per_word):
            rows = self.steps[:, place::per_word]
            words[:, : rows.shape[1], :, place] = rows
        return words.view(f"<i{per_word}")[..., 0]
