"""Rewrites the custom GRU op, which no stock interpreter registers, in builtin ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core._errors import InterpreterError
from tflgpu_core.tflite._editor import GraphEditor
from tflgpu_core.tflite._model import ABSENT

GRU = "UNIDIRECTIONAL_SEQUENCE_GRU"
_OPS_PER_STEP = 11


def expand_grus(
    model: Any, editors: Sequence[GraphEditor], shape_of: Callable[[GraphEditor, int], Any]
) -> None:
    """`editors` has one for each subgraph of the `schema.ModelT`; `shape_of` gives a tensor's shape."""
    numbers = [
        number for number, code in enumerate(model.operatorCodes or []) if code.customCode == GRU.encode()
    ]
    for editor in editors:
        for index, operator in enumerate(editor.originals):
            if operator.opcodeIndex in numbers:
                shapes = [list(shape_of(editor, int(i))) for i in operator.inputs[:2] if i != ABSENT]
                editor.replace(index, _unroll(editor, operator, shapes))
    for number in numbers:  # An interpreter refuses a file that so much as lists an op it lacks.
        model.operatorCodes[number] = schema.OperatorCodeT()


def _unroll(editor: GraphEditor, gru: Any, shapes: list[list[int]]) -> list[Any]:
    """[r, u] = σ(Wg·[x, h] + bg), c = tanh(Wc·[x, r∘h] + bc), h' = c + u∘(h − c)"""
    if (len(gru.inputs), len(gru.outputs), *map(len, shapes)) != (6, 2, 3, 2) or not shapes[0][0]:
        raise InterpreterError(f"{GRU} needs 6 inputs, 2 outputs, a sequence of rank 3 and a state of rank 2")
    sequence, state, *parameters = map(int, gru.inputs)
    (steps, batch, features), (_, cells) = shapes
    editor.budget.spend("ops", _OPS_PER_STEP * steps, "the builtin ops that stand for its GRUs")
    slices = [editor.add_float((batch, features)) for _ in range(steps)]
    operators = [editor.make_op("UNPACK", [sequence], slices, schema.UnpackOptionsT(num=steps))]
    axis = editor.add_constant(np.array(1, np.int32))

    def apply(name: str, *inputs: int, width: int = cells, options: Any = None) -> int:
        result = editor.add_float((batch, width))
        operators.append(editor.make_op(name, inputs, [result], options))
        return result

    def dense(x: int, h: int, weights: Sequence[int], width: int) -> int:
        joined = apply("CONCATENATION", x, h, width=features + cells, options=schema.ConcatenationOptionsT(1))
        return apply(
            "FULLY_CONNECTED", joined, *weights, width=width, options=schema.FullyConnectedOptionsT()
        )

    def binary(name: str, left: int, right: int) -> int:
        return apply(name, left, right, options=getattr(schema, f"{name.title()}OptionsT")())

    states = []
    for x in slices:
        gates = apply("LOGISTIC", dense(x, state, parameters[:2], 2 * cells), width=2 * cells)
        reset, update = editor.add_float((batch, cells)), editor.add_float((batch, cells))
        operators.append(editor.make_op("SPLIT", [axis, gates], [reset, update], schema.SplitOptionsT(2)))
        candidate = apply("TANH", dense(x, binary("MUL", reset, state), parameters[2:], cells))
        state = binary("ADD", candidate, binary("MUL", update, binary("SUB", state, candidate)))
        states.append(state)
    return [
        *operators,
        editor.make_op("PACK", states, [int(gru.outputs[0])], schema.PackOptionsT(valuesCount=steps)),
        editor.make_op("MAXIMUM", [state, state], [int(gru.outputs[1])]),
    ]
