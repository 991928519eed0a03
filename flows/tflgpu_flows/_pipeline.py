"""Leads one job through its stages, and turns whatever happens into rows."""

import contextlib
import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from tflgpu_flows._host import usable_cores
from tflgpu_flows._job import Job, JobEndedError, Row
from tflgpu_flows._locks import machine_lock
from tflgpu_flows._progress import show_stage
from tflgpu_flows._references import collect_references
from tflgpu_flows._stages import Findings, Stages
from tflgpu_flows._store import Store
from tflgpu_flows._worker import Worker


@dataclass
class Result:
    """What is kept of a job once its rows are stored."""

    job: Job
    model: Row
    latency: Row = field(default_factory=dict)
    kernel_sets: tuple[str, ...] = ()  # Those that ran the model, the fastest first.

    @property
    def wants_benchmark(self) -> bool:
        return self.job.benchmark_seconds > 0 and self.model["status"] in ("passed", "inconclusive")


def check_model(job: Job, store: Store) -> Result:
    """Every stage but the benchmark."""
    record = _Record(Result(job, job.key | {"path": str(job.entry.path), "message": ""}), store)
    with record.until_ended(), contextlib.ExitStack() as stack:
        with record.stage("parse"):
            worker = stack.enter_context(_start_worker(job, job.stage_timeout_seconds))
            record.restart_clock()
            record.add(worker.call(Stages.parse, job.entry.sha256))
        with record.stage("reference"):
            custom_ops = sorted({row["op"] for row in record.rows["ops"] if row["is_custom"]})
            references = collect_references(job, custom_ops)
            record.result.kernel_sets = tuple(reference.kernel_set for reference in references)
        if not record.result.model["gpu_ops"]:
            raise JobEndedError("cpu_only", _why_cpu_only(record.rows["ops"]))
        with record.stage("transform"):
            record.add(worker.call(Stages.transform))
        with record.stage("compile"):
            record.add(worker.call(Stages.compile))
        with record.stage("validate"):
            record.add(worker.call(Stages.validate, references))
        record.result.model["validate_outcome"] = record.result.model["status"]
    if "sha256" not in record.result.model:
        record.result.model |= _identify_unparsed(job)
    return record.save()


def benchmark_model(checked: Result, store: Store) -> Result:
    job, record = checked.job, _Record(checked, store)
    threads = job.device.compute_units if job.device.kind == "cpu" else usable_cores()
    deadline = job.stage_timeout_seconds + job.benchmark_seconds
    with record.until_ended(), record.stage("benchmark"), _start_worker(job, deadline) as worker:
        worker.call(Stages.parse, checked.model["sha256"])
        worker.call(Stages.transform)
        checked.latency |= worker.call(Stages.load)
        checked.latency |= worker.call(Stages.steady_state, checked.kernel_sets[0], threads)
        record.rows["kernels"] = worker.call(Stages.profile)
    return record.save()


def _start_worker(job: Job, deadline_seconds: float) -> Worker[Stages]:
    job.driver_cache.mkdir(exist_ok=True)
    caches = dict.fromkeys(("POCL_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME"), str(job.driver_cache))
    return Worker(Stages(job), deadline_seconds, caches)


def _why_cpu_only(ops: list[Row]) -> str:
    first = next((f": {row['op']}: {row['reasons'][0]}" for row in ops if row["reasons"]), "")
    return f"the profile put no op on the device{first}"


def _identify_unparsed(job: Job) -> Row:
    with contextlib.suppress(OSError):
        if job.entry.path.is_file():
            with job.entry.path.open("rb") as file:
                return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "file_bytes": file.tell()}
    return {}


class _Record:
    """The rows of one job, as they come in."""

    def __init__(self, result: Result, store: Store) -> None:
        self.result, self._store = result, store
        self.rows: dict[str, list[Row]] = {}

    @contextlib.contextmanager
    def until_ended(self) -> Iterator[None]:
        try:
            yield
        except JobEndedError as end:
            self.result.model |= {"status": end.status, "message": end.message}

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        job, model = self.result.job, self.result.model
        show_stage(job, "waiting for its turn")
        with machine_lock(exclusive=name == "benchmark"):
            show_stage(job, name)
            model |= {"stage": name, f"{name}_outcome": "passed"}
            self.restart_clock()
            try:
                yield
            except JobEndedError as end:
                model[f"{name}_outcome"] = end.status
                raise
            finally:
                model[f"{name}_seconds"] = time.perf_counter() - self._started
                show_stage(job, None)

    def restart_clock(self) -> None:
        self._started = time.perf_counter()

    def add(self, findings: Findings) -> None:
        self.result.model |= findings.columns
        self.result.latency |= findings.latency
        self.rows |= findings.rows
        for column, (suffix, text) in findings.artifacts.items():
            self.result.model[column] = self._store.add_artifact(text, suffix)

    def save(self) -> Result:
        """The row in `models` goes last, so that whoever sees it finds the others."""
        result, job = self.result, self.result.job
        latency = [result.latency] if "median_ms" in result.latency else []
        for table, rows in (self.rows | {"latency": latency, "models": [result.model]}).items():
            self._store.write(table, f"{job.run_id}-{job.number:06}", [job.key | row for row in rows])
        return result
