"""Marks a run from its start until the webhook and the dashboard have its result.

A mark that stays shows what a dead machine could not post. `--resume` and the series' next run look for it.
Without a webhook it holds its `claims_id`, and goes once the run is dead and on the dashboard.
"""

from tflgpu_flows.pipeline.locks import claims_id, is_claimed
from tflgpu_flows.results.rows import RunRow
from tflgpu_flows.results.store import Store

_FOLDER = ".unpublished"


def mark(store: Store, run_id: str, *, has_webhook: bool) -> None:
    store.write_file(f"{_FOLDER}/{run_id}", b"" if has_webhook else claims_id())


def unmark(store: Store, *run_ids: str) -> None:
    store.remove_files(f"{_FOLDER}/{run_id}" for run_id in run_ids)


def is_marked(store: Store, run_id: str) -> bool:
    return store.has_file(f"{_FOLDER}/{run_id}")


def abandoned(store: Store) -> list[str]:
    """The dead runs whose marks wait only for the dashboard."""
    return [
        run_id
        for run_id in store.list_files(_FOLDER)
        if run_id[0] != "."
        and store.read_file(f"{_FOLDER}/{run_id}") == claims_id()
        and not is_claimed(run_id)
    ]


def missed_before(store: Store, run_id: str, series: str) -> list[str]:
    """The earlier runs of the series that have a mark and are no longer going."""
    marked = [name for name in store.list_files(_FOLDER) if name != run_id]
    rows = store.rows(RunRow, runs=[run_id, *marked], columns=["run_id", "series", "started_at"])
    started = {row["run_id"]: row["started_at"] for row in rows if row["series"] == series}
    return sorted(each for each, at in started.items() if at < started[run_id] and not is_claimed(each))
