"""Ops that join tensors along an axis, or take one apart."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr
from tflgpu_core.ops.activations import activate, named_activation
from tflgpu_core.ops.op import Op, resolve_axis
from tflgpu_core.ops.operands import moved, stays_in_8_bits, unrescaled
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known


def _parts(op: Op) -> list[Array]:
    """The CPU rescales the parts only if they are uint8."""
    if op.output().type == "UINT8":
        return op.inputs()
    return [unrescaled(op, position) for position in range(len(op.operator.inputs))]


@lowers("CONCATENATION", named_activation, moves_data=True)
def concatenation(op: Op) -> Expr:
    return activate(op, concatenated(op, _parts(op)))


def concatenated(op: Op, parts: Sequence[Array]) -> Array:
    rank = len(op.shape(0))
    if rank == 0:
        return op.builder.concat([part.reshape(1) for part in parts], 0)
    return op.builder.concat(parts, resolve_axis(op.options("ConcatenationOptions").axis, rank))


@lowers("PACK", moves_data=True)
def pack(op: Op) -> Expr:
    options, shape, positions = op.options("PackOptions"), op.shape(0), range(len(op.operator.inputs))
    as_stored = all(stays_in_8_bits(op, position) for position in positions)
    parts = list(map(op.stored, positions)) if as_stored else _parts(op)
    if options.valuesCount != len(parts):
        raise InvalidModelError(f"it has {len(parts)} inputs, not {options.valuesCount}")
    for part in parts:
        if part.shape != shape:
            raise InvalidModelError(f"cannot stack {list(shape)} and {list(part.shape)}")
    axis = resolve_axis(options.axis, len(shape) + 1)
    return op.builder.concat([part.reshape(*shape[:axis], 1, *shape[axis:]) for part in parts], axis)


def _count_outputs(op: Op, stated: int) -> int:
    if stated != len(op.operator.outputs):
        raise InvalidModelError(f"it has {len(op.operator.outputs)} outputs, not {stated}")
    return stated


def _split(builder: Builder, x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    if min(sizes) < 0 or sum(sizes) != x.shape[axis]:
        raise InvalidModelError(f"cannot split an axis of {x.shape[axis]} into parts of {list(sizes)}")
    cuts = itertools.accumulate(sizes, initial=0)
    return [builder.slice_axis(x, axis, range(*ends)) for ends in itertools.pairwise(cuts)]


@lowers("UNPACK", moves_data=True)
def unpack(op: Op) -> Sequence[Expr]:
    x, options = moved(op), op.options("UnpackOptions")
    axis = resolve_axis(options.axis, x.rank)
    parts = _split(op.builder, x, axis, [1] * _count_outputs(op, options.num))
    return [part.reshape(*x.shape[:axis], *x.shape[axis + 1 :]) for part in parts]


@lowers("SPLIT", known(0, "axis"), moves_data=True)
def split(op: Op) -> Sequence[Expr]:
    x, count = moved(op, 1), _count_outputs(op, op.options("SplitOptions").numSplits)
    axis = resolve_axis(op.ints(0, count=1)[0], x.rank)
    return _split(op.builder, x, axis, [x.shape[axis] // count] * count)


@lowers("SPLIT_V", known(1, "sizes"), known(2, "axis"), moves_data=True)
def split_v(op: Op) -> Sequence[Expr]:
    x, sizes = moved(op), op.ints(1, _count_outputs(op, op.options("SplitVOptions").numSplits))
    axis = resolve_axis(op.ints(2, count=1)[0], x.rank)
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(size for size in sizes if size != -1)
    return _split(op.builder, x, axis, sizes)
