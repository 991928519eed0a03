"""Tables and charts, as the plain data that `assets/tables.js` and `assets/charts.js` draw."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from tflgpu_core.options import LITERT_GPU
from tflgpu_flows.report.history import Timeline
from tflgpu_flows.results.rows import Key, ModelRow
from tflgpu_flows.results.statuses import AGREEING_STATUSES, falls_short, lacks_gpu

Widget = dict[str, Any]
Kind = Literal[
    "text", "time", "name", "prose", "count", "number", "error", "share", "badge", "place", "spark", "links"
]


class Column(NamedTuple):
    title: str
    kind: Kind = "text"
    unit: str = ""
    facet: bool = False  # Whether it gets a menu of its values.
    optional: bool = False  # Whether it is left out when it has no value.


def table(
    name: str,
    columns: Sequence[Column],
    rows: Iterable[Sequence[Any]],
    *,
    page: int = 25,
    subsets: Mapping[str, Sequence[int]] | None = None,
) -> Widget:
    """A cell is a value, or a dict with `value` and any of `href`, `note`, `tone` and `points`.

    `subsets` has the positions of the rows that each choice of the menu "Show" leaves.
    """
    cells = [[_cell(cell) for cell in row] for row in rows]
    kept = [
        index
        for index, column in enumerate(columns)
        if not column.optional or any(row[index] not in (None, "", []) for row in cells)
    ]
    return {
        "name": name,
        "page": page,
        "subsets": subsets or {},
        "columns": [columns[index]._asdict() for index in kept],
        "rows": [[row[index] for index in kept] for row in cells],
    }


def trace(name: str, x: Iterable[Any], y: Iterable[Any], style: str = "line", **more: Any) -> Widget:
    """The styles are `line`, `dots`, `bars`, `limit`, `faults` and `beyond`. `text` adds to the hovers."""
    return {"name": name, "x": list(map(_point, x)), "y": list(map(_point, y)), "style": style, **more}


def chart(x: Widget, y: Widget, traces: Iterable[Widget], **more: Any) -> Widget | None:
    """An axis has a `title`, and may have a `scale`: `log`, `date`, `share`, `whole` or `category`."""
    drawn = [one for one in traces if any(value is not None for value in one["y"])]
    return {"x": x, "y": y, "traces": drawn, **more} if drawn else None


def timeline(history: Timeline, y: Widget, traces: Iterable[Widget]) -> Widget | None:
    marks: dict[str, list[str]] = {}
    for position, what, before, after in history.changes:
        marks.setdefault(history.times[position], []).append(f"{what}: {before} → {after}")
    return chart({"title": "Start of the run (UTC)", "scale": "date"}, y, traces, marks=marks)


def tone(model: ModelRow) -> str:
    return "bad" if falls_short(model) else "good" if model["status"] == "passed" else "neutral"


def status(model: ModelRow) -> Widget:
    notes = []
    if (expected := model["expected_status"]) not in (None, "passed") or (expected and falls_short(model)):
        notes.append("as expected" if expected == model["status"] else f"expected {expected}")
    if hazards := len(model["hazards"] or ()):
        notes.append(f"{hazards} hazard{'s' * (hazards > 1)}")
    if lacks_gpu(model) and model["status"] in AGREEING_STATUSES:
        notes.append("ops on the CPU")
    if model["advisory"]:
        notes.append("peer")
    if model["carried_from"]:
        notes.append("carried over")
    if model["pending"]:
        notes.append(f"{model['pending']} pending")
    return {"value": model["status"], "tone": tone(model), "note": ", ".join(notes)}


def latency_note(key: Key, model: ModelRow) -> str:
    """What must stand beside a time, lest it pass for that of a GPU."""
    notes = ["software"] if key.target == LITERT_GPU and model["device_kind"] == "cpu" else []
    return ", ".join(notes + ["partly on CPU"] * (model["gpu_ops"] != model["total_ops"]))


def result_link(path: str | None) -> str | None:
    """From a page to a file that a table names; None unless that is inside the results folder."""
    if not path or re.search(r"[\\:\x00-\x1f]", path) or {"", ".", ".."} & set(path.split("/")):
        return None
    return f"../{quote(path)}"


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _cell(cell: Any) -> Any:
    """JSON has no infinity, so such a number travels as its name."""
    if isinstance(cell, float):
        return float(f"{cell:.6g}") if math.isfinite(cell) else str(cell)
    if isinstance(cell, dict):
        return {name: _cell(value) for name, value in cell.items() if value not in (None, "")} or None
    return list(map(_cell, cell)) if isinstance(cell, list) else cell


def _point(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value
