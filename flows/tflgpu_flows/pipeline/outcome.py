"""Judges a complete run, and tells the dashboard, Prefect and the webhook of it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tflgpu_flows.addresses import explain
from tflgpu_flows.config.run_config import RunConfig
from tflgpu_flows.config.zoo_file import salvage_webhook
from tflgpu_flows.pipeline import unpublished
from tflgpu_flows.pipeline.conversion.summary import count_conversions
from tflgpu_flows.progress import announce
from tflgpu_flows.regressions.changes import Comparison
from tflgpu_flows.regressions.compare import compare_runs
from tflgpu_flows.regressions.formats import as_markdown, code_span
from tflgpu_flows.regressions.groups import Groups
from tflgpu_flows.regressions.webhook import Troubles, notify
from tflgpu_flows.results.rows import ConversionRow, Key, LatencyRow, ModelRow, RunRow
from tflgpu_flows.results.statuses import explain_status, fails
from tflgpu_flows.results.store import Store

_IN_PREFECT = [*Key._fields, "status", "gpu_ops", "total_ops", "median_ms", "median_over_cpu", "message"]
_LISTED_IN_PREFECT, _ROWS_IN_PREFECT = 100, 1000
_VERIFIED = ("passed", "disputed")


@dataclass(frozen=True)
class Outcome:
    run_id: str
    models: dict[Key, ModelRow]  # By name.
    latency: dict[Key, LatencyRow]
    comparison: Comparison | None  # None if the run is ad hoc and was not asked to be gated.
    gated: bool
    conversions: dict[Key, ConversionRow] = field(default_factory=dict)  # Only the gate fails a run for them.

    @property
    def finding(self) -> str:
        """Why the run fails; empty if it does not."""
        causes = []
        if failed := sum(map(fails, self.models.values())):
            targets = sorted({key.target for key, model in self.models.items() if fails(model)})
            causes.append(f"{failed} of {len(self._deciding)} models failed on {' and '.join(targets)}")
        if self.gated and self.comparison and self.comparison.tripped:
            causes.append(f"the gate found regressions: {Groups(self.comparison).summary}")
        if self.unverified:
            causes.append(self.unverified)
        return "; ".join(causes)

    @property
    def unverified(self) -> str:
        """Why a gated run has shown nothing to be right on a target, unless its zoo expects as much."""
        by_target = defaultdict[str, list[ModelRow]](list)
        for key, model in self._deciding.items():
            by_target[key.target].append(model)
        lacking = [
            target
            for target, models in by_target.items()
            if not any(model["status"] in _VERIFIED for model in models)
            and not all(model["status"] == model["expected_status"] for model in models)
        ]
        where = f" on {lacking[0]}" if 0 < len(lacking) < len(by_target) else ""
        return f"no model was verified{where} ({self.counts})" if self.gated and lacking else ""

    @property
    def counts(self) -> str:
        counted = defaultdict[str, Counter[str]](Counter)
        for key, model in self.models.items():
            counted[key.target + " (peer)" * bool(model.get("advisory"))][model["status"]] += 1
        return "; ".join(
            f"{target}: " + ", ".join(f"{count} {status}" for status, count in statuses.most_common())
            for target, statuses in counted.items()
        )

    @property
    def _deciding(self) -> dict[Key, ModelRow]:
        return {key: model for key, model in self.models.items() if not model.get("advisory")}


def judge_run(store: Store, run_id: str, config: RunConfig) -> Outcome:
    models, latency = store.by_key(ModelRow, run_id), store.by_key(LatencyRow, run_id)
    (run,) = store.rows(RunRow, runs=[run_id])
    comparison = compare_runs(store, head=run_id) if config.gated or not run["ad_hoc"] else None
    conversions = dict(sorted(store.by_key(ConversionRow, run_id).items()))
    return Outcome(run_id, dict(sorted(models.items())), latency, comparison, config.gated, conversions)


def publish(outcome: Outcome, store: Store, config: RunConfig) -> str | None:
    """Tells the webhook, and gives the refreshed dashboard. The rows are safe, so a fault is only told."""
    from tflgpu_flows.report.site import build_report

    told, page = [outcome.run_id], None
    if (url := webhook_of(config)) and outcome.comparison:
        missed = unpublished.missed_before(store, outcome.run_id, outcome.comparison.series)
        failing = {
            key: f"{model['status']}: {explain_status(model)}"
            for key, model in outcome.models.items()
            if fails(model)
        }
        told += missed
        if fault := notify(url, outcome.comparison, Troubles(outcome.unverified, failing, missed)):
            announce(f"Nobody was told: {fault}")
            told = []
    try:
        told += unpublished.abandoned(store)
        announce(f"Dashboard: {(page := build_report(store))}")
        unpublished.unmark(store, *told)
    except Exception as error:
        announce(f"The dashboard was not refreshed: {explain(error)}")
    return page


def summarise_in_prefect(outcome: Outcome, store: Store, page: str | None) -> None:
    from prefect.artifacts import create_markdown_artifact, create_table_artifact

    link = ""
    if page:
        link = f". [Dashboard]({Path(page).absolute().as_uri() if store.folder else quote(page, safe=':/')})"
    series = outcome.comparison.series if outcome.comparison else "ad-hoc"
    key = "-".join(["tflgpu", *re.findall("[a-z0-9]+", series.lower())])
    try:
        create_table_artifact(_as_table(outcome), key=f"{key}-models", description=outcome.counts + link)
        create_markdown_artifact(_as_markdown(outcome), key=key, description=outcome.counts + link)
    except Exception as error:
        announce(f"Prefect did not take the summary: {explain(error)}")


def webhook_of(config: RunConfig) -> str | None:
    return os.path.expandvars(config.gate.webhook) if config.gated and config.gate.webhook else None


def webhook_in(paths: Sequence[str], options: Mapping[str, Any]) -> str | None:
    """That of a gated run that has no config, because its zoo file or its options have a mistake."""
    gated = options.get("gated")
    if gated is None:
        gated = not (options.get("names") or options.get("tags"))
    if gated and len(paths) == 1 and (path := Path(paths[0])).suffix.lower() == ".toml":
        return os.path.expandvars(salvage_webhook(path)) or None
    return None


def _as_table(outcome: Outcome) -> list[dict[str, object]]:
    """The models that fail come first, since a large run is cut short."""
    keys = sorted(outcome.models, key=lambda key: not fails(outcome.models[key]))[:_ROWS_IN_PREFECT]
    rows = ({**outcome.latency.get(key, {}), **outcome.models[key]} for key in keys)
    return [{name: row.get(name) for name in _IN_PREFECT} for row in rows]


def _as_markdown(outcome: Outcome) -> str:
    failed = [
        f"- {code_span(key.model)} ({key.setup}, {key.precision}): "
        f"{model['status']}: {code_span(explain_status(model))}"
        for key, model in outcome.models.items()
        if fails(model)
    ]
    blocks = [
        f"# Run {outcome.run_id}",
        outcome.unverified.capitalize() or outcome.counts,
        "\n".join(failed[:_LISTED_IN_PREFECT]),
        count_conversions(outcome.conversions) if outcome.conversions else "",
    ]
    if outcome.comparison:
        blocks.append(as_markdown(outcome.comparison))
    return "\n\n".join(filter(None, blocks))
