"""Local rewrites of ops with weights. The weights keep their type and their scales."""

from __future__ import annotations

import copy
import math

import numpy as np

from tflgpu_core.conversion.emitter.elementwise import mul, sub
from tflgpu_core.conversion.emitter.movement import concat, cut, cut_axis, gather
from tflgpu_core.conversion.emitter.terms import Term, constant, rank_4
from tflgpu_core.conversion.rewriting.site import Site, cure, keeps_types
from tflgpu_core.planning.litert.node import Node
from tflgpu_core.tflite.blockwise import blocks_of, spread
from tflgpu_core.tflite.constants import constant_data
from tflgpu_core.tflite.editor import TensorRef
from tflgpu_core.tflite.model import PACKED_BITS, Tensor
from tflgpu_kernels.primitives.formula import NDArray


def _has_run_time_data(node: Node) -> bool:
    return keeps_types(node) and not node[0].is_constant


def _stored(
    site: Site, like: Tensor, values: NDArray, scale: NDArray | None, zero_point: NDArray | int
) -> TensorRef:
    """A constant of that tensor's type, with scales along its first axis."""
    data, bits = values.ravel(), PACKED_BITS.get(like.type)
    if bits:
        parts = np.pad(data.view(np.uint8) & (1 << bits) - 1, (0, -data.size % (8 // bits))).reshape(
            -1, 8 // bits
        )
        data = (parts << np.arange(0, 8, bits)).sum(1).astype(np.uint8)
    quant = None if scale is None else (scale, zero_point, 0)
    return site.writer.graph.tensor(values.shape, like.type, quant=quant, data=data.tobytes())


@cure(
    "given its input as rows",
    "dense_flattens quantized_dense_rows quantized_dense_batch rank_above_4",
    "FULLY_CONNECTED",
    _has_run_time_data,
)
def dense_on_rows(site: Site) -> list[Term]:
    units, depth = site.node[1].shape
    rows = site.writer.rows(site.node[0].size // depth)
    operands = [
        site.operand(0, (*rows, depth)),
        *(site.operand(at) if site.node.has(at) else None for at in (1, 2)),
    ]
    return site.again(operands, (*rows, units), version=5 if len(rows) > 1 else 1, keepNumDims=len(rows) > 1)


@cure(
    "made a 1×1 CONV_2D",
    "uint8_dense",
    applies=lambda node: _has_run_time_data(node) and node[0].type == "UINT8",
)
def dense_as_convolution(site: Site) -> list[Term]:
    node, graph = site.node, site.writer.graph
    (units, depth), result = node[1].shape, graph[node.output.tensor.index]
    rows = node[0].size // depth
    bias = site.operand(2) if node.has(2) else None
    if bias is None and (source := node[0].tensor.quantization) and (weights := node[1].tensor.quantization):
        bias = graph.constant(np.zeros(units, np.int32), quant=(source.scale * weights.scale, 0))
    operands = site.operand(0, (1, 1, rows, depth)), site.operand(1, (units, 1, 1, depth)), bias
    options = {"dtype": result.dtype, "quant": result.quant, "fused_activation_function": node.activation}
    ref = site.writer.op("CONV_2D", *operands, shape=(1, 1, rows, units), **options)
    return [site.writer.term(ref, (rows, units), "float32")]


@cure(
    "followed by an ADD of its bias",
    "dense_runtime_weights_bias runtime_bias runtime_weights_and_bias shaped_blocks_bias",
    "FULLY_CONNECTED",
    lambda node: node.output.type == "FLOAT32" and not node[0].is_constant and node.activation < 4,
)
def bias_apart(site: Site) -> list[Term]:
    node, writer = site.node, site.writer
    (product,) = site.again([site.operand(0), site.operand(1), None], version=6, fusedActivationFunction=0)
    shape, bias = rank_4([product.size // node[2].size, node[2].size]), site.term(2).reshape(node[2].size)
    operands = writer.tensor(product, shape), writer.tensor(bias, rank_4(bias.shape))
    return [
        product.moved(
            writer.op("ADD", *operands, shape=shape, fused_activation_function=node.activation), shape
        )
    ]


@cure("given stride 1, after a STRIDED_SLICE", "strided_pointwise", applies=_has_run_time_data)
def slice_before_pointwise(site: Site) -> list[Term]:
    steps = 1, site.node.option("strideH"), site.node.option("strideW"), 1
    x = cut(
        site.term(0), [range(0, extent, step) for extent, step in zip(site.node[0].shape, steps, strict=True)]
    )
    return site.again([site.operand(0, x.shape, x), *site.operands()[1:]], strideH=1, strideW=1)


@cure("split into a CONV_2D for each group", "grouped_pointwise", applies=_has_run_time_data)
def convolution_by_groups(site: Site) -> list[Term]:
    node, x, parts = site.node, site.term(0), []
    channels, groups = node[1].shape[3], node[0].shape[3] // node[1].shape[3]
    filters = node[1].shape[0] // groups

    def of_group(position: int, rows: slice) -> TensorRef | None:
        if not node.has(position):
            return None
        tensor, grid = node[position].tensor, node[position].tensor.quantization
        if tensor.raw is None:
            return site.operand(position, (filters,), cut_axis(site.term(position), 0, range(2**31)[rows]))
        picked = rows if grid and grid.scale.size > 1 else slice(None)
        scale, zero_point = (grid.scale[picked], grid.zero_point[picked]) if grid else (None, 0)
        return _stored(site, tensor, constant_data(tensor)[rows], scale, zero_point)

    for group in range(groups):
        own = cut_axis(x, 3, range(group * channels, (group + 1) * channels))
        weights = (of_group(position, slice(group * filters, (group + 1) * filters)) for position in (1, 2))
        parts += site.again([site.operand(0, own.shape, own), *weights], (*node.output.shape[:3], filters))
    return [concat(parts, 3)]


@cure(
    "done at rank 4, so that the weights stay small",
    "dequantized_matrix",
    applies=lambda node: node[0].scales,
)
def decode_at_rank_4(site: Site) -> list[Term]:
    source, shape = site.node[0], rank_4(site.node[0].shape)
    weights = site.operand(0, shape)
    table = site.writer.graph.table.tensors[weights.index]
    table.quantization = copy.copy(table.quantization)
    table.quantization.quantizedDimension += (4 - source.rank) * (source.scales > 1)
    return site.again([weights], shape)


def _has_quantized_table(node: Node) -> bool:
    table = node[1].tensor
    is_known = blocks_of(node.graph.scope.subgraph, table) if table.details else table.quantization
    return table.raw is not None and is_known is not None and node.output.type == "FLOAT32"


@cure(
    "given a flat table with a scale for each row",
    "blockwise_table shaped_blocks_table lookup_single_scale quantized_table_rank table_rank tensor_type",
    "EMBEDDING_LOOKUP",
    _has_quantized_table,
)
def lookup_by_rows(site: Site) -> list[Term]:
    """The scales of blocks are looked up as well, and applied to the rows that were picked."""
    tensor, indices = site.node[1].tensor, site.term(0, as_index=True)
    rows, grid, count = tensor.shape[0], tensor.quantization, indices.size
    scale = np.broadcast_to(grid.scale if grid and not tensor.details else np.float32(1), rows)
    table = _stored(site, tensor, constant_data(tensor).reshape(rows, -1), scale, 0)
    (picked,) = site.again(
        [site.operand(0, (count,), indices), table], (count, tensor.size // rows), version=4
    )
    if not tensor.details:
        return [picked]
    blocks = blocks_of(site.node.graph.scope.subgraph, tensor)
    assert blocks is not None
    size = math.gcd(blocks.shape[-1], tensor.shape[-1])  # The last block may be cut short.
    shape, block = (
        (*tensor.shape[:-1], tensor.shape[-1] // size),
        (*blocks.shape[:-1], blocks.shape[-1] // size),
    )

    def picked_from(table: NDArray) -> Term:
        whole = np.broadcast_to(spread(table, block, shape), shape)
        return gather(constant(whole.reshape(rows, -1, 1), "float32"), indices, 0)

    steps = picked.reshape(count, picked.size // count // size, size)
    shifted = sub(steps, picked_from(blocks.zero_points)) if blocks.zero_points.any() else steps
    return [mul(shifted, picked_from(blocks.scales))]


@cure(
    "given flat int32 indices",
    "gather_indices tensor_type rank_above_4",
    "GATHER",
    lambda node: (
        node[0].tensor.raw is not None
        and (node[0].is_quantized_8 and node[0].scales == 1 and node[1].type in ("INT32", "INT64"))
        and not node.option("batchDims")
    ),
)
def gather_from_table(site: Site) -> list[Term]:
    shape, axis, indices = site.node[0].shape, site.node.option("axis"), site.term(1, as_index=True)
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis:][1:])
    operands = site.operand(0, (1, outer, shape[axis], inner)), site.operand(1, (indices.size,), indices)
    return site.again(operands, (1, outer, indices.size, inner), axis=2)


CURES = (
    *(dense_as_convolution, dense_on_rows, bias_apart, slice_before_pointwise, convolution_by_groups),
    *(decode_at_rank_4, lookup_by_rows, gather_from_table),
)
