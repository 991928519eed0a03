"""Lets the rows of the series' last complete run stand for jobs that have not changed."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tflgpu_core.workers.resources import OUT_OF_MEMORY
from tflgpu_flows.pipeline.job import Job
from tflgpu_flows.pipeline.record import describe_job
from tflgpu_flows.pipeline.run import Run
from tflgpu_flows.regressions.runs import complete_runs, read_runs
from tflgpu_flows.results.rows import Key, LatencyRow, ModelRow
from tflgpu_flows.results.schemas import JOB_TABLES

_WORTH_ANOTHER_TRY = ("error", "crashed", "timeout")


def carry_forward(run: Run, jobs: Sequence[Job], part: str) -> set[int]:
    """Copies their rows into that part of each table, and gives the numbers of the jobs."""
    store, source = run.store, last_complete_run(run)
    if source is None or not (unchanged := list(_unchanged(run, jobs, source))):
        return set()
    keys = pa.array(["\0".join(Key.of(row)) for _, row in unchanged])
    for table in JOB_TABLES - {"models"}:
        rows = store.read(table, runs=[source])
        joined = pc.binary_join_element_wise(*rows.select(Key._fields).columns, "\0")
        rows = rows.filter(pc.is_in(joined, keys))
        store.write_table(table, part, rows.set_column(0, rows.field(0), pa.repeat(run.id, len(rows))))
    models = [
        row | describe_job(job) | {"carried_from": row["carried_from"] or source} for job, row in unchanged
    ]
    store.write("models", part, models)
    return {job.number for job, _ in unchanged}


def last_complete_run(run: Run) -> str | None:
    earlier = complete_runs(read_runs(run.store), run.series)
    return earlier[-1]["run_id"] if earlier else None


def _unchanged(run: Run, jobs: Sequence[Job], source: str) -> Iterator[tuple[Job, ModelRow]]:
    """Not those whose failure or slowness may have been the machine's."""
    models = {row["fingerprint"]: row for row in run.store.rows(ModelRow, runs=[source])}
    latency = run.store.by_key(LatencyRow, source)
    for job in jobs:
        row = models.get(job.fingerprint)
        if row and row["sha256"] and not _is_worth_another_try(row):
            timed, limit = latency.get(Key.of(row)), run.latency_limit(job)
            if not (timed and limit and limit.suspects(timed)):
                yield job, row


def _is_worth_another_try(row: ModelRow) -> bool:
    stopped = row["status"] in _WORTH_ANOTHER_TRY or row["baseline_status"] in _WORTH_ANOTHER_TRY
    return stopped or OUT_OF_MEMORY in (row["diagnosis_message"] or "")
