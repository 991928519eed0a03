"""Serves a zoo file's nightly run and the ad-hoc flow as Prefect deployments."""

import re
import socket
from pathlib import Path
from typing import Any

from prefect import Flow, serve
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from tflgpu_core.errors import UsageError
from tflgpu_flows.addresses import public
from tflgpu_flows.config.arguments import local_only
from tflgpu_flows.config.run_config import resolve_config
from tflgpu_flows.config.settings import Timetable
from tflgpu_flows.config.zoo_file import read_zoo_file
from tflgpu_flows.deploy._deployments import ad_hoc, hand_down_addresses, nightly
from tflgpu_flows.deploy.server import supervised_server
from tflgpu_flows.deploy.session import executor_for, prefect_session
from tflgpu_flows.pipeline.outcome import webhook_of
from tflgpu_flows.pipeline.run import checked_entries, prepare_run
from tflgpu_flows.pipeline.watchdog import watching
from tflgpu_flows.progress import announce


def serve_schedule(zoo_file: str, out: str | None) -> None:
    """Returns on Ctrl-C or SIGTERM. Whatever would stop tonight's run stops this now."""
    path = local_only(zoo_file, "a zoo file").absolute()
    config = resolve_config([path], {"out": out})
    timetable = read_zoo_file(path).schedule
    if timetable is None:
        raise UsageError(f'{path} has no [schedule] table; add one with, say, cron = "0 2 * * *"')
    cron, port = _cron(path, timetable), timetable.port
    run = prepare_run(config, executor_for(config))
    checked_entries(config, run.zoo)
    hand_down_addresses(config)
    out = str(run.store.folder.absolute()) if run.store.folder else run.store.address
    name = re.sub(r"[^\w.+ -]", "-", run.series)  # Prefect refuses some signs in a name.
    with prefect_session(lambda: supervised_server(_free(port, "port" in timetable.model_fields_set))) as url:
        alone = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
        deployments = (
            _deploy(
                nightly, name, {"config": str(path), "out": out}, schedules=[cron], concurrency_limit=alone
            ),
            _deploy(ad_hoc, name, {"out": out, "dask": config.dask and public(config.dask)}),
        )
        announce(f"Serving {nightly.name}/{name} at '{cron.cron}' ({cron.timezone}), into {out}")
        announce(f"Prefect is at {url.removesuffix('/api')}. To submit a model:")
        announce(
            f"  PREFECT_API_URL={url} prefect deployment run '{ad_hoc.name}/{name}' "
            "--param 'paths=[\"/path/to/model.tflite\"]'"
        )
        with watching(
            webhook_of(config), "`tflgpu schedule` was killed, so no night runs until it is started again"
        ):
            serve(*deployments, print_starting_message=False)


def _deploy(flow: Flow[..., Any], name: str, parameters: dict[str, Any], **options: Any) -> RunnerDeployment:
    options |= {"parameters": parameters, "paused": False, "entrypoint_type": EntrypointType.MODULE_PATH}
    return RunnerDeployment.from_flow(flow, name, **options)


def _cron(path: Path, timetable: Timetable) -> CronSchedule:
    try:
        return CronSchedule(cron=timetable.cron, timezone=timetable.timezone)
    except ValidationError as error:
        raise UsageError(
            f"{path}: schedule.cron: {timetable.cron!r} is not a cron expression; "
            "it has minute, hour, day, month and weekday, as in '0 2 * * *'"
        ) from error


def _free(port: int, insist: bool) -> int:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        if insist:
            raise UsageError(
                f"cannot listen on port {port} ({error.strerror}); change schedule.port, "
                "or set PREFECT_API_URL if a Prefect server is there"
            ) from error
        return 0
    return port
