"""Writes .tflite files, and cuts sub-models out of one."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core.tflite._editor import GraphEditor
from tflgpu_core.tflite._gru import expand_grus
from tflgpu_core.tflite._model import ABSENT, Model
from tflgpu_kernels._formula import NDArray

_BUFFER_ALIGNMENT = 16


class _AlignedBuilder(flatbuffers.Builder):  # type: ignore[misc]
    def CreateNumpyVector(self, array: NDArray) -> Any:
        """Interpreters read weights in place, and the generated code would leave them unaligned."""
        if array.dtype == np.uint8:
            self.Prep(_BUFFER_ALIGNMENT, array.size)
        return super().CreateNumpyVector(array)


def serialize(model: Any) -> bytes:
    """The file for a `schema.ModelT`."""
    builder = _AlignedBuilder(1024)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class Cutter:
    """Makes models whose subgraph 0 is some of the ops of one subgraph of the original."""

    def __init__(self, model: Model, subgraph: int) -> None:
        self._model = model
        self._index = subgraph
        self._whole = schema.ModelT.InitFromPackedBuf(model.content, 0)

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
        buffers = [schema.BufferT()]
        graph = schema.SubGraphT()
        graph.tensors = []
        renumbered = {ABSENT: ABSENT}

        def keep(indices: Iterable[int] | None) -> list[int]:
            kept = [] if indices is None else [int(index) for index in indices]
            for index in kept:
                if index in renumbered:
                    continue
                renumbered[index] = len(graph.tensors)
                tensor = _with_buffer(original.tensors[index], described.tensors[index].raw, buffers)
                if constants and index in constants:
                    data = constants[index]
                    tensor = _with_buffer(tensor, np.frombuffer(data.tobytes(), np.uint8), buffers)
                    tensor.shape, tensor.shapeSignature = list(data.shape), None
                graph.tensors.append(tensor)
            return [renumbered[index] for index in kept]

        graph.inputs, graph.outputs = keep(inputs), keep(outputs)
        graph.operators = [copy.copy(original.operators[index]) for index in operators]
        for operator in graph.operators:
            operator.inputs, operator.outputs = keep(operator.inputs), keep(operator.outputs)
            operator.intermediates = keep(operator.intermediates) or None

        result = schema.ModelT()
        result.version, result.buffers = self._whole.version, buffers
        result.subgraphs = [graph]
        if any(_calls_a_subgraph(operator) for operator in graph.operators):
            result.subgraphs += self._other_subgraphs(buffers)
        result.operatorCodes = self._used_codes(result.subgraphs)
        editors = [GraphEditor(result, graph) for graph in result.subgraphs]
        if not keep_grus:
            expand_grus(result, editors, lambda editor, index: editor.graph.tensors[index].shape)
        for editor in editors:
            editor.finish()
        return serialize(result)

    def _other_subgraphs(self, buffers: list[Any]) -> list[Any]:
        """Copies of subgraphs 1 and up, so that control flow finds them under the same numbers."""
        others = [copy.copy(graph) for graph in self._whole.subgraphs[1:]]
        for graph, described in zip(others, self._model.subgraphs[1:], strict=True):
            pairs = zip(graph.tensors or [], described.tensors, strict=True)
            graph.tensors = [_with_buffer(tensor, known.raw, buffers) for tensor, known in pairs]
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


def _with_buffer(tensor: Any, data: NDArray | None, buffers: list[Any]) -> Any:
    tensor = copy.copy(tensor)
    tensor.buffer = 0 if data is None else len(buffers)
    if data is not None:
        buffers.append(schema.BufferT())
        buffers[-1].data = data
    return tensor
