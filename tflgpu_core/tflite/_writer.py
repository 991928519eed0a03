"""Writes .tflite files, and cuts sub-models out of one."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core._errors import InterpreterError
from tflgpu_core.tflite._editor import GraphEditor
from tflgpu_core.tflite._gru import expand_grus
from tflgpu_core.tflite._model import ABSENT, Model
from tflgpu_core.tflite._reader import BAD_OFFSET, corrupt
from tflgpu_kernels._formula import NDArray

_BUFFER_ALIGNMENT = 16
# Beyond this many bytes, weights follow the flatbuffer: it ends at 2 GB, and is copied as it grows.
_MAX_INLINE = 64 << 20


class _AlignedBuilder(flatbuffers.Builder):  # type: ignore[misc]
    def CreateNumpyVector(self, array: NDArray) -> Any:
        """Interpreters read weights in place, and the generated code would leave them unaligned."""
        if array.dtype == np.uint8:
            self.Prep(_BUFFER_ALIGNMENT, array.size)
        return super().CreateNumpyVector(array)


def unpack(model: Model) -> Any:
    """An editable `schema.ModelT`. Its weights are views of the file, wherever they lie in it."""
    root = schema.Model.GetRootAs(model.content, 0)
    try:
        # Metadata and signatures are left out: no copy needs them, and metadata is unchecked.
        whole = schema.ModelT(version=root.Version())
        whole.operatorCodes, whole.subgraphs, whole.buffers = (
            [kind.InitFromObj(item(index)) for index in range(count)]
            for kind, item, count in (
                (schema.OperatorCodeT, root.OperatorCodes, root.OperatorCodesLength()),
                (schema.SubGraphT, root.Subgraphs, root.SubgraphsLength()),
                (schema.BufferT, root.Buffers, root.BuffersLength()),
            )
        )
    except BAD_OFFSET as error:
        raise corrupt(model.content) from error
    whole.buffers = whole.buffers or [schema.BufferT()]
    for buffer in whole.buffers:
        if buffer.offset > 1 and not _size(buffer):
            buffer.data = np.frombuffer(model.content, np.uint8, buffer.size, buffer.offset)
        buffer.offset = buffer.size = 0
    for graph, described in zip(whole.subgraphs, model.subgraphs, strict=True):
        for operator, known in zip(graph.operators or [], described.operators, strict=True):
            operator.customOptions = (
                np.frombuffer(known.custom_options, np.uint8) if known.is_custom else None
            )
            operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
    return whole


def serialize(model: Any) -> bytes:
    """The file for a `schema.ModelT`."""
    if sum(map(_size, model.buffers or [])) <= _MAX_INLINE:
        return _pack(model)
    head = copy.copy(model)
    # Fields that are not zero take their full width, so these stand-ins give the flatbuffer its final length.
    head.buffers = [
        schema.BufferT(offset=2, size=_size(each)) if _size(each) else each for each in model.buffers
    ]
    parts: list[Any] = []
    end = len(_pack(head))
    for outside, inside in zip(head.buffers, model.buffers, strict=True):
        if outside is not inside:
            gap = -end % _BUFFER_ALIGNMENT
            parts += bytes(gap), np.ascontiguousarray(inside.data, np.uint8)
            outside.offset, end = end + gap, end + gap + outside.size
    return b"".join([_pack(head), *parts, bytes(_BUFFER_ALIGNMENT)])  # XNNPACK reads a little past the end.


def _size(buffer: Any) -> int:
    return 0 if buffer.data is None else len(buffer.data)


def _pack(model: Any) -> bytes:
    builder = _AlignedBuilder(1024)
    try:
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    except flatbuffers.builder.BuilderSizeError:
        raise InterpreterError("the model for LiteRT is over 2 GB even without its weights") from None
    return bytes(builder.Output())


class Cutter:
    """Makes models whose subgraph 0 is some of the ops of one subgraph of the original."""

    def __init__(self, model: Model, subgraph: int) -> None:
        self._model = model
        self._index = subgraph
        self._whole = unpack(model)

    def cut(
        self,
        operators: Iterable[int],
        inputs: Sequence[int],
        outputs: Sequence[int],
        constants: Mapping[int, NDArray] | None = None,
        *,
        keep_grus: bool = False,
    ) -> bytes:
        """Indices are the original's. `constants` stands in for the results of ops that are left out.

        GRUs become the builtin ops that LiteRT can run, unless they are kept.
        """
        original, described = self._whole.subgraphs[self._index], self._model.subgraphs[self._index]
        buffers = _Buffers()
        graph = schema.SubGraphT()
        graph.tensors = []
        renumbered = {ABSENT: ABSENT}

        def keep(indices: Iterable[int] | None) -> list[int]:
            kept = [] if indices is None else [int(index) for index in indices]
            for index in kept:
                if index in renumbered:
                    continue
                renumbered[index] = len(graph.tensors)
                tensor = buffers.attach(original.tensors[index], described.tensors[index].raw)
                if constants and index in constants:
                    data = constants[index]
                    tensor = buffers.attach(tensor, np.ravel(data).view(np.uint8))
                    tensor.shape, tensor.shapeSignature = list(data.shape), None
                graph.tensors.append(tensor)
            return [renumbered[index] for index in kept]

        graph.inputs, graph.outputs = keep(inputs), keep(outputs)
        graph.operators = [copy.copy(original.operators[index]) for index in operators]
        for operator in graph.operators:
            operator.inputs, operator.outputs = keep(operator.inputs), keep(operator.outputs)
            operator.intermediates = keep(operator.intermediates) or None

        result = schema.ModelT()
        result.version, result.buffers = self._whole.version, buffers.tables
        result.subgraphs = [graph]
        if any(_calls_a_subgraph(operator) for operator in graph.operators):
            result.subgraphs += self._other_subgraphs(buffers)
        result.operatorCodes = self._used_codes(result.subgraphs)
        budget = self._model.new_budget()
        editors = [GraphEditor(result, graph, budget) for graph in result.subgraphs]
        if not keep_grus:
            expand_grus(result, editors, lambda editor, index: editor.graph.tensors[index].shape)
        for editor in editors:
            editor.finish()
        return serialize(result)

    def _other_subgraphs(self, buffers: _Buffers) -> list[Any]:
        """Copies of subgraphs 1 and up, so that control flow finds them under the same numbers."""
        others = [copy.copy(graph) for graph in self._whole.subgraphs[1:]]
        for graph, described in zip(others, self._model.subgraphs[1:], strict=True):
            pairs = zip(graph.tensors or [], described.tensors, strict=True)
            graph.tensors = [buffers.attach(tensor, known.raw) for tensor, known in pairs]
            graph.operators = [copy.copy(operator) for operator in graph.operators or []]
        return others

    def _used_codes(self, subgraphs: Sequence[Any]) -> list[Any]:
        """Renumbers the operator codes: an interpreter refuses a file that so much as lists one it lacks."""
        used: dict[int, int] = {}
        for graph in subgraphs:
            for operator in graph.operators:
                operator.opcodeIndex = used.setdefault(operator.opcodeIndex, len(used))
        return [self._whole.operatorCodes[index] for index in used]


def _calls_a_subgraph(operator: Any) -> bool:
    options = operator.builtinOptions or operator.builtinOptions2
    return options is not None and any("subgraph" in field.lower() for field in vars(options))


class _Buffers:
    """Tensors that shared a buffer still do."""

    def __init__(self) -> None:
        self.tables = [schema.BufferT()]
        self._numbers: dict[int, int] = {}  # By the identity of the bytes, which the tables keep alive.

    def attach(self, tensor: Any, data: NDArray | None) -> Any:
        tensor = copy.copy(tensor)
        tensor.buffer = 0 if data is None else self._numbers.setdefault(id(data), len(self.tables))
        if tensor.buffer == len(self.tables):
            self.tables.append(schema.BufferT(data=data))
        return tensor
