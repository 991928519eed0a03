"""Weights that have a scale, and perhaps a zero point, for each block of neighbours in a row."""

from __future__ import annotations

from typing import NamedTuple

from ai_edge_litert import schema_py_generated as schema

from tflgpu_core.tflite.model import ABSENT, DTYPES, Subgraph, Tensor

WEIGHT_BITS = {"INT2": 2, "INT4": 4, "UINT4": 4, "INT8": 8, "UINT8": 8}


class Blocks(NamedTuple):
    size: int
    scales: Tensor
    zero_points: Tensor | None


def blocks_of(subgraph: Subgraph, tensor: Tensor) -> Blocks | None:
    """None unless the tensor and its tables are constants, and whole blocks fill its last axis."""
    details = tensor.details
    if not isinstance(details, schema.BlockwiseQuantizationT) or details.scales == ABSENT:
        return None
    size, scales = int(details.blockSize), subgraph.tensors[details.scales]
    zero_points = None if details.zeroPoints == ABSENT else subgraph.tensors[details.zeroPoints]
    fits = tensor.raw is not None and tensor.type in WEIGHT_BITS and size > 0 and tensor.shape
    if not fits or tensor.shape[-1] % size:
        return None
    for table in filter(None, (scales, zero_points)):
        is_real = table.type in DTYPES and DTYPES[table.type].kind in "iuf"
        if table.raw is None or not is_real or table.size * size != tensor.size:
            return None
    return Blocks(size, scales, zero_points)
