"""Ops that pick elements by indices which may arrive at run time. One that is out of range raises."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.expr import Array, Expr, Iota, Literal, call, clamp, select
from tflgpu_core.ops import _packed
from tflgpu_core.ops.op import Op, resolve_axis
from tflgpu_core.ops.operands import indices, moved, outside
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import is_float, rule
from tflgpu_core.tflite.model import DTYPES
from tflgpu_kernels.primitives.formula import BOOL, FLOAT32, INT32, INT64, Shape


def _check_indices(op: Op, picks: Array, extent: int) -> None:
    op.forbid(outside(picks, extent - 1), f"an index is out of range for an axis of {extent}")


@lowers("GATHER", moves_data=True)
def gather(op: Op) -> Expr:
    x, picks, options = moved(op), indices(op, 1), op.options("GatherOptions")
    if abs(options.batchDims) > picks.rank:
        raise InvalidModelError(f"indices of shape {list(picks.shape)} lack {options.batchDims} batch axes")
    batch_axes = options.batchDims + picks.rank * (options.batchDims < 0)
    axis = resolve_axis(options.axis, x.rank)
    if not (axis or batch_axes) and is_float(op.output()) and (weights := _packed.packable(op, 0)):
        result = _packed.lookup(op, weights, picks)
    else:
        result = op.builder.gather(x, picks, axis, batch_axes)
    _check_indices(op, picks, x.shape[axis])
    return result


def flat_index(coordinates: Sequence[Expr], shape: Shape) -> Expr:
    """The row-major position of a point, or -1 if it lies outside the shape."""
    position: Expr = Literal((), INT32, 0)
    inside: Expr = Literal((), BOOL, 1)
    for coordinate, extent in zip(coordinates, shape, strict=True):
        wide = coordinate if coordinate.dtype == INT64 else coordinate.cast(INT32)
        bounded = clamp(wide, -1, extent).cast(INT32)
        inside = call("and", inside, call("and", bounded >= 0, bounded < extent))
        position = position * extent + bounded
    return select(inside, position, -1)


@lowers("GATHER_ND", moves_data=True)
def gather_nd(op: Op) -> Expr:
    x, points, builder = moved(op), indices(op, 1), op.builder
    if not points.rank or points.shape[-1] > x.rank:
        raise InvalidModelError(f"indices of shape {list(points.shape)} do not address {list(x.shape)}")
    outer, depth = points.shape[:-1], points.shape[-1]
    coordinates = [
        builder.slice_axis(points, len(outer), range(i, i + 1)).reshape(*outer) for i in range(depth)
    ]
    rows = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
    picks = builder.compute(flat_index(coordinates, x.shape[:depth]), outer)
    op.forbid(picks < 0, f"an index is out of range for the shape {list(x.shape)}")
    return builder.gather(rows, picks, axis=0)


@rule("the table must have the result's type, or be quantised in blocks or, symmetrically, whole or by rows")
def readable_table(op: Op) -> bool:
    """LiteRT refuses other quantisation, and takes the bytes of any other table, float16 too, for int8."""
    table, grid = op.tensor(1), op.tensor(1).quantization
    if table.details:
        return is_float(op.output())
    if table.type == op.output().type:
        return True
    return (
        grid is not None
        and is_float(op.output())
        and table.type in ("INT2", "INT4", "INT8", "UINT8")
        and not (grid.zero_point.any() or (grid.scale.size > 1 and grid.axis))
    )


@lowers("EMBEDDING_LOOKUP", readable_table, moves_data=True)
def embedding_lookup(op: Op) -> Expr:
    """A quantised table stays small on the device: only the rows that are picked become floats."""
    picks, shape, grid, builder = indices(op, 0), op.shape(1), op.tensor(1).quantization, op.builder
    if picks.rank != 1 or len(shape) < 2:
        raise InvalidModelError(
            f"it needs a vector of indices and a table, not {list(picks.shape)} and {list(shape)}"
        )
    _check_indices(op, picks, shape[0])
    is_real = is_float(op.output())
    if is_real and (weights := _packed.packable(op, 1)):
        return _packed.lookup(op, weights, picks)
    rows = builder.gather(op.input(1) if op.tensor(1).details else op.stored(1), picks, axis=0)
    if grid is None or not is_real:
        return rows
    scale = builder.constant(grid.scale, FLOAT32)
    if scale.size > 1:
        scale = builder.gather(scale, picks, axis=0).reshape(picks.size, *(1,) * (len(shape) - 1))
    # Old converters declare signed weights as uint8.
    return (rows.cast(DTYPES["INT8"]) if rows.dtype == DTYPES["UINT8"] else rows).cast(FLOAT32) * scale


@lowers("REVERSE_SEQUENCE", moves_data=True)
def reverse_sequence(op: Op) -> Expr:
    x, options, builder = moved(op), op.options("ReverseSequenceOptions"), op.builder
    batch_axis, time_axis = resolve_axis(options.batchDim, x.rank), resolve_axis(options.seqDim, x.rank)
    if batch_axis == time_axis:
        raise InvalidModelError(f"axis {batch_axis} cannot be both the batch and the sequence")
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    given = indices(op, 1, (batch,)).reshape(batch, 1).cast(INT64)
    op.forbid(given > steps, f"a length is out of range for a sequence of {steps}")
    lengths = clamp(given, 0, steps).cast(INT32)
    step = Iota((steps,))
    picks = builder.compute(select(step < lengths, lengths - 1 - step, step))
    order = [batch_axis, *(axis for axis in range(x.rank) if axis != batch_axis)]
    turned = builder.gather(builder.transpose(x, order), picks, order.index(time_axis), batch_axes=1)
    return builder.transpose(turned, [order.index(axis) for axis in range(x.rank)])
