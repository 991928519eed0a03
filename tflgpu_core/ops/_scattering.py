"""Ops that put or add up values at indices, which may arrive at run time."""

from __future__ import annotations

import functools
import math

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder, Unsupported
from tflgpu_core.graph.expr import Array, Expr, call, clamp
from tflgpu_core.ops._indexing import flat_index
from tflgpu_core.ops._ranking import top_positions
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import (
    columns,
    declared_segments,
    extents,
    indices,
    outside,
    unscaled,
    unscaled_scalar,
)
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known, rule
from tflgpu_kernels.primitives.formula import BOOL, FLOAT32, INT32, INT64, DType, Shape
from tflgpu_kernels.primitives.kinds import Combiner, neutral_element

# Up to this many indices, or this many indices times elements, looking through them all beats a sort.
_FEW_INDICES, _FEW_PAIRS = 16, 1 << 18


def combiner_for(dtype: DType, combiner: Combiner) -> Combiner:
    """A sum of booleans is their maximum, and a product their minimum."""
    if dtype != BOOL:
        return combiner
    return "max" if combiner in ("add", "max") else "min"


def scatter(
    builder: Builder, x: Array, picks: Array, updates: Array, axis: int, combiner: Combiner | None
) -> Array:
    """As `Builder.scatter`, for indices in any order. A stable sort keeps the order of each row's updates."""
    picks, count = picks.reshape(picks.size), picks.size
    combiner = combiner and combiner_for(x.dtype, combiner)
    if combiner in ("add", "mul") and x.dtype.itemsize < 4:  # Only a cast wraps a narrow integer.
        wide, terms = (builder.compute(each.cast(INT32)) for each in (x, updates))
        return builder.compute(scatter(builder, wide, picks, terms, axis, combiner).cast(x.dtype))
    is_small = count <= _FEW_INDICES or count * x.size <= _FEW_PAIRS
    if builder.for_converter or (is_small and not builder.is_static(picks)):
        return builder.scatter(x, picks, updates, axis, combiner)
    if builder.is_static(picks):
        builder.pay(work=count * count.bit_length())
        rows = builder.static_data(picks)
        if (rows[:-1] <= rows[1:]).all():
            return builder.scatter(x, picks, updates, axis, combiner, ascending=True)
        order = builder.constant(np.argsort(rows, kind="stable"), INT32)
    else:
        order = top_positions(builder, -1 - picks.reshape(1, count).cast(INT64), count).reshape(count)
    picks, updates = builder.gather(picks, order, 0), builder.gather(updates, order, axis)
    return builder.scatter(x, picks, updates, axis, combiner, ascending=True)


def _checked_rows(op: Op, points: Array, shape: Shape) -> Array:
    """The row-major positions of points, whose coordinates lie along their last axis."""
    picks = op.builder.compute(flat_index(columns(op.builder, points), shape), points.shape[:-1])
    op.forbid(picks < 0, f"an index is out of range for the shape {list(shape)}")
    return picks


@lowers("SCATTER_ND", known(2, "shape"))
def scatter_nd(op: Op) -> Expr:
    points, updates, shape = indices(op, 0), unscaled(op, 1), extents(op, 2, "shape")
    depth = points.shape[-1] if points.rank else -1
    if not 0 <= depth <= len(shape) or updates.shape != (*points.shape[:-1], *shape[depth:]):
        raise InvalidModelError(
            f"updates {list(updates.shape)} at indices {list(points.shape)} "
            f"do not fit the shape {list(shape)}"
        )
    picks, inner = _checked_rows(op, points, shape[:depth]), shape[depth:]
    zeros = op.builder.full((math.prod(shape[:depth]), *inner), 0, updates.dtype)
    return scatter(op.builder, zeros, picks, updates.reshape(picks.size, *inner), 0, "add").reshape(*shape)


@lowers("SPARSE_TO_DENSE", known(1, "shape"))
def sparse_to_dense(op: Op) -> Expr:
    """Of the values for one index, the last stands."""
    points, shape, values, builder = indices(op, 0), extents(op, 1, "shape"), unscaled(op, 2), op.builder
    if points.rank < 2:
        points = points.reshape(points.size, 1)
    if points.shape[1:] != (len(shape),) or (values.rank and values.size != points.shape[0]):
        raise InvalidModelError(
            f"values {list(values.shape)} at indices {list(points.shape)} do not fit the shape {list(shape)}"
        )
    picks = _checked_rows(op, points, shape)
    defaults = builder.compute(unscaled_scalar(op, 3, like=values), (math.prod(shape),))
    updates = builder.compute(values.reshape(values.size), picks.shape)
    return scatter(builder, defaults, picks, updates, 0, None).reshape(*shape)


def _segments(op: Op, ids: Array, count: int, combiner: Combiner) -> Array:
    """A negative id drops its row. An empty segment's maximum is the lowest finite number."""
    x, builder = unscaled(op, 0), op.builder
    if x.shape[: ids.rank] != ids.shape:
        raise InvalidModelError(f"segment ids {list(ids.shape)} do not match data {list(x.shape)}")
    inner, first = x.shape[ids.rank :], neutral_element(combiner, x.dtype)
    if math.isinf(first):
        first = math.copysign(np.finfo(FLOAT32).max, first)
    start = builder.full((count, *inner), first, x.dtype)
    picks = ids if ids.dtype == INT32 else builder.compute(clamp(ids.cast(INT64), -1, count).cast(INT32))
    return scatter(builder, start, picks, x.reshape(ids.size, *inner), 0, combiner)


@rule(
    "the segment ids, which decide the result's shape, must be known at compile time, "
    "or else the file must declare a fixed shape with several segments, outside any loop or branch"
)
def known_segments(op: Op) -> bool:
    return op.is_static(1) or declared_segments(op) is not None


@lowers("SEGMENT_SUM", known_segments)
def segment_sum(op: Op) -> Expr:
    ids, builder, order = indices(op, 1), op.builder, "a vector that starts at 0 and rises by 0 or 1"
    if ids.rank != 1:
        raise InvalidModelError(f"its segment ids must be {order}")
    if (count := declared_segments(op)) is None:
        rows = op.data(1).astype(INT64)
        if rows[:1].any() or not np.isin(np.diff(rows), (0, 1)).all():
            raise InvalidModelError(f"its segment ids must be {order}")
        return _segments(op, ids, int(rows.max(initial=-1)) + 1, "add")
    if builder.for_converter:  # A converted file could not stop a run that has another count.
        raise Unsupported("its segment ids arrive at run time, and decide the result's shape")
    first, last, earlier, later = (
        builder.slice(ids, [range(ids.size)[part]]) for part in np.s_[:1, -1:, :-1, 1:]
    )
    op.forbid(call("or", outside(first, 0), outside(later - earlier, 1)), f"its segment ids must be {order}")
    declared = f"the {count} segments that the file declares"
    op.forbid(outside(last - (count - 1), 0), f"its ids do not make {declared}")
    return _segments(op, ids, count, "add")


def _unsorted_segments(combiner: Combiner, op: Op) -> Expr:
    ids, (count,) = indices(op, 1), extents(op, 2, "number of segments", count=1)
    result = _segments(op, ids, count, combiner)
    op.forbid(call("and", ids >= 0, outside(ids, count - 1)), f"an id is out of range for {count} segments")
    return result


_COMBINERS: dict[str, Combiner] = {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}
for _name, _combiner in _COMBINERS.items():
    lowers(f"UNSORTED_SEGMENT_{_name}", known(2, "number of segments"))(
        functools.partial(_unsorted_segments, _combiner)
    )
