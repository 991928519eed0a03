"""Reductions."""

from __future__ import annotations

import math

from tflgpu_core.graph._expr import Expr
from tflgpu_core.ops._op import Op, resolve_axes
from tflgpu_core.ops._registry import lowers
from tflgpu_core.ops._rules import known
from tflgpu_kernels._formula import INT64
from tflgpu_kernels._primitives import Combiner


def _reduce(op: Op, combiner: Combiner, x: Expr) -> Expr:
    axes = resolve_axes(op.ints(1), x.rank) if x.rank else []
    result = op.builder.reduce(combiner, x, axes)
    if op.options("ReducerOptions").keepDims:
        return result
    return result.reshape(*(extent for axis, extent in enumerate(x.shape) if axis not in axes))


@lowers("MEAN", known(1, "axes"))
def mean(op: Op) -> Expr:
    x = op.input(0)
    total = _reduce(op, "add", x if x.dtype.kind == "f" else x.cast(INT64))
    count = math.prod(x.shape) // max(total.size, 1)
    return (total / op.builder.constant(count, total.dtype)).cast(x.dtype)
