"""Works through jobs on a Dask cluster. Only this process writes rows, so a task may well run twice."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import dask
import distributed
from prefect.settings import get_current_settings
from prefect_dask import DaskTaskRunner

from tflgpu_core._errors import UsageError
from tflgpu_flows._job import Job, explain
from tflgpu_flows._pipeline import check_model
from tflgpu_flows._progress import announce
from tflgpu_flows._record import Result
from tflgpu_flows.cluster._fleet import Fleet
from tflgpu_flows.cluster._remote import work_remotely
from tflgpu_flows.runs._run import Run
from tflgpu_flows.runs._tasks import task_for

_TASKS_PER_WORKER = 2  # Each holds its model's bytes, here and in the scheduler.
_MUSTER_SECONDS = 2


def work_on_cluster(run: Run, left: Sequence[Job | Result]) -> Iterator[Result]:
    """Each job's result, once it is final and stored."""
    queue = deque(each.job if isinstance(each, Result) else each for each in left)
    flying: dict[Any, tuple[Job, Any]] = {}
    api_url = str(get_current_settings().api.url)
    with (
        dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}),
        DaskTaskRunner(address=run.config.dask) as runner,
        runner.client.as_current(),
    ):
        fleet = Fleet(runner.client, run.config)
        while queue or flying:
            if runner.client.status != "running":
                raise UsageError("the Dask scheduler has gone; --resume goes on once it is back")
            room = fleet.muster(run.sites, api_url) * _TASKS_PER_WORKER
            while queue and len(flying) < room:
                job = queue.popleft()
                if (files := _files_of(job)) is None:
                    yield check_model(job, run.store)  # It ends at once, with the cause.
                    continue
                work = partial(work_remotely, job, files, run.store.locate(""), run.latency_limit(job))
                with dask.annotate(resources=fleet.resources[job.device.name]):
                    future = runner.submit(task_for("run", job), {"work": work})
                flying[future.wrapped_future] = job, future
            if not room and not flying:
                time.sleep(_MUSTER_SECONDS)
            with contextlib.suppress(TimeoutError):
                distributed.wait(list(flying), _MUSTER_SECONDS, "FIRST_COMPLETED")
            for landed in [each for each in flying if each.done()]:
                yield _deliver(run, *flying.pop(landed))


def _files_of(job: Job) -> dict[Path, bytes] | None:
    """None if the model is not fit to be sent."""
    entry = job.entry
    with contextlib.suppress(OSError):
        if (
            not entry.problem
            and entry.path.is_file()
            and entry.path.stat().st_size <= entry.limits.file_bytes
        ):
            paths = {entry.path, *(path for spec in entry.inputs for path in spec.files)}
            return {path: path.read_bytes() for path in paths}
    return None


def _deliver(run: Run, job: Job, future: Any) -> Result:
    try:
        result, files = cast(tuple[Result, dict[str, bytes]], future.result())
    except distributed.KilledWorker:
        problem = "crashed", "each Dask worker that ran it died"
        return check_model(replace(job, entry=replace(job.entry, problem=problem)), run.store)
    except Exception as error:
        cause = f"{job.label} could not be run on the cluster ({explain(error)})"
        raise UsageError(f"{cause}; --resume goes on from there") from error
    for relative, content in files.items():
        if not (relative.startswith("artifacts/") and run.store.has_file(relative)):
            run.store.write_file(relative, content)
    announce(f"{job.label}: {result.model['status']}, on {result.model['host']}")
    return result
