"""All that an executable needs of a model, as plain data that can be cached. It refers to no plan."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from tflgpu_core.graph.ir import Graph
from tflgpu_core.planning.partition import Segment
from tflgpu_core.planning.plan import Coverage, Plan
from tflgpu_core.planning.transform import Transformed
from tflgpu_core.targets.base import Delegation
from tflgpu_core.targets.opencl.fallback import SubModel, cut_out
from tflgpu_core.tflite.model import Tensor
from tflgpu_core.tflite.resources import initialised_by
from tflgpu_kernels.primitives.formula import NDArray


@dataclass(frozen=True)
class Partition:
    """A segment on the device."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    checks: tuple[str, ...]
    variables: dict[str, tuple[NDArray, bool]]  # The initial value of each, and whether the old one is read.


@dataclass(frozen=True)
class Description:
    """Its tensors have their bound shapes, and no data."""

    subgraph: int
    inputs: tuple[Tensor, ...]
    input_names: dict[str, int]
    outputs: tuple[int, ...]
    bfloat16_outputs: dict[int, Tensor]  # By position.
    constant_outputs: dict[int, NDArray]
    segments: tuple[Partition | SubModel, ...]
    initial_values: dict[int, dict[str, NDArray]]  # Of variables, by the subgraph of their CALL_ONCE.
    coverage: Coverage
    delegation: Delegation


def describe(transformed: Transformed) -> Description:
    plan = transformed.plan
    subgraph, scope = plan.subgraph, plan.scope
    graphs, editable = iter(transformed.graphs), functools.cache(plan.edit)
    declared = {each.name: each.initial for each in scope.variables.declared.values()}
    refusals = (f"{op.op}: {reason}" for op in plan.ops for reason in op.reasons)
    outputs = [subgraph.tensors[index] for index in subgraph.outputs]
    return Description(
        subgraph.index,
        tuple(
            replace(_bare(subgraph.tensors[index]), shape=shape)
            for index, shape in zip(subgraph.inputs, plan.input_shapes, strict=True)
        ),
        plan.model.input_names(subgraph),
        subgraph.outputs,
        {position: _bare(tensor) for position, tensor in enumerate(outputs) if tensor.type == "BFLOAT16"},
        {i: scope.builder.static_data(scope.stored(i)) for i in subgraph.outputs if scope.is_static(i)},
        tuple(
            _partition(plan, segment, next(graphs)) if segment.on_gpu else cut_out(plan, segment, editable())
            for segment in plan.segments
        ),
        {
            callee: {name: declared[name] for name in names if name in declared}
            for callee, names in initialised_by(plan.model, subgraph.operators).items()
        },
        plan.coverage,
        Delegation(all(op.on_gpu for op in plan.ops), tuple(dict.fromkeys(refusals))),
    )


def _partition(plan: Plan, segment: Segment, graph: Graph) -> Partition:
    inputs, outputs = (
        tuple(replace(_bare(plan.subgraph.tensors[i]), shape=plan.scope.shape(i)) for i in indices)
        for indices in (segment.inputs, segment.outputs)
    )
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    pairs = zip(graph.variables[::-1], graph.inputs[::-1], strict=False)
    variables = {each.name: (each.initial, old in read) for each, old in pairs}
    return Partition(inputs, outputs, graph.checks, variables)


def _bare(tensor: Tensor) -> Tensor:
    return replace(tensor, raw=None, quantization=None, details=None, sparsity=None)
