"""Judges a target of which only the outputs can be seen: those of the model, and those of its ops alone."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from functools import partial

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import ordinary
from tflgpu_core.planning.plan import Plan
from tflgpu_core.rewrites.float_form import has_dynamic_range_weights
from tflgpu_core.targets.base import Target
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.tflite.dataflow import decides, has_quantized_activations, with_callees
from tflgpu_core.tflite.model import Operator
from tflgpu_core.validation._disputes import is_immaterial
from tflgpu_core.validation.black_box_ops import OpTrials, is_gross
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.compare import Comparison, failed, is_mostly_flat
from tflgpu_core.validation.isolation import sites_of
from tflgpu_core.validation.messages import Status, Verdict, describe_faults
from tflgpu_core.validation.outputs import OutputJudge
from tflgpu_core.validation.reference import Reference, Run, edit_for_reference, reference_edits, run_on_cpu
from tflgpu_core.validation.unrounded import unrounded_references

# If correct runs part by this share, the bound that follows from them would let a plain fault through. Once
# each op is known to be right, what is left to find is ops that are joined wrongly, and that errs by more.
_CHAOTIC, _CHAOTIC_FOR_RIGHT_OPS = 0.02, 0.1
_SEARCH_SECONDS = 120  # For the ops that can be judged, if some stop the target.


def judge_black_box(case: Case, target: Target, runs: Sequence[Run], on_gpu: Sequence[Operator]) -> Verdict:
    """Where the outputs prove too little, the ops `on_gpu` are judged too, on the CPU's own inputs."""
    plan, steps, tolerances = case.plan, case.steps, case.tolerances(target.precision)
    judge = OutputJudge(plan, [run for run in runs if run.step < len(steps)], tolerances.outputs)
    describe = partial(describe_faults, plan, precision=target.precision)
    best, outputs = judge.strictly(references := case.references)
    if failed(outputs):
        best, outputs = judge.strictly(references := [*references, *_other_readings(case)])
    is_proven = not has_quantized_activations(plan.model, plan.subgraph) and judge.is_convincing(
        best, outputs, steps, on_gpu
    )
    if failed(outputs):
        outputs = judge.coarsely(references, steps, case.plainest.kernel_set)
    inner: list[Comparison] = []
    hazards: list[str] = []

    def verdict(status: Status, message: str) -> Verdict:
        name = best.kernel_set + reference_edits(plan) + "+op_by_op" * bool(inner)
        return Verdict(status, message, name, outputs + inner, hazards)

    if faults := failed(judge.allowing_near_ties(outputs)):
        return verdict("mismatch", describe(faults))
    if on_gpu and not is_proven:
        judged = [op for op in on_gpu if target.precision != "fp16" or not _may_tie(plan, op)]
        sites = [site for site in sites_of(case.trace, judged) if not site.frame.caller]
        inner = OpTrials(case.trace, target, tolerances.inner, time.monotonic() + _SEARCH_SECONDS).compare(
            sites
        )
    if faults := [row for row in failed(inner) if target.precision != "fp16" or is_gross(row)]:
        hidden = "" if failed(outputs) else "; on these inputs the outputs hardly show it"
        return verdict("mismatch", describe(faults) + hidden)
    if faults := failed(inner):
        hazards.append(f"{describe(faults)}; on these inputs the outputs do not show it")
    disputed = [row for row in inner if row.place.role == "disputed"]
    if disputed and not is_immaterial(case.trace, steps, disputed, tolerances.inner):
        return verdict("disputed", describe(disputed))
    return verdict(
        *_weigh(case, best, outputs, inner, describe(faults) if (faults := failed(outputs)) else "")
    )


def _may_tie(plan: Plan, op: Operator) -> bool:
    """Rounding its inputs to halves can turn it. A CAST that this changes much has outgrown their digits."""
    return decides(plan.subgraph, op) and op.name != "CAST"


def _weigh(
    case: Case, best: Reference, outputs: list[Comparison], inner: list[Comparison], near_tie: str
) -> tuple[Status, str]:
    """Of comparisons that showed no fault."""
    plan, count = case.plan, len({row.place.op_index for row in inner if row.passed})
    alone = f"; {count} op{'s agree' if count > 1 else ' agrees'} on the CPU's own inputs" * bool(count)
    if near_tie:
        return "inconclusive", f"{near_tie}; it may be a near tie{alone}"
    wholes = [row for row in outputs if row.place.step < len(ordinary(case.steps)) and not row.place.part]
    most = _CHAOTIC_FOR_RIGHT_OPS if count else _CHAOTIC
    if any(row.error_l2 and row.cpu_disagreement_l2 > most * row.reference_l2 for row in wholes):
        return "inconclusive", f"the CPU's own runs end too far apart to show a fault{alone}"
    telling = [
        row.relative_l2
        for row in outputs
        if (position := row.place.output_index) is not None
        and not plan.scope.is_static(plan.subgraph.outputs[position])
        and not (row.nearly_constant or is_mostly_flat(best.outputs[row.place.step][position]))
    ]
    if not telling:
        return "inconclusive", f"the outputs are nearly constant, so a fault would not have shown{alone}"
    return "passed", f"the largest relative L2 error is {max(telling):.1e}{alone}"


def _other_readings(case: Case) -> list[Reference]:
    """LiteRT's CPU rounds the activations of an op with dynamic-range weights, and a GPU need not.

    Either is right, and a target may leave such ops to the CPU: so these run them all one way, or the other.
    """
    plan, kernel_set = case.plan, case.plainest.kernel_set
    operators, found = plan.subgraph.operators, unrounded_references(plan, case.steps, kernel_set)
    if any(has_dynamic_range_weights(*pair) for pair in with_callees(plan.model, plan.subgraph, operators)):
        with contextlib.suppress(InterpreterError):
            runner = LiteRtCpu(kernel_set).load(plan)
            found.append(Reference(kernel_set, [runner.run(inputs) for inputs in case.steps]))
        with contextlib.suppress(InterpreterError):
            in_float = edit_for_reference(plan, operators=operators).standalone()
            found.append(Reference(kernel_set, run_on_cpu(in_float, case.steps, kernel_set)))
    return found
