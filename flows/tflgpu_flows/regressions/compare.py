"""The gate: judges a run against those before it."""

import itertools
from collections.abc import Iterator
from typing import get_args

from tflgpu_core.errors import UsageError
from tflgpu_flows.regressions._absences import device_findings, vanished_findings
from tflgpu_flows.regressions._accuracy import error_findings
from tflgpu_flows.regressions._context import model_differences, run_differences
from tflgpu_flows.regressions._conversions import conversion_findings
from tflgpu_flows.regressions._coverage import coverage_findings
from tflgpu_flows.regressions._verdicts import peer_findings, status_findings
from tflgpu_flows.regressions.changes import Change, Comparison, Difference, Finding, Kind
from tflgpu_flows.regressions.decisions import pinned_run, read_decisions
from tflgpu_flows.regressions.history import History
from tflgpu_flows.regressions.latency import latency_findings, latency_notes
from tflgpu_flows.regressions.runs import complete_runs, find_run, latest_run, read_runs, settings_of
from tflgpu_flows.results.rows import Key
from tflgpu_flows.results.store import Store


def compare_runs(
    store: Store, *, base: str | None = None, head: str | None = None, series: str | None = None
) -> Comparison:
    """With `base`, only those two runs count: no history, no pin and no acceptance."""
    history, notes = _choose(store, base, head, series)
    findings = sorted(
        _findings(history), key=lambda each: (get_args(Kind).index(each.change.kind), each.change.key)
    )

    def changes(state: str) -> tuple[Change, ...]:
        return tuple(finding.change for finding in findings if finding.state == state)

    context = tuple(dict.fromkeys(_context(history)))
    if any(difference.what in ("seed", "model hash", "input shapes") for difference in context):
        notes.append("Errors are compared only between runs of the same seed, model file and input shapes.")
    return Comparison(
        series=history.runs[-1]["series"],
        head=history.ids[-1],
        base=history.ids[0] if base else None if history.base is None else history.ids[history.base],
        regressions=changes("regression"),
        fixes=changes("fix"),
        accepted=changes("accepted"),
        context=context,
        notes=(*notes, *latency_notes(history)),
        pinned=history.pinned,
        keys=tuple(sorted(history.models[-1])),
        starts={run["run_id"]: run["started_at"] for run in history.runs},
    )


def _choose(
    store: Store, base: str | None, head: str | None, series: str | None
) -> tuple[History, list[str]]:
    runs = read_runs(store)
    first = None if base is None else find_run(runs, base, series)
    if head is None:
        last, notes = latest_run(runs, first["series"] if first else series)
    else:
        last, notes = find_run(runs, head, series), []
    if first is last:
        raise UsageError(f"the run {last['run_id']} is both the base and the head")
    if first:
        return History(store, [first, last]), notes
    complete, decisions = complete_runs(runs, last["series"]), read_decisions(store, last["series"])
    history = History(store, complete[: complete.index(last) + 1], decisions)
    if (pin := pinned_run(decisions)) and not history.pinned:
        notes.append(f"The pinned run, {pin}, is later than this one or is gone, so it does not count.")
    return history, notes


def _findings(history: History) -> Iterator[Finding]:
    if not history.models[-1]:
        yield Finding("regression", Change(Key(), "empty", "", "0", "the run has no models", history.ids[-1]))
        return
    settings = settings_of(history.runs[-1])
    yield from device_findings(history)
    for finding in itertools.chain(
        status_findings(history),
        vanished_findings(history),
        coverage_findings(history),
        error_findings(history, settings),
        latency_findings(history, settings),
    ):
        if not next(reversed(history.tracks[finding.change.key].values())).advisory:
            yield finding
    yield from peer_findings(history)
    yield from conversion_findings(history)


def _context(history: History) -> Iterator[Difference]:
    if history.base is not None:
        yield from run_differences(history.runs[history.base], history.runs[-1])
        yield from model_differences(
            history.rows_of(history.base), history.head_rows, history.runs[-1]["device"]
        )
