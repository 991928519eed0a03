"""Lowers each of a plan's device partitions to a graph, and runs the passes over it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from tflgpu_core.graph.expr import Array
from tflgpu_core.graph.ir import Graph
from tflgpu_core.graph.printer import format_graph
from tflgpu_core.ops.op import Op, Scope
from tflgpu_core.ops.registry import definition_of
from tflgpu_core.passes.pipeline import PassReport, run_passes
from tflgpu_core.planning._costs import pay_for_constants
from tflgpu_core.planning.partition import Segment
from tflgpu_core.planning.plan import Plan


@dataclass(frozen=True)
class Transformed:
    plan: Plan
    graphs: list[Graph]  # One per partition.
    passes: list[tuple[int, PassReport]]
    scopes: list[Scope] = field(default_factory=list)  # For each partition, its tensors before the passes.

    def describe(self) -> str:
        return "\n".join(
            f"# partition {number}\n{format_graph(graph)}" for number, graph in enumerate(self.graphs)
        )


def transform(plan: Plan, disabled_passes: Collection[str] = ()) -> Transformed:
    result = Transformed(plan, [], [])
    builder = plan.scope.builder
    builder.budget.renew()  # A plan may be transformed any number of times.
    lowered = []
    for scope, graph in (_lower(plan, segment) for segment in plan.segments if segment.on_gpu):
        result.scopes.append(scope)
        lowered.append(graph)
    pay_for_constants(builder, lowered)
    for number, unoptimised in enumerate(lowered):
        graph, reports = run_passes(unoptimised, disabled_passes)
        result.graphs.append(graph)
        result.passes.extend((number, report) for report in reports)
    return result


def _lower(plan: Plan, segment: Segment) -> tuple[Scope, Graph]:
    scope = plan.scope
    whole = len(plan.segments) == 1 and all(op.on_gpu for op in plan.ops)
    checks_run = all(plan.ops[check.source].partition is not None for check in scope.checks)
    if whole and checks_run and not scope.variables.declared:
        # Nothing cuts the graph that planning built on trial, so that is the one.
        return scope, _graph(scope, [scope.stored(index) for index in segment.inputs], segment)
    scope = scope.static_part()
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
    return scope, _graph(scope, inputs, segment)


def _graph(scope: Scope, inputs: Sequence[Array], segment: Segment) -> Graph:
    outputs = [scope.stored(index) for index in segment.outputs]
    if scope.checks:
        scope.builder.source = scope.checks[-1].source
        outputs.append(scope.builder.concat([check.failed.reshape(1) for check in scope.checks], 0))
    messages = tuple(f"{scope.subgraph.operators[check.source]}: {check.cause}" for check in scope.checks)
    return replace(scope.variables.graph(inputs, outputs), checks=messages)
