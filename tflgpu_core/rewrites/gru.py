"""Rewrites the custom GRU op, which no stock interpreter registers, in builtin ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.tflite.editor import GraphEditor, Node
from tflgpu_core.tflite.model import ABSENT
from tflgpu_kernels.primitives.formula import Shape

GRU = "UNIDIRECTIONAL_SEQUENCE_GRU"
_OPS_PER_STEP = 11


def unroll(graph: GraphEditor, gru: Node, shapes: list[Shape]) -> None:
    """[r, u] = σ(Wg·[x, h] + bg), c = tanh(Wc·[x, r∘h] + bc), h' = c + u∘(h − c)"""
    if (len(gru.inputs), len(gru.outputs), *map(len, shapes)) != (6, 2, 3, 2) or not shapes[0][0]:
        raise InvalidModelError("it needs 6 inputs, 2 outputs, a sequence of rank 3 and a state of rank 2")
    sequence, state, *parameters = (None if index == ABSENT else graph[index] for index in gru.inputs)
    (steps, batch, features), (_, cells) = shapes
    graph.file.budget.spend("ops", _OPS_PER_STEP * steps, "the builtin ops that stand for its GRUs")
    axis = graph.constant(1)

    def apply(name: str, *inputs: object, width: int = cells, **options: Any) -> Any:
        return graph.op(name, *inputs, shape=(batch, width), dtype="float32", **options)

    def dense(x: object, h: object, weights: Sequence[object], width: int) -> Any:
        joined = apply("CONCATENATION", x, h, width=features + cells, axis=1)
        return apply("FULLY_CONNECTED", joined, *weights, width=width)

    states = []
    for x in apply("UNPACK", sequence, width=features, outputs=steps, num=steps):
        gates = apply("LOGISTIC", dense(x, state, parameters[:2], 2 * cells), width=2 * cells)
        reset, update = apply("SPLIT", axis, gates, outputs=2, num_splits=2)
        candidate = apply("TANH", dense(x, apply("MUL", reset, state), parameters[2:], cells))
        state = apply("ADD", candidate, apply("MUL", update, apply("SUB", state, candidate)))
        states.append(state)
    graph.op("PACK", *states, into=graph[gru.outputs[0]], values_count=steps)
    graph.op("MAXIMUM", state, state, into=graph[gru.outputs[1]])
