"""Works out what a run consists of. Whatever is wrong with the call or the machine fails here."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Protocol

from tflgpu_core.conversion.proof.setting import ProofSetting
from tflgpu_core.errors import InvalidModelError
from tflgpu_core.options import LITERT_GPU, BuildOptions, ConvertOptions, PlanOptions
from tflgpu_core.planning.choices import check_op_name
from tflgpu_core.targets.litert_gpu.adapter import Adapter
from tflgpu_core.targets.litert_gpu.target import LiteRtGpu
from tflgpu_core.targets.opencl.runtime.devices import Device
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.interpreter import kernel_sets_of
from tflgpu_core.tflite.model import Model
from tflgpu_core.tflite.reader import read_model
from tflgpu_flows.config.run_config import RunConfig
from tflgpu_flows.config.series import series_of
from tflgpu_flows.pipeline._fingerprint import Fingerprints
from tflgpu_flows.pipeline.conversion.job import ConversionJob, entries_to_convert
from tflgpu_flows.pipeline.job import Job, StageOptions, on_litert_gpu
from tflgpu_flows.pipeline.machine import Machine
from tflgpu_flows.pipeline.record import Result
from tflgpu_flows.pipeline.renames import former_name
from tflgpu_flows.progress import announce
from tflgpu_flows.regressions.latency import LatencyLimit, latency_limits
from tflgpu_flows.results.rows import ConversionRow, Key, RunRow, new_run_id
from tflgpu_flows.results.schemas import FORMAT_VERSION
from tflgpu_flows.results.store import Store, storable
from tflgpu_flows.zoo.entry import Entry
from tflgpu_flows.zoo.load import Zoo, open_zoo


class Executor(Protocol):
    """Where a run's jobs are done: on this machine, or on a cluster."""

    def find_machines(self, config: RunConfig) -> Sequence[Machine]:
        """Gives one for each device that is asked for."""

    def work(self, run: "Run", left: Sequence[Job | Result]) -> Generator[Result, None, None]:
        """Yields each job's result, once it is final and stored."""

    def convert(self, run: "Run", jobs: Sequence[ConversionJob]) -> Generator[ConversionRow, None, None]:
        """Yields each job's row, once it is stored with its files."""


@dataclass(frozen=True)
class Run:
    config: RunConfig
    zoo: Zoo
    executor: Executor
    machines: tuple[Machine, ...]
    store: Store
    started_at: datetime
    id: str
    former_name: str | None = None  # Of a zoo file that was renamed.

    @property
    def series(self) -> str:
        return str(storable(series_of(self.config, self.former_name or self.zoo.name)))

    def jobs(self, scratch: Path) -> Iterator[Job]:
        config, fingerprints = self.config, Fingerprints()
        options = StageOptions(
            config.seed,
            config.reference,
            config.stage_timeout_seconds,
            config.benchmark_seconds,
            config.memory_limit,
        )
        matrix = itertools.product(checked_entries(config, self.zoo), self._setups())
        for number, (entry, (machine, target, plan)) in enumerate(matrix):
            entry = entry.with_options(plan) if isinstance(target, OpenCl) else on_litert_gpu(entry)
            if entry.require_gpu is None:
                entry = replace(entry, require_gpu=config.require_gpu)
            advisory = target.name not in config.targets
            job = Job(entry, target, options, scratch / str(number), advisory, self.id, number)
            yield replace(job, fingerprint=fingerprints.of(job, machine.host))

    @property
    def converting_machine(self) -> Machine:
        """The one with the adapter, if there is one."""
        return next((each for each in self.machines if each.target == LITERT_GPU), self.machines[0])

    def conversion_jobs(self) -> Iterator[ConversionJob]:
        config, machine, fingerprints = self.config, self.converting_machine, Fingerprints()
        adapter = machine.device if isinstance(machine.device, Adapter) else None
        setting = ProofSetting(adapter, config.seed, timeout_seconds=config.stage_timeout_seconds)
        matrix = itertools.product(entries_to_convert(self.zoo.entries), config.precisions)
        for number, ((entry, signature), precision) in enumerate(matrix):
            options = ConvertOptions(precision=precision)
            job = ConversionJob(
                on_litert_gpu(entry), options, setting, config.memory_limit, signature, self.id, number
            )
            yield replace(job, fingerprint=fingerprints.of_conversion(job, machine.host))

    def _setups(self) -> Iterator[tuple[Machine, OpenCl | LiteRtGpu, PlanOptions]]:
        config = self.config
        for profile, precision, machine in itertools.product(
            config.opencl_profiles, config.precisions, self.machines
        ):
            if isinstance(machine.device, Device):
                build = BuildOptions(precision, config.schedule, config.tune_seconds)
                yield machine, OpenCl(machine.device, build), config.plan_options(profile)
            elif profile == config.opencl_profiles[0] and LITERT_GPU in config.all_targets:
                yield machine, LiteRtGpu(precision, machine.device), PlanOptions()

    def latency_limit(self, job: Job) -> LatencyLimit | None:
        return self._latency_limits.get(Key(*(str(storable(value)) for value in job.key)))

    @cached_property
    def _latency_limits(self) -> dict[Key, LatencyLimit]:
        return latency_limits(self.store, self.series, self.config.gate)

    def row(self) -> RunRow:
        """The columns of `runs` that are known from the start."""
        config, machine = self.config, self.machines[0]
        device, adapters = machine.device, (each for each in self.machines if each.target == LITERT_GPU)
        ad_hoc, timetable = self.zoo.name is None or bool(config.names or config.tags), self.zoo.timetable
        row = machine.host | {
            "run_id": self.id,
            "series": self.series,
            "ad_hoc": ad_hoc,
            "next_due_at": timetable.next_after(self.started_at) if timetable and not ad_hoc else None,
            "format_version": FORMAT_VERSION,
            "started_at": self.started_at,
            "complete": False,
            "seed": config.seed,
            "config_json": config.as_json(),
            "device": device.name,
            "device_kind": device.kind,
            "device_vendor": device.vendor,
            "driver_version": device.driver,
            "reference_package": config.reference,
            "targets": config.targets,
            "peer": None if config.peer in config.targets else config.peer,
            "adapter": next((each.device.name for each in adapters), None),
            "tune_budget_seconds": config.tune_seconds,
        }
        if isinstance(device, Device):
            row["device_compute_units"] = device.compute_units
            row["opencl_platform"], row["opencl_version"] = device.platform, device.version
        return row


def prepare_run(config: RunConfig, executor: Executor) -> Run:
    if not config.dask:
        kernel_sets_of(config.reference)
    store = Store(config.out)
    store.check_writable()
    zoo = open_zoo(
        config.paths,
        names=config.names,
        tags=config.tags,
        model_folder=config.model_folder,
        input_shapes=config.input_shapes,
        with_baselines=True,
    )
    if zoo.is_local:  # Then a mistake shows before Prefect starts.
        checked_entries(config, zoo)
    machines = tuple(executor.find_machines(config))
    for machine in machines:
        device = machine.device
        named = f"{device.name} ({device.platform})" if isinstance(device, Device) else device
        announce(f"Device for {machine.target}: {named}")
        for sentence in machine.passed_over:
            announce(f"Warning: {sentence}")
    store.prepare()
    if former := former_name(store, config, zoo.name):
        announce(
            f"This continues the series of {former}.toml, which is gone. A `name` in the file starts another"
        )
    now = datetime.now(UTC)
    return Run(config, zoo, executor, machines, store, now, new_run_id(now), former)


def checked_entries(config: RunConfig, zoo: Zoo) -> Sequence[Entry]:
    """Fetches the models, and checks the options that name their ops."""
    for option, items in (("keep_on_cpu", config.keep_on_cpu), ("keep_fp32", config.keep_fp32)):
        for item in items:
            if isinstance(item, str):
                check_op_name(item, _readable_models(zoo), option)
    return zoo.entries


def _readable_models(zoo: Zoo) -> Iterator[Model]:
    for entry in zoo.entries:
        with contextlib.suppress(InvalidModelError):  # It gets its row later.
            yield read_model(entry.path)
