"""Pools and bilinear resizing. None of them rescales."""

from __future__ import annotations

import numpy as np

from tflgpu_core.graph.expr import call, select
from tflgpu_core.ops.integer._grid import (
    clamped,
    declares_images,
    fused_bounds,
    grids_of,
    kernel_set_of,
    nearest,
    require,
)
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.pooling import count_taps, pool, pool_window
from tflgpu_core.ops.registry import Exact, lowers_exactly
from tflgpu_core.ops.resize import new_size
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, NDArray
from tflgpu_kernels.primitives.kinds import POSITION_BITS, Resample

# A reciprocal that is this much too large moves a tie away from zero. With up to so many taps it moves
# no other average of 8-bit values across one.
_NUDGE, _FEW_TAPS = 1 + 2**-21, 2048


@lowers_exactly("MAX_POOL_2D")
def max_pool(op: Op) -> Exact:
    (grid, output), x = grids_of(op, 0), op.stored(0, rank=4)
    window = pool_window(op, x)
    leaves_no_gaps = all(stride <= size for stride, size in zip(window.stride, window.size, strict=True))
    kernel_set = kernel_set_of(op, leaves_no_gaps and grid == output)
    limits = output.steps_of(fused_bounds(op), kernel_set)
    return Exact(clamped(op.builder, pool(op.builder, "max", x, window), output, limits), kernel_set)


@lowers_exactly("AVERAGE_POOL_2D")
def average_pool(op: Op) -> Exact:
    """Rounds the average of the stored values, halves away from zero."""
    (_, output), x, builder = grids_of(op, 0), op.stored(0, rank=4), op.builder
    window, limits = pool_window(op, x), output.steps_of(fused_bounds(op), "builtin")
    counts, sums = count_taps(builder, x, window), pool(builder, "add", x, window)
    if counts.max(initial=0) <= _FEW_TAPS:
        steps = sums.cast(FLOAT32) * builder.constant(_NUDGE / counts, FLOAT32)
        return Exact(nearest(builder, steps, output._replace(zero_point=0), limits), "builtin")
    require(counts.max() < 2**22)
    half = builder.constant(counts // 2, INT32)
    average = select(sums < 0, sums - half, sums + half) / builder.constant(counts, INT32)
    return Exact(clamped(builder, average, output, limits).cast(output.dtype), "builtin")


def _positions(extent: int, count: int, align_corners: bool, half_pixel: bool) -> NDArray:
    """In fixed point. XNNPACK adds the half pixel after it has scaled, unlike the builtin kernels."""
    ends, half = int(align_corners and count > 1), np.float32(0.5)
    scale = np.float32(extent - ends) / np.float32(count - ends)
    offset = half * scale - half if half_pixel else np.float32(0)
    positions = np.clip(np.arange(count, dtype=FLOAT32) * scale + offset, 0, extent - 1)
    return np.asarray(np.rint(positions * 2**POSITION_BITS))


@lowers_exactly("RESIZE_BILINEAR")
def resize_bilinear(op: Op) -> Exact:
    (grid, output), x, builder = grids_of(op, 0), op.stored(0, rank=4), op.builder
    batch, height, width, channels = x.shape
    size, options = new_size(op), op.options("ResizeBilinearOptions")
    require(
        grid == output and op.tensor(1).raw is not None and max(height, width) < 2 ** (31 - POSITION_BITS)
    )
    require(declares_images(op) and not (options.alignCorners and options.halfPixelCenters))
    if (height, width) == size:
        return Exact(x, "xnnpack")
    positions = (
        builder.constant(_positions(*axis, options.alignCorners, options.halfPixelCenters), INT32)
        for axis in zip((height, width), size, strict=True)
    )
    samples, bits = (
        builder.emit(Resample((batch, height, width, channels), size), [x, *positions], INT32),
        2 * POSITION_BITS,
    )
    return Exact(call("shift_right", samples + 2 ** (bits - 1), bits).cast(output.dtype), "xnnpack")
