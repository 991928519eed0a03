"""Pooling."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, call
from tflgpu_core.ops._windows import image_of, make_window, sampled_image
from tflgpu_core.ops.activations import activate, named_activation
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import real_result
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, NDArray, Shape
from tflgpu_kernels.primitives.kinds import Combiner, Pool, Window


def pool_window(op: Op, x: Array) -> Window:
    options = op.options("Pool2DOptions")
    size, stride = (options.filterHeight, options.filterWidth), (options.strideH, options.strideW)
    return make_window(x.shape[1:3], size, stride, options.padding)


def pool(builder: Builder, combiner: Combiner, x: Array, window: Window) -> Array:
    """Sums of 8-bit values are int32."""
    dtype = INT32 if combiner == "add" and x.dtype.itemsize == 1 else x.dtype
    if window.output == (1, 1) and window.size == x.shape[1:3] and window.before == (0, 0):
        return builder.reduce(combiner, x, (1, 2), dtype)
    return builder.emit(Pool(image_of(x), _without_idle_taps(window, x.shape[1:3]), combiner), [x], dtype)


def _without_idle_taps(window: Window, extents: Shape) -> Window:
    """A window may be far larger than the image, and cost nothing in the file."""
    sizes, fronts = [], []
    for axis, extent in enumerate(extents):
        front = min(window.before[axis], max(window.output[axis] - 1, 0) * window.stride[axis])
        sizes.append(min(window.size[axis] - window.before[axis], extent) + front)
        fronts.append(front)
    return replace(window, size=(sizes[0], sizes[1]), before=(fronts[0], fronts[1]))


def count_taps(builder: Builder, x: Array, window: Window) -> NDArray:
    """How many taps of each window fall inside the image."""
    builder.pay(memory=32 * sum(window.output))
    counts = []
    for axis, extent in enumerate(x.shape[1:3]):
        starts = np.arange(window.output[axis]) * window.stride[axis] - window.before[axis]
        inside = np.minimum(starts + window.size[axis], extent) - np.maximum(starts, 0)
        counts.append(inside if window.leaves(axis, extent) else np.array([window.size[axis]]))
    builder.pay(memory=8 * counts[0].size * counts[1].size)
    return np.outer(*counts)[..., None]


def _average(builder: Builder, x: Array, window: Window) -> Expr:
    counts = builder.constant(count_taps(builder, x, window), FLOAT32)
    return pool(builder, "add", x, window) / counts


@lowers("MAX_POOL_2D", real_result, named_activation)
def max_pool(op: Op) -> Expr:
    x = sampled_image(op)
    return activate(op, pool(op.builder, "max", x, pool_window(op, x)))


@lowers("AVERAGE_POOL_2D", real_result, named_activation)
def average_pool(op: Op) -> Expr:
    x = sampled_image(op)
    return activate(op, _average(op.builder, x, pool_window(op, x)))


@lowers("L2_POOL_2D", real_result, named_activation)
def l2_pool(op: Op) -> Expr:
    x = sampled_image(op)
    return activate(op, call("sqrt", _average(op.builder, op.builder.compute(x * x), pool_window(op, x))))
