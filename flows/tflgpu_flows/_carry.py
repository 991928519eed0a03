"""Lets the rows of the series' last complete run stand for jobs that have not changed."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tflgpu_flows._job import Job
from tflgpu_flows._record import describe_job
from tflgpu_flows._schemas import KEY, SCHEMAS
from tflgpu_flows._store import Store, storable

_WORTH_ANOTHER_TRY = ("error", "crashed", "timeout")  # The machine may have been to blame.
_IDENTITY = [name for name, _, _ in KEY[1:]]


def carry_forward(store: Store, series: str, jobs: Sequence[Job], part: str) -> set[int]:
    """Copies their rows into that part of each table, and gives the numbers of the jobs."""
    runs = store.read("runs", columns=["run_id", "series", "complete", "started_at"]).to_pylist()
    earlier = [run for run in runs if run["complete"] and run["series"] == series]
    if not earlier:
        return set()
    source = max(earlier, key=lambda run: run["started_at"])["run_id"]
    reusable = {
        row["fingerprint"]: row
        for row in store.read("models", runs=[source]).to_pylist()
        if row["status"] not in _WORTH_ANOTHER_TRY and row["sha256"]
    }
    unchanged = [(job, reusable[job.fingerprint]) for job in jobs if job.fingerprint in reusable]
    if not unchanged:
        return set()
    keys = pa.array(["\0".join(str(storable(job.key[name])) for name in _IDENTITY) for job, _ in unchanged])
    for table in SCHEMAS.keys() - {"runs", "models"}:
        rows = store.read(table, runs=[source])
        rows = rows.filter(pc.is_in(pc.binary_join_element_wise(*rows.select(_IDENTITY).columns, "\0"), keys))
        run_ids = pa.repeat(pa.scalar(jobs[0].run_id), len(rows))
        store.write_table(table, part, rows.set_column(0, rows.field(0), run_ids))
    models = [
        row | describe_job(job) | {"carried_from": row["carried_from"] or source} for job, row in unchanged
    ]
    store.write("models", part, models)
    return {job.number for job, _ in unchanged}
