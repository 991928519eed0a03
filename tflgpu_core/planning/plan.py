"""The plan: where each op runs, and why."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from operator import index as as_index
from typing import Any

from tflgpu_core.errors import UsageError
from tflgpu_core.ops.classic.table import BUILD_FAILURE
from tflgpu_core.ops.custom import load_installed
from tflgpu_core.ops.op import Scope
from tflgpu_core.options import InputShapes, PlanOptions, check_choice
from tflgpu_core.planning._costs import check_activations
from tflgpu_core.planning.analysis import analyse, analyse_tangled
from tflgpu_core.planning.choices import check_options
from tflgpu_core.planning.partition import Segment
from tflgpu_core.planning.placement import place
from tflgpu_core.tflite.callees import check_calls, reachable
from tflgpu_core.tflite.checks import check_size, data_flow_fault, refuse_external_data
from tflgpu_core.tflite.dataflow import holds_state
from tflgpu_core.tflite.editor import GraphEditor, ModelEditor
from tflgpu_core.tflite.model import Model, Operator, Subgraph
from tflgpu_kernels.primitives.formula import Shape


@dataclass(frozen=True)
class Coverage:
    """Counts of the file's own ops. One is on the GPU if kernels compute it or it was folded away."""

    total_ops: int
    gpu_ops: int
    partitions: int

    @classmethod
    def of(cls, ops: Sequence[OpPlacement]) -> Coverage:
        partitions = {op.partition for op in ops} - {None}
        return cls(len(ops), sum(op.on_gpu for op in ops), len(partitions))

    def __str__(self) -> str:
        on_cpu = self.total_ops - self.gpu_ops
        partitions = f"{self.partitions} partition{'s' * (self.partitions != 1)}"
        text = f"{self.gpu_ops} of {self.total_ops} ops run on the GPU, in {partitions}"
        return text + f"; {on_cpu} run{'s' * (on_cpu == 1)} on the CPU" * bool(on_cpu)


@dataclass(frozen=True)
class OpPlacement:
    index: int
    op: str
    version: int
    is_custom: bool
    on_gpu: bool
    reasons: tuple[str, ...]
    hazards: tuple[str, ...]
    partition: int | None  # None for an op on the CPU, or one that was folded away.


@dataclass(frozen=True)
class Plan:
    model: Model
    subgraph: Subgraph
    options: PlanOptions
    input_shapes: list[Shape]
    scope: Scope  # Knows the shapes and the constants.
    ops: list[OpPlacement]
    segments: list[Segment]

    @property
    def coverage(self) -> Coverage:
        return Coverage.of(self.ops)

    @property
    def device_ops(self) -> list[Operator]:
        return [self.subgraph.operators[placement.index] for placement in self.ops if placement.on_gpu]

    @property
    def has_own_shapes(self) -> bool:
        """Whether its inputs have the shapes that the file declares."""
        return self.input_shapes == [self.subgraph.tensors[index].shape for index in self.subgraph.inputs]

    @property
    def is_stateful(self) -> bool:
        return holds_state(self.model, self.subgraph, self.subgraph.operators)

    def keeps_fp32(self, operator: Operator) -> bool:
        return operator.name in self.options.keep_fp32 or operator.index in self.options.keep_fp32

    def edit(self) -> GraphEditor:
        """An editable copy of the subgraph, with its input shapes bound."""
        return bound_together([self]).graphs[self.subgraph.index]

    def summary(self) -> str:
        """How many ops run where."""
        text = str(self.coverage)
        if failing := sum(any(why.startswith(BUILD_FAILURE) for why in op.reasons) for op in self.ops):
            text += f". The stock delegate would accept {failing} of those and then fail while building"
        return text

    def describe(self) -> dict[str, Any]:
        segments = [
            {
                "runs_on": "gpu" if segment.on_gpu else "cpu",
                "ops": [op.index for op in segment.operators],
                "inputs": list(segment.inputs),
                "outputs": list(segment.outputs),
            }
            for segment in self.segments
        ]
        folded = [op.index for op in self.ops if op.on_gpu and op.partition is None]
        return {
            **asdict(self.coverage),
            "input_shapes": self.input_shapes,
            "segments": segments,
            "folded_ops": folded,
        }


def make_plan(model: Model, options: PlanOptions | None = None) -> Plan:
    """Decides where each op runs."""
    options = options or PlanOptions()
    subgraph = model.entry(options.signature)
    load_installed({op.name for graph in model.subgraphs for op in graph.operators if op.is_custom})
    options = check_options(options, model, subgraph)
    shapes = _bind_shapes(model, subgraph, options.input_shapes)
    check_calls(model, subgraph)
    refuse_external_data([subgraph, *reachable(model, subgraph.operators)])
    if fault := data_flow_fault(subgraph):
        analysis = analyse_tangled(model, subgraph, shapes, fault)
        segments = [Segment(False, subgraph.operators, subgraph.inputs, subgraph.outputs)]
    else:
        analysis = analyse(model, subgraph, shapes, options)
        check_activations(analysis.scope)
        segments = place(analysis.scope, analysis.reasons, options)
    on_device = [segment for segment in segments if segment.on_gpu]
    numbers = {op.index: number for number, segment in enumerate(on_device) for op in segment.operators}
    placements = [
        OpPlacement(
            op.index, op.name, op.version, op.is_custom, not why, tuple(why), hazards, numbers.get(op.index)
        )
        for op, why, hazards in zip(subgraph.operators, analysis.reasons, analysis.hazards, strict=True)
    ]
    bound = [shapes[index] for index in subgraph.inputs]
    return Plan(model, subgraph, options, bound, analysis.scope, placements, segments)


def bound_together(plans: Sequence[Plan]) -> ModelEditor:
    """An editable copy of the plans' model, with the input shapes of each bound."""
    file = ModelEditor(plans[0].model)
    for plan in plans:
        for index, shape in zip(plan.subgraph.inputs, plan.input_shapes, strict=True):
            file.graphs[plan.subgraph.index].table.tensors[index].shape = list(shape)
    return file


def options_for_signature(plan: Plan, signature: str) -> PlanOptions:
    """The plan's own, less the shapes and the node indices that mean nothing in another subgraph."""
    options = replace(plan.options, signature=signature)
    if plan.model.entry(signature) is plan.subgraph:
        return options
    on_cpu, in_fp32 = (
        [op for op in kept if isinstance(op, str)] for kept in (options.keep_on_cpu, options.keep_fp32)
    )
    return replace(options, input_shapes=None, keep_on_cpu=on_cpu, keep_fp32=in_fp32)


def _bind_shapes(model: Model, subgraph: Subgraph, given: InputShapes | None) -> dict[int, Shape]:
    shapes = {index: subgraph.tensors[index].shape for index in subgraph.inputs}
    if not given:
        return shapes
    if isinstance(given, Mapping):
        names = model.input_names(subgraph)
        for name in given:
            check_choice("input", name, names)
        pairs = [(names[name], shape) for name, shape in given.items()]
    elif len(given) == len(subgraph.inputs):
        pairs = list(zip(subgraph.inputs, given, strict=True))
    else:
        raise UsageError(f"input_shapes has {len(given)} shapes for {len(subgraph.inputs)} inputs")
    for index, shape in pairs:
        tensor = subgraph.tensors[index]
        try:
            shapes[index] = tuple(map(as_index, shape))
        except TypeError:
            raise UsageError(f"the shape of {tensor} must be a list of integers, not {shape!r}") from None
        if min(shapes[index], default=0) < 0 or (tensor.shape and len(shape) != len(tensor.shape)):
            raise UsageError(
                f"the shape of {tensor} needs {len(tensor.shape)} sizes, none negative, not {list(shape)}"
            )
        check_size(tensor, shapes[index], model.limits)
    return shapes
