"""Ops that move blocks of pixels into the channels or the batch, and back."""

from __future__ import annotations

import itertools
import math

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.expr import Expr
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import extents, moved, padding_for, pairs, stays_in_8_bits
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known
from tflgpu_kernels.primitives.formula import Shape


@lowers("DEPTH_TO_SPACE", moves_data=True)
def depth_to_space(op: Op) -> Expr:
    x, block = moved(op, rank=4), op.options("DepthToSpaceOptions").blockSize
    batch, height, width, channels = x.shape
    if block < 1 or channels % block**2:
        raise InvalidModelError(f"{channels} channels do not make blocks of {block}×{block}")
    depth = channels // block**2
    blocks = op.builder.transpose(x.reshape(batch, height, width, block, block, depth), (0, 1, 3, 2, 4, 5))
    return blocks.reshape(batch, height * block, width * block, depth)


@lowers("SPACE_TO_DEPTH", moves_data=True)
def space_to_depth(op: Op) -> Expr:
    x, block = moved(op, rank=4), op.options("SpaceToDepthOptions").blockSize
    batch, height, width, channels = x.shape
    rows, columns = _count_blocks((height, width), (block, block))
    blocks = op.builder.transpose(x.reshape(batch, rows, block, columns, block, channels), (0, 1, 3, 2, 4, 5))
    return blocks.reshape(batch, rows, columns, block * block * channels)


def _count_blocks(space: Shape, block: Shape) -> Shape:
    axes = list(zip(space, block, strict=True))
    if any(size < 1 or extent % size for extent, size in axes):
        raise InvalidModelError(f"a space of {list(space)} does not divide into blocks of {list(block)}")
    return tuple(extent // size for extent, size in axes)


def _block_shape(op: Op) -> Shape:
    block = extents(op, 1, "block sizes", least=1)
    if len(block) >= len(op.shape(0)):
        raise InvalidModelError(f"the shape {list(op.shape(0))} lacks a batch and {len(block)} spatial axes")
    return block


@lowers("SPACE_TO_BATCH_ND", known(1, "block shape"), known(2, "paddings"), moves_data=True)
def space_to_batch(op: Op) -> Expr:
    x, block = op.stored(0) if stays_in_8_bits(op) else op.input(0), _block_shape(op)
    axes, batch, rest = len(block), x.shape[0], x.shape[len(block) + 1 :]
    padded = op.builder.pad(
        x, [(0, 0), *pairs(op, 2, "paddings", axes), *[(0, 0)] * len(rest)], padding_for(op, x)
    )
    counts = _count_blocks(padded.shape[1 : axes + 1], block)
    woven = padded.reshape(batch, *itertools.chain(*zip(counts, block, strict=True)), math.prod(rest))
    # [batch, count, block, count, block, ..., rest] → [blocks..., batch, counts..., rest]
    order = (*range(2, woven.rank, 2), 0, *range(1, woven.rank, 2))
    return op.builder.transpose(woven, order).reshape(batch * math.prod(block), *counts, *rest)


@lowers("BATCH_TO_SPACE_ND", known(1, "block shape"), known(2, "crops"), moves_data=True)
def batch_to_space(op: Op) -> Expr:
    x, block = moved(op), _block_shape(op)
    axes, counts, rest = len(block), x.shape[1 : len(block) + 1], x.shape[len(block) + 1 :]
    batch, left_over = divmod(x.shape[0], math.prod(block))
    if left_over:
        raise InvalidModelError(f"a batch of {x.shape[0]} does not make blocks of {list(block)}")
    # [blocks..., batch, counts..., rest] → [batch, count, block, count, block, ..., rest]
    order = (axes, *itertools.chain(*((axes + 1 + axis, axis) for axis in range(axes))), 2 * axes + 1)
    woven = op.builder.transpose(x.reshape(*block, batch, *counts, math.prod(rest)), order)
    space, crops = (
        [count * size for count, size in zip(counts, block, strict=True)],
        pairs(op, 2, "crops", axes),
    )
    if any(sum(crop) > extent for crop, extent in zip(crops, space, strict=True)):
        raise InvalidModelError(f"its crops {op.ints(2)} exceed a space of {space}")
    kept = [range(before, extent - after) for (before, after), extent in zip(crops, space, strict=True)]
    return op.builder.slice(woven.reshape(batch, *space, *rest), [range(batch), *kept, *map(range, rest)])
