"""Ops that rearrange elements without changing them."""

from __future__ import annotations

import math

from tflgpu_core._errors import InvalidModelError
from tflgpu_core.graph._expr import Expr
from tflgpu_core.ops._activations import activate, clamping_activation
from tflgpu_core.ops._op import Op, resolve_axis
from tflgpu_core.ops._registry import lowers
from tflgpu_core.ops._rules import known, rule


@lowers("RESHAPE", known(1, "new shape"), moves_data=True)
def reshape(op: Op) -> Expr:
    x = op.input(0)
    if op.has(1) and len(op.shape(1)) == 1 and op.tensor(1).type == "INT32":
        shape = op.ints(1)
    else:
        listed = op.options("ReshapeOptions").newShape
        shape = [] if listed is None else [int(extent) for extent in listed]
        if shape == [0] and x.size:  # How old converters wrote a scalar.
            shape = []
    if shape.count(-1) == 1 and (others := -math.prod(shape)):
        shape[shape.index(-1)] = x.size // others
    return x.reshape(*shape)


@lowers("CONCATENATION", clamping_activation, moves_data=True)
def concatenation(op: Op) -> Expr:
    axis = op.options("ConcatenationOptions").axis
    if op.input(0).rank == 0:
        return activate(op, op.builder.concat([part.reshape(1) for part in op.inputs()], 0))
    return activate(op, op.builder.concat(op.inputs(), resolve_axis(axis, op.input(0).rank)))


@lowers("PAD", known(1, "paddings"), moves_data=True)
@lowers("PADV2", known(1, "paddings"), moves_data=True)
def pad(op: Op) -> Expr:
    x = op.input(0)
    widths = op.ints(1, count=2 * x.rank)
    if min(widths, default=0) < 0:
        raise InvalidModelError(f"its paddings {widths} are negative")
    return op.builder.pad(
        x, list(zip(widths[::2], widths[1::2], strict=True)), op.input(2) if op.has(2) else None
    )


@lowers("DEPTH_TO_SPACE", moves_data=True)
def depth_to_space(op: Op) -> Expr:
    x, block = op.input(0, rank=4), op.options("DepthToSpaceOptions").blockSize
    batch, height, width, channels = x.shape
    if block < 1 or channels % block**2:
        raise InvalidModelError(f"{channels} channels do not make blocks of {block}×{block}")
    depth = channels // block**2
    blocks = op.builder.transpose(x.reshape(batch, height, width, block, block, depth), (0, 1, 3, 2, 4, 5))
    return blocks.reshape(batch, height * block, width * block, depth)


@rule("begin, end and strides must be known at compile time")
def known_bounds(op: Op) -> bool:
    return all(map(op.is_static, (1, 2, 3)))


@lowers("STRIDED_SLICE", known_bounds, moves_data=True)
def strided_slice(op: Op) -> Expr:
    x, options = op.input(0), op.options("StridedSliceOptions")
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
            continue
        stop = end + whole[start::stride].start if options.offset else end
        ranges.append(whole[start : None if options.endMask >> i & 1 else stop : stride])
        shape.append(len(ranges[-1]))
    take_whole(x.rank - len(ranges))
    return op.builder.slice(x, ranges).reshape(*shape)
