"""Writes the findings as one small Markdown page."""

from __future__ import annotations

import platform
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib import metadata

from gpu_report.findings import FAILING, NOT_RUN, Findings, Outcome, Result, Row
from gpu_report.op_suite import precision_of
from gpu_report.zoo import HEADLINE_MODEL
from tflgpu_core.options import PRECISIONS

_GOAL_RATIO, _GOAL_PEAK_SHARE, _GOAL_HEADLINE_MS = 0.7, 0.5, 0.5
_MOST_LINES, _MOST_CHARACTERS = 40, 300
_NONE = "–"


def render(findings: Findings, seconds: float) -> str:
    sections = (
        _head(findings, seconds),
        _goals(findings),
        _op_suite(findings),
        _models(findings),
        _products(findings),
    )
    return "\n\n".join(block for section in sections for block in section if block) + "\n"


def _head(findings: Findings, seconds: float) -> list[str]:
    device, adapter, roofline = findings.device, findings.adapter, findings.roofline
    cut = sum(outcome.status == NOT_RUN for outcome in findings.outcomes)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("pyopencl", "numpy"))
    ours = f"{device.name} ({device.kind}), driver {device.driver}" if device else "no device"
    suite = "" if findings.op_tests else ", and the op suite"
    facts = [
        f"Our engine, `gpu` schedule: {_text(ours)}",
        f"Google's accelerator: {_text(f'{adapter}, {adapter.driver}') if adapter else 'no adapter'}",
        f"Roofline: {roofline.flops_per_s / 1e9:,.0f} GFLOP/s in fp32, {roofline.bytes_per_s / 1e9:,.0f} GB/s"
        if roofline
        else f"Roofline: {NOT_RUN}",
        f"Python {platform.python_version()} on {platform.machine()}, {versions}",
        *(f"**Failure:** {_text(fault, 2 * _MOST_CHARACTERS)}" for fault in findings.faults),
        *(_text(note, 2 * _MOST_CHARACTERS) for note in findings.notes),
    ]
    warning = ""
    if not findings.on_gpu:
        theirs = adapter and adapter.kind == "gpu"
        warning = "**No GPU gave our engine's figures.**" if theirs else "**No GPU gave these figures.**"
    return [
        "# GPU report",
        warning,
        f"{findings.ending} after {seconds:.0f} of {findings.budget_seconds:g} s. "
        f"Failures: {findings.failures}. Checks not run: {cut}{suite}.",
        _list(facts),
    ]


def _goals(findings: Findings) -> list[str]:
    def verdict(is_met: bool) -> str:
        return ("met" if is_met else "missed") if findings.on_gpu else "no GPU"

    rows = []
    for precision in PRECISIONS:
        models = [row for row in findings.models if row.precision == precision]
        goal = f"At most {_GOAL_RATIO} of the accelerator's latency, {precision}"
        if ratios := list(filter(None, map(findings.ratio, models))):
            mean = statistics.geometric_mean(ratios)
            figure = f"{mean:.2f}, geometric mean of {len(ratios)} of {len(models)} models"
            rows.append([goal, figure, verdict(mean <= _GOAL_RATIO)])
        else:
            why = findings.why_not_compared or "no model was timed wholly and rightly on both"
            rows.append([goal, f"not compared: {why}", _NONE])
    goal = f"{_GOAL_PEAK_SHARE:.0%} of the fp32 peak on large products"
    if shares := list(filter(None, (_peak_share(findings, row) for row in findings.products))):
        mean = statistics.geometric_mean(shares)
        figure = f"{mean:.1%}, geometric mean of {len(shares)} of {len(findings.products)} products"
        rows.append([goal, figure, verdict(mean >= _GOAL_PEAK_SHARE)])
    else:
        rows.append([goal, "not measured", _NONE])
    for precision in PRECISIONS:
        goal = f"{_GOAL_HEADLINE_MS} ms for {HEADLINE_MODEL} on an H100-class card, {precision}"
        found = (
            row.ours for row in findings.models if (row.name, row.precision) == (HEADLINE_MODEL, precision)
        )
        if ms := next((result.latency_ms for result in found if result.counts), None):
            rows.append([goal, f"{_ms(ms)} ms", verdict(ms <= _GOAL_HEADLINE_MS)])
        else:
            rows.append([goal, "not measured", _NONE])
    return ["## Tuning goals", _table(["Goal", "Figure", "Result"], rows)]


def _op_suite(findings: Findings) -> list[str]:
    if not (tests := dict(findings.op_tests)):
        return ["## Op suite", "Not run."]
    counts = Counter(
        (precision_of(test), "failed" if status in FAILING else status) for test, (status, _) in tests.items()
    )
    statuses = "passed", "failed", "skipped", NOT_RUN
    rows = [[precision, *(str(counts[precision, status]) for status in statuses)] for precision in PRECISIONS]
    failures = [
        f"{_text(test.rpartition('/test_')[2])}: {_outcome(outcome)}"
        for test, outcome in tests.items()
        if outcome.status in FAILING
    ]
    cut = Counter[tuple[str, str]](
        (
            outcome.message or "for lack of time",
            test.partition(".py")[0].rpartition("/")[2].removeprefix("test_"),
        )
        for test, outcome in tests.items()
        if outcome.status == NOT_RUN
    )
    not_run = [
        f"Not run ({why}): "
        + ", ".join(f"{file} {count}" for (own, file), count in cut.items() if own == why)
        for why in dict.fromkeys(why for why, _ in cut)
    ]
    return ["## Op suite", _table(["Precision", *statuses], rows), _list(failures), *not_run]


def _models(findings: Findings) -> list[str]:
    rows, remarks = [], []
    started = [
        row
        for row in findings.models
        if {row.ours.outcome.status, row.accelerator.outcome.status} != {NOT_RUN}
    ]
    for row in sorted(started, key=lambda row: row.name):
        ours, ratio = row.ours, findings.ratio(row)
        least = ours.profile and ours.profile.least_seconds
        slowest = ours.profile.slowest if ours.profile else ()
        rows.append(
            [
                _text(row.name),
                row.precision,
                *_cells(ours),
                *_cells(row.accelerator),
                f"{ratio:.2f}" if ratio else _NONE,
                f"{least * 1e3 / ours.latency_ms:.1%}" if least and ours.latency_ms else _NONE,
                _ms(ours.profile.kernel_seconds * 1e3) if ours.profile else _NONE,
                ", ".join(f"{name} {seconds * 1e6:.0f}" for name, seconds in slowest) or _NONE,
            ]
        )
    for side, results in (
        ("ours", [row.ours for row in started]),
        ("accelerator", [row.accelerator for row in started]),
    ):
        remarks += [
            f"{_text(row.name)} {row.precision}, {side}: {_outcome(result.outcome, side == 'ours')}"
            for row, result in zip(started, results, strict=True)
            if result.outcome.status not in ("passed", NOT_RUN)
        ]
    heads = ["Model", "Precision", "Ours", "ms", "Accelerator", "ms", "Ratio", "Roofline", "Kernels, ms"]
    not_run = [
        f"Not run in {precision}: {', '.join(names)}"
        for precision in PRECISIONS
        if (
            names := [
                _text(row.name)
                for row in findings.models
                if row.precision == precision and row not in started
            ]
        )
    ]
    return ["## Models", _table([*heads, "Slowest: kind@op µs"], rows), _list(remarks), *not_run]


def _products(findings: Findings) -> list[str]:
    rows = []
    for row in findings.products:
        rate, share = _flops_per_s(row), _peak_share(findings, row)
        figures = (
            [_ms((row.product_flops or 0) / rate * 1e3), f"{rate / 1e9:,.0f}"] if rate else [NOT_RUN, _NONE]
        )
        rows.append([row.name, row.ours.outcome.status, *figures, f"{share:.1%}" if share else _NONE])
    failed = [row for row in findings.products if row.ours.outcome.status in FAILING]
    return [
        "## Large products, fp32",
        _table(["Product", "Verdict", "Kernels, ms", "GFLOP/s", "Of the peak"], rows) or "Not run.",
        _list([f"{row.name}: {_outcome(row.ours.outcome)}" for row in failed]),
    ]


def _flops_per_s(row: Row) -> float | None:
    profile = row.ours.profile
    if row.ours.counts and row.product_flops and profile and profile.kernel_seconds > 0:
        return row.product_flops / profile.kernel_seconds
    return None


def _peak_share(findings: Findings, row: Row) -> float | None:
    rate = _flops_per_s(row)
    return rate / findings.roofline.flops_per_s if rate and findings.roofline else None


def _cells(result: Result) -> list[str]:
    status, ms = result.outcome.status, result.latency_ms
    is_partial = not result.whole and (status not in (NOT_RUN, *FAILING) or ms)
    return [f"{status}, partly on the CPU" if is_partial else status, _ms(ms) if ms else _NONE]


def _ms(milliseconds: float) -> str:
    return f"{milliseconds:.3f}" if milliseconds < 10 else f"{milliseconds:.1f}"


def _outcome(outcome: Outcome, in_full: bool = True) -> str:
    return _text(
        f"{outcome.status}: {outcome.message}", _MOST_CHARACTERS if in_full else _MOST_CHARACTERS // 2
    )


def _text(text: str, most: int = _MOST_CHARACTERS) -> str:
    """One line that Markdown shows as it is."""
    line = " ".join(text.split())
    line = line if len(line) <= most else f"{line[:most]}…"
    return re.sub(r"[\\`*|<&~]|\](?=\()|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def _list(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return "\n".join(f"- {line}" for line in (*lines[:_MOST_LINES], *more))


def _table(heads: Sequence[str], rows: Sequence[Iterable[str]]) -> str:
    lines = (heads, ["---"] * len(heads), *rows) if rows else ()
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
