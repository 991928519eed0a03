"""Ops that read or replace a rectangular part of a tensor."""

from __future__ import annotations

import numpy as np

from tflgpu_core.errors import InvalidModelError, UnsafeModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Iota, Literal, call, clamp, select
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import along, extents, indices, moved, outside
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known, rule
from tflgpu_kernels.primitives.formula import BOOL, INT32, INT64, Shape

_SMALL_PART = 4  # An update is small if it covers a quarter of its operand at most.


@rule("begin, end and strides must be known at compile time")
def known_bounds(op: Op) -> bool:
    return all(map(op.is_static, (1, 2, 3)))


@lowers("STRIDED_SLICE", known_bounds, moves_data=True)
def strided_slice(op: Op) -> Expr:
    x, options = moved(op), op.options("StridedSliceOptions")
    begins = op.ints(1)
    entries = list(zip(begins, op.ints(2, len(begins)), op.ints(3, len(begins)), strict=True))
    named_axes = sum(not (options.ellipsisMask | options.newAxisMask) >> i & 1 for i in range(len(entries)))
    if named_axes > x.rank or options.ellipsisMask.bit_count() > 1:
        raise InvalidModelError(
            f"its {len(entries)} bounds and their masks do not fit the shape {list(x.shape)}"
        )
    ranges: list[range] = []
    shape: list[int] = []

    def take_whole(count: int) -> None:
        extents = x.shape[len(ranges) : len(ranges) + count]
        ranges.extend(map(range, extents))
        shape.extend(extents)

    for i, (begin, end, stride) in enumerate(entries):
        if options.ellipsisMask >> i & 1:
            take_whole(x.rank - named_axes)
            continue
        if options.newAxisMask >> i & 1:
            shape.append(1)
            continue
        if stride == 0:
            raise InvalidModelError("a stride is zero")
        whole = range(x.shape[len(ranges)])
        start = None if options.beginMask >> i & 1 else begin
        if options.shrinkAxisMask >> i & 1:
            ranges.append(whole[start::stride][:1])
            if not ranges[-1]:
                raise UnsafeModelError(f"position {begin} lies outside an axis of {len(whole)}")
            continue
        stop = end + whole[start::stride].start if options.offset else end
        ranges.append(whole[start : None if options.endMask >> i & 1 else stop : stride])
        shape.append(len(ranges[-1]))
    take_whole(x.rank - len(ranges))
    return op.builder.slice(x, ranges).reshape(*shape)


def _clamped_starts(op: Op, position: int, whole: Shape, part: Shape) -> dict[int, Array]:
    """For each axis on which the part is shorter, its start, moved as far as is needed to keep it inside."""
    starts = indices(op, position, (len(whole),))
    if len(part) != len(whole) or any(size > extent for size, extent in zip(part, whole, strict=True)):
        raise InvalidModelError(f"a part of shape {list(part)} does not fit into {list(whole)}")
    room = op.builder.constant(np.subtract(whole, part), INT64)
    clamped = op.builder.compute(clamp(starts.cast(INT64), 0, room).cast(INT32))
    return {
        axis: op.builder.slice(clamped, [range(axis, axis + 1)])
        for axis in range(len(whole))
        if part[axis] < whole[axis]
    }


@rule("a size of -1 needs a begin that is known at compile time")
def known_extents(op: Op) -> bool:
    return op.is_static(1) or not op.is_static(2) or -1 not in op.ints(2)


@lowers("SLICE", known(2, "size"), known_extents, moves_data=True)
def slice_(op: Op) -> Expr:
    x, builder = moved(op), op.builder
    sizes = extents(op, 2, "sizes", x.rank, least=-1)
    if not op.is_static(1):
        starts = _clamped_starts(op, 1, x.shape, sizes)
        op.forbid(
            outside(op.stored(1), builder.constant(np.subtract(x.shape, sizes), INT64)),
            f"a begin is out of range for a part {list(sizes)} of the shape {list(x.shape)}",
        )
        for axis, start in starts.items():
            x = builder.gather(x, builder.compute(Iota((sizes[axis],)) + start), axis)
        return x
    axes = zip(extents(op, 1, "begins", x.rank), sizes, x.shape, strict=True)
    return builder.slice(
        x, [range(begin, extent if size == -1 else begin + size) for begin, size, extent in axes]
    )


@lowers("DYNAMIC_UPDATE_SLICE", moves_data=True)
def dynamic_update_slice(op: Op) -> Expr:
    """A few rows of a cache are scattered, which code generation can do in place."""
    x, update, builder = op.stored(0), op.stored(1), op.builder
    starts = _clamped_starts(op, 2, x.shape, update.shape)
    if not update.size:
        return moved(op)
    if len(starts) == 1 and update.size * _SMALL_PART <= x.size and not builder.for_converter:
        ((axis, start),) = starts.items()
        rows = builder.compute(Iota((update.shape[axis],)) + start)
        return builder.scatter(x, rows, update, axis, ascending=True)
    return _overlaid(builder, moved(op), moved(op, 1), starts)


def _overlaid(builder: Builder, x: Array, update: Array, starts: dict[int, Array]) -> Expr:
    """Shifts the update into place along each axis, and takes it where it covers the point."""
    covered: Expr = Literal((), BOOL, 1)
    for axis, start in starts.items():
        size, offset = update.shape[axis], along(axis, x.shape) - start
        covered = call("and", covered, call("and", offset >= 0, offset < size))
        if size > 1:  # Else broadcasting puts it in place.
            update = builder.gather(update, builder.compute(offset).reshape(x.shape[axis]), axis)
    return select(covered, update, x)
