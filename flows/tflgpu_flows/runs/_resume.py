"""Continues a run that was stopped."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tflgpu_core._errors import UsageError
from tflgpu_flows._job import Job, Row
from tflgpu_flows._locks import is_claimed
from tflgpu_flows._record import Result
from tflgpu_flows._schemas import SCHEMAS
from tflgpu_flows._store import Store
from tflgpu_flows.runs._config import LOGISTICS, RunConfig, resolve_config, stored_options


def find_resumable(paths: Sequence[Path], options: Mapping[str, Any]) -> tuple[RunConfig, Row | None]:
    """The latest stopped run over those paths, or over any if there are none, with its own options.

    Failing that, the latest complete one, which has nothing left to do; failing that, none.
    """
    asked = resolve_config(paths, options)
    given = {name: value for name, value in options.items() if value is not None}
    runs = sorted(Store(asked.out).read("runs").to_pylist(), key=lambda run: run["started_at"], reverse=True)
    conflict = None
    for run in sorted(runs, key=lambda run: bool(run["complete"])):
        stored = stored_options(run["config_json"])
        stored_paths = list(map(Path, stored.pop("paths")))
        if paths and {path.resolve() for path in stored_paths} != {path.resolve() for path in asked.paths}:
            continue
        config = resolve_config(stored_paths, stored | {n: given[n] for n in LOGISTICS & given.keys()})
        differing = [n for n in given.keys() - LOGISTICS if getattr(config, n) != getattr(asked, n)]
        if run["complete"] and (differing or conflict):
            continue
        if differing:
            conflict = conflict or f"run {run['run_id']} had other {', '.join(sorted(differing))}"
        elif not run["complete"] and is_claimed(run["run_id"]):
            conflict = conflict or f"run {run['run_id']} is still going"
        else:
            return config.model_copy(update={"out": asked.out}), run
    if conflict:
        raise UsageError(f"cannot resume: {conflict}")
    return asked, None


def take_up(store: Store, run_id: str, jobs: Sequence[Job]) -> list[Job | Result]:
    """What is left of the jobs: whole ones, and results that lack their benchmark. Drops every other part."""
    kept: set[str] = set()
    left: list[Job | Result] = []
    for job in jobs:
        rows = store.read_part("models", job.stem)
        row = rows[0] if len(rows) == 1 and rows[0]["fingerprint"] == job.fingerprint else None
        if row is None or row["pending"] == "check" or (row["pending"] and job.tune_seconds is not None):
            left.append(job)  # The tuner's winners were lost with the job's cache.
            continue
        kept.add(job.stem)
        if row["pending"]:
            left.append(Result(job, {name: value for name, value in row.items() if value is not None}))
    for table in SCHEMAS.keys() - {"runs"}:
        store.remove_parts(table, run_id, but=kept)
    return left
