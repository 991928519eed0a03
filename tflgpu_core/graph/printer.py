"""Prints a graph, one node to a line with its formula beneath."""

from __future__ import annotations

from collections.abc import Iterator

from tflgpu_core.graph.ir import Graph, Loop, Node, Value
from tflgpu_kernels.primitives.formula import Map, Shape, Step
from tflgpu_kernels.primitives.kinds import Attention, Fused, Head, RowMap, inner_formulas


def format_graph(graph: Graph) -> str:
    printer = _Printer()
    lines = [f"variable {variable.name!r}" for variable in graph.variables]
    lines += (f"check {message!r}" for message in graph.checks)
    return "\n".join([*lines, *printer.graph(graph)]) + "\n"


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}

    def graph(self, graph: Graph) -> Iterator[str]:
        yield from (f"input {self._typed(value)}" for value in graph.inputs)
        for node in graph.nodes:
            yield from self._loop(node) if isinstance(node, Loop) else self._node(node)
        yield from (f"output {self._typed(value)}" for value in graph.outputs)

    def _name(self, value: Value) -> str:
        return self._names.setdefault(value, f"{'%' if value.data is None else '$'}{len(self._names)}")

    def _typed(self, value: Value) -> str:
        return f"{self._name(value)}: {value.dtype}{list(value.shape)}"

    def _loop(self, loop: Loop) -> Iterator[str]:
        operands = ", ".join(map(self._name, (*loop.initial, *loop.sequences)))
        results = ", ".join(map(self._typed, loop.outputs))
        yield f"{results} = Loop(steps={loop.steps})({operands})  # ops {sorted(loop.sources)}"
        yield from (f"    {line}" for line in self.graph(loop.body))

    def _node(self, node: Node) -> Iterator[str]:
        primitive = node.primitive
        operands = [self._name(value) for value in node.inputs]
        head, formula = (
            (primitive.head, primitive.tail) if isinstance(primitive, Fused) else (primitive, primitive)
        )
        title = (
            "Map"
            if isinstance(head, Map)
            else f"{_head(head)}({', '.join(operands[: len(head.operand_sizes)])})"
        )
        yield f"{self._typed(node.output)} = {title}  # ops {sorted(node.sources)}"
        for prefix, part in (*zip("uw", inner_formulas(head), strict=False), ("v", formula)):
            if isinstance(part, Map):
                for i, step in enumerate(part.steps):
                    yield f"    {prefix}{i} = {_step(step, part.shape, operands, prefix)}"


def _head(head: Head) -> str:
    if isinstance(head, Attention):
        views = ", ".join(f"[offset {view.offset}, strides {list(view.strides)}]" for view in head.views)
        sizes = f"rows={head.rows}, keys={head.keys}, depth={head.depth}, width={head.width}"
        return f"Attention({sizes}, scale={head.scale:g}, views={views})"
    return "RowMap" if isinstance(head, RowMap) else str(head)


def _step(step: Step, shape: Shape, operands: list[str], prefix: str) -> str:
    if step.view is not None:
        source = operands[step.slot] if step.op == "load" else step.op
        if step.view.is_contiguous(shape):
            return source
        box = f" within {list(step.view.box)}" if step.view.box else ""
        return f"{source}[offset {step.view.offset}, strides {list(step.view.strides)}{box}]"
    if step.op == "literal":
        return str(step.value)
    if step.op == "lookup":
        return f"{operands[step.slot]}[{prefix}{step.args[0]}]"
    function = str(step.dtype) if step.op == "cast" else step.op
    return f"{function}({', '.join(f'{prefix}{arg}' for arg in step.args)})" if step.args else function
