"""Quantised tensors are computed in float, between a dequantise and a quantise step."""

from __future__ import annotations

import numpy as np

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, clamp, select
from tflgpu_core.tflite.blockwise import Blocks
from tflgpu_core.tflite.constants import constant_data
from tflgpu_core.tflite.model import DTYPES, PACKED_BITS, Quantization, Tensor
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, NDArray


def _parameter(builder: Builder, values: NDArray, rank: int, axis: int) -> Array:
    trailing = max(rank - 1 - axis, 0)
    return builder.constant(values.reshape((-1, *(1,) * trailing) if values.size > 1 else ()), FLOAT32)


def dequantize(builder: Builder, stored: Expr, quantization: Quantization) -> Expr:
    scale = _parameter(builder, quantization.scale, stored.rank, quantization.axis)
    zero_point = _parameter(builder, quantization.zero_point, stored.rank, quantization.axis)
    return (stored.cast(FLOAT32) - zero_point) * scale


def dequantize_blocks(builder: Builder, stored: Array, blocks: Blocks) -> Array:
    def column(table: Tensor) -> Array:
        return builder.constant(constant_data(table).reshape(table.size, 1), FLOAT32)

    steps = stored.reshape(blocks.scales.size, blocks.size).cast(FLOAT32)
    if blocks.zero_points:
        steps = steps - column(blocks.zero_points)
    return builder.compute(steps * column(blocks.scales)).reshape(*stored.shape)


def quantize(builder: Builder, real: Expr, quantization: Quantization, type_name: str) -> Expr:
    """Rounds halves away from zero, and saturates."""
    dtype = DTYPES[type_name]
    unused_bits = 8 - PACKED_BITS.get(type_name, 8)
    lowest = np.iinfo(dtype).min >> unused_bits
    # The largest float32 that an int32 holds is 2³¹ − 128.
    highest = min(np.iinfo(dtype).max >> unused_bits, 2**31 - 128)
    scale = _parameter(builder, quantization.scale, real.rank, quantization.axis)
    zero_point = _parameter(builder, quantization.zero_point, real.rank, quantization.axis)
    steps = clamp(real / scale, lowest - zero_point, highest - zero_point)
    rounded = select(steps < 0, steps - 0.5, steps + 0.5).cast(INT32)
    return (rounded + zero_point.cast(INT32)).cast(dtype)
