"""Works out what a run consists of. Whatever is wrong with the call or the machine fails here."""

import contextlib
import hashlib
import itertools
import json
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from tflgpu_core._errors import DeviceError, InvalidModelError
from tflgpu_core.planning._options import check_op_name
from tflgpu_core.planning._profiles import PROFILES
from tflgpu_core.runtime._devices import Device, choose_device
from tflgpu_core.runtime._interpreter import kernel_sets_of
from tflgpu_core.runtime._litert_adapter import find_adapter
from tflgpu_core.runtime._options import PRECISIONS, SCHEDULES, check_choice
from tflgpu_core.tflite._model import Model
from tflgpu_core.tflite._reader import read_model
from tflgpu_flows._config import RunConfig
from tflgpu_flows._host import describe_host
from tflgpu_flows._job import PEERS, Entry, Job, Row
from tflgpu_flows._locks import machine_lock
from tflgpu_flows._progress import announce
from tflgpu_flows._schemas import FORMAT_VERSION
from tflgpu_flows._store import Store
from tflgpu_flows._zoo import Zoo, load_zoo


@dataclass(frozen=True)
class Run:
    config: RunConfig
    zoo: Zoo
    device: Device
    peer_adapter: str | None
    store: Store
    started_at: datetime
    id: str

    def jobs(self, scratch: Path) -> list[Job]:
        config = self.config
        matrix = itertools.product(self.zoo.entries, config.profiles, config.precisions)
        return [
            Job(
                run_id=self.id,
                number=number,
                entry=_with_run_options(entry, config),
                profile=profile,
                precision=precision,
                device=self.device,
                schedule=config.schedule or ("cpu" if self.device.kind == "cpu" else "gpu"),
                seed=config.seed,
                stage_timeout_seconds=config.stage_timeout_seconds,
                benchmark_seconds=config.benchmark_seconds,
                driver_cache=scratch / str(number),
                reference=config.reference,
                peer=config.peer if self.peer_adapter else None,
                tune_seconds=config.tune_seconds,
            )
            for number, (entry, profile, precision) in enumerate(matrix)
        ]

    def row(self) -> Row:
        """The columns of `runs` that are known from the start."""
        device = self.device
        return describe_host() | {
            "run_id": self.id,
            "series": (self.zoo.name or _derive_series(self.config)) + _series_suffix(self.config),
            "format_version": FORMAT_VERSION,
            "started_at": self.started_at,
            "seed": self.config.seed,
            "config_json": json.dumps(self.config.model_dump(), default=str),
            "device": device.name,
            "device_kind": device.kind,
            "device_vendor": device.vendor,
            "device_compute_units": device.compute_units,
            "opencl_platform": device.platform,
            "opencl_version": device.version,
            "driver_version": device.driver,
            "reference_package": self.config.reference,
            "peer": self.config.peer,
            "peer_adapter": self.peer_adapter,
            "tune_budget_seconds": self.config.tune_seconds,
        }


def prepare_run(config: RunConfig) -> Run:
    for profile in config.profiles:
        check_choice("profile", profile, tuple(PROFILES))
    for precision in config.precisions:
        check_choice("precision", precision, PRECISIONS)
    if config.schedule is not None:
        check_choice("schedule", config.schedule, SCHEDULES)
    if config.peer is not None:
        check_choice("peer", config.peer, PEERS)
    kernel_sets_of(config.reference)
    zoo = load_zoo(config.paths)
    for option, items in (("keep_on_cpu", config.keep_on_cpu), ("keep_fp32", config.keep_fp32)):
        for item in items:
            if isinstance(item, str):
                check_op_name(item, _readable_models(zoo), option)
    with machine_lock(exclusive=False):
        device = choose_device(config.device)
        adapter = _find_peer_adapter() if config.peer else None
    store = Store(config.out)
    store.prepare()
    now = datetime.now(UTC)
    return Run(config, zoo, device, adapter, store, now, f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}")


def _find_peer_adapter() -> str | None:
    try:
        adapter = find_adapter()
    except DeviceError as error:
        announce(f"Going on without the peer. {error}")
        return None
    announce(f"The peer's adapter: {adapter}")
    return adapter


def _readable_models(zoo: Zoo) -> Iterator[Model]:
    for entry in zoo.entries:
        with contextlib.suppress(InvalidModelError):  # It gets its row later.
            yield read_model(entry.path)


def _with_run_options(entry: Entry, config: RunConfig) -> Entry:
    return replace(
        entry,
        keep_on_cpu=entry.keep_on_cpu + config.keep_on_cpu,
        max_partitions=config.max_partitions or entry.max_partitions,
        quantized_ops=config.quantized_ops and entry.quantized_ops,
        keep_fp32=entry.keep_fp32 + config.keep_fp32,
    )


def _series_suffix(config: RunConfig) -> str:
    """These change what is measured, so they part the runs of a named zoo too."""
    reference = "" if config.reference == "litert" else f"+{config.reference}"
    return reference if config.tune_seconds is None else f"{reference}+tuned"


def _derive_series(config: RunConfig) -> str:
    """The same for two calls that ask for the same work, in whatever order."""
    paths = sorted({Path(os.path.realpath(path)) for path in config.paths})
    asked: list[object] = [
        paths,
        sorted(config.profiles),
        sorted(config.precisions),
        config.device,
        config.schedule,
    ]
    asked += [sorted(map(str, config.keep_on_cpu)), config.max_partitions, config.quantized_ops]
    asked += sorted(map(str, config.keep_fp32))
    return f"{paths[0].stem}-{hashlib.sha256(json.dumps(asked, default=str).encode()).hexdigest()[:8]}"
