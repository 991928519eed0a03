"""Works through jobs on this machine."""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from prefect.futures import as_completed
from prefect.task_runners import ThreadPoolTaskRunner

from tflgpu_flows._benchmark import Rooflines, benchmark_model
from tflgpu_flows._job import Job
from tflgpu_flows._pipeline import check_model
from tflgpu_flows._progress import announce
from tflgpu_flows._record import Result
from tflgpu_flows._worker import Cancellation
from tflgpu_flows.runs._run import Run
from tflgpu_flows.runs._tasks import task_for

# A benchmark idles every other job, so benchmarks wait until a batch is checked. The size bounds how many
# driver caches lie on disk meanwhile.
_BATCH_JOBS = 64


def work_here(run: Run, left: Sequence[Job | Result]) -> Iterator[Result]:
    """Each job's result, once it is final and stored."""
    rooflines = Rooflines()
    with ThreadPoolTaskRunner[Any](max_workers=run.config.jobs) as runner, Cancellation():
        for start in range(0, len(left), _BATCH_JOBS):
            for result in _work_on_batch(runner, run, left[start : start + _BATCH_JOBS], rooflines):
                shutil.rmtree(result.job.driver_cache, ignore_errors=True)
                yield result


def _work_on_batch(
    runner: ThreadPoolTaskRunner[Any], run: Run, batch: Sequence[Job | Result], rooflines: Rooflines
) -> Iterator[Result]:
    waiting = [each for each in batch if isinstance(each, Result)]
    futures = [
        runner.submit(task_for("check", job), {"work": partial(check_model, job, run.store)})
        for job in batch
        if isinstance(job, Job)
    ]
    for future in as_completed(list(futures)):
        result: Result = future.result()
        announce(f"{result.job.label}: {result.model['status']}")
        if result.model["pending"]:
            waiting.append(result)
        else:
            yield result
    if waiting:
        announce(f"Benchmarking {len(waiting)}, one at a time")
    for result in waiting:
        work = partial(benchmark_model, result, run.store, rooflines, run.latency_limit(result.job))
        yield task_for("benchmark", result.job)(work)
