"""Builds and edits .tflite files. It checks nothing: `read_model` does.

graph = GraphEditor()  # Subgraph 0 of a new file.
x = graph.input((1, 8))
content = graph.build(graph.op("SOFTMAX", x, shape=(1, 8), beta=1.0))

graph = ModelEditor(read_model(content)).graphs[0]
with graph.replacing(graph.operators[0]) as old:
    graph.op("LOGISTIC", graph[old.inputs[0]], into=graph[old.outputs[0]])
content = graph.file.save()
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, DTypeLike

from tflgpu_core.limits import Budget
from tflgpu_core.tflite._op_options import option_fields
from tflgpu_core.tflite.model import ABSENT, NARROW_FLOATS, Model
from tflgpu_core.tflite.op_versions import TYPE_NAMES, op_version
from tflgpu_core.tflite.references import Numbering, Referent, references, renumbered
from tflgpu_core.tflite.writer import extract, serialize, unpack
from tflgpu_kernels.primitives.formula import NDArray, Shape

Quant = tuple[Any, ...]  # `(scale, zero_point)` or `(scales, zero_points, axis)`.
Node = Any  # A `schema.OperatorT`.

_RESULT_KEYWORDS = ("shape", "dtype", "quant", "outputs", "into")


@dataclass(frozen=True)
class TensorRef:
    index: int
    shape: Shape | None
    dtype: str
    quant: Quant | None


class ModelEditor:
    """A file as tables that can be changed. Whatever is not changed is saved as it was."""

    def __init__(self, source: Model | None = None, tables: Any = None) -> None:
        self.source, self.budget = source, source.new_budget() if source else Budget()
        self.tables = tables or (unpack(source) if source else _empty_model())
        self.tables.operatorCodes = self.tables.operatorCodes or []
        self.tables.subgraphs = self.tables.subgraphs or []
        self.graphs: list[GraphEditor] = []
        for table in self.tables.subgraphs:
            GraphEditor(self, table)

    def add_buffer(self, data: NDArray) -> int:
        self.tables.buffers.append(schema.BufferT(data=np.ravel(data).view(np.uint8)))
        return len(self.tables.buffers) - 1

    def add_metadata(self, name: str, data: NDArray) -> None:
        self.tables.metadata = [*(self.tables.metadata or []), schema.MetadataT(name, self.add_buffer(data))]

    def opcode(self, builtin: int, custom: bytes | None, version: int) -> int:
        codes, wanted = self.tables.operatorCodes, (builtin, custom, version)
        for index, code in enumerate(codes):
            # Older files have only the deprecated field, which ends at 127.
            if (max(code.builtinCode, code.deprecatedBuiltinCode), code.customCode, code.version) == wanted:
                return index
        codes.append(schema.OperatorCodeT(min(builtin, 127), custom, version, builtin))
        return len(codes) - 1

    def finished(self) -> Any:
        """The `schema.ModelT`, with each subgraph's ops in their order."""
        for graph in self.graphs:
            graph.table.operators = graph.operators
        return self.tables

    def save(self) -> bytes:
        return serialize(self.finished())


class GraphEditor:
    """One subgraph of `file`: that of `table`, or else a new one. Tensors keep their indices.

    Change an op's operands only while it is out of the graph, as it is inside `replacing`.
    """

    def __init__(self, file: ModelEditor | None = None, table: Any = None) -> None:
        self.file = file or ModelEditor()
        self.index = len(self.file.graphs)
        self.file.graphs.append(self)
        if table is None:
            self.file.tables.subgraphs.append(table := schema.SubGraphT(outputs=[]))
        self.table, table.tensors = table, table.tensors or []
        table.inputs = [] if table.inputs is None else list(table.inputs)
        self.originals: list[Node] = list(table.operators or [])  # By their indices in the source.
        # The ops are a ring that starts and ends at None. New ones go before the cursor.
        self._next: dict[Node, Node] = {None: None}
        self._previous: dict[Node, Node] = {None: None}
        self._cursor: Node = None
        self._producers: dict[int, Node] = {}
        self._consumers = defaultdict[int, dict[Node, None]](dict)
        for node in self.originals:
            self.place(node)

    def __getitem__(self, index: int) -> TensorRef:
        tensor = self.table.tensors[index]
        grid, shape = tensor.quantization, None if tensor.shape is None else tuple(map(int, tensor.shape))
        has_grid = grid is not None and grid.scale is not None and len(grid.scale)
        quant = (grid.scale, grid.zeroPoint, grid.quantizedDimension) if has_grid else None
        return TensorRef(int(index), shape, TYPE_NAMES.get(tensor.type, "").lower(), quant)

    @property
    def operators(self) -> list[Node]:
        nodes, node = [], None
        while (node := self._next[node]) is not None:
            nodes.append(node)
        return nodes

    def producer(self, index: int) -> Node | None:
        return self._producers.get(index)

    def consumers(self, index: int) -> list[Node]:
        return list(self._consumers[index])

    def place(self, node: Node) -> None:
        """Puts an op at the end or, inside `replacing`, where the replaced one was."""
        before, after = self._previous[self._cursor], self._cursor
        self._next[before] = self._previous[after] = node
        self._previous[node], self._next[node] = before, after
        for field, index in _operands(node):
            if field == "inputs":
                self._consumers[index][node] = None
            elif field == "outputs":
                self._producers[index] = node

    @contextmanager
    def replacing(self, node: Node) -> Iterator[Node]:
        """Takes an op out. Those added in the block stand in its place, and `place` can put it among them."""
        before, after = self._previous.pop(node), self._next.pop(node)
        self._next[before], self._previous[after] = after, before
        for _, index in _operands(node):
            self._consumers[index].pop(node, None)
            if self._producers.get(index) is node:
                del self._producers[index]
        self._cursor = after
        try:
            yield node
        finally:
            self._cursor = None

    def add_tensor(self, table: Any) -> int:
        self.table.tensors.append(table)
        return len(self.table.tensors) - 1

    def tensor(
        self,
        shape: Shape | None = None,
        dtype: DTypeLike = "float32",
        *,
        quant: Quant | None = None,
        name: str | None = None,
        data: bytes | None = None,
        **fields: Any,
    ) -> TensorRef:
        """Any tensor. `data` is its bytes; `fields` are set on the `schema.TensorT` as they are."""
        dtype = dtype.lower() if isinstance(dtype, str) else np.dtype(dtype).name
        tensor = schema.TensorT(
            shape=list(shape or ()),
            type=getattr(schema.TensorType, dtype.upper()),
            name=name or f"t{len(self.table.tensors)}",
            **fields,
        )
        if quant is not None:
            scale, zero_point = np.broadcast_arrays(np.ravel(quant[0]), np.ravel(quant[1]))
            tensor.quantization = schema.QuantizationParametersT(
                scale=scale.tolist(), zeroPoint=zero_point.tolist(), quantizedDimension=(*quant, 0)[2]
            )
        if data is not None:
            tensor.buffer = self.file.add_buffer(np.frombuffer(data, np.uint8))
        return TensorRef(self.add_tensor(tensor), shape and tuple(shape), dtype, quant)

    def like(self, index: int, dtype: str | None = None) -> TensorRef:
        """A tensor without data that is otherwise a copy. With another dtype it is not quantised."""
        tensor = copy.copy(self.table.tensors[index])
        tensor.buffer, tensor.name = 0, f"copy {len(self.table.tensors)} of tensor {index}"
        if dtype:
            tensor.type, tensor.quantization = getattr(schema.TensorType, dtype.upper()), None
            tensor.sparsity = None
        return self[self.add_tensor(tensor)]

    def input(self, shape: Shape, dtype: DTypeLike = "float32", **keywords: Any) -> TensorRef:
        """An extent of -1 is dynamic, and 1 until it is bound."""
        if -1 in shape:
            keywords["shapeSignature"] = list(shape)
        tensor = self.tensor(tuple(map(abs, shape)), dtype, **keywords)
        self.table.inputs.append(tensor.index)
        return tensor

    def variable(self, shape: Shape, dtype: DTypeLike = "float32", **keywords: Any) -> TensorRef:
        return self.tensor(shape, dtype, isVariable=True, **keywords)

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None, **keywords: Any) -> TensorRef:
        """Python numbers become int32 or float32; an array keeps its dtype, unless that is float64."""
        array = np.asarray(values)
        if dtype is None:
            plain_integers = array.dtype.kind == "i" and not isinstance(values, np.ndarray | np.generic)
            dtype = "int32" if plain_integers else "float32" if array.dtype == np.float64 else array.dtype
        return self.tensor(array.shape, dtype, data=array.astype(dtype, copy=False).tobytes(), **keywords)

    def fill(self, index: int, data: NDArray) -> None:
        """Makes the tensor a dense constant of this shape."""
        tensor = self.table.tensors[index]
        tensor.shape, tensor.shapeSignature, tensor.sparsity = list(data.shape), None, None
        narrow = NARROW_FLOATS.get(TYPE_NAMES.get(tensor.type, ""))
        tensor.buffer = self.file.add_buffer(data.astype(narrow) if narrow else data)

    def op(self, name: str, *inputs: Any, version: int | None = None, **keywords: Any) -> Any:
        """Adds a builtin op, by default at the version that it needs, and returns its output.

        An input is a tensor, None if it is left out, or the values of a constant. The output is `into`, or a
        new tensor of `shape`, `dtype` and `quant`; the last two default to the first input's. With `outputs`,
        a count or tensors, the result is a list. Other keywords are options, by their names in the schema and
        with enums as strings; strides and the depth multiplier default to 1.
        """
        results = {key: keywords.pop(key) for key in _RESULT_KEYWORDS if key in keywords}
        node = schema.OperatorT(**option_fields(name, keywords))
        result = self._connect(node, inputs, **results)
        operands = (
            [None if index == ABSENT else self.table.tensors[index] for index in indices]
            for indices in (node.inputs, node.outputs)
        )
        if version is None:
            version = op_version(name, next(operands), next(operands), node.builtinOptions)
        node.opcodeIndex = self.file.opcode(getattr(schema.BuiltinOperator, name), None, version)
        return result

    def reshape(self, source: TensorRef, into: TensorRef) -> None:
        self.op("RESHAPE", source, np.array(into.shape or (), np.int32), into=into)

    def custom(self, name: str, *inputs: Any, options: bytes = b"", version: int = 1, **results: Any) -> Any:
        """Adds a custom op, whose `options` are raw bytes."""
        code = self.file.opcode(schema.BuiltinOperator.CUSTOM, name.encode(), version)
        return self._connect(schema.OperatorT(code, customOptions=list(options) or None), inputs, **results)

    def finish(self, *outputs: TensorRef, signature: str | None = None) -> int:
        """Names the outputs and returns the subgraph's index. A signature has inputs in0, in1, …"""
        self.table.outputs = [tensor.index for tensor in outputs]
        if signature is not None:
            sides = [
                [schema.TensorMapT(f"{stem}{i}", index) for i, index in enumerate(indices)]
                for stem, indices in (("in", self.table.inputs), ("out", self.table.outputs))
            ]
            tables, added = self.file.tables, schema.SignatureDefT(*sides, signature, self.index)
            tables.signatureDefs = [*(tables.signatureDefs or []), added]
        return self.index

    def build(self, *outputs: TensorRef, signature: str | None = None) -> bytes:
        """The whole file. With outputs, it finishes this subgraph first."""
        if outputs:
            self.finish(*outputs, signature=signature)
        return self.file.save()

    def standalone(self, outputs: Sequence[int] | None = None) -> bytes:
        """A file that holds just this subgraph and those that it calls, and gives these tensors."""
        whole, table = self.file.finished(), copy.copy(self.table)
        table.outputs = table.outputs if outputs is None else list(outputs)
        return serialize(extract(whole, table))

    def cut(
        self,
        operators: Iterable[int],
        inputs: Sequence[int],
        outputs: Sequence[int],
        constants: Mapping[int, NDArray] | None = None,
    ) -> GraphEditor:
        """Copies some `originals` into a new file. `constants` stands in for results of those left out."""
        kept, chosen = Numbering(), [self.originals[index] for index in operators]
        table = schema.SubGraphT(inputs=list(inputs), outputs=list(outputs), operators=chosen)
        table = renumbered(table, {Referent.TENSOR: kept})
        table.tensors = [renumbered(self.table.tensors[index], {Referent.TENSOR: kept}) for index in kept]
        part = ModelEditor(self.file.source, extract(self.file.tables, table)).graphs[0]
        for index in kept:
            if constants and index in constants:
                part.fill(kept(index), np.asarray(constants[index]))
        return part

    def _connect(
        self,
        node: Node,
        inputs: Sequence[Any],
        shape: Shape | None = None,
        dtype: DTypeLike | None = None,
        quant: Quant | None = None,
        outputs: Sequence[TensorRef] | int | None = None,
        into: TensorRef | None = None,
    ) -> TensorRef | list[TensorRef]:
        inputs = [x if x is None or isinstance(x, TensorRef) else self.constant(x) for x in inputs]
        if dtype is None:
            dtype, quant = (inputs[0].dtype, quant or inputs[0].quant) if inputs else ("float32", quant)
        if outputs is None or isinstance(outputs, int):
            count = 1 if outputs is None else outputs
            results = [into or self.tensor(shape, dtype, quant=quant) for _ in range(count)]
        else:
            results = list(outputs)
        node.inputs = [ABSENT if item is None else item.index for item in inputs]
        node.outputs = [item.index for item in results]
        self.place(node)
        return results[0] if outputs is None else results


def _operands(node: Node) -> Iterator[tuple[str, int]]:
    return (pair for pair in references(node, Referent.TENSOR) if pair[1] != ABSENT)


def _empty_model() -> Any:
    return schema.ModelT(version=3, buffers=[schema.BufferT()], signatureDefs=[])
