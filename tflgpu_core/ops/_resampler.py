"""MediaPipe's Resampler: bilinear samples of an image at points that arrive at run time."""

from __future__ import annotations

import math

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Iota, call, clamp
from tflgpu_core.ops._indexing import flat_index
from tflgpu_core.ops._windows import real_input
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import real_result
from tflgpu_kernels.primitives.formula import INT32


@lowers("Resampler", real_result, custom=True)
def resampler(op: Op) -> Expr:
    return bilinear_samples(op.builder, real_input(op, 0, rank=4), real_input(op, 1))


def bilinear_samples(builder: Builder, image: Array, warp: Array) -> Array:
    """A point is (x, y) in pixels. The image is zero beyond its edges."""
    batch, height, width, channels = image.shape
    if warp.rank < 2 or (warp.shape[0], warp.shape[-1]) != (batch, 2):
        raise InvalidModelError(f"its points must have the shape [{batch}, ..., 2], not {list(warp.shape)}")
    count = math.prod(warp.shape[1:-1])
    points = warp.reshape(batch, count, 1, 2)
    x, y = (
        clamp(builder.slice_axis(points, 3, range(axis, axis + 1)), -1, extent)
        for axis, extent in enumerate((width, height))
    )
    left, top = call("floor", x), call("floor", y)
    corners = flat_index((top.cast(INT32) + Iota((2, 1)), left.cast(INT32) + Iota((2,))), (height, width))
    pixels = builder.gather(
        image.reshape(batch, height * width, channels),
        builder.compute(corners).reshape(batch, count, 4),
        axis=1,
        batch_axes=1,
    )
    values = [builder.slice_axis(pixels, 2, range(corner, corner + 1)) for corner in range(4)]
    upper, lower = _blend(values[0], values[1], x - left), _blend(values[2], values[3], x - left)
    return builder.compute(_blend(upper, lower, y - top)).reshape(*warp.shape[:-1], channels)


def _blend(start: Expr, end: Expr, share: Expr) -> Expr:
    return start + (end - start) * share
