"""`tflgpu run`"""

import re
import signal
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from tflgpu_core.options import TUNE_SECONDS
from tflgpu_flows.addresses import explain
from tflgpu_flows.cli.options import (
    FINDING,
    InputShape,
    KeepFp32,
    KeepOnCpu,
    MaxPartitions,
    MemoryLimit,
    ModelFolder,
    Names,
    QuantizedOps,
    Schedule,
    Tags,
    Tune,
    TuneSeconds,
    parse_shapes,
    split,
    split_ops,
    zoo_option,
)

if TYPE_CHECKING:
    from tflgpu_flows.config.run_config import RunConfig
    from tflgpu_flows.pipeline.outcome import Outcome
    from tflgpu_flows.results.rows import RunRow
    from tflgpu_flows.results.store import Store


def run(
    paths: Annotated[
        list[str] | None,
        Argument(help="Models, their URLs, folders or zoo files; none means the starter zoo."),
    ] = None,
    out: Annotated[str | None, zoo_option("A folder or fsspec address for the tables.", "results")] = None,
    name: Names = None,
    tag: Tags = None,
    model_folder: ModelFolder = None,
    target: Annotated[
        str | None,
        zoo_option("opencl, litert-gpu or both, separated by a comma. They decide the exit code.", "opencl"),
    ] = None,
    require_gpu: Annotated[
        bool | None, Option("--require-gpu/--no-require-gpu", help="Fail a model with any op on the CPU.")
    ] = None,
    profile: Annotated[str | None, zoo_option("Profiles of opencl, separated by commas.", "full")] = None,
    precision: Annotated[str | None, zoo_option("fp32, fp16 or both, separated by a comma.", "fp32")] = None,
    device: Annotated[
        str | None, Option(help="Indices, gpu, cpu or parts of names, separated by commas.")
    ] = None,
    schedule: Schedule = None,
    input_shape: InputShape = None,
    keep_on_cpu: KeepOnCpu = "",
    max_partitions: MaxPartitions = None,
    quantized_ops: QuantizedOps = True,
    keep_fp32: KeepFp32 = "",
    reference: Annotated[
        str | None, zoo_option("The CPU interpreter: litert or tflite-runtime.", "litert")
    ] = None,
    peer: Annotated[str | None, Option(help="One more target, whose failures do not fail the run.")] = None,
    convert: Annotated[
        bool | None,
        Option("--convert/--no-convert", help="Also convert each model for litert-gpu, into converted/."),
    ] = None,
    tune: Tune = False,
    tune_seconds: TuneSeconds = None,
    seed: Annotated[int | None, zoo_option("The seed of the inputs.", "0", min=0)] = None,
    jobs: Annotated[int | None, zoo_option("Models checked at once.", "the cores, up to 8", min=1)] = None,
    timeout: Annotated[
        float | None, zoo_option("Seconds that one stage of one model may take.", "600", min=0.001)
    ] = None,
    memory_limit: MemoryLimit = None,
    benchmark_seconds: Annotated[
        float | None, zoo_option("Timing per model; 0 skips benchmarks.", "2", min=0)
    ] = None,
    changed_only: Annotated[
        bool | None, Option("--changed-only/--all", help="Carry forward the rows of unchanged work.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Finish the run that was stopped.")] = False,
    gate: Annotated[bool | None, Option("--gate/--no-gate", help="Also fail on a regression.")] = None,
    dask: Annotated[str | None, Option(help="Run on the Dask scheduler at this address.")] = None,
) -> None:
    """Compile, validate and benchmark models, and store the results as Parquet."""
    from tflgpu_flows.pipeline.summary import print_summary
    from tflgpu_flows.progress import display

    options = {
        "out": "." if out == "" else out,
        "names": name and split(",".join(name)),
        "tags": tag and split(",".join(tag)),
        "model_folder": model_folder,
        "targets": None if target is None else split(target.lower()),
        "require_gpu": require_gpu,
        "profiles": None if profile is None else split(profile.lower()),
        "precisions": None if precision is None else split(precision.lower()),
        "devices": None if device is None else _split_devices(device),
        "schedule": schedule,
        "input_shapes": parse_shapes(input_shape),
        "keep_on_cpu": split_ops(keep_on_cpu) or None,
        "max_partitions": max_partitions,
        "quantized_ops": None if quantized_ops else False,
        "keep_fp32": split_ops(keep_fp32) or None,
        "reference": reference,
        "peer": peer,
        "convert": convert,
        "tune_seconds": TUNE_SECONDS if tune and tune_seconds is None else tune_seconds,
        "seed": seed,
        "jobs": jobs,
        "stage_timeout_seconds": timeout,
        "memory_limit": memory_limit,
        "benchmark_seconds": benchmark_seconds,
        "changed_only": changed_only,
        "gated": gate,
        "dask": dask,
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with display():
        outcome, store = _run(paths or [], options, resume)
    print_summary(outcome, store)
    if outcome.finding:
        raise typer.Exit(FINDING)


def _split_devices(text: str) -> list[str]:
    """A name may have commas in brackets, as `llvmpipe (LLVM 15.0.6, 256 bits)` has."""
    return [part.strip() for part in re.split(r",(?![^(]*\))", text) if part.strip()]


def _run(paths: list[str], options: dict[str, Any], resume: bool) -> tuple["Outcome", "Store"]:
    from tflgpu_flows.config.run_config import resolve_config
    from tflgpu_flows.deploy.session import configure_prefect
    from tflgpu_flows.pipeline.outcome import webhook_in, webhook_of
    from tflgpu_flows.pipeline.resume import find_resumable, last_stopped_call
    from tflgpu_flows.pipeline.watchdog import report_failure, watching
    from tflgpu_flows.progress import announce

    configure_prefect()
    try:
        config, earlier = find_resumable(paths, options) if resume else (resolve_config(paths, options), None)
    except Exception as error:
        call = last_stopped_call(options) if resume and not paths else (paths, options)
        report_failure(webhook_in(*call), explain(error))
        raise
    if resume and not earlier:
        announce("There is no run to resume, so this is a new one")
    with watching(webhook_of(config)):
        return (
            _revisit(config, earlier["run_id"])
            if earlier and earlier["complete"]
            else _execute(config, earlier)
        )


def _revisit(config: "RunConfig", run_id: str) -> tuple["Outcome", "Store"]:
    from tflgpu_flows.pipeline import unpublished
    from tflgpu_flows.pipeline.locks import is_claimed
    from tflgpu_flows.pipeline.outcome import judge_run, publish
    from tflgpu_flows.progress import announce
    from tflgpu_flows.results.store import Store

    outcome = judge_run(store := Store(config.out), run_id, config)
    if unpublished.is_marked(store, run_id) and not is_claimed(run_id):
        announce(f"Run {run_id} is complete, but its result was not yet published")
        publish(outcome, store, config)
    else:
        announce(f"Nothing is left to do: run {run_id} is complete")
    return outcome, store


def _execute(config: "RunConfig", stopped: "RunRow | None") -> tuple["Outcome", "Store"]:
    from dataclasses import replace

    from tflgpu_flows.deploy.session import executor_for, prefect_session
    from tflgpu_flows.pipeline.run import prepare_run

    prepared = prepare_run(config, executor_for(config))
    if stopped:
        prepared = replace(prepared, id=stopped["run_id"], started_at=stopped["started_at"])
    with prefect_session():
        from tflgpu_flows.pipeline.flow import run_flow

        return run_flow(prepared, stopped), prepared.store
