"""The page that answers: where are we heading?"""

from typing import Any

import pandas as pd

from tflgpu_flows.report._results import Results
from tflgpu_flows.report.series import profile_order
from tflgpu_flows.report.widgets import Column, Widget, table, timeline, trace

_SETUP = ["profile", "target", "device", "precision", "schedule"]
_LINEAR_SPAN = 10
_FIGURES = {
    "results": Column("Results", "count"),
    "pass_rate": Column("Passed", "share"),
    "coverage": Column("Ops on GPU", "share"),
    "timed": Column("Timed", "count", "models"),
    "drift": Column("Latency", "number", "× usual"),
    "over_cpu": Column("Latency", "number", "× XNNPACK"),
}


def trends_page(results: Results) -> dict[str, Any]:
    history = results.history
    summary = history.summary(_SETUP)
    distinct = summary[_SETUP].drop_duplicates()

    def name(rows: pd.DataFrame) -> str:
        """The device, whose name may be long, comes after what tells most lines apart."""
        first = rows.iloc[0]
        alike = distinct[distinct.target == first.target]
        parts = ("target", "profile", "precision", "device", "schedule")
        named = (part for part in parts if part not in ("profile", "schedule") or alike[part].nunique() > 1)
        return " · ".join(filter(None, (first[part] for part in named)))

    groups = sorted(
        summary.groupby(_SETUP, observed=True), key=lambda one: (profile_order(one[0][0]), one[0])
    )
    setups = {name(rows): rows for _, rows in groups}

    def over_time(column: str, count: str, y: Widget) -> Widget | None:
        traces = []
        for colour, (name, rows) in enumerate(setups.items()):
            rows = rows.dropna(subset=column)
            text = [f"of {number} models" for number in rows[count]]
            traces.append(trace(name, history.times[rows.position], rows[column], text=text, colour=colour))
        return timeline(history, y, traces)

    figures = [
        [history.times[position], name, *(None if pd.isna(value) else value for value in values)]
        for name, rows in setups.items()
        for position, *values in rows[["position", *_FIGURES]].itertuples(index=False)
    ]
    # A software adapter is so slow that it would flatten every other line.
    scale = {"scale": "log"} if summary.over_cpu.max() > _LINEAR_SPAN * summary.over_cpu.min() else {}
    started = Column("Run", "time", "UTC")
    return {
        "run_count": len(history.runs),
        "coverage": over_time("coverage", "results", {"title": "Ops on the GPU", "scale": "share"}),
        "pass_rate": over_time("pass_rate", "results", {"title": "Results that passed", "scale": "share"}),
        "drift": over_time("drift", "timed", {"title": "× usual latency"}),
        "over_cpu": over_time("over_cpu", "beside_cpu", {"title": "× XNNPACK's latency"} | scale),
        "changes": table(
            "changes",
            [started, Column("What"), Column("Before"), Column("After")],
            ([history.times[position], *rest] for position, *rest in reversed(history.changes)),
            page=10,
        ),
        "gaps": table(
            "gaps",
            [
                Column("Last run before", "time", "UTC"),
                Column("First run after", "time", "UTC"),
                Column("Gap", "count", "days"),
            ],
            (
                [f"{gap.start:%Y-%m-%d %H:%M}", f"{gap.end:%Y-%m-%d %H:%M}", gap.days]
                for gap in reversed(results.cadence.gaps)
            ),
            page=5,
        ),
        "runs": table(
            "runs",
            [started, Column("Setup", facet=True), *_FIGURES.values()],
            sorted(figures, key=lambda row: str(row[0]), reverse=True),
            page=10,
        ),
    }
