"""The page that answers: what is going on in this model?"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from tflgpu_flows.report._accuracy import accuracy_section
from tflgpu_flows.report._changes import state
from tflgpu_flows.report._results import Results
from tflgpu_flows.report.widgets import (
    Column,
    Widget,
    chart,
    latency_note,
    ratio,
    result_link,
    status,
    table,
    timeline,
    trace,
)
from tflgpu_flows.results.conversions import before_and_after
from tflgpu_flows.results.rows import (
    ConversionRow,
    KernelRow,
    Key,
    LatencyRow,
    ModelRow,
    OpRow,
    PassRow,
    RunRow,
)
from tflgpu_flows.results.statuses import STAGES, WHOLE_STATUSES

_COLOURS, _ON_ROOFLINE = 6, 40
_OUTPUTS_TOO = "the model's outputs are wrong too"
_TIMINGS = {"median_ms": "Median", "p90_ms": "90th percentile", "min_ms": "Fastest", "iqr_ms": "Spread"}


def model_page(results: Results, key: Key) -> dict[str, Any]:
    model, latency = results.models[key], results.latency.get(key, {})
    ops = sorted(results.ops[key], key=lambda op: op["op_index"] or 0)
    names = {op["op_index"]: op["op"] for op in ops}
    kernels = sorted(results.kernels[key], key=lambda kernel: -(kernel["duration_ms"] or 0))
    of_run = results.run if results.run["device"] == key.device else RunRow()
    peaks = latency if latency.get("peak_gb_per_s") else of_run
    variants, regressions = results.variants[key.model, key.signature], results.regressions(key)
    return {
        "key": key,
        "model": model,
        "latency": latency,
        "badge": status(model),
        "error": results.errors.get(key),
        "variants": [
            (
                results.link(other),
                status(results.models[other]),
                state(results.regressions(other)),
                other == key,
            )
            for other in variants
        ],
        "regressions": [(group, results.groups.began(group)) for group in regressions],
        "regressed": state(regressions),
        "elsewhere": [
            (group, results.link(group.changes[0].key))
            for group in results.regressions(*variants)
            if group not in regressions
        ],
        "diagnosis": _diagnosis(model),
        "files": _files(model),
        "conversion": _conversion(results, results.conversion(key)),
        "stages": [f"{name} {seconds:.2f} s" for name in STAGES if (seconds := model.get(f"{name}_seconds"))],
        "strip": [(place, [op["op_index"] for op in run]) for place, run in groupby(ops, _place)],
        "ops": _ops(ops),
        "passes": _passes(results.passes[key]),
        **accuracy_section(results.accuracy[key], names),
        "timings": _timings(key, model, latency),
        "kernels": _kernels(kernels, names),
        "roofline": _roofline(
            kernels[:_ON_ROOFLINE], peaks.get("peak_gflop_per_s"), peaks.get("peak_gb_per_s")
        ),
        **_history(results, key),
    }


def _diagnosis(model: ModelRow) -> str:
    """What it adds to the model's message, whose clauses and figures it often repeats."""
    said, clauses = model["message"] or "", []
    for clause in (model["diagnosis_message"] or "").split("; "):
        claim, _, figures = clause.rpartition(": ")
        if clause in said or (clause == _OUTPUTS_TOO and said.startswith("output ")):
            continue
        # The bound may differ in its last digit, as an op alone is allowed a little less.
        clauses.append(claim if claim and figures.partition(", where ")[0] in said else clause)
    return "; ".join(clauses)


def _files(model: ModelRow) -> dict[str, str]:
    paths = {
        "Diagnosis": model["diagnosis_path"] and f"{model['diagnosis_path']}/diagnosis.json",
        "Reproducer": model["reproducer_path"],
        "Partition plan": model["plan_path"],
        "Graph": model["graph_path"],
        "OpenCL source": model["source_path"],
    }
    return {label: link for label, path in paths.items() if (link := result_link(path))}


def _conversion(results: Results, row: ConversionRow | None) -> Widget | None:
    if row is None:
        return None
    tone = "good" if row["status"] in WHOLE_STATUSES else "neutral" if row["status"] == "partial" else "bad"
    return {
        "badge": {"value": row["status"], "tone": tone},
        "message": row["message"],
        "figures": before_and_after(row),
        "lists": {"Changed": row["changes"], "On the CPU": row["remaining"], "Note": row["notes"]},
        "files": results.converted_files(row),
    }


def _place(op: OpRow) -> Widget:
    if not op["on_gpu"]:
        return {"value": "CPU", "tone": "cpu"}
    if op["partition"] is None:
        return {"value": "Folded", "tone": "folded"}
    return {"value": f"GPU partition {op['partition']}", "tone": f"c{op['partition'] % _COLOURS}"}


def _ops(ops: Sequence[OpRow]) -> Widget:
    columns = [
        Column("Index", "count"),
        Column("Op", "name", facet=True),
        Column("Version", "count"),
        Column("Runs on", "place", facet=True),
        Column("Why not on the GPU", "prose", optional=True),
        Column("Hazards", "prose", optional=True),
    ]
    rows = (
        [op["op_index"], op["op"], op["op_version"], _place(op), _lines(op["reasons"]), _lines(op["hazards"])]
        for op in ops
    )
    return table("ops", columns, rows, page=15)


def _lines(sentences: Sequence[str] | None) -> str:
    return "\n".join(filter(None, sentences or []))


def _passes(passes: Sequence[PassRow]) -> Widget:
    figures = {
        "rewrites": Column("Rewrites", "count"),
        "nodes_before": Column("Before", "count", "nodes"),
        "nodes_after": Column("After", "count", "nodes"),
        "duration_ms": Column("Time", "number", "ms"),
    }
    by_name = defaultdict[str, list[Any]](list)
    for row in passes:
        by_name[row["pass_name"]].append([row.get(name) or 0 for name in figures])
    rows = ([name, *map(sum, zip(*own, strict=True))] for name, own in by_name.items())
    return table("passes", [Column("Pass", "name"), *figures.values()], rows)


def _sides(key: Key) -> dict[str, str]:
    """By the prefix of their columns."""
    return {"": key.target, "cpu_": "CPU"}


def _timings(key: Key, model: ModelRow, row: LatencyRow) -> Widget:
    columns = [Column(title, "number", "ms") for title in _TIMINGS.values()]
    notes = {"cpu_": row.get("cpu_kernel_set"), "": latency_note(key, model)}
    rows = (
        [
            {"value": side, "note": notes.get(prefix)},
            *(row.get(prefix + name) for name in (*_TIMINGS, "timed_runs")),
        ]
        for prefix, side in _sides(key).items()
        if row.get(f"{prefix}median_ms") is not None
    )
    return table("latency", [Column("Runner"), *columns, Column("Timed", "count", "runs")], rows)


def _kernels(kernels: Sequence[KernelRow], names: Mapping[int, str]) -> Widget:
    total = sum(kernel["duration_ms"] or 0 for kernel in kernels)
    columns = [
        Column("Kernel", "name"),
        Column("Kind", facet=True),
        Column("Time", "number", "ms"),
        Column("Of kernel time", "share"),
        Column("Compute", "number", "GFLOP/s", optional=True),
        Column("Memory", "number", "GB/s", optional=True),
        Column("Of roofline", "share", optional=True),
    ]
    rows = (
        [
            {"value": kernel["kernel"], "note": _computed(kernel["op_indices"] or [], names)},
            kernel["kind"],
            kernel["duration_ms"],
            ratio(kernel["duration_ms"], total),
            *(kernel.get(name) for name in ("gflop_per_s", "gb_per_s", "roofline_share")),
        ]
        for kernel in kernels
    )
    return table("kernels", columns, rows, page=10)


def _computed(indices: Sequence[int], names: Mapping[int, str]) -> str:
    listed = ", ".join(f"{index} {names.get(index, '')}".strip() for index in indices[:3])
    return listed + (f" and {len(indices) - 3} more" if len(indices) > 3 else "")


def _roofline(kernels: Sequence[KernelRow], gflops: float | None, gbytes: float | None) -> Widget | None:
    placed = [row for row in kernels if row["flop_count"] and row["moved_bytes"] and row["duration_ms"]]
    if not placed:
        return None
    intensity = [row["flop_count"] / row["moved_bytes"] for row in placed]
    traces = [
        trace(
            "Kernels; a larger dot takes longer",
            intensity,
            (row["flop_count"] / row["duration_ms"] / 1e6 for row in placed),
            "dots",
            text=[f"{row['kernel']}: {row['duration_ms']:.3g} ms" for row in placed],
            size=[
                round(6 + 18 * abs(row["duration_ms"] / placed[0]["duration_ms"]) ** 0.5) for row in placed
            ],
        )
    ]
    if gflops and gbytes:
        ridge = gflops / gbytes
        x = [min(*intensity, ridge) / 2, ridge, max(*intensity, ridge) * 2]
        traces.append(trace("Measured peak", x, (min(gflops, gbytes * value) for value in x), "limit"))
    return chart({"title": "FLOP per byte", "scale": "log"}, {"title": "GFLOP/s", "scale": "log"}, traces)


def _history(results: Results, key: Key) -> dict[str, Any]:
    history = results.history
    sides = (trace(side, *history.of(key, f"{prefix}median_ms")) for prefix, side in _sides(key).items())
    coverage = trace("Ops on the GPU", *history.of(key, "coverage"))
    times, statuses = history.of(key, "status")
    spells = [list(run) for _, run in groupby(zip(statuses, times, strict=True), lambda pair: pair[0])]
    return {
        "run_count": len(times),
        "latency_history": timeline(history, {"title": "Median latency (ms)"}, sides),
        "coverage_history": timeline(history, {"title": "Ops on the GPU", "scale": "share"}, [coverage]),
        "statuses": table(
            "statuses",
            [
                Column("Status"),
                Column("From", "time", "UTC"),
                Column("To", "time", "UTC"),
                Column("Runs", "count"),
            ],
            ([*spell[0], spell[-1][1], len(spell)] for spell in reversed(spells)),
            page=5,
        ),
    }
