"""Signatures that read and write a file's resource variables, which an interpreter otherwise hides."""

from __future__ import annotations

import copy
from collections.abc import Mapping

from tflgpu_core.limits import NO_LIMITS
from tflgpu_core.tflite.editor import GraphEditor, ModelEditor, TensorRef
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.tflite.resources import variable_name


def with_accessors(content: bytes, types: Mapping[str, str]) -> bytes:
    """Adds `read NAME` and `write NAME` for each of these variables."""
    model = read_model(content, NO_LIMITS)
    file = ModelEditor(model)
    ops = [
        (op, file.graphs[graph.index].originals[op.index])
        for graph in model.subgraphs
        for op in graph.operators
    ]
    handles = {variable_name(op): node for op, node in ops if op.name == "VAR_HANDLE"}

    def start(name: str) -> tuple[GraphEditor, TensorRef]:
        """The initialisers come first, or a later run would undo a write."""
        graph, node = GraphEditor(file), copy.copy(handles[name])
        for initialiser in (node for op, node in ops if op.name == "CALL_ONCE"):
            graph.place(copy.copy(initialiser))
        handle = graph.tensor((), "resource")
        node.outputs = [handle.index]
        graph.place(node)
        return graph, handle

    for name, kind in types.items():
        graph, handle = start(name)
        graph.finish(graph.op("READ_VARIABLE", handle, dtype=kind), signature=f"read {name}")
        graph, handle = start(name)
        graph.op("ASSIGN_VARIABLE", handle, graph.input((), kind), outputs=0)
        graph.finish(signature=f"write {name}")
    return file.save()
