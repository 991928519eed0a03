"""Keeps one copy of the weights that several kernels pack alike, as the steps of an unrolled loop do."""

from __future__ import annotations

import numpy as np

from tflgpu_core.graph._ir import Value
from tflgpu_kernels._formula import DType, NDArray, Shape

_SAMPLES = 256


class ConstantPool:
    """Looks arrays up by a sample, so that weights which occur once are not read through."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[Shape, DType, bytes], Value] = {}

    def block(self, array: NDArray) -> Value:
        new = Value(array.shape, array.dtype, array)
        sample = array.flat[:: array.size // _SAMPLES | 1].tobytes()
        known = self._blocks.setdefault((array.shape, array.dtype, sample), new)
        return known if known is new or np.asarray(known.data).tobytes() == array.tobytes() else new
