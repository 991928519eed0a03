"""Leads one job through its stages, and turns whatever happens into rows."""

import errno
import json
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tflgpu_core.errors import StageError, TflgpuError
from tflgpu_core.inputs.steps import Steps
from tflgpu_core.options import LITERT_PROFILE
from tflgpu_core.planning.litert.profile import CHECKED_VERSION
from tflgpu_core.planning.placement import FOLDED_FOR_THE_CPU, HALF_WEIGHTS
from tflgpu_core.targets.litert_gpu.target import LiteRtGpu
from tflgpu_core.targets.opencl.runtime.cache import default_tuning_folder
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.workers.resources import OUT_OF_MEMORY
from tflgpu_flows.addresses import explain
from tflgpu_flows.paths import file_sha256
from tflgpu_flows.pipeline._baseline import against_baseline
from tflgpu_flows.pipeline._reference_cache import references_of
from tflgpu_flows.pipeline._stages import CompilerStages, Findings, Stages, stages_for, start_worker
from tflgpu_flows.pipeline.binding import bind_job
from tflgpu_flows.pipeline.diagnosis import diagnose_job
from tflgpu_flows.pipeline.job import Job
from tflgpu_flows.pipeline.record import Record, Result, describe_job
from tflgpu_flows.results.rows import ModelRow, OpRow
from tflgpu_flows.results.statuses import AGREEING_STATUSES
from tflgpu_flows.results.store import Store
from tflgpu_flows.tasks import Ending

_LEAST_FREE_BYTES = 8 << 20


def check_model(job: Job, store: Store) -> Result:
    """Does all but the benchmark. The verdict is stored before the diagnosis, which only adds to it."""
    result = Result(job, describe_job(job) | {"host": platform.node(), "message": ""})
    record, model = Record(result, store), result.model
    with ExitStack() as stack:
        (check := _Check(record, stack)).reach_verdict()
        if job.entry.baseline:
            record.extend(record.task("baseline", partial(against_baseline, result.job, check.last_run)))
    job = result.job  # With its shapes bound.
    if model["status"] in ("timeout", "inconclusive") or model["message"].startswith(OUT_OF_MEMORY):
        model["message"] += job.advice_on_sizes
    if model["status"] in ("error", "crashed", "no_reference"):
        _check_disk(job.driver_cache.parent)
    if "sha256" not in model and (sha256 := file_sha256(job.entry.path)):
        model |= {"sha256": sha256, "file_bytes": job.entry.path.stat().st_size}
    if model["status"] == "mismatch" or check.target_failed:
        record.save(pending="check")
        model |= record.task("diagnose", partial(_diagnose, job, store))
    if isinstance(job.target, LiteRtGpu):
        check.name_the_op()
        model["hazards"] = [*(model.get("hazards") or ()), *_surprises(model)] or model.get("hazards")
    record.save(pending="benchmark" if result.wants_benchmark else None)
    return result


class _Check:
    """The stages up to the verdict. They share one worker, which ends with `stack`."""

    def __init__(self, record: Record, stack: ExitStack) -> None:
        self._record, self._stack, self._model = record, stack, record.result.model
        self._is_ours = isinstance(self._job.target, OpenCl)

    def reach_verdict(self) -> None:
        record, model = self._record, self._model
        if not record.stage("parse", self._parse):
            return
        if not record.stage("reference", self._reference):
            if model["status"] == "no_reference" and not self._is_ours:
                record.task("compile", self._try_to_load)
            return
        if not (self._is_ours or record.stage("compile", partial(self._call, Stages.compile))):
            return
        if not model["partitions"]:
            model |= {"status": "cpu_only", "message": _why_cpu_only(self._ops)}
        elif not self._is_ours or (
            record.stage("transform", partial(self._call, CompilerStages.transform))
            and record.stage("compile", partial(self._call, CompilerStages.compile))
            and (self._job.tune_seconds is None or record.stage("tune", self._tune, exclusive=True))
        ):
            record.stage("validate", self._validate)

    def last_run(self) -> tuple[Steps, Steps]:
        """Gives the inputs and outputs of each step, and ends the worker, which frees its memory."""
        model = self._model
        if model["status"] not in (*AGREEING_STATUSES, "mismatch", "cpu_only"):
            raise StageError("skipped", "the model itself gave no outputs")
        kernel_set = model["cpu_kernel_sets"][0] if model["status"] == "cpu_only" else None
        with self._stack:
            return self._worker.call(Stages.run_ordinary_steps, kernel_set)

    @property
    def target_failed(self) -> bool:
        """Whether another runtime than ours refused a model that the CPU runs, or died of it."""
        model = self._model
        stopped = model["status"] in ("error", "crashed") and not model["message"].startswith(OUT_OF_MEMORY)
        return stopped and not self._is_ours and model["stage"] in ("compile", "validate")

    def name_the_op(self) -> None:
        """Adds to the row of such a model the op that the diagnosis blames, or else the profile's guess."""
        model, index = self._model, self._model.get("first_bad_op_index")
        if self.target_failed and index is not None:
            if (
                index < len(self._ops)
                and self._ops[index]["op"] == model["first_bad_op"]
                and not model["gpu_ops"]
            ):
                self._ops[index]["reasons"] = [model["message"]]
                self._record.add(Findings(ops=self._ops))
            model["message"] += f"; the cause is op {index} ({model['first_bad_op']})"
        elif self.target_failed and model["litert_prediction"]:
            model["message"] += f"; by the profile {LITERT_PROFILE}, it {model['litert_prediction']}"

    @property
    def _job(self) -> Job:
        return self._record.result.job

    def _call(self, stage: Callable[..., Findings], *arguments: object) -> None:
        self._record.add(findings := self._worker.call(stage, *arguments))
        if findings.ops or stage is Stages.parse:
            self._ops: Sequence[OpRow] = findings.ops

    def _parse(self) -> None:
        if self._job.entry.problem:
            raise StageError(*self._job.entry.problem)
        job = self._record.result.job = bind_job(self._job)
        self._worker = self._stack.enter_context(start_worker(stages_for(job, job.target), job.driver_cache))
        self._record.restart_clock()
        self._call(Stages.parse, job.entry.sha256)
        self._call(Stages.predict)

    def _reference(self) -> None:
        compared = bool(self._model["partitions"]) or not self._is_ours  # No cap holds the run's own memory.
        self._references, self._failures = references_of(self._job, self._worker, self._ops, compared)
        self._model["cpu_kernel_sets"] = [reference.kernel_set for reference in self._references]

    def _try_to_load(self) -> Ending[None]:
        """For the coverage alone. A failure is put down to the ops that it names."""
        try:
            self._call(Stages.compile)
        except StageError as error:
            for op in self._ops:
                if re.search(rf"(?<!\w){re.escape(op['op'])}(?!\w)", error.message):
                    op["reasons"] = [error.message]
            self._record.add(Findings(ops=self._ops))
            return Ending(None, f"{error.status}: {error}", False)
        return Ending(None, f"{self._model['gpu_ops']} of {self._model['total_ops']} ops on the GPU", False)

    def _tune(self) -> None:
        with self._worker.allowing(self._job.tune_seconds or 0):
            self._call(CompilerStages.tune, default_tuning_folder())

    def _validate(self) -> None:
        earlier = self._model.get("hazards") or ()
        self._call(Stages.validate, self._references)
        self._model["hazards"] = [*earlier, *(self._model["hazards"] or ())]
        if self._model["status"] == "mismatch":
            _check_none_starved(self._failures, self._model["message"])


def _surprises(model: ModelRow) -> Iterator[str]:
    """Says so if the accelerator did not do what the profile predicted."""
    prediction, status = model.get("litert_prediction"), model["status"]
    is_fine = status in AGREEING_STATUSES and model["gpu_ops"] == model["total_ops"]
    was_measured = model["stage"] in ("compile", "validate") and not model["message"].startswith(
        OUT_OF_MEMORY
    )
    if was_measured and status not in ("timeout", "inconclusive") and bool(prediction) == is_fine:
        profile = f"the profile {LITERT_PROFILE}, which was checked against LiteRT {CHECKED_VERSION},"
        yield f"{profile} predicted {f'otherwise: {prediction}' if prediction else 'no fault'}"


def _check_none_starved(failures: dict[str, StageError], mismatch: str) -> None:
    """A kernel set that had no memory to run might have agreed with us."""
    for failure in failures.values():
        if failure.message.startswith(OUT_OF_MEMORY):
            raise StageError("error", f"{failure.message}; against the other kernel sets alone, {mismatch}")


def _check_disk(folder: Path) -> None:
    """A compiler that cannot write fails in ways that would pass for the model's fault."""
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def _diagnose(job: Job, store: Store) -> Ending[ModelRow]:
    relative, draft = f"diagnoses/{job.stem}", job.driver_cache.absolute() / "diagnosis"
    try:
        report = diagnose_job(job, draft)
    except (TflgpuError, OSError) as error:
        message = f"the diagnosis did not finish: {explain(error)}"
        return Ending({"diagnosis_message": message}, message, True)
    drafted, stored = (json.dumps(place)[1:-1].encode() for place in (str(draft), store.locate(relative)))
    for file in draft.iterdir():
        content = file.read_bytes()
        content = content.replace(drafted, stored) if file.suffix == ".json" else content
        store.write_file(f"{relative}/{file.name}", content)
    op = report["first_bad_op"] or {}
    columns: ModelRow = {
        "first_bad_op_index": op.get("index"),
        "first_bad_op": op.get("op"),
        "diagnosis_cause": report["cause"],
        "diagnosis_message": report["message"],
        "diagnosis_path": relative,
        "reproducer_path": report["reproducer"] and f"{relative}/{Path(report['reproducer']).name}",
    }
    return Ending(columns, report["message"], False)


def _why_cpu_only(ops: Sequence[OpRow]) -> str:
    refused = [
        row for row in ops if row["reasons"] and row["reasons"][0] not in (FOLDED_FOR_THE_CPU, HALF_WEIGHTS)
    ]
    if not refused:
        return "no op is left to run on the device, since every output is a constant or an input"
    return f"no op runs on the GPU: {refused[0]['op']}: {refused[0]['reasons'][0]}"
