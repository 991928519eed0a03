"""Lowers each of a plan's device partitions to a graph, and runs the passes over it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from tflgpu_core.graph._ir import Graph
from tflgpu_core.graph._printer import format_graph
from tflgpu_core.ops._op import Op
from tflgpu_core.ops._registry import definition_of
from tflgpu_core.passes._pipeline import PassReport, run_passes
from tflgpu_core.planning._partition import Segment
from tflgpu_core.planning._plan import Plan


@dataclass(frozen=True)
class Transformed:
    plan: Plan
    graphs: list[Graph]  # One per partition.
    passes: list[tuple[int, PassReport]]

    def describe(self) -> str:
        return "\n".join(
            f"# partition {number}\n{format_graph(graph)}" for number, graph in enumerate(self.graphs)
        )


def transform(plan: Plan, disabled_passes: Collection[str] = ()) -> Transformed:
    result = Transformed(plan, [], [])
    for number, segment in enumerate(segment for segment in plan.segments if segment.on_gpu):
        graph, reports = run_passes(_lower(plan, segment), disabled_passes)
        result.graphs.append(graph)
        result.passes.extend((number, report) for report in reports)
    return result


def _lower(plan: Plan, segment: Segment) -> Graph:
    scope = plan.scope.static_part()
    inputs = [
        # A constant that a CPU op computes stays a constant, so what arrives for it goes unread.
        scope.builder.input(plan.scope.shape(index), plan.scope.stored(index).dtype)
        if scope.is_static(index) and index not in plan.subgraph.inputs
        else scope.add_input(index, plan.scope.shape(index))
        for index in segment.inputs
    ]
    for operator in segment.operators:
        definition = definition_of(operator)
        assert definition is not None
        definition.lower(Op(operator, scope))
    return scope.variables.graph(inputs, [scope.stored(index) for index in segment.outputs])
