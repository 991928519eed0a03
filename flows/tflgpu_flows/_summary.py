"""The table that ends a run."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tflgpu_flows._job import Row
from tflgpu_flows._progress import printable
from tflgpu_flows._record import Result
from tflgpu_flows._statuses import FAILING_STATUSES

_LOG_WIDTH = 200  # A log or a pipe has no width of its own.


def print_summary(results: Sequence[Result], folder: Path) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    console.print(_table(results))
    for result in results:
        for text in _remarks(result, folder):
            console.print(printable(text), soft_wrap=True)
    counts = Counter(result.model["status"] for result in results)
    console.print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    timed = [result.latency for result in results if "median_ms" in result.latency]
    ratios = [row["median_over_cpu"] for row in timed if row["cpu_kernel_set"].endswith("xnnpack")]
    if ratios:
        mean = statistics.geometric_mean(ratios)
        console.print(f"Latency over XNNPACK's, geometric mean of {len(ratios)}: {mean:.2f}")
    console.print(printable(f"Results of run {results[0].job.run_id} are in {folder}"), soft_wrap=True)


def _remarks(result: Result, folder: Path) -> Iterator[str]:
    label, model = result.job.label, result.model
    if model["status"] != "passed":
        yield f"{label}: {model['status']} at {model['stage']}: {model['message']}"
    if "diagnosis_message" in model:
        yield f"  Diagnosis: {model['diagnosis_message']}"
    if "diagnosis_path" in model:
        yield f"  Its files are in {folder / model['diagnosis_path']}"
    if model.get("peer_status", "passed") != "passed":
        yield f"{label} in {result.job.peer}: {model['peer_status']}: {model['peer_message']}"


def _table(results: Sequence[Result]) -> Table:
    varying = [
        key for key in ("signature", "profile", "precision") if len({r.model[key] for r in results}) > 1
    ]
    names = [Column(name, overflow="fold") for name in ("model", *varying)]
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("GPU ops", "ms", "CPU ms", "ratio")]
    table = Table(
        *names, Column("status", no_wrap=True), *numbers, box=box.SIMPLE_HEAD, collapse_padding=True
    )
    if peer := results[0].job.peer:
        table.add_column(peer)
        table.add_column("its ms", justify="right", no_wrap=True)
    for result in results:
        model, latency = result.model, result.latency
        table.add_row(
            *(printable(model[key]) for key in ("model", *varying)),
            _coloured(model["status"]),
            f"{model['gpu_ops']}/{model['total_ops']}" if "total_ops" in model else "",
            *(_figure(latency, key) for key in ("median_ms", "cpu_median_ms", "median_over_cpu")),
            *(_peer_cells(model) if "peer_status" in model else ()),
        )
    return table


def _peer_cells(model: Row) -> tuple[Text, str]:
    caveat = "" if model.get("peer_fully_accelerated", True) else " (used the CPU)"
    return _coloured(model["peer_status"]) + caveat, _figure(model, "peer_median_ms")


def _coloured(status: str) -> Text:
    return Text(status, "red" if status in FAILING_STATUSES else "green" if status == "passed" else "yellow")


def _figure(row: Row, column: str) -> str:
    return f"{row[column]:.2f}" if column in row else ""
