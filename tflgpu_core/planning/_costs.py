"""Holds what a model would cost against the limits, before any of it is spent."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tflgpu_core.graph._builder import Builder
from tflgpu_core.graph._ir import Graph, Loop, Value
from tflgpu_core.ops._op import Scope
from tflgpu_core.passes._fold_constants import is_worth_folding
from tflgpu_core.tflite._model import ABSENT


def check_activations(scope: Scope) -> None:
    """The most that is alive at once, if the ops run in the file's order."""
    subgraph = scope.subgraph
    end = len(subgraph.operators)
    last = {index: op.index for op in subgraph.operators for index in (*op.inputs, *op.outputs)}
    last |= dict.fromkeys((*subgraph.inputs, *subgraph.outputs), end)
    changes = [0] * (end + 2)
    for index in last.keys() - {ABSENT}:
        if (tensor := subgraph.tensors[index]).raw is None:
            size, writer = tensor.bytes_as(scope.shape(index)), scope.writers.get(index)
            changes[writer.index if writer else 0] += size
            changes[(last[index] if writer else end) + 1] -= size
    peak = max(itertools.accumulate(changes))
    scope.model.limits.check("activation_bytes", peak, "the bytes of the tensors that are alive at once")


def pay_for_constants(builder: Builder, graphs: Iterable[Graph]) -> None:
    """For those that will be folded, and those that are read, even if many are one buffer of the file."""
    known: set[Value] = set()

    def visit(graph: Graph) -> None:
        for node in graph.nodes:
            for value in node.inputs:
                if value.data is not None and value not in known:
                    builder.pay(memory=value.data.nbytes)
                    known.add(value)
            if isinstance(node, Loop):
                visit(node.body)
            elif known.issuperset(node.inputs) and is_worth_folding(node):
                builder.pay_to_evaluate(node)
                known.add(node.output)

    for graph in graphs:
        visit(graph)
