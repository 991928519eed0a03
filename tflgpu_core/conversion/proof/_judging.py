"""Judges the outputs of a run against the original's on LiteRT's CPU."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import Steps, ordinary
from tflgpu_core.planning.plan import Plan
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.tflite.dataflow import has_quantized_activations
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.compare import Comparison, failed, is_nearly_constant
from tflgpu_core.validation.messages import describe_faults
from tflgpu_core.validation.outputs import CHAOS_MARGIN, OutputJudge
from tflgpu_core.validation.reference import Reference, Run, reference_edits, run_reference
from tflgpu_core.validation.unrounded import unrounded_references


@dataclass(frozen=True)
class Judgement:
    fault: str  # Empty if there is none.
    error: float | None  # The largest relative L2 error of an output, unless one has NaN or another shape.
    is_convincing: bool  # Whether every output agrees closely, and would have shown a fault.
    is_telling: bool  # Whether any would have.
    has_near_ties: bool = False  # Whether an output behind a decision is beyond its bound.


def references_of(plan: Plan, steps: Steps, kernel_sets: Sequence[str]) -> list[Reference]:
    """With dynamic-range weights there are two right results: with the activations rounded, and without."""
    found, failure = [], None
    for kernel_set in kernel_sets:
        try:
            runner = LiteRtCpu(kernel_set).load(plan)
            outputs = [runner.run(inputs) for inputs in ordinary(steps)]
        except InterpreterError as error:
            failure = failure or error
            continue
        found.append(Reference(kernel_set, outputs))
        with contextlib.suppress(InterpreterError):
            outputs += [runner.run(inputs) for inputs in steps[len(outputs) :]]
    if failure and not found:
        raise failure
    if "dequantized" in reference_edits(plan):
        with contextlib.suppress(InterpreterError):
            found.append(run_reference(plan, steps, found[-1].kernel_set))
    return found + unrounded_references(plan, steps, found[-1].kernel_set)


def judge(case: Case, outputs: Steps, precision: str, on_gpu: bool = False) -> Judgement:
    """On a GPU, near ties may turn labels and all outputs of a quantised model, so judge its ops as well."""
    plan, runs = case.plan, [Run(step, False, list(own)) for step, own in enumerate(outputs)]
    judging = OutputJudge(plan, runs, case.tolerances(precision).outputs)
    best, rows = judging.strictly(case.references)
    is_convincing = judging.is_convincing(best, rows, case.steps, plan.subgraph.operators)
    if failed(rows):
        rows = judging.coarsely(case.references, case.steps, case.plainest.kernel_set)
    turned = failed(rows)
    if on_gpu:
        is_rounded, graph = has_quantized_activations(plan.model, plan.subgraph), plan.subgraph
        floats = {at for at, index in enumerate(graph.outputs) if "FLOAT" in graph.tensors[index].type}
        turned = [row for row in turned if row.place.output_index in floats and not is_rounded]
    faults = failed(judging.allowing_near_ties(rows)) or _too_often(turned, max(len(runs) // 20, on_gpu))
    wholes = [row for row in rows if not row.place.part and row.reference_l2]
    return Judgement(
        describe_faults(plan, faults, precision) if faults else "",
        None
        if any(math.isinf(row.error_l2) for row in rows)
        else max((row.relative_l2 for row in wholes), default=0.0),
        is_convincing,
        any(not row.nearly_constant for row in rows) or _varies(best.outputs[: len(ordinary(case.steps))]),
        bool(failed(rows)),
    )


def _varies(outputs: Steps) -> bool:
    """Whether an output changes from step to step, though all its values may be the same."""
    firsts = ([each.flat[0] for each in own if each.size] for own in zip(*outputs, strict=True))
    return any(len(own) > 1 and not is_nearly_constant(np.array(own)) for own in firsts)


def _too_often(faults: Sequence[Comparison], most_steps: int) -> list[Comparison]:
    """Of outputs behind a decision. A near tie is rare, unless the CPU's own runs meet as many."""
    beyond = [row for row in faults if row.error_l2 > CHAOS_MARGIN * row.cpu_disagreement_l2]
    steps = Counter(position for position, _ in {(row.place.output_index, row.place.step) for row in beyond})
    return [row for row in beyond if steps[row.place.output_index] > most_steps]
