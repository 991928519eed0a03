"""Weights that have a scale, and perhaps a zero point, for each block of neighbours."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core.tflite.constants import constant_data
from tflgpu_core.tflite.model import ABSENT, DTYPES, Subgraph, Tensor
from tflgpu_kernels.primitives.formula import NDArray, Shape, ceil_div

WEIGHT_BITS = {"INT2": 2, "INT4": 4, "UINT4": 4, "INT8": 8, "UINT8": 8}


@dataclass(frozen=True, eq=False)
class Blocks:
    """Both tables have the weights' rank. Along each axis they have one entry, or one for each block."""

    shape: Shape  # Of one block. The last one along an axis may be cut short.
    scales: NDArray
    zero_points: NDArray


def spread(table: NDArray, block: Shape, shape: Shape) -> NDArray:
    """A table's entry for each element of the shape, but for the axes along which it broadcasts."""
    for axis, (size, extent) in enumerate(zip(block, shape, strict=True)):
        if size > 1 and table.shape[axis] > 1:
            table = table.take(np.arange(extent) // size, axis)
    return table


def blocks_of(subgraph: Subgraph, tensor: Tensor) -> Blocks | None:
    """None unless it is a blockwise constant, whose tables are constants that fit it.

    A file gives either the blocks' shape or, in the older form, only their size along the last axis.
    """
    details, shape = tensor.details, tensor.shape
    if not isinstance(details, schema.BlockwiseQuantizationT) or details.scales == ABSENT:
        return None
    sources = [subgraph.tensors[index] for index in (details.scales, details.zeroPoints) if index != ABSENT]
    if tensor.raw is None or tensor.type not in WEIGHT_BITS or not all(map(_is_table, sources)):
        return None
    block = (
        tuple(map(int, details.blockShape))
        if has_shape(tensor)
        else (*[1] * len(shape[1:]), details.blockSize)
    )
    if len(block) != len(shape) or min(*block, *shape) < 1:
        return None
    counts, tables = tuple(map(ceil_div, shape, block)), list(map(constant_data, sources))
    if not has_shape(tensor):
        if any(table.size * block[-1] != tensor.size for table in tables) or shape[-1] % block[-1]:
            return None
        tables = [table.reshape(counts) for table in tables]
    for table in tables:
        if table.ndim != len(shape) or any(
            n not in (1, count) for n, count in zip(table.shape, counts, strict=True)
        ):
            return None
    scales, zero_points = (*tables, np.zeros([1] * len(shape), np.int8))[:2]
    # Neighbours that share an entry of both tables are one block.
    entries = np.broadcast_shapes(scales.shape, zero_points.shape)
    block = tuple(
        size if count > 1 else whole for size, count, whole in zip(block, entries, shape, strict=True)
    )
    return Blocks(block, scales, zero_points)


def has_shape(tensor: Tensor) -> bool:
    """Whether its blocks are given in the newer form."""
    block = getattr(tensor.details, "blockShape", None)
    return block is not None and len(block) > 0


def _is_table(tensor: Tensor) -> bool:
    is_real = tensor.type in DTYPES and DTYPES[tensor.type].kind in "iuf"
    return is_real and tensor.raw is not None and tensor.sparsity is None
