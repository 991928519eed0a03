"""Image resizing. Source positions are worked out in float32, to round as the CPU's do."""

from __future__ import annotations

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import require_addressable
from tflgpu_core.graph.expr import Expr
from tflgpu_core.ops._windows import image_of, sampled_image
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import moved
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known, real_result
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, NDArray
from tflgpu_kernels.primitives.kinds import Pair, Resample

_HALF = np.float32(0.5)
_BYTES_PER_POSITION = 32  # On the host, with temporaries.


def new_size(op: Op) -> Pair:
    height, width = op.ints(1, count=2)
    if min(height, width) < 1:
        raise InvalidModelError(f"cannot resize to {height}×{width}")
    require_addressable(height * width)
    op.builder.pay(memory=_BYTES_PER_POSITION * (height + width))
    return height, width


def _positions(extent: int, count: int, align_corners: bool, half_pixel: bool) -> NDArray:
    ends = int(align_corners and count > 1)
    scale = np.float32(extent - ends) / np.float32(count - ends)
    return np.asarray((np.arange(count, dtype=FLOAT32) + _HALF * half_pixel) * scale, FLOAT32)


@lowers("RESIZE_BILINEAR", real_result, known(1, "size"))
def resize_bilinear(op: Op) -> Expr:
    x, size, options = sampled_image(op), new_size(op), op.options("ResizeBilinearOptions")
    centred = options.halfPixelCenters
    if centred and options.alignCorners:
        raise InvalidModelError("align_corners and half_pixel_centers exclude each other")
    if x.shape[1:3] == size:
        return x
    positions = [
        op.builder.constant(
            _positions(extent, count, options.alignCorners, centred) - _HALF * centred, FLOAT32
        )
        for extent, count in zip(x.shape[1:3], size, strict=True)
    ]
    return op.builder.emit(Resample(image_of(x), size), [x, *positions], FLOAT32)


def _repeats(picks: NDArray, extent: int) -> int:
    """How often each position is picked, if all are picked in order and equally often; else 0."""
    count = picks.size // max(extent, 1)
    return count if count and np.array_equal(picks, np.arange(extent).repeat(count)) else 0


@lowers("RESIZE_NEAREST_NEIGHBOR", known(1, "size"), moves_data=True)
def resize_nearest_neighbor(op: Op) -> Expr:
    x, options = moved(op, rank=4), op.options("ResizeNearestNeighborOptions")
    batch, height, width, channels = x.shape
    nearest = []
    for extent, count in zip((height, width), new_size(op), strict=True):
        positions = _positions(extent, count, options.alignCorners, options.halfPixelCenters).astype(
            np.float64
        )
        nearest.append(np.minimum(np.floor(positions + 0.5 * options.alignCorners), extent - 1))
    down, across = _repeats(nearest[0], height), _repeats(nearest[1], width)
    if down and across:  # An index map, which can fuse into its reader.
        spread = x.reshape(batch, height, 1, width, 1, channels)
        repeated = op.builder.compute(spread, (batch, height, down, width, across, channels))
        return repeated.reshape(batch, height * down, width * across, channels)
    pixels = op.builder.constant(nearest[0][:, None] * width, INT32) + op.builder.constant(nearest[1], INT32)
    return op.builder.gather(x.reshape(batch, height * width, channels), op.builder.compute(pixels), axis=1)
