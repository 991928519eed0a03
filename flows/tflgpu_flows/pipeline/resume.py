"""Continues a run that was stopped."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tflgpu_core.errors import UsageError
from tflgpu_flows.addresses import restore
from tflgpu_flows.config.arguments import path_or_url
from tflgpu_flows.config.run_config import LOGISTICS, RunConfig, resolve_config, stored_options
from tflgpu_flows.pipeline.job import Job
from tflgpu_flows.pipeline.locks import is_claimed
from tflgpu_flows.pipeline.record import Result, describe_job
from tflgpu_flows.results.rows import ModelRow, RunRow
from tflgpu_flows.results.schemas import JOB_TABLES
from tflgpu_flows.results.store import Store


def find_resumable(
    paths: Sequence[Path | str], options: Mapping[str, Any]
) -> tuple[RunConfig, RunRow | None]:
    """The latest stopped run over those paths, or over any if there are none, with its own options.

    Failing that, the latest complete one, which has nothing left to do; failing that, none.
    """
    asked = resolve_config(paths, options)
    given = {name: value for name, value in options.items() if value is not None}
    runs = sorted(Store(asked.out).rows(RunRow), key=lambda run: run["started_at"], reverse=True)
    conflict = None
    for run in sorted(runs, key=lambda run: bool(run["complete"])):
        stored = stored_options(run["config_json"])
        stored_paths = list(map(path_or_url, stored.pop("paths")))
        if paths and _places(stored_paths) != _places(asked.public_paths):
            continue
        # What was redacted comes from this call, or for the cluster also from the zoo file.
        urls = [path for path in asked.paths if isinstance(path, str)]
        stored_paths = [_take_url(path, urls) if isinstance(path, str) else path for path in stored_paths]
        if stored.get("dask"):
            stored["dask"] = restore(stored["dask"], [resolve_config(stored_paths, {}).dask])
        config = resolve_config(stored_paths, stored | {n: given[n] for n in LOGISTICS & given.keys()})
        redacted = json.loads(run["config_json"]).get("redacted", [])
        lacking = [each for each in redacted if each in (*config.paths, config.dask)]
        differing = [n for n in given.keys() - LOGISTICS if getattr(config, n) != getattr(asked, n)]
        if run["complete"] and (differing or conflict):
            continue
        if differing:
            conflict = conflict or f"run {run['run_id']} had other {', '.join(sorted(differing))}"
        elif not run["complete"] and lacking:
            again = f"the login and query of {lacking[0]} were not stored, so give its whole address again"
            conflict = conflict or again
        elif not run["complete"] and is_claimed(run["run_id"]):
            conflict = conflict or f"run {run['run_id']} is still going"
        else:
            return config.model_copy(update={"out": asked.out}), run
    if conflict:
        raise UsageError(f"cannot resume: {conflict}")
    return asked, None


def last_stopped_call(options: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The paths and options of the latest stopped run, which a `--resume` without paths stands for."""
    with suppress(OSError, UsageError):
        runs = Store(resolve_config([], {"out": options["out"]}).out).rows(RunRow)
        if stopped := [run for run in runs if not run["complete"]]:
            stored = stored_options(max(stopped, key=lambda run: run["started_at"])["config_json"])
            return stored.pop("paths"), stored
    return [], {}


def _places(paths: Sequence[Path | str]) -> set[Path | str]:
    return {path.resolve() if isinstance(path, Path) else path for path in paths}


def _take_url(stored: str, urls: list[str]) -> str:
    """Removes the URL that it gives, since several may differ in their queries alone."""
    if (url := restore(stored, urls)) in urls:
        urls.remove(url)
    return url


def remaining_work(store: Store, run_id: str, jobs: Sequence[Job]) -> list[Job | Result]:
    """What is left of the jobs: whole ones, and results that lack their benchmark. Drops every other part."""
    kept: set[str] = set()
    left: list[Job | Result] = []
    parts = store.read_parts(ModelRow, run_id)
    for job in jobs:
        rows = parts.get(job.stem, [])
        row = rows[0] if len(rows) == 1 and rows[0]["fingerprint"] == job.fingerprint else None
        if row is None or row["pending"] == "check" or (row["pending"] and job.tune_seconds is not None):
            left.append(job)  # The tuner's winners were lost with the job's cache.
            continue
        kept.add(job.stem)
        if row["pending"]:
            left.append(Result(job, row | describe_job(job)))
    for table in JOB_TABLES:
        store.remove_parts(table, run_id, but=kept)
    return left
