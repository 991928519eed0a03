"""MediaPipe's pool that notes where each maximum was, and the op that puts values back there.

An index counts through its window row by row, as in MediaPipe. XNNPACK counts column by column and
stores integer bits in the float tensor, so its indices and these cannot be exchanged.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Iota, Literal, call, select
from tflgpu_core.ops._windows import make_window, mediapipe_padding, real_input
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.pooling import pool
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import real_result, rule
from tflgpu_kernels.primitives.formula import FLOAT32, INT32
from tflgpu_kernels.primitives.kinds import Pair, Window

_MAX_TAPS = 256
_TAPS_PER_KERNEL = 4


class _Options(NamedTuple):
    padding: int
    stride: Pair
    size: Pair
    activation: int


def _options(op: Op) -> _Options:
    padding, across, down, width, height, activation = op.custom_ints(6)
    if min(across, down, width, height) < 1:
        raise InvalidModelError(f"its window {height}×{width} and stride {down}×{across} must be positive")
    return _Options(mediapipe_padding(padding), (down, across), (height, width), activation)


@rule("there must be no fused activation")
def no_activation(op: Op) -> bool:
    return _options(op).activation == 0


@rule(f"the window must have at most {_MAX_TAPS} elements")
def small_window(op: Op) -> bool:
    return math.prod(_options(op).size) <= _MAX_TAPS


@rule("the window must equal the stride")
def windows_tile(op: Op) -> bool:
    return _options(op).size == _options(op).stride


def _taps(builder: Builder, x: Array, window: Window) -> Iterator[tuple[int, Array]]:
    """Each index, with what every output reads there. Column by column, to break ties as XNNPACK does."""
    reach = [window.position(axis, window.output[axis] - 1, window.size[axis]) for axis in (0, 1)]
    widths = [(window.before[axis], max(reach[axis] - x.shape[1 + axis], 0)) for axis in (0, 1)]
    padded = builder.pad(x, [(0, 0), *widths, (0, 0)], builder.constant(-np.inf, FLOAT32))
    for column, row in np.ndindex(window.size[1], window.size[0]):
        axes = zip((row, column), window.output, window.stride, strict=True)
        picked = [range(tap, tap + count * stride, stride) for tap, count, stride in axes]
        yield (
            row * window.size[1] + column,
            builder.slice(padded, [range(x.shape[0]), *picked, range(x.shape[3])]),
        )


@lowers("MaxPoolingWithArgmax2D", real_result, no_activation, small_window, custom=True)
def max_pooling_with_argmax(op: Op) -> Sequence[Expr]:
    x, options, builder = real_input(op, 0, rank=4), _options(op), op.builder
    window = make_window(x.shape[1:3], options.size, options.stride, options.padding)
    taps = _taps(builder, x, window)
    best: Expr = next(taps)[1]
    index: Expr = Literal(best.shape, INT32, 0)
    for count, (position, tap) in enumerate(taps, start=1):
        if count % _TAPS_PER_KERNEL == 0:
            best, index = builder.compute(best), builder.compute(index)
        best, index = call("max", best, tap), select(tap > best, position, index)
    as_integers = len(op.operator.outputs) == 2 and op.output(1).type == "INT32"
    return pool(builder, "max", x, window), index if as_integers else index.cast(FLOAT32)


@lowers("MaxUnpooling2D", real_result, no_activation, windows_tile, custom=True)
def max_unpooling(op: Op) -> Expr:
    x, picks, (down, across) = real_input(op, 0, rank=4), op.input(1), _options(op).size
    if picks.shape != x.shape:
        raise InvalidModelError(
            f"its indices have the shape {list(picks.shape)}, but its values {list(x.shape)}"
        )
    batch, height, width, channels = x.shape
    spread = batch, height, 1, width, 1, channels
    chosen = call("eq", picks.reshape(*spread).cast(INT32), Iota((down, 1, across, 1)))
    windows = op.builder.compute(select(chosen, x.reshape(*spread), 0))
    return windows.reshape(batch, height * down, width * across, channels)
