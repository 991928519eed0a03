"""Decides whether a model on a target agrees with the CPU.

The outputs decide alone if they agree and would have shown a fault. Otherwise the model is judged op by op
and then kernel by kernel. That happens if:

- activations are quantised and the outputs are not exact, since one flipped rounding changes many after it;
- an output disagrees, so that the message can name the op, or a near tie can be told from a fault;
- an output is a label, is nearly constant, or is mostly flat, as a mask or a sure softmax is;
- in fp32, an output's error is far above the CPU's own disagreement, which may be a fault that faded.

An error of the device on inputs that the CPU takes is a mismatch, unless they break a declared shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from tflgpu_core.errors import OperandError, UsageError
from tflgpu_core.inputs.steps import LARGER, Steps, ordinary
from tflgpu_core.planning.plan import OpPlacement, Plan
from tflgpu_core.targets.base import Compiled, Compiler, Runner, Target
from tflgpu_core.tflite.dataflow import downstream, has_quantized_activations
from tflgpu_core.validation._black_box import judge_black_box
from tflgpu_core.validation._disputes import is_immaterial
from tflgpu_core.validation._exact_outputs import compare_behind_exact_ops
from tflgpu_core.validation._overflow import judge_overflows
from tflgpu_core.validation._turns import judge_in_turns
from tflgpu_core.validation._zero_points import ignored_zero_points
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.compare import Comparison, failed
from tflgpu_core.validation.exactness import (
    DEFAULT_SET,
    computes_in_integers,
    default_reference,
    would_show_a_fault,
)
from tflgpu_core.validation.kernels import compare_kernels
from tflgpu_core.validation.messages import Status, Verdict, describe_faults
from tflgpu_core.validation.op_by_op import compare_ops
from tflgpu_core.validation.outputs import OutputJudge
from tflgpu_core.validation.reference import reference_edits, run_steps


def validate(
    case: Case,
    target: Target,
    runner: Runner | None = None,
    *,
    op_by_op: bool = False,
    placements: Sequence[OpPlacement] | None = None,
) -> Verdict:
    """Judges the case on a target. A `runner` that the target has loaded must be fresh, and is left so.

    Every target's outputs are judged. Where they prove too little, so are the ops that `placements` has on
    the GPU, by default as the target says. A compiler's kernels are judged too, with `op_by_op` always.
    """
    if not case.references:
        raise UsageError("validation needs at least one CPU reference")
    case = case.usable()
    verdict = _judge_alone(case, target, runner or target.load(case.plan), op_by_op, placements)
    if verdict.status == "passed" and (dispute := ignored_zero_points(case)):
        verdict = replace(verdict, status="disputed", message=dispute)
    return verdict if verdict.status == "mismatch" else judge_in_turns(case, target, verdict)


def _judge_alone(
    case: Case, target: Target, runner: Runner, op_by_op: bool, placements: Sequence[OpPlacement] | None
) -> Verdict:
    """That fp16 is too narrow for a larger draw is only a hazard: the model may never get one."""
    judge: Callable[[Case], Verdict]
    if isinstance(target, Compiler):
        judge = partial(_judge_compiled, target=target, compiled=cast(Compiled, runner), op_by_op=op_by_op)
    else:
        runs, operators = run_steps(runner, case.steps, case.plan.is_stateful), case.plan.subgraph.operators
        placements = target.placements(case.plan, runner.delegation) if placements is None else placements
        on_gpu = [operators[op.index] for op in placements if op.on_gpu]
        judge = partial(judge_black_box, target=target, runs=runs, on_gpu=on_gpu)

    verdict, count = judge(case), len(ordinary(case.steps))
    faults, at_size = failed(verdict.comparisons), f"with inputs as large as ±{LARGER}, {verdict.message}"
    if count == len(case.steps) or not (faults or verdict.status == "mismatch"):
        return verdict
    if target.precision == "fp16" and all(_may_come_of_size(row, count) for row in faults):
        usual = judge(case.without_larger_draw())
        return usual if usual.status == "mismatch" else replace(usual, hazards=[*usual.hazards, at_size])
    only_at_size = faults and all(row.place.step >= count for row in faults)
    return replace(verdict, message=at_size) if only_at_size else verdict


def _may_come_of_size(row: Comparison, larger_step: int) -> bool:
    """An op or a kernel that is wrong by a finite amount is wrong whatever its inputs were meant to be."""
    place = row.place
    return place.role == "overflow" or (
        place.step >= larger_step and (place.role == "output" or math.isinf(row.error_l2))
    )


def _judge_compiled(case: Case, target: Compiler, compiled: Compiled, op_by_op: bool) -> Verdict:
    plan, overflows = case.plan, []
    if target.precision == "fp16":
        overflows = judge_overflows(
            case.trace, case.steps, case.references[0], case.tolerances("fp16").outputs
        )
    describe, name = partial(describe_faults, plan, precision=target.precision), reference_edits(plan)
    try:
        runs = run_steps(compiled, case.steps, plan.is_stateful)
        judge = OutputJudge(plan, runs, case.tolerances(target.precision).outputs)
        best, outputs = judge.strictly(case.references)
        default = default_reference(case.references) if computes_in_integers(plan) else None
        equal = judge.exactly(default) if default else []
        equal = [] if failed(equal) else equal
        if failed(overflows):
            verdict = Verdict("mismatch", describe(failed(overflows)), best.kernel_set + name, outputs)
        elif default and equal:
            is_enough = not op_by_op and would_show_a_fault(plan, default, case.steps)
            verdict = _judge_equal(
                case, equal, None if is_enough else _judge_inside(case, target, compiled, judge, equal)
            )
        elif (
            op_by_op
            or has_quantized_activations(plan.model, plan.subgraph)
            or not judge.is_convincing(best, outputs, case.steps, plan.device_ops)
        ):
            verdict = _judge_inside(case, target, compiled, judge, outputs)
        else:
            worst = max(row.relative_l2 for row in outputs if not row.nearly_constant)
            message = f"the largest relative L2 error is {worst:.1e}{_over(case.steps)}"
            verdict = Verdict("passed", message, best.kernel_set + name, outputs)
    except OperandError as error:
        compiled.reset()
        stops = f"the device stops where the CPU goes on: {error}"
        cause = describe(failed(overflows)) if failed(overflows) else stops
        status: Status = "mismatch"
        if not failed(overflows) and (undeclared := _undeclared_segments(case)):
            status, cause = "inconclusive", undeclared
        verdict = Verdict(status, cause, case.plainest.kernel_set + name, [])
    harmless = [row for row in overflows if row.passed]
    hazards = [f"{describe(harmless)}; on these inputs that changes no output"] if harmless else []
    return replace(verdict, comparisons=verdict.comparisons + overflows, hazards=verdict.hazards + hazards)


def _judge_equal(case: Case, outputs: list[Comparison], inside: Verdict | None) -> Verdict:
    """Of a model that computes in integers, and whose outputs are the default kernel set's."""
    name = f"{DEFAULT_SET}{reference_edits(case.plan)}+exact"
    message = f"the outputs equal those of {DEFAULT_SET} bit for bit"
    if inside is None:
        return Verdict("passed", message + _over(case.steps), name, outputs)
    if inside.status != "passed":
        return inside
    rows = outputs + [row for row in inside.comparisons if row.place.role != "output"]
    return Verdict("passed", f"{message}, and {inside.message}", f"{name}+op_by_op", rows, inside.hazards)


def _undeclared_segments(case: Case) -> str:
    """Says so if the inputs break the shape that the device took from the file."""
    for op in (op for op in case.plan.device_ops if op.name == "SEGMENT_SUM"):
        declared = case.plan.scope.shape(op.outputs[0])
        for sample in case.trace.frames[0].samples:
            if (result := sample.values.get(op.outputs[0])) is not None and result.shape != declared:
                return (
                    f"on these inputs {op} makes {len(result)} segments, "
                    f"but the file declares {declared[0]}; give inputs that fit, or keep it on the CPU"
                )
    return ""


def _judge_inside(
    case: Case, target: Compiler, compiled: Compiled, judge: OutputJudge, outputs: list[Comparison]
) -> Verdict:
    """Judges op by op and, if all are right, kernel by kernel."""
    plan, trace, tolerance = case.plan, case.trace, case.tolerances(target.precision).inner
    describe = partial(describe_faults, plan, precision=target.precision)
    inner = compare_ops(trace, target, tolerance)
    if not failed(inner):
        inner += compare_kernels(trace, target, compiled, tolerance, inner)
    if not failed(inner) and (tight := compare_behind_exact_ops(case, target, judge)):
        outputs = excused = tight
    else:
        if failed(outputs):
            outputs = judge.coarsely(case.references, case.steps, trace.kernel_set)
        excused = judge.allowing_near_ties(outputs)
    name = f"{trace.kernel_set}{reference_edits(plan)}+op_by_op"
    if faults := failed(inner + excused):
        return Verdict("mismatch", describe(faults), name, outputs + inner)
    hazards = []
    if disputed := [row for row in inner if row.place.role == "disputed"]:
        if not is_immaterial(trace, case.steps, disputed, tolerance):
            return Verdict("disputed", describe(disputed), name, excused + inner)
        hazards.append(f"{describe(disputed)}; that is next to nothing, and changes no output")
    if target.precision == "fp16" and (faults := failed(outputs)):
        doubt = "; every op agrees, so the cause may be a near tie as well as error that built up"
        return Verdict("inconclusive", describe(faults) + doubt, name, outputs + inner, hazards)
    return Verdict(*_weigh_evidence(plan, inner, case.steps), name, excused + inner, hazards)


def _weigh_evidence(plan: Plan, rows: list[Comparison], steps: Steps) -> tuple[Status, str]:
    """Of comparisons that all held."""
    if downstream(plan.subgraph, plan.device_ops).isdisjoint(plan.subgraph.outputs):
        return "inconclusive", "no output depends on an op that ran on the device"
    ops = [row for row in rows if row.place.role in ("op", "op_in_float")]
    judged = {(row.place.subgraph, row.place.op_index) for row in ops}
    silent = judged - {(row.place.subgraph, row.place.op_index) for row in ops if not row.nearly_constant}
    if silent == judged:
        return "inconclusive", "no op on the device gives a varying result, so a fault would not have shown"
    subject = "1 op agrees" if len(judged) == 1 else f"{len(judged)} ops agree"
    caveat = f"; {len(silent)} of them gave a nearly constant result" if silent else ""
    return "passed", f"{subject} on the CPU's own inputs, as do the fused kernels{_over(steps)}{caveat}"


def _over(steps: Steps) -> str:
    return f", over {len(steps)} steps" if len(ordinary(steps)) > 1 else ""
