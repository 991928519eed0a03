"""The CPU's values of every tensor: at each step, and inside loops and branches at some iterations."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import Steps, ordinary
from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.constants import constant_data
from tflgpu_core.tflite.dataflow import holds_state, is_array, is_basic_lstm, static_tensors, tensors_of
from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.model import Operator, Subgraph
from tflgpu_core.validation.reference import Reference, edit_for_reference
from tflgpu_kernels.primitives.formula import NDArray

CALLERS = ("WHILE", "IF", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE")
# Loops are sampled at these iterations and at the last, and followed no further than the limit.
_ITERATIONS, _MOST_ITERATIONS = (0, 1, 7), 256


@dataclass(frozen=True)
class Sample:
    step: int
    iteration: int | None
    values: dict[int, NDArray]  # By tensor index. Weights, state and resources are left out.


@dataclass(frozen=True, eq=False)
class Frame:
    """One subgraph, as one op of the plan's subgraph reaches it; with no `caller`, the plan's own."""

    subgraph: Subgraph
    caller: Operator | None
    samples: list[Sample] = field(default_factory=list)


@dataclass(frozen=True)
class Trace:
    plan: Plan
    kernel_set: str
    frames: list[Frame]  # The first is the plan's subgraph, with one sample per step.
    other_kernel_sets: Sequence[str]  # These can run the model too.
    larger_step: int  # That of a larger draw, whose noise must excuse nothing at the other steps.


def trace_cpu(plan: Plan, steps: Steps, kernel_set: str, references: Sequence[Reference] = ()) -> Trace:
    """Enters the subgraphs that the device's ops call, unless they hold state."""
    tracer = _Tracer(plan, kernel_set)
    for step, inputs in enumerate(steps):
        tracer.record(plan.subgraph, None, Sample(step, None, tracer.run(plan.subgraph, inputs)))
    others = [reference.kernel_set for reference in references if reference.kernel_set != kernel_set]
    return Trace(plan, kernel_set, list(tracer.frames.values()), others, len(ordinary(steps)))


class _Tracer:
    def __init__(self, plan: Plan, kernel_set: str) -> None:
        self._plan, self._kernel_set = plan, kernel_set
        graph = edit_for_reference(plan)
        _protect_inputs(graph, plan.subgraph)
        self._graphs = graph.file.graphs
        self._runners: dict[Subgraph, tuple[CpuRunner, list[int]]] = {}
        self.frames: dict[tuple[Subgraph, Operator | None], Frame] = {}

    def run(self, subgraph: Subgraph, inputs: Sequence[NDArray]) -> dict[int, NDArray]:
        if subgraph not in self._runners:
            written = {index for operator in subgraph.operators for index in operator.outputs}
            passed_on = {index for op in subgraph.operators if op.name in CALLERS for index in op.inputs}
            wanted = (written - static_tensors(subgraph)) | (written & {*passed_on, *subgraph.outputs})
            indices = sorted(index for index in wanted if is_array(subgraph.tensors[index]))
            content = self._graphs[subgraph.index].standalone(indices)
            self._runners[subgraph] = CpuRunner(content, self._kernel_set, 1), indices
        runner, indices = self._runners[subgraph]
        values = dict(zip((*subgraph.inputs, *indices), (*inputs, *runner.run(inputs)), strict=True))
        for operator in subgraph.operators:
            if operator.name == "MaxPoolingWithArgmax2D" and operator.outputs[-1] in values:
                values[operator.outputs[-1]] = _as_mediapipe_counts(operator, values[operator.outputs[-1]])
        return values

    def record(self, subgraph: Subgraph, caller: Operator | None, sample: Sample) -> None:
        self.frames.setdefault((subgraph, caller), Frame(subgraph, caller)).samples.append(sample)
        for operator in subgraph.operators if caller else self._plan.device_ops:
            if (
                operator.name in CALLERS
                and all(map(is_array, tensors_of(subgraph, operator)))
                and not holds_state(self._plan.model, subgraph, [operator])
            ):
                with contextlib.suppress(InterpreterError):  # The op is then judged only as a whole.
                    arguments = _pick(subgraph, sample.values, operator.inputs)
                    for callee, iteration, values in self._calls(operator, arguments):
                        count = sample.iteration if iteration is None else iteration
                        self.record(callee, caller or operator, Sample(sample.step, count, values))

    def _calls(
        self, operator: Operator, arguments: list[NDArray]
    ) -> Iterator[tuple[Subgraph, int | None, dict[int, NDArray]]]:
        subgraphs, options = self._plan.model.subgraphs, operator.options
        if operator.name != "WHILE":
            if operator.name == "IF":
                taken, *arguments = arguments
                callee = subgraphs[options.thenSubgraphIndex if taken.all() else options.elseSubgraphIndex]
            elif operator.name == "STABLEHLO_CASE":
                (taken, *arguments), branches = arguments, options.branchSubgraphIndices
                callee = subgraphs[branches[taken.item() if 0 <= taken.item() < len(branches) else -1]]
            else:
                callee = subgraphs[options.decompositionSubgraphIndex]
            yield callee, None, self.run(callee, arguments)
            return
        condition, body = subgraphs[options.condSubgraphIndex], subgraphs[options.bodySubgraphIndex]
        last = None
        for iteration in range(_MOST_ITERATIONS):
            if not _pick(condition, self.run(condition, arguments), condition.outputs)[0].all():
                break
            last = body, iteration, self.run(body, arguments)
            arguments = _pick(body, last[2], body.outputs)
            if iteration in _ITERATIONS:
                yield last
        if last is not None and last[1] not in _ITERATIONS:
            yield last


def _protect_inputs(graph: GraphEditor, subgraph: Subgraph) -> None:
    """LiteRT's basic LSTM overwrites the states that it is given, so it gets copies of computed ones."""
    for operator in filter(is_basic_lstm, subgraph.operators):
        with graph.replacing(graph.originals[operator.index]) as node:
            node.inputs = list(node.inputs)
            for position in (1, 4):
                if graph.producer(index := node.inputs[position]):
                    copied = graph.op("MAXIMUM", graph[index], graph[index], into=graph.like(index))
                    node.inputs[position] = copied.index
            graph.place(node)


def _pick(subgraph: Subgraph, values: dict[int, NDArray], indices: Sequence[int]) -> list[NDArray]:
    return [values[index] if index in values else constant_data(subgraph.tensors[index]) for index in indices]


def _as_mediapipe_counts(pool: Operator, positions: NDArray) -> NDArray:
    """XNNPACK stores integer bits and counts through a window by columns, and the device by rows."""
    width, height = np.frombuffer(pool.custom_options, "<i4", 5)[3:]
    column, row = np.divmod(positions.view(np.int32), height)
    return np.asarray(row * width + column, positions.dtype)
