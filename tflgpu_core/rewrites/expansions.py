"""Rewrites the custom ops that no stock interpreter registers in builtin ops, so that LiteRT can run them.

An expansion is the reference for the op's lowering, so the two share no arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tflgpu_core.errors import InterpreterError, InvalidModelError, UnsafeModelError
from tflgpu_core.rewrites import _mediapipe, gru
from tflgpu_core.tflite.editor import GraphEditor, Node
from tflgpu_core.tflite.model import ABSENT, Model, Operator
from tflgpu_kernels.primitives.formula import Shape


class _Expansion(NamedTuple):
    family: str  # Names it in a verdict's reference.
    write: Callable[[GraphEditor, Node, list[Shape]], None]  # Takes the shapes of the first two inputs.
    version: int | None = None  # The only one that it holds for.


_EXPANSIONS = {
    gru.GRU: _Expansion("gru", gru.unroll),
    "Landmarks2TransformMatrix": _Expansion("mediapipe", _mediapipe.landmarks_to_transform_matrix, 2),
    "TransformLandmarks": _Expansion("mediapipe", _mediapipe.transform_landmarks, 2),
    "TransformTensorBilinear": _Expansion("mediapipe", _mediapipe.transform_tensor_bilinear, 2),
}
EXPANDED_OPS = tuple(_EXPANSIONS)


def expand_custom_ops(entry: GraphEditor, shape_of: Callable[[int], Shape] | None = None) -> GraphEditor:
    """Rewrites the whole file. `shape_of` knows the shapes in `entry` where the file does not."""
    codes = entry.file.tables.operatorCodes
    for graph in entry.file.graphs:
        known = shape_of if graph is entry else None
        for node in graph.operators:
            code = codes[node.opcodeIndex]
            name = (code.customCode or b"").decode(errors="replace")
            if expansion := _expansion(name, code.version):
                shapes = [known(i) if known else graph[i].shape or () for i in node.inputs[:2] if i != ABSENT]
                try:
                    with graph.replacing(node):
                        expansion.write(graph, node, shapes)
                except UnsafeModelError:
                    raise
                except InvalidModelError as error:
                    raise InterpreterError(f"{name} has no form in builtin ops: {error}") from error
    return entry


def is_expanded(operator: Operator) -> bool:
    return operator.is_custom and _expansion(operator.name, operator.version) is not None


def expanded_families(model: Model) -> list[str]:
    operators = (operator for graph in model.subgraphs for operator in graph.operators)
    return sorted({_EXPANSIONS[operator.name].family for operator in filter(is_expanded, operators)})


def _expansion(name: str, version: int) -> _Expansion | None:
    expansion = _EXPANSIONS.get(name)
    return expansion if expansion and expansion.version in (None, version) else None
