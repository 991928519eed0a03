"""Legal IR, as an executable check. A graph that passes makes no kernel leave its buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tflgpu_core.errors import TflgpuError
from tflgpu_core.graph.ir import Graph, Loop, Node, Value, row_pitch
from tflgpu_kernels.primitives.formula import TABLE_SIZE, Map, Shape, View
from tflgpu_kernels.primitives.kinds import (
    MAX_OPERANDS,
    Attention,
    Conv,
    Depthwise,
    Fused,
    Pool,
    Primitive,
    Resample,
    inner_formulas,
)

# Kernels address with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1
_EXACT_IN_FLOAT = 2**24


def address_range(primitive: Primitive) -> float:
    """How far apart the addresses lie that a kernel works out, those that it then masks included."""
    if isinstance(primitive, Resample):  # It clamps positions as floats.
        return math.inf if max(primitive.image[1:3]) > _EXACT_IN_FLOAT else 0
    if not isinstance(primitive, Conv | Depthwise | Pool):
        return 0
    window, (batch, *extents, channels) = primitive.window, primitive.image
    axes = zip(
        extents, window.before, window.output, window.stride, window.size, window.dilation, strict=True
    )
    height, width = (
        max(extent + abs(before), outputs * stride + size * dilation)
        for extent, before, outputs, stride, size, dilation in axes
    )
    return int((((batch - 1) * extents[0] + height) * extents[1] + width) * channels)


def check_graph(graph: Graph, after: str, outside: Iterable[Value] = ()) -> None:
    """`after` names the step that made the graph, for the error. A loop body also reads `outside`."""

    def fail(fault: str) -> TflgpuError:
        return TflgpuError(f"internal error: after {after}, {fault}")

    defined = {*graph.inputs, *outside}
    for node in graph.nodes:
        if any(value.data is None and value not in defined for value in node.inputs):
            fault: str | None = "reads a value before it is computed"
        elif any(value in defined or value.data is not None for value in node.outputs):
            fault = "assigns a value twice"
        elif isinstance(node, Loop):
            check_graph(node.body, after, node.inputs)
            fault = _loop_fault(node)
        else:
            fault = _node_fault(node)
        if fault:
            raise fail(f"the {node.kind} node of ops {sorted(node.sources)} {fault}")
        defined.update(node.outputs)
    if any(value.data is None and value not in defined for value in graph.outputs):
        raise fail("an output is never computed")


def _loop_fault(loop: Loop) -> str | None:
    body, count, steps = loop.body, len(loop.initial), loop.steps or 0
    for carried in zip(loop.initial, body.inputs[:count], body.outputs[:count], loop.finals, strict=True):
        if len({(value.size, value.dtype) for value in carried}) > 1:
            return "changes the size or type of a carried value"
    rows = zip((*body.inputs[count:], *body.outputs[count:]), (*loop.sequences, *loop.stacks), strict=True)
    if any(whole.size < steps * row_pitch(row.size) or whole.dtype != row.dtype for row, whole in rows):
        return "has a sequence or a stack that lacks a row for each step"
    return None


def _node_fault(node: Node) -> str | None:
    primitive = node.primitive
    if math.prod(primitive.shape) != node.output.size:
        return "does not fill its result"
    if max(value.size for value in (node.output, *node.inputs)) > MAX_ELEMENTS:
        return "is too large to address"
    if len(node.inputs) > MAX_OPERANDS:
        return "has too many operands"
    if isinstance(primitive, Map):
        return _result_fault(primitive, node)
    head = primitive.head if isinstance(primitive, Fused) else primitive
    if head.operand_sizes != tuple(value.size for value in node.inputs[: len(head.operand_sizes)]):
        return "has operands of the wrong size"
    if isinstance(head, Attention) and any(map(_leaves, head.views, head.spaces, node.inputs)):
        return "reads outside an operand"
    for inner in inner_formulas(head):
        if fault := _formula_fault(inner, node):
            return fault
    if not isinstance(primitive, Fused):
        return None
    if math.prod(head.shape) != node.output.size or head.shape[-1] != primitive.tail.shape[-1]:
        return "has an epilogue of another shape"
    return _result_fault(primitive.tail, node)


def _leaves(view: View, shape: Shape, operand: Value) -> bool:
    span = view.span(shape)
    return span is not None and (span[0] < 0 or span[1] >= operand.size)


def _result_fault(formula: Map, node: Node) -> str | None:
    if formula.dtype != node.output.dtype:
        return "computes another type than it stores"
    return _formula_fault(formula, node)


def _formula_fault(formula: Map, node: Node) -> str | None:
    for position, step in enumerate(formula.steps):
        if any(arg >= position for arg in step.args):
            return "uses a step before it is computed"
        if step.op == "lookup" and node.inputs[step.slot].size != TABLE_SIZE:
            return "looks up a table of the wrong size"
        if step.op == "load" and step.view is not None:
            operand = node.inputs[step.slot]
            if operand.dtype != step.dtype:
                return "reads an operand as another type"
            if _leaves(step.view, formula.shape, operand):
                return "reads outside an operand"
    return None
