"""Writes a graph of the IR node by node, and unrolls its loops."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence

import numpy as np

from tflgpu_core.conversion.emitter import integers
from tflgpu_core.conversion.emitter._formulas import emit_map
from tflgpu_core.conversion.emitter._products import Origin, Products
from tflgpu_core.conversion.emitter._scatters import emit_scatter
from tflgpu_core.conversion.emitter.elementwise import add, binary, clamp, mul, select, sub
from tflgpu_core.conversion.emitter.integers import Number, number
from tflgpu_core.conversion.emitter.movement import concat, cut, expand, gather, pad, transpose
from tflgpu_core.conversion.emitter.reductions import reduce_number, scan, softmax
from tflgpu_core.conversion.emitter.terms import Term, Writer, constant
from tflgpu_core.graph.builder import Builder, Unsupported
from tflgpu_core.graph.evaluate import evaluate
from tflgpu_core.graph.expr import Array
from tflgpu_core.graph.ir import Loop, Node, Value, row_pitch
from tflgpu_core.tflite.model import Quantization
from tflgpu_kernels.primitives.formula import INT32, DType, Map, NDArray, Shape
from tflgpu_kernels.primitives.kinds import (
    Concat,
    Conv,
    Depthwise,
    Gather,
    MatMul,
    Pool,
    Reduce,
    Resample,
    Scan,
    Scatter,
    Softmax,
)

_Values = MutableMapping[Value, Number]


class Emitter:
    """Remembers every value that it has written, so a later graph of the builder may read it."""

    def __init__(self, writer: Writer, builder: Builder) -> None:
        self._writer, self._builder, self._products = writer, builder, Products()
        self._values: _Values = {}
        self.placeholders: dict[Value, Callable[[], Number]] = {}  # Each is asked for when it is first read.
        self.origins: dict[Value, tuple[Quantization, object]] = {}  # The fields of `Origin`, for weights.
        self.trusts_indices = False  # Whether an index out of range is an error anyway.

    def emit(self, arrays: Sequence[Array], since: int) -> list[Number]:
        """Of the nodes that were built from a position on."""
        self._run(self._builder.graph([], arrays, since).nodes, self._values)
        return [shaped(self._get(array.value, self._values), array.shape) for array in arrays]

    def _get(self, value: Value, values: _Values) -> Number:
        if value not in values:
            if value in self.placeholders:
                self._values[value] = self.placeholders[value]()
            else:
                self._values[value] = number(self._builder.static_data(Array.of(value)))
        return values[value]

    def _run(self, nodes: Sequence[Node | Loop], values: _Values) -> None:
        for node in nodes:
            if isinstance(node, Loop):
                values.update(zip(node.outputs, self._unroll(node, values), strict=True))
            elif not self._builder.is_static(Array.of(node.output)):
                values[node.output] = self._node(node, [self._get(value, values) for value in node.inputs])

    def _node(self, node: Node, operands: list[Number]) -> Number:
        op, dtype = node.primitive, node.output.dtype
        if not any(limb.held for operand in operands for limb in operand):
            data = [_data(operand, value.dtype) for operand, value in zip(operands, node.inputs, strict=True)]
            return number(evaluate(op, data, dtype))
        match op, operands:
            case Map(), _:
                result = emit_map(op, operands)
            case Concat(), _:
                parts = [shaped(x, (op.rows, width)) for x, width in zip(operands, op.widths, strict=True)]
                result = _joined(parts, 1)
            case Gather(), [x, picks]:
                result = self._gather(op, x, picks)
            case Scatter(), [x, [indices], updates]:
                result = emit_scatter(op, x, indices, updates, dtype, self._products)
            case Reduce(), [x]:
                result = reduce_number(op.combiner, shaped(x, (op.outer, op.extent, op.inner)), 1, dtype)
                result = tuple(expand(limb, (op.outer, 1, op.inner)) for limb in result)
            case Scan(), [x]:
                result = tuple(expand(limb, op.shape) for limb in scan(op, x, dtype))
            case Softmax(), [[x]]:
                result = (softmax(x.reshape(*op.shape)),)
            case MatMul(), [[x], [y]]:
                result = (expand(self._products.matmul(op, x, y, self._origin(node.inputs[1])), op.shape),)
            case Conv() | Depthwise(), [[x], [y]]:
                result = (self._products.convolve(op, x, y, self._origin(node.inputs[1])),)
            case Pool(), [[x]]:
                result = (self._products.pool(op, x),)
            case Resample(), [[x], [Term(data=np.ndarray() as rows)], [Term(data=np.ndarray() as columns)]]:
                result = (_interpolate(_interpolate(x.reshape(*op.image), columns, 2), rows, 1),)
            case _:
                raise Unsupported(f"the accelerator has no ops for this kind of {node.kind}")
        return shaped(result, op.shape)

    def _origin(self, weights: Value) -> Origin:
        array = Array.of(weights)
        sources = self._builder.graph([], [array]).captured if self._builder.is_static(array) else ()
        return next((Origin(*self.origins[value]) for value in sources if value in self.origins), Origin())

    def _gather(self, op: Gather, x: Number, indices: Number) -> Number:
        """A bad index gives zeros."""
        if self.trusts_indices:
            picks, is_valid = integers.wrap(indices, INT32)[0].reshape(op.batch, op.count), constant(True)
        else:
            wanted = expand(integers.clamped(indices, -1, op.extent), indices[0].shape).reshape(
                op.batch, op.count
            )
            picks = clamp(wanted, 0, op.extent - 1)
            is_valid = constant(True) if picks is wanted else binary("EQUAL", picks, wanted)
        picks = expand(add(picks, constant(np.arange(op.batch)[:, None] * op.extent)), (op.batch, op.count))
        is_valid = expand(is_valid, (op.batch, op.count)).reshape(op.batch, 1, op.count, 1)

        def pick(limb: Term) -> Term:
            rows = transpose(limb.reshape(op.batch, op.outer, op.extent, op.inner), (1, 0, 2, 3))
            picked = gather(rows.reshape(op.outer, op.batch * op.extent, op.inner), picks, 1)
            result = transpose(picked.reshape(op.outer, op.batch, op.count, op.inner), (1, 0, 2, 3))
            return expand(select(is_valid, result, 0), op.shape)

        return tuple(map(pick, x))

    def _unroll(self, loop: Loop, outside: _Values) -> list[Number]:
        body, count = loop.body, len(loop.initial)
        self._writer.require_room(loop.steps or 0)
        carried = [self._get(value, outside) for value in loop.initial]
        sequences = [
            shaped(self._get(sequence, outside), (sequence.size // row_pitch(row.size), row_pitch(row.size)))
            for sequence, row in zip(loop.sequences, body.inputs[count:], strict=True)
        ]
        stacks: list[list[Number]] = [[] for _ in loop.stacks]
        for step in itertools.count() if loop.steps is None else range(loop.steps):
            if loop.steps is None:
                if (goes_on := carried[0][0]).held:
                    raise Unsupported("the number of its steps depends on the data")
                if goes_on.equals(0):
                    break
                self._writer.require_room(step)
            rows = [
                tuple(cut(limb, [range(step, step + 1), range(row.size)]) for limb in sequence)
                for sequence, row in zip(sequences, body.inputs[count:], strict=True)
            ]
            values = ChainMap(dict(zip(body.inputs, [*carried, *rows], strict=True)), outside)
            self._run(body.nodes, values)
            results = [shaped(self._get(value, values), (1, value.size)) for value in body.outputs]
            carried = results[:count]
            for stack, row in zip(stacks, results[count:], strict=True):
                stack.append(row)
        return [*carried, *map(_stacked, stacks, loop.stacks)]


def shaped(x: Number, shape: Shape) -> Number:
    return tuple(limb.reshape(*shape) for limb in x)


def _data(x: Number, dtype: DType) -> NDArray:
    if dtype.kind == "c":
        return np.asarray(np.asarray(x[0].data) + 1j * np.asarray(x[1].data), dtype, order="C")
    if len(x) == 1:
        return np.asarray(x[0].data, order="C").astype(dtype)
    parts = (np.asarray(limb.data, np.int64) << integers.BITS * at for at, limb in enumerate(x))
    return np.asarray(sum(parts), order="C").astype(dtype)


def _joined(parts: Sequence[Number], axis: int) -> Number:
    return tuple(
        concat([x[at] if at < len(x) else constant(np.zeros(x[0].shape, INT32)) for x in parts], axis)
        for at in range(max(map(len, parts)))
    )


def _stacked(rows: list[Number], stack: Value) -> Number:
    spare = [(stack.shape[0] - len(rows), 0), (0, stack.shape[1] - rows[0][0].size)]
    return tuple(pad(limb, spare) for limb in _joined(rows, 0))


def _interpolate(image: Term, positions: NDArray, axis: int) -> Term:
    positions = np.clip(positions.ravel(), 0, image.shape[axis] - 1)
    low, high = (gather(image, constant(side(positions), "int32"), axis) for side in (np.floor, np.ceil))
    if not (fractions := positions % 1).any():
        return low
    return add(low, mul(sub(high, low), constant(fractions.reshape(-1, *[1] * (3 - axis)))))
