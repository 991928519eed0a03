"""One model in which each op has inputs and outputs of its own, so that judging all costs one build."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tflgpu_core.limits import NO_LIMITS
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import Plan, make_plan
from tflgpu_core.planning.shared_state import SharedState
from tflgpu_core.tflite.dataflow import holds_state, is_array, static_tensors
from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.model import ABSENT, Operator
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.tflite.references import Referent, renumbered
from tflgpu_core.validation.trace import Frame, Sample, Trace
from tflgpu_kernels.primitives.formula import NDArray

_MOST_SAMPLES = 8


class Site(NamedTuple):
    """An op, in the subgraph where the CPU ran it."""

    frame: Frame
    operator: Operator


@dataclass(frozen=True)
class IsolatedOps:
    """Run `plan` (or its `model.content`) on each of `rounds` in a row; its outputs are `results`."""

    plan: Plan
    sites: list[Site]  # For each op of `plan`. Those that compute weights or keep state are among them.
    results: list[tuple[Site, int]]  # With the tensor's index in the site's own subgraph.
    rounds: list[list[NDArray]]
    samples: dict[Frame, list[Sample]]  # By round. After its last, a frame is fed its first again.


def sites_of(trace: Trace, operators: Sequence[Operator]) -> list[Site]:
    """These ops and the traced ones inside, if they compute arrays at run time that keep their shapes."""
    sites = []
    for frame in trace.frames:
        static, (first, *others) = static_tensors(frame.subgraph), frame.samples
        varying = {
            i for sample in others for i, data in sample.values.items() if data.shape != first.values[i].shape
        }
        sites += [
            Site(frame, operator)
            for operator in (frame.subgraph.operators if frame.caller else operators)
            if any(index in first.values and index not in static for index in operator.outputs)
            and varying.isdisjoint(operator.inputs + operator.outputs)
        ]
    return sites


def isolate(trace: Trace, sites: Sequence[Site], *, joined: bool = False) -> IsolatedOps:
    """Each op reads the CPU's values. Weights are computed as in the file, and state is the op's own.

    `joined` ops read each other's results instead, and those that no other op needs stay inside.
    """
    assembly = _Assembly(trace.plan, joined)
    for frame in trace.frames:
        assembly.add_frame(frame, {site.operator for site in sites if site.frame is frame})
    kept = [
        index
        for index, site in enumerate(assembly.sites)
        if trace.plan.keeps_fp32(site.frame.caller or site.operator)
    ]
    # These ops have been chosen already, so of the profile only its arithmetic counts.
    model, largest = read_model(assembly.graph.standalone(), NO_LIMITS), trace.plan.options.max_tensor_bytes
    in_integers = trace.plan.scope.builder.in_integers
    plan = make_plan(model, PlanOptions(keep_fp32=kept, max_tensor_bytes=largest, in_integers=in_integers))
    stateful = holds_state(plan.model, plan.subgraph, plan.subgraph.operators)
    most = len(trace.frames[0].samples) if stateful else _MOST_SAMPLES
    samples = {
        frame: _spread(frame.samples, most) if frame.caller else frame.samples for frame, _ in assembly.sites
    }
    rounds = [
        [samples[frame][number % len(samples[frame])].values[index] for frame, index in assembly.feeds]
        for number in range(max(map(len, samples.values()), default=0))
    ]
    return IsolatedOps(plan, assembly.sites, assembly.results, rounds, samples)


def _spread(samples: list[Sample], count: int) -> list[Sample]:
    return samples if len(samples) <= count else [samples[i * len(samples) // count] for i in range(count)]


class _Assembly:
    def __init__(self, plan: Plan, joined: bool) -> None:
        self._plan, self._joined = plan, joined
        self.graph = GraphEditor(plan.edit().file)
        self.sites: list[Site] = []
        self.results: list[tuple[Site, int]] = []
        self.feeds: list[tuple[Frame, int]] = []

    def add_frame(self, frame: Frame, chosen: set[Operator]) -> None:
        subgraph, values = frame.subgraph, frame.samples[0].values
        source = self.graph.file.graphs[subgraph.index]
        linked = static_tensors(subgraph) | {
            tensor.index for tensor in subgraph.tensors if not is_array(tensor)
        }
        linked |= {tensor.index for tensor in subgraph.tensors if tensor.index not in values}
        read = {ABSENT: ABSENT}
        inside = {index for operator in chosen if self._joined for index in operator.inputs}
        inside.difference_update(
            subgraph.outputs, *(op.inputs for op in subgraph.operators if op not in chosen)
        )

        def add(index: int) -> int:
            tensor = renumbered(source.table.tensors[index], {Referent.TENSOR: connect})
            if index not in linked:
                tensor.shape, tensor.shapeSignature = list(values[index].shape), None
            return self.graph.add_tensor(tensor)

        def connect(index: int) -> int:
            if index not in read:
                read[index] = add(index)
                if index not in linked:
                    self._feed(frame, index, read[index])
            return read[index]

        for operator in self._with_support(frame, chosen, linked):
            site, edited = Site(frame, operator), copy.copy(source.originals[operator.index])
            edited.inputs, edited.outputs = list(operator.inputs), None
            edited = renumbered(edited, {Referent.TENSOR: connect})
            edited.outputs = [connect(index) if index in linked else add(index) for index in operator.outputs]
            self.graph.place(edited)
            self.sites.append(site)
            for index, new in zip(operator.outputs, edited.outputs, strict=True):
                if self._joined:
                    read[index] = new
                if operator in chosen and index not in linked and index not in inside:
                    self.graph.table.outputs.append(new)
                    self.results.append((site, index))

    def _feed(self, frame: Frame, index: int, new: int) -> None:
        """What planning worked out, from shapes for one, must stay a constant: ops may need to know it."""
        if frame.caller is None and self._plan.scope.is_static(index):
            self.graph.fill(new, frame.samples[0].values[index])
        else:
            self.graph.table.tensors[new].name = f"input {len(self.feeds)}"
            self.graph.table.inputs.append(new)
            self.feeds.append((frame, index))

    def _with_support(self, frame: Frame, chosen: set[Operator], linked: set[int]) -> list[Operator]:
        """Adds the ops that compute weights and shapes and those that keep the same state."""
        subgraph = frame.subgraph
        sharing = SharedState(self._plan.model, subgraph).sharing_with(op.index for op in chosen)
        wanted = chosen.union(subgraph.operators[index] for index in sharing)
        kept, needed = [], set[int]()
        for operator in reversed(subgraph.operators):
            if operator in wanted or not needed.isdisjoint(operator.outputs):
                kept.append(operator)
                needed.update(linked.intersection(operator.reads))
        return kept[::-1]
