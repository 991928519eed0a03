"""Finds the first op that a compiler gets wrong, and whether the op, a pass or the precision is to blame."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from tflgpu_core.diagnosis._precision import find_fp32_ops
from tflgpu_core.diagnosis._reproducer import site_at, sites_between, smallest_failing
from tflgpu_core.diagnosis.finding import Diagnosis, listed, name_of_site
from tflgpu_core.errors import OperandError
from tflgpu_core.passes.pipeline import PASS_NAMES
from tflgpu_core.planning.transform import transform
from tflgpu_core.targets.base import Compiler
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.compare import Comparison, failed
from tflgpu_core.validation.kernels import compare_kernels, ops_of_kernel
from tflgpu_core.validation.op_by_op import compare_ops
from tflgpu_core.validation.verdict import validate

_ALONE = ("op", "op_in_float")


def diagnose_compiler(case: Case, target: Compiler, deadline: float) -> Diagnosis:
    if not case.plan.coverage.partitions:
        return Diagnosis("none", "the profile put no op on the device", "cpu_only")
    verdict = validate(case, target, op_by_op=True)
    rows = verdict.comparisons
    if verdict.status != "mismatch":
        return Diagnosis("none", verdict.message, verdict.status, rows)
    if failed(rows, "overflow") or not failed(rows):  # The validation ended before it had seen the ops.
        with contextlib.suppress(OperandError):
            rows = rows + compare_ops(case.trace, target, case.tolerances(target.precision).inner)
    if not failed(rows):
        return Diagnosis("failure", verdict.message, verdict.status, rows)
    found = _locate(case, target, Diagnosis("op", verdict.message, verdict.status, rows), deadline)
    if target.precision == "fp16" and found.cause != "program":
        if kept := find_fp32_ops(case, target, verdict.comparisons, deadline):
            cause = "precision" if found.cause == "op" else found.cause
            found = replace(found, cause=cause, keep_fp32=kept, confirmed=True)
            return _adding(found, f"with {listed(kept)} kept in fp32, the model agrees")
        found = _adding(found, "keeping ops in fp32 does not cure it")
    return _explain(case, target, found) if found.cause == "op" else found


def _adding(found: Diagnosis, remark: str) -> Diagnosis:
    return replace(found, message=f"{found.message}; {remark}")


def _locate(case: Case, target: Compiler, found: Diagnosis, deadline: float) -> Diagnosis:
    """Adds the culprit and its reproducer."""
    rows = found.comparisons
    first = next(iter(failed(rows, "overflow") or failed(rows, *_ALONE) or failed(rows, "kernel")), None)
    if first is None:
        if failed(rows, "repeat"):
            remark = "every op and kernel is right, so the memory plan, a race or the driver is at fault"
            return _adding(replace(found, cause="program"), remark)
        if failed(rows, "in_turns"):
            remark = "the signature is right by itself, so the state that it finds is at fault"
            return _adding(replace(found, cause="program"), remark)
        remark = "no op or kernel is wrong by itself: their rounding errors build up"
        return _adding(replace(found, cause="accumulation"), remark)
    place, overflows = first.place, first.place.role == "overflow"

    def fails(part: Case) -> bool:
        verdict = validate(part, target)
        return verdict.status == "mismatch" and bool(failed(verdict.comparisons, "overflow")) == overflows

    found = replace(found, cause="overflow" if overflows else "op", culprit=site_at(case, place))
    if place.role == "kernel":
        before = [op.index for op in case.plan.device_ops if op.index <= max(ops_of_kernel(place))]
        suspects = [sites_between(case, ops) for ops in (ops_of_kernel(place), before)]
    else:
        suspects = [[site_at(case, place)]]
    for sites in suspects:
        if excerpt := smallest_failing(case, sites, place, fails, deadline):
            source = target.load(excerpt.case.plan).source
            found = replace(found, culprit=excerpt.sites[-1], reproducer=excerpt.case, kernel=source)
            if place.role != "kernel":
                return found
            ops = listed([site.operator.index for site in excerpt.sites])
            return _adding(found, f"it takes {ops} to make {name_of_site(excerpt.sites[-1])} go wrong")
    return _adding(found, "it does not fail once it is cut out, so there is no reproducer")


def _explain(case: Case, target: Compiler, found: Diagnosis) -> Diagnosis:
    """Tells a pass's fault from an op's, and tries the cure on the real program."""
    small = found.reproducer or case
    if bad_pass := _first_bad_pass(small, target):
        cured = validate(case, target.without([bad_pass])).status != "mismatch"
        found = replace(found, cause="pass", bad_pass=bad_pass, confirmed=cured)
        outcome = "agrees" if cured else "still disagrees"
        return _adding(found, f"the pass {bad_pass} brings the fault in, and without it the model {outcome}")
    in_kernel = _a_kernel_is_wrong(small, target.without(PASS_NAMES))
    layer = "its kernel, the runtime or the driver" if in_kernel else "its lowering"
    found = _adding(found, f"it is wrong with no pass on, and the fault lies in {layer}")
    # An op alone has other kernels than it has in the model, so a kernel's fault may be theirs only.
    if in_kernel and not failed(found.comparisons, "output") and not _a_kernel_is_wrong(case, target):
        return _adding(replace(found, confirmed=False), "the real program's kernels do not show it")
    wrong = _wrong_ops(case, found)
    if validate(case.keeping(on_cpu=wrong), target).status == "mismatch":
        return _adding(
            replace(found, confirmed=False), f"with {listed(wrong)} on the CPU, a mismatch remains"
        )
    found = replace(found, confirmed=True, keep_on_cpu=wrong)
    return _adding(found, f"with {listed(wrong)} on the CPU, the model agrees")


def _first_bad_pass(case: Case, target: Compiler) -> str | None:
    """Switches them on in their order, since one may only make the pattern that a later one gets wrong."""
    active = {report.name for _, report in transform(case.plan).passes if report.rewrites}
    if not active or validate(case, target.without(PASS_NAMES)).status == "mismatch":
        return None
    *earlier, last = (name for name in PASS_NAMES if name in active)
    for name in earlier:
        if validate(case, target.without(PASS_NAMES[PASS_NAMES.index(name) + 1 :])).status == "mismatch":
            return name
    return last


def _a_kernel_is_wrong(case: Case, target: Compiler) -> bool:
    """Whether the device computes something else than the IR says."""
    tolerance = case.tolerances(target.precision).inner
    return bool(failed(compare_kernels(case.trace, target, target.load(case.plan), tolerance)))


def _wrong_ops(case: Case, found: Diagnosis) -> list[int]:
    """A fault seldom strikes one op only. For an op in a loop, that is the loop."""
    rows: list[Comparison] = failed(found.comparisons, *_ALONE, "kernel")
    sites = [*(site_at(case, row.place) for row in rows), *filter(None, [found.culprit])]
    return sorted({(frame.caller or operator).index for frame, operator in sites})
