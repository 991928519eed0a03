"""What runs on a Dask worker. It shares no disk with us, so files travel with the task and its result."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import httpx
from distributed import get_worker
from distributed.worker import thread_state

from tflgpu_core.errors import TflgpuError
from tflgpu_core.targets.litert_gpu.adapter import Adapter
from tflgpu_core.targets.opencl.runtime.devices import Device
from tflgpu_core.workers.worker import Cancellation
from tflgpu_flows.addresses import explain
from tflgpu_flows.config.run_config import DeviceRequest
from tflgpu_flows.paths import scratch_folder
from tflgpu_flows.pipeline.benchmark import Rooflines, benchmark_model
from tflgpu_flows.pipeline.check import check_model
from tflgpu_flows.pipeline.conversion.job import ConversionJob
from tflgpu_flows.pipeline.conversion.stage import convert_and_store
from tflgpu_flows.pipeline.job import Job
from tflgpu_flows.pipeline.machine import Machine, survey
from tflgpu_flows.pipeline.record import Result
from tflgpu_flows.regressions.latency import LatencyLimit
from tflgpu_flows.results.rows import ConversionRow
from tflgpu_flows.results.statuses import fails
from tflgpu_flows.results.store import Store
from tflgpu_flows.tasks import Ending
from tflgpu_flows.zoo.entry import Entry

_offered: dict[str, Any] = {}  # By resource. Each machine numbers its devices its own way.


def resource_of(device: Device | Adapter) -> str:
    return f"{'OpenCL' if isinstance(device, Device) else 'Adapter'} {device.name} {device.driver}"


async def offer(request: DeviceRequest, reference: str) -> Machine | str:
    """Finds the worker's device, or says why there is none."""
    try:
        machine = await asyncio.to_thread(survey, request, reference)
    except (TflgpuError, OSError) as error:
        return explain(error)
    _offered[resource_of(machine.device)] = machine.device
    return machine


async def enlist(resource: str, api_url: str, dask_worker: Any) -> str | None:
    """Opens the worker to the tasks for that device, unless it could not report them to Prefect."""
    try:
        async with httpx.AsyncClient(trust_env="//127.0.0.1" not in api_url, timeout=30) as client:
            await client.get(f"{api_url}/health")
    except httpx.TransportError as error:
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and "SSL" not in str(error):
            return f"it cannot reach Prefect at {api_url}; set PREFECT_API_URL to a server that it can"
    await dask_worker.set_resources(**{resource: 1})
    return None


class _Outbox(Store):
    """Keeps what is written, for the coordinator to store in the same order."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self.written: dict[str, bytes] = {}

    def has_file(self, relative: str) -> bool:
        return relative in self.written

    def write_file(self, relative: str, content: bytes) -> None:
        self.written.pop(relative, None)
        self.written[relative] = content


def work_remotely(
    job: Job, address: str, limit: LatencyLimit | None, files: dict[Path, bytes]
) -> Ending[tuple[Result, dict[str, bytes]]]:
    """The benchmark follows the check at once, since it needs the driver cache that the check filled."""
    outbox = _Outbox(address)
    with scratch_folder() as scratch, _cancelled_with_the_task():
        target = replace(job.target, device=_offered[resource_of(job.target.device)])
        entry = _unpack(job.entry, files, scratch)
        result = check_model(
            replace(job, entry=entry, target=target, driver_cache=scratch / "driver"), outbox
        )
        if result.model["pending"]:
            benchmark_model(result, outbox, _rooflines(job.run_id), limit)
    message = f"{result.model['status']}, on {result.model['host']}: {result.model['message']}"
    return Ending((replace(result, job=job), outbox.written), message, fails(result.model))


def convert_remotely(
    job: ConversionJob, address: str, files: dict[Path, bytes]
) -> Ending[tuple[ConversionRow, dict[str, bytes]]]:
    outbox, adapter = _Outbox(address), job.setting.adapter
    setting = replace(job.setting, adapter=_offered[resource_of(adapter)] if adapter else None)
    with scratch_folder() as scratch, _cancelled_with_the_task():
        row = convert_and_store(
            replace(job, entry=_unpack(job.entry, files, scratch), setting=setting), outbox
        )
    message = f"{row['status']}, on {row['host']}: {row['message']}"
    return Ending((row, outbox.written), message, row["converted_path"] is None)


@lru_cache(maxsize=8)
def _rooflines(run_id: str) -> Rooflines:
    return Rooflines()


def _unpack(entry: Entry, files: dict[Path, bytes], scratch: Path) -> Entry:
    places = {path: scratch / f"file-{number}" / path.name for number, path in enumerate(files)}
    for path, content in files.items():
        places[path].parent.mkdir()
        places[path].write_bytes(content)
    inputs = tuple(replace(spec, files=tuple(places[path] for path in spec.files)) for spec in entry.inputs)
    if entry.baseline and entry.baseline.path:
        entry = replace(entry, baseline=replace(entry.baseline, path=places[entry.baseline.path]))
    return replace(entry, path=places[entry.path], origin=entry.origin or str(entry.path), inputs=inputs)


@contextlib.contextmanager
def _cancelled_with_the_task() -> Iterator[None]:
    """Dask only marks a running task whose client has gone, so this ends the task's children."""
    task, over = get_worker().state.tasks[thread_state.key], threading.Event()

    def watch() -> None:
        while not over.wait(0.5):
            if task.state == "cancelled":
                cancellation.cancel()

    with Cancellation() as cancellation:
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()
