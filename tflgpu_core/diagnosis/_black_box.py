"""Finds the op that a target gets wrong, from nothing but the outputs of parts of the model."""

from __future__ import annotations

from dataclasses import replace

from tflgpu_core.diagnosis._reproducer import Excerpt, site_at, sites_between, smallest_failing
from tflgpu_core.diagnosis.finding import Diagnosis, listed, name_of_site
from tflgpu_core.errors import InterpreterError
from tflgpu_core.targets.base import Target
from tflgpu_core.tflite.dataflow import static_tensors
from tflgpu_core.validation.black_box_ops import OpTrials
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.compare import Place, failed
from tflgpu_core.validation.messages import Verdict
from tflgpu_core.validation.verdict import validate

# More ops than this in a row are no pattern that a compiler fuses.
_MOST_FUSED = 6


def diagnose_by_outputs(case: Case, target: Target, deadline: float) -> Diagnosis:
    sites = sites_between(case, range(len(case.plan.ops)))
    try:
        verdict, on_gpu = _judge(case, target)
    except InterpreterError as error:
        excerpt = smallest_failing(
            case, sites, Place("output", ""), lambda part: _stops(part, target), deadline
        )
        return _narrowed(Diagnosis("failure", str(error), "error"), excerpt)

    def fails(part: Case) -> bool:
        try:
            verdict, on_gpu = _judge(part, target)
        except InterpreterError:
            return False
        return on_gpu and verdict.status == "mismatch"  # An op on the CPU says nothing of the GPU.

    tolerance, shows = case.tolerances(target.precision).inner, verdict.status == "mismatch"
    rows = verdict.comparisons + OpTrials(case.trace, target, tolerance, deadline).compare(sites)
    first_faults = {row.place.op_index: row for row in reversed(failed(rows, "op", "op_in_float"))}
    for _, row in sorted(first_faults.items()):
        site = site_at(case, row.place)
        if excerpt := smallest_failing(case, [site], row.place, fails, deadline):
            whole = "the model's outputs are wrong too" if shows else "the model's outputs do not show it"
            message = f"{name_of_site(site)} is wrong by itself on {target.name}: {row.fault}; {whole}"
            status = verdict.status if shows else validate(case, target).status
            return Diagnosis("op", message, status, rows, site, None, shows, excerpt.case)
    caveat = "" if on_gpu else f"; {target.name} left ops to the CPU, and those say nothing of its GPU"
    right = {row.place.op_index for row in rows} - {None, *first_faults}
    alone = f"; taken one by one, {len(right)} of {len(sites)} ops were seen to agree"
    found = Diagnosis("none", verdict.message + alone + caveat, verdict.status, rows)
    if not shows:
        return found
    if failed(rows) == failed(rows, "in_turns"):  # By itself the signature is right.
        return replace(found, cause="program")
    excerpt = smallest_failing(
        case, sites, failed(rows)[0].place, lambda part: _differs(part, target), deadline
    )
    if excerpt and len(excerpt.sites) <= _MOST_FUSED and fails(excerpt.case):
        return _narrowed(replace(found, cause="fusion", confirmed=True), excerpt)
    message = f"{found.message}; no short run of ops was found wrong on its GPU, so error may build up"
    return replace(found, cause="accumulation", message=message, reproducer=excerpt.case if excerpt else None)


def _narrowed(found: Diagnosis, excerpt: Excerpt | None) -> Diagnosis:
    if excerpt is None:
        return found
    last, indices = excerpt.sites[-1], [site.operator.index for site in excerpt.sites]
    ops = f"{listed(indices)} together, ending in " * (len(indices) > 1) + name_of_site(last)
    return replace(
        found, message=f"{found.message}; it takes only {ops}", culprit=last, reproducer=excerpt.case
    )


def _judge(case: Case, target: Target) -> tuple[Verdict, bool]:
    """By the outputs alone. Also says whether all of it ran on the GPU, but for ops that decode weights."""
    plan, runner = case.plan, target.load(case.plan)
    static, operators = static_tensors(plan.subgraph), plan.subgraph.operators
    on_cpu = [operators[op.index] for op in target.placements(plan, runner.delegation) if not op.on_gpu]
    return validate(case, target, runner, placements=()), all(static.issuperset(op.outputs) for op in on_cpu)


def _stops(case: Case, target: Target) -> bool:
    try:
        validate(case, target, placements=())
    except InterpreterError:
        return True
    return False


def _differs(case: Case, target: Target) -> bool:
    try:
        return validate(case, target, placements=()).status == "mismatch"
    except InterpreterError:
        return False
