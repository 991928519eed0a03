"""The table that ends a run."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib import metadata

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tflgpu_core.options import LITERT_GPU
from tflgpu_core.planning.litert.profile import CHECKED_VERSION
from tflgpu_flows.config.faults import some
from tflgpu_flows.pipeline.conversion.summary import describe_conversions
from tflgpu_flows.pipeline.outcome import Outcome
from tflgpu_flows.progress import printable
from tflgpu_flows.regressions.formats import as_table
from tflgpu_flows.results.rows import Key, ModelRow, varying_parts
from tflgpu_flows.results.statuses import (
    AGREEING_STATUSES,
    FAILING_STATUSES,
    explain_status,
    fails,
    falls_short,
    lacks_gpu,
)
from tflgpu_flows.results.store import Store

_LOG_WIDTH = 200  # A log or a pipe has no width of its own.


def print_summary(outcome: Outcome, store: Store) -> None:
    console, models = Console(highlight=False), outcome.models
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    console.print(_table(outcome))
    for key, model in models.items():
        for text in _remarks(key.label, model, store.address):
            console.print(printable(text), soft_wrap=True)
    for text in _bindings(models):
        console.print(printable(text), soft_wrap=True)
    carried = sum(model["carried_from"] is not None for model in models.values())
    partial = sum(fails(model) and _only_lacks_gpu(model) for model in models.values())
    console.print(
        outcome.counts
        + f"; {carried} carried forward as unchanged" * bool(carried)
        + f"; the run fails, as require_gpu is not met by {partial}" * bool(partial)
    )
    for text in _latency_notes(outcome):
        console.print(printable(text), soft_wrap=True)
    for text in describe_conversions(outcome.conversions, store.address) if outcome.conversions else ():
        console.print(printable(text), soft_wrap=True)
    if outcome.comparison and outcome.comparison.base:
        console.print(Text(as_table(outcome.comparison, console.width)), soft_wrap=True)
    if outcome.unverified:
        advice = "if that is intended, give each model its expected_status in a zoo file"
        console.print(Text(f"The gate fails, as {outcome.unverified}; {advice}", "red"), soft_wrap=True)
    console.print(printable(f"Results of run {outcome.run_id} are in {store.address}"), soft_wrap=True)
    for text in _litert_notes(outcome):
        console.print(printable(text), soft_wrap=True)


def _only_lacks_gpu(model: ModelRow) -> bool:
    return model["status"] in AGREEING_STATUSES and lacks_gpu(model)


def _remarks(label: str, model: ModelRow, address: str) -> Iterator[str]:
    status, expected = model["status"], model["expected_status"]
    if status != "passed" or expected not in (None, status) or falls_short(model):
        aside = "" if expected is None else " (as expected)" if expected == status else f" (not {expected})"
        joint = ", but" if _only_lacks_gpu(model) else f" at {model['stage']}:"
        yield f"{label}: {status}{aside}{joint} {explain_status(model)}"
    if model["diagnosis_message"] and status == "mismatch":
        yield f"  Diagnosis: {model['diagnosis_message']}"
    if model["diagnosis_path"]:
        yield f"  Its files are in {address.rstrip('/')}/{model['diagnosis_path']}"
    for hazard in model["hazards"] or ():
        yield f"{label}: hazard: {hazard}"
    if model["baseline_message"]:
        yield f"{label}: against its float original: {model['baseline_message']}"


def _bindings(models: Mapping[Key, ModelRow]) -> Iterator[str]:
    """Says once per model and signature what its open dimensions were bound to."""
    bound = {
        key.name: model["bound_dimensions"] for key, model in models.items() if model["bound_dimensions"]
    }
    for name, sizes in bound.items():
        yield f"{name}: open dimensions: {sizes}"
    if bound:
        yield "--input-shape, or input_shapes in a zoo file, sets open dimensions"


def _latency_notes(outcome: Outcome) -> Iterator[str]:
    ratios, on_a_cpu = defaultdict(list), {}
    for key, row in outcome.latency.items():
        if (row["cpu_kernel_set"] or "").endswith("xnnpack"):
            ratios[key.target].append(row["median_over_cpu"])
        if row["device_kind"] == "cpu":
            on_a_cpu[key.target] = "a software adapter" if key.target == LITERT_GPU else "a CPU device"
    for target, own in ratios.items():
        mean = f"{statistics.geometric_mean(own):.2f}{'*' * (target in on_a_cpu)}"
        yield f"Latency of {target} over XNNPACK's, geometric mean of {len(own)}: {mean}"
    if on_a_cpu:
        where = ", and ".join(f"{target} on {device}" for target, device in on_a_cpu.items())
        yield f"* Timed with {where}: such times say nothing of a GPU's speed"


def _litert_notes(outcome: Outcome) -> Iterator[str]:
    """Our engine's verdicts must not pass for those of the runtime that an app ships."""
    if (installed := metadata.version("ai-edge-litert")) != CHECKED_VERSION:
        yield f"The profile litert was checked against LiteRT {CHECKED_VERSION}, but this is {installed}"
    judged = {key: model for key, model in outcome.models.items() if model["litert_prediction"] is not None}
    if not judged or any(key.target == LITERT_GPU for key in outcome.models):
        return
    names, finding = {key.name for key in judged}, "should run every model wholly and correctly"
    if troubled := sorted({key.name for key, model in judged.items() if model["litert_prediction"]}):
        share = f"{len(troubled)} of {len(names)} models"
        finding = f"would refuse ops of, or get wrong, {share}: {some(troubled, 5)}"
    yield (
        f"These verdicts are for opencl. By the profile litert, LiteRT's GPU accelerator {finding}; "
        "--target litert-gpu measures that"
    )


def _table(outcome: Outcome) -> Table:
    models = outcome.models
    varying = varying_parts(models, ("signature", "profile", "precision", "device"))
    names = [Column("model", overflow="fold"), Column("target", no_wrap=True)]
    names += (Column(name, overflow="fold") for name in varying)
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("GPU ops", "ms", "CPU ms", "ratio")]
    table = Table(
        *names, Column("status", no_wrap=True), *numbers, box=box.SIMPLE_HEAD, collapse_padding=True
    )
    for key, model in models.items():
        latency = outcome.latency.get(key, {})
        table.add_row(
            *(printable(getattr(key, part)) for part in ("model", "target", *varying)),
            _coloured(model),
            ""
            if None in (model["total_ops"], model["gpu_ops"])
            else f"{model['gpu_ops']}/{model['total_ops']}",
            _figure(latency.get("median_ms")) + "*" * (latency.get("device_kind") == "cpu"),
            *map(_figure, (latency.get("cpu_median_ms"), latency.get("median_over_cpu"))),
        )
    return table


def _coloured(model: ModelRow) -> Text:
    status = model["status"]
    is_bad = status in FAILING_STATUSES or falls_short(model)
    return Text(status, "red" if is_bad else "green" if status == "passed" else "yellow")


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
