"""`tflgpu convert`"""

import json
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tflgpu_core.errors import UsageError
from tflgpu_core.options import LITERT_PROFILE, MAX_CONVERTED_OPS, ConvertOptions
from tflgpu_flows.cli.options import (
    FINDING,
    AsJson,
    InputShape,
    MemoryLimit,
    ModelFolder,
    Names,
    Precision,
    Tags,
    parse_shapes,
    split,
    zoo_option,
)

if TYPE_CHECKING:
    from tflgpu_flows.pipeline.conversion.request import ConversionRequest


def convert(
    out: Annotated[
        str, Option(metavar="FILE|DIR", help="The new .tflite or .task file, or else a folder for them all.")
    ],
    paths: Annotated[
        list[str] | None,
        Argument(
            help=".tflite files, bundles, BUNDLE:MEMBER, folders or zoo files; paths or URLs. "
            "With none, --name and --tag pick from the starter zoo."
        ),
    ] = None,
    profile: Annotated[
        str, Option(help="litert for the accelerator that apps ship; classic for the older delegate.")
    ] = LITERT_PROFILE,
    precision: Precision = "fp32",
    adapt_io: Annotated[
        bool,
        Option("--adapt-io", help="Let inputs and outputs lose axes beyond four, and int64 become int32."),
    ] = False,
    max_ops: Annotated[
        int, Option(min=1, help="The limit on unrolling: the ops that may stand for one op.")
    ] = MAX_CONVERTED_OPS,
    signature: Annotated[
        str | None, Option(help="The signature that --input-shape is for. All are converted.")
    ] = None,
    input_shape: InputShape = None,
    name: Names = None,
    tag: Tags = None,
    model_folder: ModelFolder = None,
    seed: Annotated[int | None, zoo_option("The seed of the inputs.", "0", min=0)] = None,
    jobs: Annotated[int | None, zoo_option("Files converted at once.", "the cores, up to 8", min=1)] = None,
    timeout: Annotated[
        float | None,
        zoo_option("Seconds for one step of a proof; a model gets ten times that.", "600", min=0.001),
    ] = None,
    memory_limit: MemoryLimit = None,
    as_json: AsJson = False,
) -> None:
    """Rewrite models so that they run wholly and correctly on LiteRT's GPU, and prove it."""
    from tflgpu_flows.config.arguments import local_only
    from tflgpu_flows.config.run_config import resolve_config
    from tflgpu_flows.config.spelling import names_a_model
    from tflgpu_flows.pipeline.conversion.request import ConversionRequest

    if not (paths or name or tag):
        raise UsageError("give a model to convert, or pick one of the starter zoo with --name")
    options = ConvertOptions(
        profile.lower(), precision.lower(), signature, adapt_io=adapt_io, max_ops=max_ops
    )
    place = local_only(out, "--out")
    shared = {
        "names": name and split(",".join(name)),
        "tags": tag and split(",".join(tag)),
        "model_folder": model_folder,
        "input_shapes": parse_shapes(input_shape),
        "seed": seed,
        "jobs": jobs,
        "stage_timeout_seconds": timeout,
        "memory_limit": memory_limit,
    }
    request = ConversionRequest(resolve_config(paths or [], shared), options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not (_into_a_file if names_a_model(out) else _into_a_folder)(request, place, as_json):
        raise typer.Exit(FINDING)


def _into_a_file(request: "ConversionRequest", out: Path, as_json: bool) -> bool:
    from tflgpu_flows.cli.convert_text import as_report, as_text
    from tflgpu_flows.pipeline.conversion.single import convert_one
    from tflgpu_flows.progress import display

    with display():
        product = convert_one(request, out)
    typer.echo(json.dumps(as_report(product, out)) if as_json else as_text(product, out))
    return product.is_whole


def _into_a_folder(request: "ConversionRequest", folder: Path, as_json: bool) -> bool:
    from tflgpu_flows.cli.convert_text import finite
    from tflgpu_flows.deploy.session import configure_prefect, prefect_session
    from tflgpu_flows.pipeline.conversion.batch import Batch
    from tflgpu_flows.pipeline.conversion.summary import describe_conversions
    from tflgpu_flows.progress import display, plain
    from tflgpu_flows.results.statuses import WHOLE_STATUSES

    configure_prefect()
    with display():
        batch = Batch(request, folder)
        with prefect_session():
            rows = batch.run()
    if as_json:
        typer.echo(
            json.dumps(finite({"run_id": batch.id, "out": str(folder), "models": list(rows.values())}))
        )
    else:
        for line in (*describe_conversions(rows, str(folder)), f"The files and their table are in {folder}"):
            typer.echo(plain(line))
    return all(row["status"] in WHOLE_STATUSES for row in rows.values())
