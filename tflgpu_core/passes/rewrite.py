"""Applies a local rewrite to every node of a graph and of its loops, in one forward sweep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tflgpu_core.graph.ir import Graph, Loop, Node, Value


class Context:
    """What a rewrite may ask about the graph as it stands."""

    def __init__(self, graph: Graph) -> None:
        self._producers: dict[Value, Node | Loop] = {}  # A loop is under its first output.
        self._readers = Counter(value for node in graph.nodes for value in set(node.inputs))
        self._readers.update(graph.outputs)
        self._last_readers = {value: node for node in graph.nodes for value in node.inputs}

    def producer(self, value: Value) -> Node | None:
        node = self._producers.get(value)
        return node if isinstance(node, Node) else None

    def has_one_reader(self, value: Value) -> bool:
        """Being an output of the graph counts as a reader."""
        return self._readers[value] == 1

    def count_readers(self, value: Value) -> int:
        return self._readers[value]

    def only_reader(self, value: Value) -> Node | None:
        """As it was before the sweep."""
        node = self._last_readers.get(value)
        return node if isinstance(node, Node) and self.has_one_reader(value) else None

    def _reread(self, old: tuple[Value, ...], new: tuple[Value, ...]) -> None:
        """Moves one reader from `old` to `new`, and drops the nodes that nothing reads any more."""
        self._readers.update(set(new))
        released = list(set(old))
        while released:
            value = released.pop()
            self._readers[value] -= 1
            if self._readers[value] == 0 and (dead := self.producer(value)):
                del self._producers[value]
                released += set(dead.inputs)


# Gives a node with the same output, or a value that stands for the output, or None to decline.
Rewrite = Callable[[Node, Context], Node | Value | None]


def apply_rewrite(graph: Graph, rewrite: Rewrite) -> tuple[Graph, int]:
    """Rewrites each node until the rewrite declines. Also gives the number of rewrites."""
    context = Context(graph)
    substitutes: dict[Value, Value] = {}
    count = 0
    for node in graph.nodes:
        if any(value in substitutes for value in node.inputs):
            # A substitute inherits its readers, so one that now appears twice was counted twice.
            context._readers.subtract(substitutes.get(value, value) for value in set(node.inputs))
            node = node.reading(substitutes)
            context._readers.update(set(node.inputs))
        if isinstance(node, Loop):
            body, rewrites = apply_rewrite(node.body, rewrite)
            loop = context._producers[node.outputs[0]] = replace(node, body=body)
            context._reread(node.inputs, loop.inputs)
            count += rewrites
            continue
        while isinstance(result := rewrite(node, context), Node):
            context._reread(node.inputs, result.inputs)
            node, count = result, count + 1
        if result is None:
            context._producers[node.output] = node
        else:
            substitutes[node.output] = result
            context._readers[result] += context._readers[node.output]
            context._reread(node.inputs, ())
            count += 1
    outputs = tuple(substitutes.get(value, value) for value in graph.outputs)
    return replace(graph, nodes=tuple(context._producers.values()), outputs=outputs), count
