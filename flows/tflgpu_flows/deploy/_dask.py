"""Works through jobs on a Dask cluster. Only this process writes rows, so a task may well run twice."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar, cast

import dask
import distributed
from prefect.settings import get_current_settings
from prefect_dask import DaskTaskRunner

from tflgpu_core.errors import UsageError
from tflgpu_core.targets.litert_gpu.adapter import Adapter
from tflgpu_core.targets.opencl.runtime.devices import Device
from tflgpu_flows.addresses import explain
from tflgpu_flows.config.run_config import RunConfig
from tflgpu_flows.deploy._dask_fleet import Fleet, find_in_cluster
from tflgpu_flows.deploy._dask_worker import convert_remotely, resource_of, work_remotely
from tflgpu_flows.pipeline.check import check_model
from tflgpu_flows.pipeline.conversion.job import ConversionJob
from tflgpu_flows.pipeline.conversion.stage import convert_and_store
from tflgpu_flows.pipeline.job import Job
from tflgpu_flows.pipeline.machine import Machine
from tflgpu_flows.pipeline.record import Result
from tflgpu_flows.pipeline.run import Run
from tflgpu_flows.progress import announce
from tflgpu_flows.results.rows import ConversionRow
from tflgpu_flows.tasks import Ending, task_for, value_of
from tflgpu_flows.zoo.entry import Entry

Value = TypeVar("Value")

_TASKS_PER_WORKER = 2  # Each holds its model's bytes, here and in the scheduler.
_MUSTER_SECONDS = 2
_NAMED_BY_CONTENT = ("artifacts/", "converted/")


@dataclass(frozen=True)
class _Errand(Generic[Value]):
    """One task for the cluster."""

    label: str
    entry: Entry
    device: Device | Adapter  # What its worker must have.
    remotely: Callable[[dict[Path, bytes]], Ending[tuple[Value, dict[str, bytes]]]]  # Files in, files out.
    here: Callable[[Entry], Value]  # For an entry that ends at once, with the cause.


class DaskExecutor:
    def find_machines(self, config: RunConfig) -> Sequence[Machine]:
        return find_in_cluster(config)

    def work(self, run: Run, left: Sequence[Job | Result]) -> Generator[Result, None, None]:
        jobs = (each.job if isinstance(each, Result) else each for each in left)
        with contextlib.closing(_work_on_cluster(run, [_check(run, job) for job in jobs])) as results:
            for result in results:
                announce(f"{result.job.label}: {result.model['status']}, on {result.model['host']}")
                yield result

    def convert(self, run: Run, jobs: Sequence[ConversionJob]) -> Generator[ConversionRow, None, None]:
        return _work_on_cluster(run, [_conversion(run, job) for job in jobs])


def _check(run: Run, job: Job) -> _Errand[Result]:
    remotely = partial(work_remotely, job, run.store.locate(""), run.latency_limit(job))

    def here(entry: Entry) -> Result:
        return check_model(replace(job, entry=entry), run.store)

    return _Errand(job.label, job.entry, job.target.device, remotely, here)


def _conversion(run: Run, job: ConversionJob) -> _Errand[ConversionRow]:
    remotely = partial(convert_remotely, job, run.store.locate(""))

    def here(entry: Entry) -> ConversionRow:
        return convert_and_store(replace(job, entry=entry), run.store)

    return _Errand(job.label, job.entry, run.converting_machine.device, remotely, here)


def _work_on_cluster(run: Run, errands: Sequence[_Errand[Value]]) -> Generator[Value, None, None]:
    queue = deque(errands)
    flying: dict[distributed.Future, _Errand[Value]] = {}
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
            room = fleet.muster(run.machines, api_url) * _TASKS_PER_WORKER
            while queue and len(flying) < room:
                errand = queue.popleft()
                if (files := _files_of(errand.entry)) is None:
                    yield errand.here(errand.entry)
                    continue
                work = partial(errand.remotely, files)
                with dask.annotate(resources=fleet.resources[resource_of(errand.device)]):
                    future = runner.submit(task_for("dispatch", errand.label), {"work": work})
                flying[future.wrapped_future] = errand
            if not room and not flying:
                time.sleep(_MUSTER_SECONDS)
            with contextlib.suppress(TimeoutError):
                distributed.wait(list(flying), _MUSTER_SECONDS, "FIRST_COMPLETED")
            for landed in [each for each in flying if each.done()]:
                yield _deliver(run, flying.pop(landed), landed)


def _files_of(entry: Entry) -> dict[Path, bytes] | None:
    """None if the model is not fit to be sent."""
    with contextlib.suppress(OSError):
        if (
            not entry.problem
            and entry.path.is_file()
            and entry.path.stat().st_size <= entry.limits.file_bytes
        ):
            paths = {entry.path, *(path for spec in entry.inputs for path in spec.files)}
            if entry.baseline and entry.baseline.path:
                paths.add(entry.baseline.path)
            return {path: path.read_bytes() for path in paths}
    return None


def _deliver(run: Run, errand: _Errand[Value], future: distributed.Future) -> Value:
    try:
        value, files = cast(tuple[Value, dict[str, bytes]], value_of(future.result()))
    except distributed.KilledWorker:
        problem = "crashed", "each Dask worker that ran it died"
        return errand.here(replace(errand.entry, problem=problem))
    except Exception as error:
        cause = f"{errand.label} could not be run on the cluster ({explain(error)})"
        raise UsageError(f"{cause}; --resume goes on from there") from error
    for relative, content in files.items():
        if not (relative.startswith(_NAMED_BY_CONTENT) and run.store.has_file(relative)):
            run.store.write_file(relative, content)
    return value
