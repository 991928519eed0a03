"""Quantised tensors are computed in float, between a dequantise and a quantise step."""

from __future__ import annotations

import itertools

import numpy as np

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, clamp, select
from tflgpu_core.tflite.blockwise import Blocks
from tflgpu_core.tflite.model import DTYPES, PACKED_BITS, Quantization
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, NDArray, ceil_div


def _parameter(builder: Builder, values: NDArray, rank: int, axis: int) -> Array:
    trailing = max(rank - 1 - axis, 0)
    return builder.constant(values.reshape((-1, *(1,) * trailing) if values.size > 1 else ()), FLOAT32)


def dequantize(builder: Builder, stored: Expr, quantization: Quantization) -> Expr:
    scale = _parameter(builder, quantization.scale, stored.rank, quantization.axis)
    zero_point = _parameter(builder, quantization.zero_point, stored.rank, quantization.axis)
    return (stored.cast(FLOAT32) - zero_point) * scale


def dequantize_blocks(builder: Builder, stored: Array, blocks: Blocks, rows: Array | None = None) -> Array:
    """All of it, or the `rows` that a vector of int32 picks."""
    block = blocks.shape
    tables = [builder.constant(each, FLOAT32) for each in (blocks.scales, blocks.zero_points)]
    if rows is not None:
        bands = builder.compute(rows / block[0])
        tables = [builder.gather(table, bands, 0) if table.shape[0] > 1 else table for table in tables]
        stored, block = builder.gather(stored, rows, 0), (1, *block[1:])
    counts = tuple(map(ceil_div, stored.shape, block))
    whole = [count * size for count, size in zip(counts, block, strict=True)]
    padded = builder.pad(
        stored, [(0, wide - extent) for wide, extent in zip(whole, stored.shape, strict=True)]
    )
    # Each axis is split in two, so that the tables broadcast.
    steps = padded.reshape(*itertools.chain(*zip(counts, block, strict=True)))
    scales, zero_points = (
        table.reshape(*(n for count in table.shape for n in (count, 1))) for table in tables
    )
    real = builder.compute((steps.cast(FLOAT32) - zero_points) * scales).reshape(*whole)
    return builder.slice(real, list(map(range, stored.shape)))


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
