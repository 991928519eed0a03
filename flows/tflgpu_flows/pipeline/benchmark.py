"""Times targets side by side, each in a worker of its own, with the machine to themselves."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, cast

from tflgpu_core.errors import StageError
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.targets.opencl.roofline import Roofline, measure_roofline
from tflgpu_core.targets.opencl.runtime.devices import Device
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.targets.timing import Timing, alternate, core_share
from tflgpu_core.workers.worker import Worker, call_in_worker
from tflgpu_flows.pipeline._stages import CompilerStages, Findings, Kind, Stages, stages_for, start_worker
from tflgpu_flows.pipeline.job import Binding, Job, threads_beside
from tflgpu_flows.pipeline.locks import machine_lock
from tflgpu_flows.pipeline.record import Record, Result
from tflgpu_flows.progress import announce
from tflgpu_flows.regressions.latency import LatencyLimit
from tflgpu_flows.results.rows import LatencyRow
from tflgpu_flows.results.store import Store

_PAUSES_SECONDS = (1.0, 3.0)  # Before each further measurement, to let a passing load go by.
_PROBE_SECONDS = 0.3


class Contender(Generic[Kind]):
    """A target that has loaded and run the model, in a worker that ends with `stack`."""

    def __init__(self, stack: ExitStack, stages: Kind, cache: Path | None, sha256: str | None = None) -> None:
        more_seconds = stages.job.options.benchmark_seconds
        self.worker = stack.enter_context(start_worker(stages, cache, more_seconds))
        self.parsed = self.worker.call(type(stages).parse, sha256)
        self.delegation = self.worker.call(type(stages).load)
        self.load = self.worker.call(Stages.warm_up)


def time_side_by_side(
    contenders: Mapping[str, Contender[Any]], seconds: float
) -> tuple[dict[str, Timing], dict[str, StageError]]:
    """Gives the timings of those that lasted, and the failures of the others."""
    failures: dict[str, StageError] = {}

    def take_turn(name: str, seconds: float) -> list[float]:
        try:
            return contenders[name].worker.call(Stages.take_turn, seconds)
        except StageError as error:
            failures[name] = error
            return []

    return alternate({name: partial(take_turn, name) for name in contenders}, seconds), failures


def roofline_of(device: Device, timeout_seconds: float) -> Roofline:
    with machine_lock(exclusive=True), Worker(device, timeout_seconds) as worker:
        return worker.call(measure_roofline)


class Rooflines:
    """Each device's is measured once, when it is first needed."""

    def __init__(self) -> None:
        self._known: dict[Device, Roofline | None] = {}

    def of(self, job: Job) -> Roofline | None:
        if not isinstance(device := job.target.device, Device):
            return None
        if device not in self._known:
            self._known[device] = None
            try:
                self._known[device] = roofline_of(device, job.options.timeout_seconds)
            except StageError as error:
                announce(f"Going on without the device's roofline: {error}")
        return self._known[device]


def benchmark_model(
    checked: Result, store: Store, rooflines: Rooflines, limit: LatencyLimit | None = None
) -> Result:
    if checked.model.get("bound_dimensions"):  # A job that was resumed has its shapes only in its row.
        binding = Binding(checked.model["input_shapes"], checked.model["bound_dimensions"])
        checked.job = replace(checked.job, binding=binding)
    job, record = checked.job, Record(checked, store)
    if checked.wants_benchmark:
        record.stage("benchmark", partial(_benchmark, record, rooflines.of(job), limit), exclusive=True)
    record.save(pending=None)
    return checked


def _benchmark(record: Record, roofline: Roofline | None, limit: LatencyLimit | None) -> None:
    """A model that looks slower than of late is measured again, and its best measurement counts."""
    checked, job = record.result, record.result.job
    if "cold_compile_ms" not in checked.latency:  # The run that checked it was stopped.
        with start_worker(stages := stages_for(job, job.target), job.driver_cache) as worker:
            worker.call(Stages.parse, checked.model["sha256"])
            checked.latency |= worker.call(type(stages).compile).latency
    taken = [_measure(checked, roofline)]
    if limit is not None:
        shares, pauses = [], iter(_PAUSES_SECONDS)
        while limit.suspects(taken[-1].latency):
            shares.append(call_in_worker(job.options.timeout_seconds, core_share, _PROBE_SECONDS))
            if (pause := next(pauses, None)) is None:
                checked.latency["core_share"] = max(shares)
                break
            time.sleep(pause)
            taken.append(_measure(checked, roofline))
        taken.sort(key=lambda measurement: limit.score(measurement.latency))
    record.add(taken[0])
    checked.latency["measurements"] = len(taken)
    if roofline:
        checked.latency["peak_gflop_per_s"] = roofline.flops_per_s / 1e9
        checked.latency["peak_gb_per_s"] = roofline.bytes_per_s / 1e9


def _measure(checked: Result, roofline: Roofline | None) -> Findings:
    """The target loads from the driver cache that the compile stage filled in another process."""
    job, sha256 = checked.job, checked.model["sha256"]
    cpu = LiteRtCpu(checked.model["cpu_kernel_sets"][0], threads_beside(job.target.device))
    with ExitStack() as stack:
        ours: Contender[Any] = Contender(stack, stages_for(job, job.pinned_target), job.driver_cache, sha256)
        theirs = Contender(stack, Stages(job, cpu), None, sha256)
        timings = _time_all({"ours": ours, "cpu": theirs}, job.options.benchmark_seconds)
        latency: LatencyRow = {
            "warm_load_ms": ours.load.load_ms,
            "first_run_ms": ours.load.first_run_ms,
            **cast(LatencyRow, _columns("", timings["ours"]) | _columns("cpu_", timings["cpu"])),
            "cpu_kernel_set": cpu.kernel_set,
            "device_kind": job.target.device.kind,
            "cpu_threads": cpu.threads,
            "median_over_cpu": timings["ours"].median_ms / timings["cpu"].median_ms,
        }
        kernels = ours.worker.call(CompilerStages.profile, roofline) if isinstance(job.target, OpenCl) else ()
        return Findings(latency=latency, kernels=kernels)


def _time_all(contenders: Mapping[str, Contender[Any]], seconds: float) -> dict[str, Timing]:
    timings, failures = time_side_by_side(contenders, seconds)
    for failure in failures.values():
        raise failure
    return timings


def _columns(prefix: str, timing: Timing) -> dict[str, float]:
    return {
        f"{prefix}median_ms": timing.median_ms,
        f"{prefix}p90_ms": timing.p90_ms,
        f"{prefix}min_ms": timing.min_ms,
        f"{prefix}iqr_ms": timing.iqr_ms,
        f"{prefix}timed_runs": timing.runs,
    }
