"""Finds the values that need no buffer of their own: inside a chain, in a concat, or updated in place."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple

from tflgpu_core.graph.ir import Graph, Loop, Node, Value
from tflgpu_kernels.primitives.formula import Shape, View, row_major_strides
from tflgpu_kernels.primitives.kinds import MAX_OPERANDS, Concat, Depthwise, Fused, Scatter
from tflgpu_kernels.schedules.chain import Chain, feeds_by_line, follows_by_line
from tflgpu_kernels.schedules.kernel import DeviceTraits


class Placement(NamedTuple):
    """A node stores its result inside a larger value, through a view over its own shape."""

    whole: Value
    view: View


class Links(NamedTuple):
    chain: Chain
    nodes: list[Node]


def _read_once(graph: Graph) -> set[Value]:
    reads = Counter(itertools.chain(graph.outputs, *(node.inputs for node in graph.nodes)))
    return {value for value, count in reads.items() if count == 1}


def dissolve_concats(graph: Graph) -> tuple[list[Node | Loop], dict[Value, Placement]]:
    """Drops each concat whose parts can mostly be stored in place. Each other part gets a copy."""
    private = _read_once(graph)
    shapes: dict[Value, Shape] = {}  # Of the results that may be stored anywhere.
    nodes: list[Node | Loop] = []
    placements: dict[Value, Placement] = {}
    for node in graph.nodes:
        if isinstance(node, Node) and isinstance(concat := node.primitive, Concat):
            starts = itertools.accumulate(concat.widths, initial=0)
            parts = list(zip(node.inputs, starts, concat.widths, strict=False))
            views = {
                part: _within(concat, start, width, shapes[part])
                for part, start, width in parts
                if part in shapes
            }
            if 2 * sum(part.size for part, view in views.items() if view) >= node.output.size:
                for part, start, width in parts:
                    if (view := views.get(part)) is None:
                        nodes.append(Node.copy_of(part, (concat.rows, width), node.sources))
                        part, view = nodes[-1].outputs[0], View(start, (concat.shape[1], 1))
                    placements[part] = Placement(node.output, view)
                continue
        nodes.append(node)
        if isinstance(node, Node) and node.output in private:
            shapes[node.output] = node.primitive.shape
    return nodes, placements


def _within(concat: Concat, start: int, width: int, shape: Shape) -> View | None:
    """None if the rows of the concat cut through an axis of the shape."""
    strides = row_major_strides(shape)
    if not shape or (concat.rows > 1 and width not in strides[:-1]):
        return None
    pitch = concat.shape[1]
    return View(
        start, (*(stride if stride < width else stride // width * pitch for stride in strides[:-1]), 1)
    )


def updated_in_place(graph: Graph, nodes: list[Node | Loop]) -> set[Value]:
    """The results of scatters whose operand nothing needs afterwards, so that they can overwrite it."""
    last_reader = {value: node for node in nodes for value in node.inputs}
    following = {
        base: node.output
        for node in nodes
        if isinstance(node, Node) and isinstance(node.primitive, Scatter)
        for base in node.inputs[:1]
        if last_reader[base] is node and base.data is None and base not in (*graph.outputs, *node.inputs[1:])
    }
    results = set(following.values())
    # A variable's place may hold nothing but its own values.
    for old, new, _ in zip(graph.inputs[::-1], graph.outputs[::-1], graph.variables, strict=False):
        last = old
        while last in following:
            last = following[last]
        if last is not new and old in following:
            results.remove(following[old])
    return results


def find_chains(graph: Graph, nodes: list[Node | Loop], traits: DeviceTraits) -> list[Node | Loop | Links]:
    private = _read_once(graph)

    def linked(first: Node, second: Node) -> bool:
        """Whether the first one's result serves only as the image of the second."""
        tail = second.primitive.tail.steps if isinstance(second.primitive, Fused) else ()
        return (
            first.output in private
            and second.inputs[0] is first.output
            and not any(step.reads_operand and not step.slot for step in tail)
        )

    grouped: list[Node | Loop | Links] = []
    pending = nodes[::-1]
    while pending:
        node = pending.pop()
        if not (isinstance(node, Node) and isinstance(op := node.head, Depthwise)):
            grouped.append(node)
            continue
        links, before, after = [node], grouped[-1] if grouped else None, pending[-1] if pending else None
        if isinstance(before, Node) and linked(before, node) and feeds_by_line(before.head, op, traits):
            links.insert(0, before)
        if isinstance(after, Node) and follows_by_line(op, after.head, traits) and linked(node, after):
            links.append(after)
        fed = links[0] is not node
        # Each stage may add a result and a row of zeros to its operands.
        if len(links) == 1 or sum(len(link.inputs) + 2 for link in links) > MAX_OPERANDS:
            grouped.append(node)
            continue
        del grouped[len(grouped) - fed :], pending[len(pending) - (links[-1] is not node) :]
        grouped.append(Links(Chain(op, fed, traits), links))
    return grouped
