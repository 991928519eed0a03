"""The rows of one job, from the stages that find them to the tables."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

from tflgpu_core.errors import StageError
from tflgpu_core.options import OPENCL
from tflgpu_core.workers.resources import MemoryCap
from tflgpu_flows.addresses import redact
from tflgpu_flows.pipeline._stages import Findings
from tflgpu_flows.pipeline.job import Job
from tflgpu_flows.pipeline.locks import machine_lock
from tflgpu_flows.progress import show_stage
from tflgpu_flows.results.rows import AccuracyRow, LatencyRow, ModelRow, Row
from tflgpu_flows.results.statuses import AGREEING_STATUSES, FAILING_STATUSES
from tflgpu_flows.results.store import Store
from tflgpu_flows.tasks import Ending, run_task

Value = TypeVar("Value")

_DETAILS = ("ops", "passes", "accuracy", "kernels")


@dataclass
class Result:
    """What is kept of a job once its rows are stored."""

    job: Job
    model: ModelRow
    latency: LatencyRow = field(default_factory=LatencyRow)

    @property
    def wants_benchmark(self) -> bool:
        return self.job.options.benchmark_seconds > 0 and self.model["status"] in AGREEING_STATUSES


def describe_job(job: Job) -> ModelRow:
    """The columns of `models` that need no work."""
    entry, expected = job.entry, job.entry.expected_status
    return {
        "run_id": job.run_id,
        "path": entry.origin or str(entry.path),
        "tags": list(entry.tags),
        "expected_status": expected.get(job.target.name) if isinstance(expected, dict) else expected,
        "advisory": job.advisory,
        "require_gpu": bool(entry.require_gpu) and not job.advisory,
        "device_kind": job.target.device.kind,
        "driver_version": job.target.device.driver,
        "fingerprint": job.fingerprint,
        "baseline_path": entry.baseline.origin if entry.baseline else None,
        "baseline_sha256": entry.baseline.sha256 if entry.baseline else None,
    }


class Record:
    def __init__(self, result: Result, store: Store) -> None:
        self.result, self._store = result, store
        self._unsaved: dict[str, Sequence[Row]] = {}  # By table.
        self._cap = MemoryCap(result.job.options.memory_limit_bytes)

    def stage(self, name: str, work: Callable[[], None], *, exclusive: bool = False) -> bool:
        """Runs one of `STAGES`, and says whether the job goes on."""
        model = self.result.model

        def timed() -> Ending[bool]:
            model["stage"], outcome = name, "passed"
            self.restart_clock()
            try:
                work()
            except StageError as error:
                model.update({"status": error.status, "message": redact(error.message)})
                outcome = error.status
                return Ending(False, f"{error.status}: {model['message']}", error.status in FAILING_STATUSES)
            finally:
                seconds = time.perf_counter() - self._started
                model.update(cast(ModelRow, {f"{name}_outcome": outcome, f"{name}_seconds": seconds}))
            if name == "validate":
                model["validate_outcome"] = model["status"]
            return Ending(True, _describe_stage(name, self.result), model.get("status") in FAILING_STATUSES)

        return self.task(name, timed, exclusive=exclusive)

    def task(self, name: str, work: Callable[[], Ending[Value]], *, exclusive: bool = False) -> Value:
        """Runs the work as a task, with the machine's lock held and a cap on the workers that it starts."""
        job = self.result.job

        def in_turn() -> Ending[Value]:
            show_stage(job.number, f"{job.label}: waiting for its turn")
            with machine_lock(exclusive=exclusive), self._cap:
                show_stage(job.number, f"{job.label}: {name}")
                try:
                    return work()
                finally:
                    show_stage(job.number, None)

        return run_task(name, job.label, in_turn)

    def restart_clock(self) -> None:
        self._started = time.perf_counter()

    def add(self, findings: Findings) -> None:
        self.result.model |= findings.model
        self.result.latency |= findings.latency
        self._unsaved |= {table: rows for table in _DETAILS if (rows := getattr(findings, table))}
        if findings.artifact:
            column, suffix, text = findings.artifact
            self.result.model[column] = self._store.add_artifact(text, suffix)

    def extend(self, findings: Findings) -> None:
        """As `add`, but its rows of `accuracy` join those that wait to be saved."""
        earlier = cast(Sequence[AccuracyRow], self._unsaved.get("accuracy", ()))
        self.add(replace(findings, accuracy=[*earlier, *findings.accuracy]))

    def save(self, *, pending: str | None) -> None:
        """The row in `models` goes last, so that whoever sees it finds the others."""
        result, job = self.result, self.result.job
        result.model["pending"] = pending
        peak = max(self._cap.peak_bytes, result.model.get("peak_memory_bytes") or 0)
        result.model["peak_memory_bytes"] = peak or None
        latency = [result.latency] if "median_ms" in result.latency else []
        self._unsaved |= {"latency": latency, "models": [result.model]}
        for table, rows in self._unsaved.items():
            self._store.write(
                table, job.stem, [{**job.key._asdict(), "run_id": job.run_id, **row} for row in rows]
            )
        self._unsaved = {}


def _describe_stage(name: str, result: Result) -> str:
    """Says in a line what a stage has found."""
    model, is_ours = result.model, result.job.target.name == OPENCL
    match name:
        case "parse" if not is_ours:
            return f"{model['total_ops']} ops"
        case "parse" | "compile" if name == "parse" or not is_ours:
            return f"{model['gpu_ops']} of {model['total_ops']} ops on the GPU"
        case "reference":
            return f"it runs in the CPU kernel sets {', '.join(model['cpu_kernel_sets'])}"
        case "transform":
            return f"partitions: {model['partitions']}"
        case "compile" | "tune":
            return f"kernels: {model['unique_kernels']}; launches: {model['launches']}"
        case "benchmark":
            return f"{result.latency['median_ms']:.3f} ms; {result.latency['cpu_median_ms']:.3f} ms in LiteRT"
    return f"{model['status']}: {model['message']}"
