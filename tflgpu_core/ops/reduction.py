"""Reductions and running sums."""

from __future__ import annotations

import math

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr
from tflgpu_core.ops._arithmetic import numeric_result
from tflgpu_core.ops._logic import boolean_input
from tflgpu_core.ops.op import Op, resolve_axes, resolve_axis
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import Rule, known
from tflgpu_kernels.primitives.formula import INT64, DType, ceil_div
from tflgpu_kernels.primitives.kinds import Combiner, Scan

# A longer running sum is done in blocks, which is more parallel and rounds less.
_LONG_SCAN = 512
_SCAN_BLOCK = 64

_known_axes = known(1, "axes")


def reduced(op: Op, combiner: Combiner, x: Expr, dtype: DType | None = None) -> Expr:
    axes = resolve_axes(op.ints(1), x.rank) if x.rank else []
    result = op.builder.reduce(combiner, x, axes, dtype)
    if op.options("ReducerOptions").keepDims:
        return result
    return result.reshape(*(extent for axis, extent in enumerate(x.shape) if axis not in axes))


def _register(name: str, combiner: Combiner, *rules: Rule) -> None:
    lowers(name, _known_axes, *rules)(lambda op: reduced(op, combiner, op.input(0)))


_register("SUM", "add", numeric_result)
_register("REDUCE_PROD", "mul", numeric_result)
_register("REDUCE_MAX", "max")
_register("REDUCE_MIN", "min")


@lowers("REDUCE_ALL", _known_axes)
def reduce_all(op: Op) -> Expr:
    return reduced(op, "min", boolean_input(op, 0))


@lowers("REDUCE_ANY", _known_axes)
def reduce_any(op: Op) -> Expr:
    return reduced(op, "max", boolean_input(op, 0))


@lowers("MEAN", _known_axes, numeric_result)
def mean(op: Op) -> Expr:
    x = op.input(0)
    total = reduced(op, "add", x if x.dtype.kind == "f" else x.cast(INT64))
    count = math.prod(x.shape) // max(total.size, 1)
    return (total / op.builder.constant(count, total.dtype)).cast(x.dtype)


@lowers("CUMSUM", known(1, "axis"), numeric_result)
def cumsum(op: Op) -> Expr:
    x, options = op.input(0), op.options("CumsumOptions")
    axis = resolve_axis(op.ints(1, count=1)[0], x.rank)
    lines = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    return scan(op.builder, lines, options.exclusive, options.reverse).reshape(*x.shape)


def scan(builder: Builder, x: Array, exclusive: bool, reverse: bool) -> Array:
    """Running sums along the middle one of three axes."""
    outer, extent, inner = x.shape
    if extent <= _LONG_SCAN or x.size == 0:
        return builder.emit(Scan(outer, extent, inner, exclusive, reverse), [x], x.dtype)
    count = ceil_div(extent, _SCAN_BLOCK)
    padded = builder.pad(x, [(0, 0), (0, count * _SCAN_BLOCK - extent), (0, 0)])
    blocks = padded.reshape(outer * count, _SCAN_BLOCK, inner)
    totals = builder.reduce("add", blocks, [1]).reshape(outer, count, inner)
    carried = scan(builder, totals, exclusive=True, reverse=reverse).reshape(outer * count, 1, inner)
    sums = builder.compute(scan(builder, blocks, exclusive, reverse) + carried)
    return builder.slice_axis(sums.reshape(*padded.shape), 1, range(extent))
