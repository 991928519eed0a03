"""Fills the templates."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import jinja2

from tflgpu_flows.regressions.groups import counted
from tflgpu_flows.regressions.runs import StoredRun
from tflgpu_flows.report._model import model_page
from tflgpu_flows.report._models import models_page
from tflgpu_flows.report._overview import overview_page
from tflgpu_flows.report._results import Results
from tflgpu_flows.report._trends import trends_page
from tflgpu_flows.report.blockers import blockers_page
from tflgpu_flows.report.series import Series, choose_series
from tflgpu_flows.results.rows import setup_of
from tflgpu_flows.results.statuses import STATUSES
from tflgpu_flows.results.store import Store

_PAGES = {"index": overview_page, "models": models_page, "blockers": blockers_page, "trends": trends_page}
_NOTHING = "–"


def render_pages(
    store: Store, runs: Sequence[StoredRun], assets: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """File names and their HTML, the front page first."""
    environment = _environment()
    every_series, left_out = choose_series(runs)
    environment.globals |= {"assets": assets, "every_series": every_series, "left_out": left_out}
    if not every_series:
        yield "index.html", environment.get_template("empty.html").render(series=None)
    for series in every_series:
        yield from _pages_of(environment, store, series)


def _pages_of(environment: jinja2.Environment, store: Store, series: Series) -> Iterator[tuple[str, str]]:
    results = Results(store, series)
    render = partial(_render, environment, results)
    for name, content in _PAGES.items():
        yield series.page(name), render(name, content(results))
    for key in results.models:
        yield series.page_of(key), render("model", model_page(results, key))


def _render(environment: jinja2.Environment, results: Results, name: str, content: dict[str, Any]) -> str:
    shared = {"page": name, "series": results.series, "run": results.run, "cpu_devices": results.cpu_devices}
    shared |= {"targets": results.targets, "cadence": results.cadence}
    return environment.get_template(f"{name}.html").render(shared | content)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tflgpu_flows.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: _NOTHING if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals["meanings"] = STATUSES
    environment.filters |= {"figure": _figure, "percent": _percent, "when": _when, "counted": counted}
    environment.filters["setup"] = setup_of
    return environment


def _figure(value: float | None, unit: str = "") -> str:
    if value is None or math.isnan(value):
        return _NOTHING
    return f"{value:{',.0f' if abs(value) >= 100 else '#.3g'}} {unit}".strip().replace(" ×", "×")


def _percent(share: float | None) -> str:
    """Only the whole is 100%."""
    if share is None or math.isnan(share):
        return _NOTHING
    return f"{min(round(100 * share, 1), 99.9 if share < 1 else 100):g}%"


def _when(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC" if time else "an unknown time"
