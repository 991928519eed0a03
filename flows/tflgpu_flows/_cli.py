"""The command line. Each command imports what it needs, so that `--help` and `inspect` answer at once."""

import gc
import io
import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

_FINDING, _UNUSABLE = 1, 2

_app = typer.Typer(
    help="Finds out what part of a .tflite model runs on the GPU, whether it is right, and how fast it is.",
    epilog="Exit codes: 0 fine; 1 a finding; 2 the call, the config or the machine is unusable.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_KeepOnCpu = Annotated[
    str, Option(help="Op names and node indices to keep off the GPU, separated by commas.")
]
_MaxPartitions = Annotated[
    int | None, Option(min=1, help="Use only the N largest partitions; by default all, or 1 for classic.")
]
_QuantizedOps = Annotated[bool, Option(help="Whether ops on quantised activations may go to the GPU.")]


@_app.command()
def run(
    paths: Annotated[
        list[Path] | None,
        Argument(help="Models, folders or zoo files; none means the starter zoo.", readable=False),
    ] = None,
    out: Annotated[Path, Option(help="The folder for the tables and artifacts.")] = Path("results"),
    profile: Annotated[str, Option(help="Profiles, separated by commas.")] = "full",
    precision: Annotated[str, Option(help="fp32, fp16 or both, separated by a comma.")] = "fp32",
    device: Annotated[str | None, Option(help="An index, gpu, cpu or part of a name.")] = None,
    schedule: Annotated[str | None, Option(help="cpu or gpu; by default the device's own.")] = None,
    keep_on_cpu: _KeepOnCpu = "",
    max_partitions: _MaxPartitions = None,
    quantized_ops: _QuantizedOps = True,
    seed: Annotated[int, Option(min=0, help="The seed of the inputs.")] = 0,
    jobs: Annotated[
        int | None, Option(min=1, help="Models checked at once; by default the cores, up to 8.")
    ] = None,
    timeout: Annotated[float, Option(min=0.001, help="Seconds that one stage of one model may take.")] = 600,
    benchmark_seconds: Annotated[float, Option(min=0, help="Timing per model; 0 skips benchmarks.")] = 2,
) -> None:
    """Compile, validate and benchmark models, and store the results as Parquet."""
    from pydantic import ValidationError

    from tflgpu_core._errors import UsageError
    from tflgpu_flows._config import RunConfig, list_faults
    from tflgpu_flows._host import usable_cores
    from tflgpu_flows._job import FAILING_STATUSES
    from tflgpu_flows._prefect import prefect_session
    from tflgpu_flows._progress import announce, display
    from tflgpu_flows._run import prepare_run
    from tflgpu_flows._summary import print_summary

    try:
        config = RunConfig(
            paths=paths or [],
            out=out,
            profiles=_split(profile),
            precisions=_split(precision),
            device=device,
            schedule=schedule,
            keep_on_cpu=_split_ops(keep_on_cpu),
            max_partitions=max_partitions,
            quantized_ops=quantized_ops,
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
        raise typer.Exit(_FINDING)


@_app.command()
def inspect(
    model: Annotated[Path, Argument(help="A .tflite file.", readable=False)],
    profile: Annotated[str, Option(help="The set of support rules.")] = "full",
    signature: Annotated[str | None, Option(help="The signature; by default subgraph 0.")] = None,
    keep_on_cpu: _KeepOnCpu = "",
    max_partitions: _MaxPartitions = None,
    quantized_ops: _QuantizedOps = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON and nothing else.")] = False,
) -> None:
    """Show which ops would run on the GPU, and why the others would not. Needs no device."""
    gc.disable()  # Nearly all that planning allocates lives until the process ends, a moment later.
    from tflgpu_core.planning._plan import make_plan
    from tflgpu_core.tflite._reader import read_model
    from tflgpu_flows._inspect import coverage_json, coverage_text

    plan = make_plan(
        read_model(model),
        profile=profile,
        signature=signature,
        keep_on_cpu=_split_ops(keep_on_cpu),
        max_partitions=max_partitions,
        quantized_ops=quantized_ops,
    )
    typer.echo(json.dumps(coverage_json(plan)) if as_json else coverage_text(plan))


@_app.command()
def devices() -> None:
    """List the OpenCL devices, and try a small kernel on each."""
    from tflgpu_core.runtime._devices import choose_device, list_devices, probe

    works = False
    for device in list_devices():
        fault = probe(device)
        works |= fault is None
        typer.echo(f"{device.index}: {device.name}: {'works' if fault is None else f'fails: {fault}'}")
        typer.echo(
            f"   {device.kind}, {device.compute_units} compute units, {device.platform} {device.driver}"
        )
    if not works:
        choose_device(None)  # Its error says what to install.


def _split(listed: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))


def _split_ops(listed: str) -> tuple[str | int, ...]:
    return tuple(int(item) if item.isdecimal() else item for item in _split(listed))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's name need not fit the locale.
    try:
        _app()
    except Exception as error:
        from tflgpu_core._errors import TflgpuError
        from tflgpu_flows._job import explain

        if os.environ.get("TFLGPU_DEBUG"):
            raise
        expected = isinstance(error, TflgpuError | OSError)
        hint = "" if expected else " (a fault in tflgpu; TFLGPU_DEBUG=1 shows where)"
        typer.echo(f"tflgpu: {explain(error)}{hint}", err=True)
        sys.exit(_UNUSABLE)
