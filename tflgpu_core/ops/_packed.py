"""Quantised weights that stay as narrow on the device as in the file, and the ops that read them so.

They lie in panels of 16 columns for every device and tile, so a lookup, a product and other signatures read
one copy. These take more room than in the file:

- the weights of any other op, such as a convolution: a float each, or a byte where it computes in integers;
- a looked-up table of rank 3 or more, or with blocks across its rows: a byte each;
- small blocks: whole words of 32 bits along the depth, or whole panels across the columns.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Iota, call
from tflgpu_core.ops._quantization import dequantize_blocks
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.rules import is_float
from tflgpu_core.tflite.blockwise import WEIGHT_BITS, Blocks, blocks_of, spread
from tflgpu_core.tflite.constants import constant_data, decoding_bytes
from tflgpu_core.tflite.model import DTYPES, PACKED_BITS, Tensor
from tflgpu_kernels.primitives.formula import FLOAT16, FLOAT32, INT32, NDArray, Shape, ceil_div
from tflgpu_kernels.primitives.kinds import PANEL, PackedMatMul


@dataclass(frozen=True)
class Weights:
    """Matrices `[..., columns, depth]`: the tensor, with its last two axes swapped if it is `turned`."""

    tensor: Tensor
    blocks: Blocks = field(compare=False)  # They follow from the other two.
    turned: bool = False

    @property
    def shape(self) -> Shape:
        return _turn(self.tensor.shape) if self.turned else self.tensor.shape

    @property
    def has_rows(self) -> bool:
        """Whether its blocks lie along the depth. If not, a scale for each would outweigh the weights."""
        *_, across, along = self.blocks.shape
        return along >= min(across, 32 // WEIGHT_BITS[self.tensor.type])

    def transposed(self) -> Weights:
        tables = (table.swapaxes(-1, -2) for table in (self.blocks.scales, self.blocks.zero_points))
        return Weights(self.tensor, Blocks(_turn(self.blocks.shape), *tables), not self.turned)


def _turn(shape: Shape) -> Shape:
    return *shape[:-2], shape[-1], shape[-2]


def packable(op: Op, position: int) -> Weights | None:
    """The quantised constant that this input is, or that a DEQUANTIZE makes it of."""
    scope, tensor = op.scope, op.tensor(position)
    writer = scope.writers.get(tensor.index)
    if writer and writer.name == "DEQUANTIZE" and tensor.type == "FLOAT32":
        tensor = scope.subgraph.tensors[writer.inputs[0]]
    if op.builder.for_converter or tensor.raw is None or len(tensor.shape) < 2 or not tensor.size:
        return None
    if blocks := blocks_of(scope.subgraph, tensor):
        return Weights(tensor, blocks)
    grid = tensor.quantization
    if grid is None or not (tensor.type in PACKED_BITS or (tensor.type == "INT8" and is_float(op.output()))):
        return None
    axis = grid.axis if grid.scale.size > 1 else None
    block = tuple(1 if each == axis else extent for each, extent in enumerate(tensor.shape))
    along = [-1 if each == axis else 1 for each in range(len(block))]
    return Weights(tensor, Blocks(block, grid.scale.reshape(along), grid.zero_point.reshape(along)))


def matmul(builder: Builder, x: Array, weights: Weights) -> Array:
    """`[batch, rows, depth]` times the transpose of each of that many matrices."""
    if weights.has_rows:
        return _matmul(builder, x, builder.once(_pack, weights))
    return _matmul_by_bands(builder, x, weights)


def lookup(op: Op, weights: Weights, picks: Array) -> Array:
    """A gather along the first axis. Only what it picks becomes floats."""
    builder, rows = op.builder, op.builder.compute(picks.cast(INT32)).reshape(picks.size)
    if len(weights.shape) == 2 and weights.has_rows:
        real = _rows_of_panels(builder, weights, rows)
    else:
        real = dequantize_blocks(builder, op.scope.stored(weights.tensor.index), weights.blocks, rows)
    return real.reshape(*picks.shape, *weights.shape[1:])


def _rows_of_panels(builder: Builder, weights: Weights, rows: Array) -> Array:
    packed, count = builder.once(_pack, weights), rows.size
    op, row = packed.primitive, rows.reshape(count, 1)
    panel, lane = call("shift_right", row, PANEL.bit_length() - 1), call("and", row, PANEL - 1)

    def entries(operand: Array, each: int) -> Array:
        places = builder.compute((panel * each + Iota((each,))) * PANEL + lane)
        picked = builder.gather(operand.reshape(operand.size), places, 0)
        return picked.reshape(count, op.blocks, each // op.blocks, 1)

    words, scales, *zero_points = map(entries, packed.operands, (op.words, op.blocks, op.blocks))
    raised = call("shift_left", words, 32 - op.bits - Iota((op.per_word,)) * op.bits)
    steps: Expr = call("shift_right", raised, 32 - op.bits).cast(FLOAT32)
    if zero_points:
        steps = steps - zero_points[0].cast(FLOAT32)
    real = builder.compute(steps * scales.cast(FLOAT32)).reshape(count, op.blocks, op.block)
    tight = builder.slice_axis(real, 2, range(packed.block)).reshape(count, op.blocks * packed.block)
    return builder.slice_axis(tight, 1, range(weights.shape[-1]))


@dataclass(frozen=True)
class _Packed:
    primitive: PackedMatMul  # Its columns are padded to whole panels, and each block to whole words.
    operands: list[Array]
    columns: int  # These two are without that padding.
    block: int


def _matmul(builder: Builder, x: Array, packed: _Packed) -> Array:
    (batch, rows, depth), op = x.shape, packed.primitive
    x = builder.pad(x, [(0, 0), (0, 0), (0, op.blocks * packed.block - depth)])
    x = builder.pad(x.reshape(batch * rows * op.blocks, packed.block), [(0, 0), (0, op.block - packed.block)])
    product = builder.emit(replace(op, rows=rows), [x, *packed.operands], FLOAT32)
    return builder.slice_axis(product, 2, range(packed.columns))


def _matmul_by_bands(builder: Builder, x: Array, weights: Weights) -> Array:
    """Where a band of columns shares its scales, each band is a product of its own, and they scale `x`."""
    packed, scales, zero_points = builder.once(_pack_bands, weights)
    (batch, rows, depth), bands, width = x.shape, scales.shape[1], packed.columns
    scaled = builder.compute(x.reshape(batch, 1, rows, depth) * scales)
    product: Expr = _matmul(builder, scaled.reshape(batch * bands, rows, depth), packed)
    if builder.static_data(zero_points).any():
        product = product - builder.reduce("add", scaled * zero_points, [3]).reshape(batch * bands, rows, 1)
    by_row = builder.transpose(builder.compute(product).reshape(batch, bands, rows, width), (0, 2, 1, 3))
    return builder.slice_axis(by_row.reshape(batch, rows, bands * width), 2, range(weights.shape[-2]))


def _pack_bands(builder: Builder, weights: Weights) -> tuple[_Packed, Array, Array]:
    """The steps alone, and the scales and zero points as `[batch, bands, 1, depth]`."""
    (*sets, columns, depth), blocks = weights.shape, weights.blocks
    batch, width = math.prod(sets), blocks.shape[-2]
    bands = ceil_div(columns, width)
    shape, block = (*sets, bands, depth), (*blocks.shape[:-2], 1, blocks.shape[-1])
    scales, zero_points = (
        builder.constant(_table(table, block, shape), FLOAT32).reshape(batch, bands, 1, depth)
        for table in (blocks.scales, blocks.zero_points - _bias(weights.tensor))
    )
    steps = np.pad(_signed_steps(builder, weights), [(0, 0), (0, -columns % width), (0, 0)])
    bits, ones = WEIGHT_BITS[weights.tensor.type], np.ones((batch * bands, width, 1), FLOAT16)
    words = _words(steps.reshape(batch * bands, width, depth), depth, bits)
    return _in_panels(builder, [words, ones], bits, depth), scales, zero_points


def _pack(builder: Builder, weights: Weights) -> _Packed:
    (*sets, columns, depth), tensor, blocks = weights.shape, weights.tensor, weights.blocks
    bits, block = WEIGHT_BITS[tensor.type], blocks.shape[-1]
    is_plain = not (weights.turned or tensor.sparsity or _bias(tensor))
    if is_plain and not (block * bits % 32 or depth % block):  # The file's bytes are the words.
        assert tensor.raw is not None
        words = tensor.raw[: tensor.size * bits // 8].view(INT32).reshape(math.prod(sets), columns, -1)
    else:
        words = _words(_signed_steps(builder, weights), block, bits)
    shape, unit = (*sets, columns, ceil_div(depth, block)), (*blocks.shape[:-1], 1)
    tables = [blocks.scales.astype(FLOAT16 if blocks.scales.dtype == FLOAT16 else FLOAT32, copy=False)]
    if (zero_points := blocks.zero_points.astype(FLOAT32) - _bias(tensor)).any():
        narrow = zero_points.astype(DTYPES["INT8"])
        tables.append(narrow if np.array_equal(narrow, zero_points) else zero_points)
    return _in_panels(builder, [words, *(_table(table, unit, shape) for table in tables)], bits, block)


def _in_panels(builder: Builder, arrays: list[NDArray], bits: int, block: int) -> _Packed:
    """Each is `[batch, columns, count]`. The reordering is left to the passes, so planning copies nothing."""
    (batch, columns, words), blocks = arrays[0].shape, arrays[1].shape[2]
    panels, operands = ceil_div(columns, PANEL), []
    for array in arrays:
        padded = builder.pad(Array.holding(array), [(0, 0), (0, -columns % PANEL), (0, 0)])
        operands.append(builder.transpose(padded.reshape(batch * panels, PANEL, array.shape[2]), (0, 2, 1)))
    depth = words * 32 // bits
    primitive = PackedMatMul(batch, 1, depth, panels * PANEL, bits, depth // blocks, len(arrays) > 2)
    return _Packed(primitive, operands, columns, block)


def _table(table: NDArray, block: Shape, shape: Shape) -> NDArray:
    return np.ascontiguousarray(np.broadcast_to(spread(table, block, shape), shape)).reshape(-1, *shape[-2:])


def _bias(tensor: Tensor) -> np.float32:
    """What is taken from unsigned steps, and from their zero points, to make them signed."""
    return np.float32(tensor.type.startswith("U") << (WEIGHT_BITS[tensor.type] - 1))


def _signed_steps(builder: Builder, weights: Weights) -> NDArray:
    builder.pay(memory=decoding_bytes(weights.tensor))
    steps = constant_data(weights.tensor).view(np.uint8) - np.uint8(_bias(weights.tensor))
    return np.asarray(steps.swapaxes(-1, -2) if weights.turned else steps).reshape(-1, *weights.shape[-2:])


def _words(steps: NDArray, block: int, bits: int) -> NDArray:
    batch, columns, depth = steps.shape
    by_block = np.pad(steps, [(0, 0), (0, 0), (0, -depth % block)]).reshape(-1, block)
    fields = np.pad(by_block & (1 << bits) - 1, [(0, 0), (0, -block % (32 // bits))]).reshape(-1, 8 // bits)
    packed = np.bitwise_or.reduce(fields << np.arange(0, 8, bits, dtype=np.uint8), axis=1)
    return np.asarray(packed.view(INT32).reshape(batch, columns, -1))
