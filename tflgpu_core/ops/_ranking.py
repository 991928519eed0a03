"""Ops that find the positions of the largest or smallest elements.

Ties go to the first position and a NaN loses to every number. To that end each element becomes one
int64 key, with its order in the high half and its position in the low half. Keys are distinct, and
half-precision storage leaves them alone.
"""

from __future__ import annotations

import math

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Iota, call, reinterpret, select
from tflgpu_core.ops.op import Op, resolve_axis
from tflgpu_core.ops.operands import along
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known
from tflgpu_core.tflite.model import DTYPES
from tflgpu_core.tflite.reader import TYPE_NAMES
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, INT64, DType, ceil_div
from tflgpu_kernels.primitives.kinds import Combiner, Merge, TopK

_HALF = 2**32
_NARROW_SPAN = 2**23  # The positions that fit into an int32 key beside a byte.
_INFINITY_BITS = 0x7F800000
_MERGE_WAYS = 16
_MIN_BLOCK = 4
_MAX_SELECTED = 512  # More are sorted. A GPU holds this many twice in local memory.
# Few long rows are cut into parts for the cores to share, but each part has to find its own threshold.
_PARTS_WANTED = 8
_MIN_PART = 16384
_MIN_PART_PER_SELECTED = 256


def order_of(x: Expr, largest: bool = True) -> Expr:
    """Values in the range of int32 that are higher for the elements that win. Not for int64."""
    if x.dtype.kind != "f":
        order = x.cast(INT64) - 2**31 if x.dtype == np.uint32 else x.cast(INT64)
        return order if largest else -1 - order
    bits = reinterpret(x.cast(FLOAT32), INT32)
    magnitude = call("and", bits, 2**31 - 1)
    order = select(bits < 0 if largest else bits >= 0, -magnitude, magnitude)
    return select(magnitude > _INFINITY_BITS, -(2**31), order).cast(INT64)


def _keys(order: Expr, axis: int, start: Expr | None = None) -> Expr:
    positions: Expr = Iota((order.shape[axis], *[1] * (order.rank - 1 - axis)), INT64)
    if start is not None:
        positions = positions + start
    return order * _HALF + (_HALF - 1 - positions)


def _positions(keys: Expr) -> Expr:
    return (_HALF - 1 - call("and", keys, _HALF - 1)).cast(INT32)


def _index_type(op: Op, output: int, extent: int) -> DType:
    dtype = DTYPES[op.output(output).type]
    if dtype.kind != "i" or extent - 1 > np.iinfo(dtype).max:
        raise InvalidModelError(f"{dtype} cannot hold the positions along an axis of {extent}")
    return dtype


def _arg_extreme(op: Op, combiner: Combiner) -> Expr:
    x, asked = op.stored(0), TYPE_NAMES.get(getattr(op.operator.options, "outputType", -1))
    if asked in ("INT32", "INT64") and asked != op.output().type:
        raise InvalidModelError(f"its options ask for {asked}, but {op.output()} is {op.output().type}")
    axis = resolve_axis(op.ints(1, count=1)[0], x.rank)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    if x.shape[axis] == 0 and 0 not in shape:
        raise InvalidModelError(f"axis {axis} of {list(x.shape)} is empty")
    if x.dtype.itemsize == 1 and x.shape[axis] <= _NARROW_SPAN and not op.builder.for_converter:
        order = x.cast(INT32) if combiner == "max" else -x.cast(INT32)
        keys = order * _NARROW_SPAN - along(axis, x.shape)
        positions = call("and", -op.builder.reduce("max", keys, [axis]).reshape(*shape), _NARROW_SPAN - 1)
        return positions.cast(_index_type(op, 0, x.shape[axis]))
    if x.dtype == INT64:
        order = call("eq", x, op.builder.reduce(combiner, x, [axis])).cast(INT64)
    else:
        order = order_of(x, largest=combiner == "max")
    best = op.builder.reduce("max", _keys(order, axis), [axis]).reshape(*shape)
    return _positions(best).cast(_index_type(op, 0, x.shape[axis]))


@lowers("ARG_MAX", known(1, "axis"))
def arg_max(op: Op) -> Expr:
    return _arg_extreme(op, "max")


@lowers("ARG_MIN", known(1, "axis"))
def arg_min(op: Op) -> Expr:
    return _arg_extreme(op, "min")


def _candidates(builder: Builder, order: Expr, count: int) -> Array:
    """Keys that include each row's top `count`. Those lie in the `count` blocks with the largest maxima."""
    rows, extent = order.shape
    block = 1 << (math.isqrt(extent // count).bit_length() - 1)
    if count == 1 or block < _MIN_BLOCK or extent <= _MERGE_WAYS**2:
        return builder.compute(_keys(order, 1))
    # Padding comes last, so it loses every tie.
    lowest = builder.constant(-(2**31), INT32)
    padded = builder.pad(builder.compute(order.cast(INT32)), [(0, 0), (0, -extent % block)], lowest)
    blocks = padded.reshape(rows, ceil_div(extent, block), block)
    maxima = builder.reduce("max", blocks, [2]).reshape(*blocks.shape[:2])
    best = top_positions(builder, maxima.cast(INT64), count)
    starts = best.reshape(rows, count, 1).cast(INT64) * block
    keys = _keys(builder.gather(blocks, best, 1, batch_axes=1).cast(INT64), 2, starts)
    return builder.compute(keys).reshape(rows, count * block)


def top_positions(builder: Builder, order: Expr, count: int) -> Array:
    """The first `count` positions of each row of a matrix, by descending order."""
    keys = _candidates(builder, order, count)
    if count == 1:
        keys = builder.reduce("max", keys, [1])
    run = 1
    while run < keys.shape[1]:
        rows, extent = keys.shape
        ways = min(_MERGE_WAYS, ceil_div(extent, run))
        merge = Merge(rows, extent, run, ways, keep=min(run * ways, count))
        keys, run = builder.emit(merge, [keys], INT64), merge.keep
    return builder.compute(_positions(keys))


def _selected_positions(builder: Builder, x: Array, count: int) -> Array:
    """As `top_positions`, in one pass over the elements."""
    rows, extent = x.shape
    parts = max(1, min(_PARTS_WANTED // rows, extent // max(_MIN_PART, _MIN_PART_PER_SELECTED * count)))
    if x.dtype not in (FLOAT32, INT32):
        x = builder.compute(order_of(x).cast(INT32))
    keys = builder.emit(TopK(rows, extent, parts, count), [x], INT64)
    if parts > 1:
        keys = builder.emit(Merge(rows, parts * count, count, parts, keep=count), [keys], INT64)
    return builder.compute(_positions(keys))


@lowers("TOPK_V2", known(1, "number k"))
def top_k(op: Op) -> list[Expr]:
    builder, x, (count,) = op.builder, op.stored(0), op.ints(1, count=1)
    extent = x.shape[resolve_axis(-1, x.rank)]
    if not 0 <= count <= extent:
        raise InvalidModelError(f"it cannot take {count} elements from an axis of {extent}")
    if len(op.operator.outputs) != 2:
        raise InvalidModelError(f"it has {len(op.operator.outputs)} outputs, not 2")
    rows = x.reshape(math.prod(x.shape[:-1]), extent)
    if count == 0 or x.size == 0:
        positions = builder.full((rows.shape[0], count), 0, INT32)
    elif x.dtype == INT64:
        # The sort is stable, so sorting by the low halves and then by the high ones sorts by both.
        by_low = top_positions(builder, call("and", rows, _HALF - 1) - 2**31, extent)
        high = call("shift_right", builder.gather(rows, by_low, 1, batch_axes=1), 32)
        positions = builder.gather(by_low, top_positions(builder, high, count), 1, batch_axes=1)
    elif count <= _MAX_SELECTED and not builder.for_converter:
        positions = _selected_positions(builder, rows, count)
    else:
        positions = top_positions(builder, order_of(rows), count)
    shape = (*x.shape[:-1], count)
    values = builder.gather(rows, positions, 1, batch_axes=1)
    return [values.reshape(*shape), positions.reshape(*shape).cast(_index_type(op, 1, extent))]
