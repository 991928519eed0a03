"""What `tflgpu bench` measures: the pipeline's stages on every target, with no verdict and nothing stored."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

from tflgpu_core.errors import DeviceError, StageError
from tflgpu_core.targets.base import Target
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.targets.litert_gpu.target import LiteRtGpu, find_adapter
from tflgpu_core.targets.opencl.runtime.cache import default_tuning_folder
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_flows.paths import scratch_folder
from tflgpu_flows.pipeline._stages import CachedStages, CompilerStages, Kind, Stages, stages_for
from tflgpu_flows.pipeline.benchmark import Contender, roofline_of, time_side_by_side
from tflgpu_flows.pipeline.binding import bind_job
from tflgpu_flows.pipeline.job import Job, StageOptions, threads_beside
from tflgpu_flows.pipeline.locks import machine_lock
from tflgpu_flows.zoo.entry import Entry

Json = dict[str, Any]  # A part of what `--json` prints; see docs/reference/commands.md.

_KERNEL_FIGURES = ("partition", "launch_index", "kernel", "op_indices", "duration_ms")
_KERNEL_RATES = ("gflop_per_s", "gb_per_s", "roofline_share")


class Bench:
    """The first target leads: the ratios are its own. The accelerator joins ours if it has an adapter."""

    def __init__(self, target: OpenCl | LiteRtGpu, options: StageOptions, cold: bool) -> None:
        self._target, self._options, self._cold = target, options, cold
        threads = self._threads = threads_beside(target.device)
        self._peers: dict[str, Target] = {name: LiteRtCpu(name, threads) for name in ("xnnpack", "builtin")}
        self._roofline, self._adapter, self._no_adapter = None, None, None
        self.lead = "ours" if isinstance(target, OpenCl) else "accelerator"
        if isinstance(target, LiteRtGpu):
            self._adapter = target.device
            return
        try:
            self._roofline = roofline_of(target.device, options.timeout_seconds)
        except StageError as error:
            raise DeviceError(f"cannot measure the roofline of {target.device}: {error}") from None
        try:
            self._adapter = find_adapter()
            self._peers["accelerator"] = LiteRtGpu(target.precision, self._adapter)
        except DeviceError as error:
            self._no_adapter = str(error)

    def describe(self) -> Json:
        target, roofline, adapter = self._target, self._roofline, self._adapter
        return {
            "target": target.name,
            "device": {
                name: value
                for name, value in asdict(target.device).items()
                if name not in ("folder", "unregistered")
            },
            "threads": self._threads,
            "precision": target.precision,
            "tune_seconds": target.options.tune_seconds if isinstance(target, OpenCl) else None,
            "peak_gflop_per_s": roofline and roofline.flops_per_s / 1e9,
            "peak_gb_per_s": roofline and roofline.bytes_per_s / 1e9,
            "accelerator": {
                "adapter": adapter and adapter.name,
                "software": adapter and adapter.kind == "cpu",
                "error": self._no_adapter,
            },
        }

    def measure(self, entry: Entry) -> Json:
        """A side that fails costs only its own figures, unless it leads."""
        sides: dict[str, Json] = {self.lead: {}}
        model: Json = {"model": entry.name, "path": str(entry.path), "bound_dimensions": None}
        model |= {"sides": sides, "kernels": []}
        with machine_lock(exclusive=True), ExitStack() as stack, _recording_failure(sides[self.lead]):
            job = bind_job(Job(entry, self._target, self._options, stack.enter_context(scratch_folder())))
            model["bound_dimensions"] = job.binding and job.binding.description
            untuned = job.target.tuned(None) if isinstance(job.target, OpenCl) else job.target
            stages = CachedStages if self._cold and isinstance(untuned, OpenCl) else stages_for
            lead: Contender[Any] = self._enter(stack, stages(job, untuned), sides[self.lead])
            if isinstance(job.target, OpenCl):
                model |= {
                    name: lead.parsed.model.get(name) for name in ("total_ops", "gpu_ops", "partitions")
                }
                model |= {"schedule": job.target.schedule, "tuned_kernels": 0}
            if job.tune_seconds is not None:
                with lead.worker.allowing(job.tune_seconds):
                    tuned = lead.worker.call(CompilerStages.tune, default_tuning_folder())
                model["tuned_kernels"] = tuned.model["tuned_kernels"]
            contenders = {self.lead: lead}
            for name, peer in self._peers.items():
                with _recording_failure(sides.setdefault(name, {})):
                    contenders[name] = self._enter(stack, Stages(job, peer), sides[name])
            idle = ["ours"] if model.get("partitions") == 0 else []  # Their times would be the CPU's.
            if accelerator := contenders.get("accelerator"):
                on_gpu, on_cpu = accelerator.delegation.counts or (0, 0)
                idle += [] if on_gpu else ["accelerator"]
            for name in idle:
                sides[name] = {"status": "cpu_only"}
                del contenders[name]
            if accelerator:
                sides["accelerator"] |= {"gpu_ops": on_gpu, "total_ops": on_gpu + on_cpu}
                sides["accelerator"]["fully_accelerated"] = accelerator.delegation.whole
            self._time(contenders, sides)
            if "median_ms" in sides.get("ours", {}):
                model["kernels"] = self._profile(lead)
        return model

    def _enter(self, stack: ExitStack, stages: Kind, figures: Json) -> Contender[Kind]:
        if not self._cold or isinstance(stages.target, LiteRtCpu):
            return Contender(stack, stages, None)
        cache = stack.enter_context(scratch_folder())
        with ExitStack() as first:
            figures["cold_compile_ms"] = _ready_ms(cold := Contender(first, stages, cache))
            cold.worker.finish()  # A driver may write its cache as late as this.
        figures["warm_load_ms"] = _ready_ms(warm := Contender(stack, stages, cache))
        return warm

    def _time(self, contenders: dict[str, Contender[Any]], sides: dict[str, Json]) -> None:
        timings, failures = time_side_by_side(contenders, self._options.benchmark_seconds * len(contenders))
        for name, timing in timings.items():
            sides[name] |= asdict(timing)
        for name, error in failures.items():
            sides[name] |= {"status": error.status, "error": error.message}
        for name in self._peers:
            for figure, ratio in (("median_ms", "ours_over"), ("cold_compile_ms", "cold_ours_over")):
                if figure in sides[self.lead] and figure in sides[name]:
                    sides[name][ratio] = sides[self.lead][figure] / sides[name][figure]

    def _profile(self, ours: Contender[CompilerStages]) -> list[Json]:
        names = [op["op"] for op in ours.parsed.ops]
        return [
            {name: value for name, value in kernel.items() if name in _KERNEL_FIGURES + _KERNEL_RATES}
            | {"ops": [names[index] for index in kernel["op_indices"]]}
            for kernel in ours.worker.call(CompilerStages.profile, self._roofline)
        ]


def _ready_ms(contender: Contender[Any]) -> float:
    """The time from the file to a ready model, with what only the first run has to do."""
    load = contender.load
    return load.front_end_ms + load.load_ms + max(load.first_run_ms - load.second_run_ms, 0)


@contextmanager
def _recording_failure(figures: Json) -> Iterator[None]:
    try:
        yield
    except StageError as error:
        figures |= {"status": error.status, "error": error.message}


def mean_ratios(models: Sequence[Json]) -> Json:
    """For each peer, over the models that it and the leading target both ran."""
    means = {}
    for peer in ("xnnpack", "builtin", "accelerator"):
        sides = [model["sides"].get(peer, {}) for model in models]
        if ratios := [side["ours_over"] for side in sides if "ours_over" in side]:
            mean = statistics.geometric_mean(ratios)
            means[peer] = {"geometric_mean": mean, "worst": max(ratios), "models": len(ratios)}
    return means
