"""The table that ends a run."""

import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from tflgpu_flows._job import FAILING_STATUSES
from tflgpu_flows._pipeline import Result
from tflgpu_flows._progress import printable

_LOG_WIDTH = 200  # A log or a pipe has no width of its own.


def print_summary(results: Sequence[Result], folder: Path) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    console.print(_table(results))
    for result in results:
        if (model := result.model)["status"] != "passed":
            text = f"{result.job.label}: {model['status']} at {model['stage']}: {model['message']}"
            console.print(printable(text), soft_wrap=True)
    counts = Counter(result.model["status"] for result in results)
    console.print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    ratios = [r.latency["median_over_cpu"] for r in results if r.latency.get("cpu_kernel_set") == "xnnpack"]
    if ratios:
        mean = statistics.geometric_mean(ratios)
        console.print(f"Latency over XNNPACK's, geometric mean of {len(ratios)}: {mean:.2f}")
    console.print(printable(f"Results of run {results[0].job.run_id} are in {folder}"), soft_wrap=True)


def _table(results: Sequence[Result]) -> Table:
    varying = [
        key for key in ("signature", "profile", "precision") if len({r.model[key] for r in results}) > 1
    ]
    names = [Column(name, overflow="fold") for name in ("model", *varying)]
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("GPU ops", "ms", "CPU ms", "ratio")]
    table = Table(
        *names, Column("status", no_wrap=True), *numbers, box=box.SIMPLE_HEAD, collapse_padding=True
    )
    for result in results:
        model, latency, status = result.model, result.latency, result.model["status"]
        colour = "red" if status in FAILING_STATUSES else "green" if status == "passed" else "yellow"
        table.add_row(
            *(printable(model[key]) for key in ("model", *varying)),
            printable(status, colour),
            f"{model['gpu_ops']}/{model['total_ops']}" if "total_ops" in model else "",
            *(
                f"{latency[key]:.2f}"
                for key in ("median_ms", "cpu_median_ms", "median_over_cpu")
                if key in latency
            ),
        )
    return table
