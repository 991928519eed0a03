"""The Prefect flow: a task checks each job, and another benchmarks it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import as_completed
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from tflgpu_core.runtime._roofline import Roofline, measure_roofline
from tflgpu_flows._job import Job, JobEndedError
from tflgpu_flows._locks import machine_lock
from tflgpu_flows._pipeline import benchmark_model, check_model
from tflgpu_flows._places import scratch_folder
from tflgpu_flows._progress import announce, printable, show_count
from tflgpu_flows._record import Result
from tflgpu_flows._run import Run
from tflgpu_flows._statuses import FAILING_STATUSES
from tflgpu_flows._store import Store
from tflgpu_flows._worker import Cancellation, Worker

# A benchmark idles every other job, so benchmarks wait until a batch is checked. The size bounds how many
# driver caches lie on disk meanwhile.
_BATCH_JOBS = 64

_check = task(name="check", cache_policy=NO_CACHE, persist_result=False)(check_model)
_benchmark = task(name="benchmark", cache_policy=NO_CACHE, persist_result=False)(benchmark_model)


class _FailedModelsError(Exception):
    """Gives the flow run a failed state."""


def run_flow(run: Run) -> list[Result]:
    """The results, in the zoo's order."""
    results: list[Result] = []

    @flow(
        name="tflgpu-run",
        flow_run_name=run.id,
        task_runner=ThreadPoolTaskRunner(max_workers=run.config.jobs),
        persist_result=False,
    )
    def run_zoo(scratch: Path) -> None:
        jobs = run.jobs(scratch)
        row = run.row() | {"planned_models": len(jobs), "complete": False, "prefect_flow_run_id": flow_run.id}
        run.store.write("runs", run.id, [row])

        @cache
        def roofline() -> Roofline | None:
            if peaks := _measure_roofline(run):
                row.update(peak_gflop_per_s=peaks.flops_per_s / 1e9, peak_gb_per_s=peaks.bytes_per_s / 1e9)
                run.store.write("runs", run.id, [row])
            return peaks

        show_count(0, len(jobs))
        with Cancellation():
            for start in range(0, len(jobs), _BATCH_JOBS):
                for result in _run_batch(jobs[start : start + _BATCH_JOBS], run.store, roofline):
                    shutil.rmtree(result.job.driver_cache, ignore_errors=True)
                    results.append(result)
                    show_count(len(results), len(jobs))
        failed = sum(result.model["status"] in FAILING_STATUSES for result in results)
        row |= {"complete": True, "finished_at": datetime.now(UTC), "failed_models": failed}
        run.store.write("runs", run.id, [row])
        if failed:
            raise _FailedModelsError(f"{failed} of {len(jobs)} models failed")

    with scratch_folder() as scratch, suppress(_FailedModelsError):
        run_zoo(scratch)
    return sorted(results, key=lambda result: result.job.number)


def _run_batch(
    jobs: Sequence[Job], store: Store, roofline: Callable[[], Roofline | None]
) -> Iterator[Result]:
    """Each job's result, once it is final."""
    futures = [_check.with_options(task_run_name=_name("check", job)).submit(job, store) for job in jobs]
    waiting = []
    for future in as_completed(futures):
        result = future.result()
        announce(f"{result.job.label}: {result.model['status']}")
        if result.wants_benchmark or result.wants_peer_benchmark:
            waiting.append(result)
        else:
            yield result
    if waiting:
        announce(f"Benchmarking {len(waiting)}, one at a time")
    for result in waiting:
        benchmark = _benchmark.with_options(task_run_name=_name("benchmark", result.job))
        yield benchmark(result, store, roofline() if result.wants_benchmark else None)


def _measure_roofline(run: Run) -> Roofline | None:
    try:
        with machine_lock(exclusive=True), Worker(run.device, run.config.stage_timeout_seconds) as worker:
            return worker.call(measure_roofline)
    except JobEndedError as end:
        announce(f"Going on without the device's roofline: {end.message}")
        return None


def _name(verb: str, job: Job) -> str:
    """Prefect treats a name as a format string."""
    return printable(f"{verb} {job.label}").plain.replace("{", "{{").replace("}", "}}")
