"""Compares the results of a new file with those of the original on LiteRT's CPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tflgpu_core.conversion.proof._drop_in import DropIn, as_tensor
from tflgpu_core.conversion.proof._judging import Judgement, judge, references_of
from tflgpu_core.inputs.steps import Steps, ordinary
from tflgpu_core.limits import NO_LIMITS
from tflgpu_core.planning.plan import Plan, bound_together, make_plan
from tflgpu_core.targets.base import Target
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.tflite.dataflow import is_array
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.outputs import OutputJudge
from tflgpu_core.validation.reference import Reference, Run
from tflgpu_kernels.primitives.formula import NDArray

_MOST_INNER_TENSORS = 48
_MOST_INNER_ELEMENTS = 1 << 24  # Of them all, over all steps.


def in_place_of(case: Case, drop_in: DropIn, adapted: bool = False) -> Steps:
    """Its outputs at each step. Those that are `adapted` get the original's types and shapes back."""
    graph, scope = case.plan.subgraph, case.plan.scope
    runs = list(map(drop_in, case.steps))
    ports = [(graph.tensors[index], scope.shape(index)) for index in graph.outputs]
    if adapted:
        return [[as_tensor(y, *port) for y, port in zip(outputs, ports, strict=True)] for outputs in runs]
    return runs


def compare_outputs(case: Case, new: Plan, state: Sequence[NDArray], adapted: bool) -> Judgement:
    """In every kernel set that runs the original."""
    found = []
    for kernel_set in case.kernel_sets:
        drop_in = DropIn(LiteRtCpu(kernel_set).load(new).run, new, list(state))
        found.append(judge(case, in_place_of(case, drop_in, adapted), "fp32"))
    return replace(
        max(found, key=lambda each: (bool(each.fault), each.error or 0)),
        is_convincing=all(each.is_convincing for each in found),
    )


def compare_inner(
    case: Case, new: Plan, state: Sequence[NDArray], witnesses: Mapping[int, int], target: Target
) -> Judgement:
    """Judges inner tensors as if they were the outputs."""
    plan, chosen = case.plan, _chosen(case, witnesses)
    if not chosen:
        return Judgement("", 0, False, False)
    opened = make_plan(read_model(plan.edit().standalone(chosen), NO_LIMITS))
    inner = Case(opened, case.steps, references_of(opened, case.steps, case.kernel_sets)).usable()
    count = len(new.subgraph.inputs) - len(plan.subgraph.inputs)
    graph = new.edit()
    outputs = [graph.like(witnesses[index]) for index in chosen]
    for index, output in zip(chosen, outputs, strict=True):  # As an output itself, it might be merged away.
        graph.reshape(graph[witnesses[index]], output)
    carried = new.subgraph.outputs[len(new.subgraph.outputs) - count :]
    content = graph.standalone([*(output.index for output in outputs), *carried])
    runner = target.load(make_plan(read_model(content, NO_LIMITS)))
    runs = in_place_of(inner, DropIn(runner.run, new, list(state)), adapted=True)
    found = judge(inner, runs, target.precision, on_gpu=not isinstance(target, LiteRtCpu))
    return replace(found, fault=found.fault and "inner tensor" + found.fault.removeprefix("output"))


def _chosen(case: Case, witnesses: Mapping[int, int]) -> list[int]:
    """Those of rewritten ops come first in `witnesses`, so they fill half the places and the rest spreads."""
    scope, tensors = case.plan.scope, case.plan.subgraph.tensors
    usable = [i for i in witnesses if is_array(tensors[i]) and scope.knows(i) and not scope.is_static(i)]
    half, chosen, room = _MOST_INNER_TENSORS // 2, [], _MOST_INNER_ELEMENTS // len(case.steps)
    for index in (*usable[:half], *usable[half :: len(usable) // half + 1]):
        if 0 < (size := math.prod(scope.shape(index))) <= room:
            chosen.append(index)
            room -= size
    return sorted(chosen, key=lambda index: scope.writers[index].index)


def compare_in_turns(
    cases: Sequence[Case], news: Sequence[Plan], state: Sequence[NDArray], adapted: bool
) -> str:
    """Signatures that share state take turns on it, as prefill and decode do. Gives the fault, if any."""
    kernel_set, shared = cases[0].plainest.kernel_set, list(state)
    first = CpuRunner(bound_together([case.plan for case in cases]).save(), kernel_set, 1)
    olds = [first.sibling(case.plan.options.signature) for case in cases]
    drop_ins = [DropIn(LiteRtCpu(kernel_set).load(new).run, new, shared) for new in news]
    runs: list[list[tuple[list[NDArray], list[NDArray]]]] = [[] for _ in cases]
    for turn in zip(*(ordinary(case.steps) for case in cases), strict=False):
        for own, case, old, drop_in, inputs in zip(runs, cases, olds, drop_ins, turn, strict=True):
            (outputs,) = in_place_of(replace(case, steps=[inputs]), drop_in, adapted)
            own.append((old.run(inputs), list(outputs)))
    for case, own in zip(cases, runs, strict=True):
        ours = [Run(step, False, outputs) for step, (_, outputs) in enumerate(own)]
        judging = OutputJudge(case.plan, ours, case.tolerances("fp32").outputs)
        _, rows = judging.strictly([Reference(kernel_set, [expected for expected, _ in own])])
        if faults := [row for row in rows if not row.passed]:
            place = faults[0].place
            return f"in turns, the signatures give another {place.tensor!r} at step {place.step}"
    return ""


def peaks_of(case: Case, new: Plan, state: Sequence[NDArray]) -> dict[int, float]:
    """By the index of each op with a float result, the largest magnitude that it gives."""
    graph, kernel_set = new.subgraph, case.plainest.kernel_set
    ops = [op for op in graph.operators if op.outputs and graph.tensors[op.outputs[0]].type == "FLOAT32"]
    runner = CpuRunner(new.edit().standalone([*(op.outputs[0] for op in ops), *graph.outputs]), kernel_set, 1)
    drop_in, peaks = DropIn(runner.run, new, list(state)), np.zeros(len(ops))
    for inputs in ordinary(case.steps):
        peaks = np.fmax(peaks, [np.abs(values).max(initial=0) for values in drop_in(inputs)[: len(ops)]])
    return {op.index: float(peak) for op, peak in zip(ops, peaks, strict=True)}
