"""Leads one job through its stages, and turns whatever happens into rows."""

import contextlib
import hashlib
from pathlib import Path

from tflgpu_core._errors import TflgpuError
from tflgpu_core.runtime._cache import default_tuning_folder
from tflgpu_core.runtime._roofline import Roofline
from tflgpu_core.validation._reference import Reference
from tflgpu_flows._diagnosis import diagnose_job
from tflgpu_flows._job import Job, JobEndedError, Row, explain
from tflgpu_flows._peer import benchmark_peer, check_peer
from tflgpu_flows._places import caches_in
from tflgpu_flows._record import Record, Result
from tflgpu_flows._references import collect_references
from tflgpu_flows._stages import Stages
from tflgpu_flows._store import Store
from tflgpu_flows._worker import Worker


def check_model(job: Job, store: Store) -> Result:
    """Everything but the benchmarks. Our verdict is stored before the work that only adds to it."""
    record = Record(Result(job, job.key | {"path": str(job.entry.path), "message": ""}), store)
    model = record.result.model
    references = _reach_verdict(record)
    if "sha256" not in model:
        model |= _identify_unparsed(job)
    record.save()
    if model["status"] == "mismatch":
        with record.turn("diagnosis"):
            model |= _diagnose(job, store)
        record.save()
    if job.peer and references:
        with record.turn(job.peer):
            model |= check_peer(job, references)
        record.save()
    return record.result


def benchmark_model(checked: Result, store: Store, roofline: Roofline | None) -> Result:
    job, record = checked.job, Record(checked, store)
    if checked.wants_benchmark:
        with (
            record.until_ended(),
            record.stage("benchmark", exclusive=True),
            _start_worker(job, job.stage_timeout_seconds + job.benchmark_seconds) as worker,
        ):
            worker.call(Stages.parse, checked.model["sha256"])
            worker.call(Stages.transform)
            checked.latency |= worker.call(Stages.load)
            checked.latency |= worker.call(Stages.steady_state, checked.kernel_sets[0])
            record.rows["kernels"] = worker.call(Stages.profile, roofline)
        record.save()
    if checked.wants_peer_benchmark:
        with record.turn(f"benchmark of {job.peer}", exclusive=True):
            checked.model |= benchmark_peer(job, checked.model)
        record.save()
    return checked


def _reach_verdict(record: Record) -> list[Reference]:
    """Gives the references, if the job got that far."""
    job, model = record.result.job, record.result.model
    references: list[Reference] = []
    with record.until_ended(), contextlib.ExitStack() as stack:
        with record.stage("parse"):
            worker = stack.enter_context(_start_worker(job, job.stage_timeout_seconds))
            record.restart_clock()
            record.add(worker.call(Stages.parse, job.entry.sha256))
        with record.stage("reference"):
            custom_ops = sorted({row["op"] for row in record.rows["ops"] if row["is_custom"]})
            references = collect_references(job, custom_ops)
            record.result.kernel_sets = tuple(reference.kernel_set for reference in references)
        if not model["gpu_ops"]:
            raise JobEndedError("cpu_only", _why_cpu_only(record.rows["ops"]))
        with record.stage("transform"):
            record.add(worker.call(Stages.transform))
        with record.stage("compile"):
            record.add(worker.call(Stages.compile))
        if job.tune_seconds is not None:
            with record.stage("tune", exclusive=True), worker.allowing(job.tune_seconds):
                record.add(worker.call(Stages.tune, default_tuning_folder()))
        with record.stage("validate"):
            record.add(worker.call(Stages.validate, references))
        model["validate_outcome"] = model["status"]
    return references


def _diagnose(job: Job, store: Store) -> Row:
    relative = Path("diagnoses", job.stem)
    try:
        found = diagnose_job(job, store.folder / relative)
    except (JobEndedError, TflgpuError, OSError) as error:
        cause = error.message if isinstance(error, JobEndedError) else explain(error)
        return {"diagnosis_message": f"the diagnosis did not finish: {cause}"}
    reproducer = found.reproducer and str(found.reproducer.relative_to(store.folder))
    return {
        "first_bad_op_index": found.first_bad_op_index,
        "first_bad_op": found.first_bad_op,
        "diagnosis_cause": found.cause,
        "diagnosis_message": found.message,
        "diagnosis_path": str(relative),
        "reproducer_path": reproducer,
    }


def _start_worker(job: Job, deadline_seconds: float) -> Worker[Stages]:
    job.driver_cache.mkdir(exist_ok=True)
    return Worker(Stages(job), deadline_seconds, caches_in(job.driver_cache))


def _why_cpu_only(ops: list[Row]) -> str:
    first = next((f": {row['op']}: {row['reasons'][0]}" for row in ops if row["reasons"]), "")
    return f"the profile put no op on the device{first}"


def _identify_unparsed(job: Job) -> Row:
    with contextlib.suppress(OSError):
        if job.entry.path.is_file():
            with job.entry.path.open("rb") as file:
                return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "file_bytes": file.tell()}
    return {}
