"""`tflgpu run`"""

import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tflgpu_flows._options import (
    FINDING,
    TUNE_SECONDS,
    Device,
    KeepFp32,
    KeepOnCpu,
    MaxPartitions,
    QuantizedOps,
    Reference,
    Schedule,
    Seed,
    Tune,
    TuneSeconds,
    split,
    split_ops,
)


def run(
    paths: Annotated[
        list[Path] | None,
        Argument(help="Models, folders or zoo files; none means the starter zoo.", readable=False),
    ] = None,
    out: Annotated[Path, Option(help="The folder for the tables and artifacts.")] = Path("results"),
    profile: Annotated[str, Option(help="Profiles, separated by commas.")] = "full",
    precision: Annotated[str, Option(help="fp32, fp16 or both, separated by a comma.")] = "fp32",
    device: Device = None,
    schedule: Schedule = None,
    keep_on_cpu: KeepOnCpu = "",
    max_partitions: MaxPartitions = None,
    quantized_ops: QuantizedOps = True,
    keep_fp32: KeepFp32 = "",
    reference: Reference = "litert",
    peer: Annotated[str | None, Option(help="litert-gpu also measures Google's GPU accelerator.")] = None,
    tune: Tune = False,
    tune_seconds: TuneSeconds = None,
    seed: Seed = 0,
    jobs: Annotated[
        int | None, Option(min=1, help="Models checked at once; by default the cores, up to 8.")
    ] = None,
    timeout: Annotated[float, Option(min=0.001, help="Seconds that one stage of one model may take.")] = 600,
    benchmark_seconds: Annotated[float, Option(min=0, help="Timing per model; 0 skips benchmarks.")] = 2,
) -> None:
    """Compile, validate and benchmark models, and store the results as Parquet."""
    from pydantic import ValidationError

    from tflgpu_core._errors import UsageError
    from tflgpu_flows._config import RunConfig
    from tflgpu_flows._faults import list_faults
    from tflgpu_flows._host import usable_cores
    from tflgpu_flows._prefect import prefect_session
    from tflgpu_flows._progress import announce, display
    from tflgpu_flows._run import prepare_run
    from tflgpu_flows._statuses import FAILING_STATUSES
    from tflgpu_flows._summary import print_summary

    try:
        config = RunConfig(
            paths=paths or [],
            out=out,
            profiles=split(profile),
            precisions=split(precision),
            device=device,
            schedule=schedule,
            keep_on_cpu=split_ops(keep_on_cpu),
            max_partitions=max_partitions,
            quantized_ops=quantized_ops,
            keep_fp32=split_ops(keep_fp32),
            reference=reference,
            peer=peer,
            tune_seconds=TUNE_SECONDS if tune and tune_seconds is None else tune_seconds,
            seed=seed,
            jobs=jobs or min(usable_cores(), 8),
            stage_timeout_seconds=timeout,
            benchmark_seconds=benchmark_seconds,
        )
    except ValidationError as error:
        raise UsageError(list_faults(error)) from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with display():
        prepared = prepare_run(config)
        announce(f"Device: {prepared.device.name} ({prepared.device.platform})")
        with prefect_session():
            from tflgpu_flows._flow import run_flow

            results = run_flow(prepared)
    print_summary(results, out)
    if any(result.model["status"] in FAILING_STATUSES for result in results):
        raise typer.Exit(FINDING)
