"""The flows that `tflgpu schedule` serves. Prefect starts a process for each of their runs."""

import json
import os
import signal
import threading
import time
from contextlib import ExitStack
from typing import Any, Literal

from prefect import State, flow, get_client
from prefect.runtime import flow_run
from prefect.states import Failed

from tflgpu_flows.addresses import explain, is_address, public, redact_output, restore
from tflgpu_flows.config.run_config import RunConfig, resolve_config
from tflgpu_flows.deploy.session import configure_prefect, executor_for
from tflgpu_flows.pipeline.flow import RUN_FLOW, execute_run, final_state
from tflgpu_flows.pipeline.outcome import webhook_of
from tflgpu_flows.pipeline.run import prepare_run
from tflgpu_flows.pipeline.summary import print_summary
from tflgpu_flows.pipeline.watchdog import watching
from tflgpu_flows.progress import announce, display

_ADDRESSES_VARIABLE = "_TFLGPU_ADDRESSES"


def hand_down_addresses(config: RunConfig) -> None:
    """Gives the runs their whole addresses by way of the environment, since Prefect stores parameters.

    The webhook is for a night on which the zoo file cannot be read.
    """
    addresses = {"out": config.out, "dask": config.dask, "webhook": webhook_of(config)}
    os.environ[_ADDRESSES_VARIABLE] = json.dumps(addresses)


@flow(name="tflgpu-nightly", persist_result=False)
def nightly(config: str, out: str) -> State[None]:
    """Runs a zoo file, and fails if a model fails or something has got worse.

    Args:
        config: The zoo file, which is read anew for each run.
        out: The results folder.
    """
    return _carry_out([config], {"out": out, "gated": True})


@flow(name=RUN_FLOW, persist_result=False)
def ad_hoc(
    paths: list[str],
    out: str,
    profiles: list[Literal["full", "classic"]] | None = None,
    precisions: list[Literal["fp32", "fp16"]] | None = None,
    devices: list[str] | None = None,
    schedule: Literal["cpu", "gpu"] | None = None,
    peer: Literal["opencl", "litert-gpu"] | None = None,
    seed: int | None = None,
    benchmark_seconds: float | None = None,
    dask: str | None = None,
    targets: list[Literal["opencl", "litert-gpu"]] | None = None,
    require_gpu: bool | None = None,
    convert: bool | None = None,
) -> State[None]:
    """Compiles, validates and benchmarks models. It raises no alarm.

    Args:
        paths: URLs, or models, folders and zoo files on the serving machine; none means the starter zoo.
        out: The results folder.
        profiles: The sets of support rules; by default full.
        precisions: By default fp32.
        devices: Each an index, gpu, cpu or part of a name.
        schedule: The kernels' schedule; by default the device's own.
        peer: One more target, whose failures do not fail the run.
        seed: The seed of the inputs.
        benchmark_seconds: Timing per model; 0 skips benchmarks.
        dask: The address of a Dask scheduler.
        targets: The runtimes to judge the models on; by default opencl.
        require_gpu: Fail a model with any op on the CPU.
        convert: Also convert each model for litert-gpu.
    """
    options: dict[str, Any] = {"out": out, "profiles": profiles, "precisions": precisions, "devices": devices}
    options |= {"schedule": schedule, "peer": peer, "seed": seed, "benchmark_seconds": benchmark_seconds}
    options |= {"dask": dask, "targets": targets, "require_gpu": require_gpu, "convert": convert}
    return _carry_out(paths, options | {"gated": False})


def _carry_out(paths: list[str], options: dict[str, Any]) -> State[None]:
    configure_prefect()
    redact_output()
    shared_watch = ExitStack()  # Posts to the same webhook as the schedule's own watchdog.
    threading.Thread(target=_end_with_parent, args=[os.getppid(), shared_watch], daemon=True).start()
    served = json.loads(os.environ.get(_ADDRESSES_VARIABLE, "{}"))
    options |= {key: restore(options[key], [served.get(key)]) for key in ("out", "dask") if options.get(key)}
    with display(live=False):
        try:
            with shared_watch, ExitStack() as own_watch:
                webhook = served.get("webhook") if options["gated"] else None
                shared_watch.enter_context(watching(webhook))
                _redact_parameters()
                config = resolve_config(paths, options)
                if webhook_of(config) != webhook:  # The zoo file was edited since the schedule started.
                    own_watch.enter_context(watching(webhook_of(config)))
                    shared_watch.close()
                run = prepare_run(config, executor_for(config))
                with get_client(sync_client=True) as client:
                    client.set_flow_run_name(flow_run.id, f"{run.series} {run.id}")
                outcome = execute_run(run)
        except Exception as error:
            announce(f"The run could not finish: {explain(error)}")
            return Failed(message=explain(error))
    print_summary(outcome, run.store)
    return final_state(outcome)


def _redact_parameters() -> None:
    """Replaces the addresses of a submitted run, which Prefect stored as typed, with their public form."""

    def shown(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(shown, value))
        return public(value) if isinstance(value, str) and is_address(value) else value

    typed = flow_run.parameters
    redacted = {name: shown(value) for name, value in typed.items()}
    if typed.get("dask"):  # It needs no scheme.
        redacted["dask"] = public(typed["dask"])
    if redacted != typed:
        with get_client(sync_client=True) as client:
            client.update_flow_run(flow_run.id, parameters=redacted)


def _end_with_parent(parent: int, shared_watch: ExitStack) -> None:
    """Prefect would let a run outlive a schedule that was killed, and so overlap the next."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shared_watch.close()  # The schedule's watchdog posts this, and once is enough.
    os.kill(os.getpid(), signal.SIGKILL)
