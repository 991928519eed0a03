"""Compares what a job's target computed with the model's float original. The verdict stays as it is."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import cast

from tflgpu_core.errors import InterpreterError, StageError, UsageError, one_line
from tflgpu_core.inputs.steps import Steps
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.tflite.interpreter import kernel_sets_of
from tflgpu_core.tflite.model import shortened
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.baseline import Deviation, compare_with_baseline
from tflgpu_core.workers.worker import call_in_worker
from tflgpu_flows.addresses import redact
from tflgpu_flows.pipeline._stages import Findings
from tflgpu_flows.pipeline.job import Job
from tflgpu_flows.results.rows import BASELINE_ROLE, AccuracyRow, ModelRow
from tflgpu_flows.results.statuses import FAILING_STATUSES
from tflgpu_flows.tasks import Ending


def against_baseline(job: Job, run_model: Callable[[], tuple[Steps, Steps]]) -> Ending[Findings]:
    """`run_model` gives the inputs and the outputs of each step, or raises a `StageError`."""
    baseline = job.entry.baseline
    assert baseline is not None
    try:
        if baseline.problem:
            raise StageError(*baseline.problem)
        if baseline.path == job.entry.path:
            raise StageError("skipped", "the baseline is the model's own file")
        findings = _in_any_kernel_set(job, *run_model())
    except StageError as error:
        message = f"not compared: {redact(error.message)}"
        findings = Findings({"baseline_status": error.status, "baseline_message": message})
    model = findings.model
    return Ending(findings, model["baseline_message"] or "", model["baseline_status"] in FAILING_STATUSES)


def _in_any_kernel_set(job: Job, steps: Steps, outputs: Steps) -> Findings:
    """The fastest that runs the baseline. Each gets a child of its own, which it may kill."""
    failures = []
    for kernel_set in kernel_sets_of(job.options.reference):
        try:
            return call_in_worker(job.options.timeout_seconds, _compare, job, steps, outputs, kernel_set)
        except StageError as failure:
            failures.append(failure)
            if failure.status not in ("no_reference", "crashed"):
                break
    raise failures[0]


def _compare(job: Job, steps: Steps, outputs: Steps, kernel_set: str) -> Findings:
    """Runs in a child, which loads no OpenCL driver."""
    entry = job.bound_entry
    assert entry.baseline and entry.baseline.path
    plan, baseline = entry.make_plan(), read_model(entry.baseline.path, entry.limits)
    try:
        deviations = compare_with_baseline(plan, steps, outputs, baseline, LiteRtCpu(kernel_set))
    except InterpreterError as error:
        raise StageError("no_reference", f"the baseline does not run: {one_line(error)}") from error
    except UsageError as error:
        raise StageError("invalid", one_line(error)) from error
    accuracy = [
        cast(AccuracyRow, {**row.pop("place"), **row, "role": BASELINE_ROLE, "reference": kernel_set})
        for deviation in deviations
        for row in map(asdict, deviation.steps)
    ]
    return Findings(_summarise(deviations, len(plan.subgraph.outputs)), accuracy=accuracy)


def _summarise(deviations: Sequence[Deviation], outputs: int) -> ModelRow:
    """The largest error and the lowest agreement, which need not be those of one output."""
    columns, figures = ModelRow(baseline_status="compared"), []

    def where(deviation: Deviation) -> str:
        return f" in {shortened(deviation.name)!r}" * (outputs > 1)

    if numeric := [each for each in deviations if not each.holds_labels]:
        furthest = max(numeric, key=lambda each: each.worst.relative_l2)
        error, cosine = furthest.worst.relative_l2, furthest.worst.cosine
        columns |= {
            "baseline_output": furthest.name,
            "baseline_relative_l2": error,
            "baseline_cosine": cosine,
        }
        figures.append(f"relative L2 error {error:.2%}{where(furthest)}")
        if cosine is not None:
            figures.append(f"cosine {cosine:.4f}")
    if shares := [(share, each) for each in deviations if (share := each.top1_agreement) is not None]:
        share, lowest = min(shares, key=lambda pair: pair[0])
        columns["baseline_top1_agreement"] = share
        figures.append(f"top-1 agreement {share:.1%}{where(lowest)}")
    if len(deviations) < outputs:
        figures.append(f"with a partner of the same shape for only {len(deviations)} of {outputs} outputs")
    return columns | {"baseline_message": ", ".join(figures)}
