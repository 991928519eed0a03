"""Ops that put elements around or between those of a tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ai_edge_litert.schema_py_generated import MirrorPadMode

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Iota, call
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import (
    carried,
    extents,
    listed,
    moved,
    padding_for,
    pairs,
    scalar,
    unscaled,
    unscaled_scalar,
)
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known


@lowers("PAD", known(1, "paddings"), moves_data=True)
@lowers("PADV2", known(1, "paddings"), moves_data=True)
def pad(op: Op) -> Expr:
    x = carried(op)
    return op.builder.pad(
        x, pairs(op, 1, "paddings", x.rank), scalar(op, 2, like=x) if op.has(2) else padding_for(op, x)
    )


@lowers("MIRROR_PAD", known(1, "paddings"), moves_data=True)
def mirror_pad(op: Op) -> Expr:
    """SYMMETRIC repeats the element at the edge, and REFLECT does not."""
    x, skipped = moved(op), int(op.options("MirrorPadOptions").mode == MirrorPadMode.REFLECT)
    for axis, (before, after) in enumerate(pairs(op, 1, "paddings", x.rank)):
        extent = x.shape[axis]
        if not before and not after:
            continue
        if max(before, after) > extent - skipped:
            raise InvalidModelError(f"cannot mirror {max(before, after)} elements of an axis of {extent}")
        position = Iota((before + extent + after,)) - before
        folded = call("max", position, skipped - 1 - position)
        folded = call("min", folded, 2 * extent - 1 - skipped - position)
        x = op.builder.gather(x, op.builder.compute(folded), axis)
    return x


def dilate(builder: Builder, x: Array, factors: Sequence[int], fill: Array | None = None) -> Array:
    """Moves neighbours `factor` apart along each axis."""
    if all(factor == 1 for factor in factors):
        return x
    spread = x.reshape(*itertools.chain(*((extent, 1) for extent in x.shape)))
    gaps = itertools.chain(*(((0, 0), (0, factor - 1)) for factor in factors))
    axes = list(zip(x.shape, factors, strict=True))
    padded = builder.pad(spread, list(gaps), fill).reshape(*map(math.prod, axes))
    return builder.slice(padded, [range((extent - 1) * factor + 1) for extent, factor in axes])


@lowers("DILATE", known(1, "dilations"), moves_data=True)
def dilate_with_value(op: Op) -> Expr:
    x = moved(op)
    return dilate(op.builder, x, extents(op, 1, "dilations", x.rank, least=1), scalar(op, 2, like=x))


@lowers("STABLEHLO_PAD")
def pad_and_dilate(op: Op) -> Expr:
    """A negative width crops. If that empties one axis, LiteRT empties them all."""
    x, options, builder = unscaled(op, 0), op.options("StablehloPadOptions"), op.builder
    lows, highs, gaps = map(
        listed, (options.edgePaddingLow, options.edgePaddingHigh, options.interiorPadding)
    )
    if not len(lows) == len(highs) == len(gaps) == x.rank or min(gaps, default=0) < 0:
        raise InvalidModelError(f"it needs two widths and a gap of 0 or more for each of {x.rank} axes")
    fill, widths = unscaled_scalar(op, 1, like=x), list(zip(lows, highs, strict=True))
    x = dilate(builder, x, [gap + 1 for gap in gaps], fill)
    if any(extent + sum(pair) <= 0 for extent, pair in zip(x.shape, widths, strict=True)):
        return builder.full((0,) * x.rank, 0, x.dtype)
    return builder.pad(x, widths, fill)
