"""Gives a piece of a job's work its place in Prefect."""

from collections.abc import Callable
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE

from tflgpu_flows._job import Job
from tflgpu_flows._text import plain


def _perform(work: Callable[[], Any]) -> Any:
    """Prefect would search plain arguments for futures, and copy them."""
    return work()


_task = task(cache_policy=NO_CACHE, persist_result=False)(_perform)


def task_for(verb: str, job: Job) -> Task[[Callable[[], Any]], Any]:
    name = plain(f"{verb} {job.label}")
    as_format = name.replace("{", "{{").replace("}", "}}")
    return _task.with_options(name=verb, task_run_name=as_format)
