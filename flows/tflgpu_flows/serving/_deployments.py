"""The flows that `tflgpu schedule` serves. Prefect starts a process for each of their runs."""

import os
import signal
import threading
import time
from pathlib import Path
from typing import Any, Literal

from prefect import State, flow, get_client
from prefect.runtime import flow_run
from prefect.states import Failed

from tflgpu_flows._job import explain
from tflgpu_flows._progress import announce, display
from tflgpu_flows.runs._config import resolve_config
from tflgpu_flows.runs._flow import RUN_FLOW, conduct, final_state
from tflgpu_flows.runs._outcome import report_failure, webhook_of
from tflgpu_flows.runs._run import prepare_run
from tflgpu_flows.runs._summary import print_summary
from tflgpu_flows.serving._prefect import configure_prefect

# The address that the zoo file gave when it was first served, for a night on which it cannot be read.
WEBHOOK_VARIABLE = "_TFLGPU_LAST_WEBHOOK"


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
    peer: Literal["litert-gpu"] | None = None,
    seed: int | None = None,
    benchmark_seconds: float | None = None,
    dask: str | None = None,
) -> State[None]:
    """Compiles, validates and benchmarks models. It raises no alarm.

    Args:
        paths: Models, folders or zoo files on the machine that serves this; none means the starter zoo.
        out: The results folder.
        profiles: The sets of support rules; by default full.
        precisions: By default fp32.
        devices: Each an index, gpu, cpu or part of a name.
        schedule: The kernels' schedule; by default the device's own.
        peer: Also measure Google's GPU accelerator.
        seed: The seed of the inputs.
        benchmark_seconds: Timing per model; 0 skips benchmarks.
        dask: The address of a Dask scheduler.
    """
    options: dict[str, Any] = {"out": out, "profiles": profiles, "precisions": precisions, "devices": devices}
    options |= {"schedule": schedule, "peer": peer, "seed": seed, "benchmark_seconds": benchmark_seconds}
    return _carry_out(paths, options | {"dask": dask, "gated": False})


def _carry_out(paths: list[str], options: dict[str, Any]) -> State[None]:
    configure_prefect()
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    config = None
    with display(live=False):
        try:
            run = prepare_run(config := resolve_config(list(map(Path, paths)), options))
            with get_client(sync_client=True) as client:
                client.set_flow_run_name(flow_run.id, f"{run.series} {run.id}")
            outcome = conduct(run)
        except Exception as error:
            announce(f"The run could not finish: {explain(error)}")
            if options["gated"]:
                report_failure(
                    webhook_of(config) if config else os.environ.get(WEBHOOK_VARIABLE), explain(error)
                )
            return Failed(message=explain(error))
    print_summary(outcome, run.store)
    return final_state(outcome)


def _end_with_parent(parent: int) -> None:
    """Prefect would let a run outlive a schedule that was killed, and so overlap the next."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)
