"""Prints a graph, one node to a line with its formula beneath."""

from __future__ import annotations

from tflgpu_core.graph._ir import Graph, Value
from tflgpu_kernels._formula import Map, Shape, Step
from tflgpu_kernels._primitives import Fused


def format_graph(graph: Graph) -> str:
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        return names.setdefault(value, f"{'%' if value.data is None else '$'}{len(names)}")

    def typed(value: Value) -> str:
        return f"{name(value)}: {value.dtype}{list(value.shape)}"

    lines = [f"input {typed(value)}" for value in graph.inputs]
    for node in graph.nodes:
        primitive = node.primitive
        operands = [name(value) for value in node.inputs]
        head, formula = (
            (primitive.head, primitive.tail) if isinstance(primitive, Fused) else (primitive, primitive)
        )
        title = (
            "Map" if isinstance(head, Map) else f"{head}({', '.join(operands[: len(head.operand_sizes)])})"
        )
        lines.append(f"{typed(node.output)} = {title}  # ops {sorted(node.sources)}")
        if isinstance(formula, Map):
            lines += (
                f"    v{i} = {_step(step, formula.shape, operands)}" for i, step in enumerate(formula.steps)
            )
    lines += (f"output {typed(value)}" for value in graph.outputs)
    return "\n".join(lines) + "\n"


def _step(step: Step, shape: Shape, operands: list[str]) -> str:
    if step.view is not None:
        source = operands[step.slot] if step.op == "load" else step.op
        if step.view.is_contiguous(shape):
            return source
        box = f" within {list(step.view.box)}" if step.view.box else ""
        return f"{source}[offset {step.view.offset}, strides {list(step.view.strides)}{box}]"
    if step.op == "literal":
        return str(step.value)
    function = str(step.dtype) if step.op == "cast" else step.op
    return f"{function}({', '.join(f'v{arg}' for arg in step.args)})" if step.args else function
