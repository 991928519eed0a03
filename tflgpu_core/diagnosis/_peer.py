"""Finds the op that another runtime's GPU gets wrong, from nothing but the outputs of parts of the model."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Protocol

from tflgpu_core._errors import InterpreterError
from tflgpu_core.diagnosis._case import Case, failed
from tflgpu_core.diagnosis._finding import Diagnosis, listed, name_of_site
from tflgpu_core.diagnosis._reproducer import Excerpt, site_at, sites_between, smallest_failing
from tflgpu_core.planning._plan import Plan
from tflgpu_core.validation._apart import Site
from tflgpu_core.validation._compare import Comparison, Place
from tflgpu_core.validation._op_by_op import compare_ops
from tflgpu_core.validation._peer import judge_peer
from tflgpu_core.validation._reference import Runner
from tflgpu_core.validation._verdict import Verdict

# More ops than this in a row are no pattern that a compiler fuses.
_MOST_FUSED = 6


class PeerRunner(Runner, Protocol):
    fully_accelerated: bool


# It and the runner raise `InterpreterError` if the peer refuses the model, or dies of it.
Load = Callable[[Plan], AbstractContextManager[PeerRunner]]


def diagnose_peer(case: Case, load: Load, search_seconds: float = 200.0) -> Diagnosis:
    """After `search_seconds`, a reproducer is made no smaller."""
    deadline = time.monotonic() + search_seconds
    sites = sites_between(case, range(len(case.plan.ops)))
    try:
        verdict, on_gpu = _judge(case, load)
    except InterpreterError as error:
        excerpt = smallest_failing(
            case, sites, Place("output", ""), lambda part: _stops(part, load), deadline
        )
        return _narrowed(Diagnosis("failure", str(error), "error"), excerpt)

    def fails(part: Case) -> bool:
        try:
            verdict, on_gpu = _judge(part, load)
        except InterpreterError:
            return False
        return on_gpu and verdict.status == "mismatch"  # An op on the CPU says nothing of the GPU.

    rows = verdict.comparisons + _compare_ops(case, load, sites, deadline)
    shows = verdict.status == "mismatch"
    first_faults = {row.place.op_index: row for row in reversed(failed(rows, "op", "op_in_float"))}
    for _, row in sorted(first_faults.items()):
        site = site_at(case, row.place)
        if excerpt := smallest_failing(case, [site], row.place, fails, deadline):
            whole = "the model's outputs are wrong too" if shows else "the model's outputs do not show it"
            message = f"{name_of_site(site)} is wrong by itself on the peer's GPU: {row.fault}; {whole}"
            return Diagnosis("op", message, verdict.status, rows, site, None, shows, excerpt.case)
    caveat = "" if on_gpu else "; the peer left ops to the CPU, and those say nothing of its GPU"
    right = {row.place.op_index for row in rows} - {None, *first_faults}
    alone = f"; taken one by one, {len(right)} of {len(sites)} ops were seen to agree"
    found = Diagnosis("none", verdict.message + alone + caveat, verdict.status, rows)
    if not shows:
        return found
    excerpt = smallest_failing(
        case, sites, failed(rows)[0].place, lambda part: _differs(part, load), deadline
    )
    if excerpt and len(excerpt.sites) <= _MOST_FUSED and fails(excerpt.case):
        return _narrowed(replace(found, cause="fusion", confirmed=True), excerpt)
    message = f"{found.message}; no short run of ops was found wrong on its GPU, so error may build up"
    return replace(found, cause="accumulation", message=message, reproducer=excerpt.case if excerpt else None)


def _narrowed(found: Diagnosis, excerpt: Excerpt | None) -> Diagnosis:
    if excerpt is None:
        return found
    last, indices = excerpt.sites[-1], [site.operator.index for site in excerpt.sites]
    ops = f"{listed(indices)} together, ending in " * (len(indices) > 1) + name_of_site(last)
    return replace(
        found, message=f"{found.message}; it takes only {ops}", culprit=last, reproducer=excerpt.case
    )


def _judge(case: Case, load: Load) -> tuple[Verdict, bool]:
    """Also says whether all of it ran on the GPU."""
    with load(case.plan) as runner:
        verdict = judge_peer(
            runner, case.plan, case.steps, case.references, precision=case.precision, overrides=case.overrides
        )
        return verdict, runner.fully_accelerated


def _stops(case: Case, load: Load) -> bool:
    try:
        _judge(case, load)
    except InterpreterError:
        return True
    return False


def _differs(case: Case, load: Load) -> bool:
    try:
        return _judge(case, load)[0].status == "mismatch"
    except InterpreterError:
        return False


def _compare_ops(case: Case, load: Load, sites: Sequence[Site], deadline: float) -> list[Comparison]:
    """All in one model or, if the peer cannot take that, in halves. An op that stops it is left out."""
    try:
        with ExitStack() as loaded:
            return compare_ops(
                case.trace,
                lambda plan: loaded.enter_context(load(plan)),
                case.tolerances.inner,
                sites,
                ours=False,
            )
    except InterpreterError:
        if len(sites) < 2 or time.monotonic() > deadline:
            return []
    middle = len(sites) // 2
    return [
        row for half in (sites[:middle], sites[middle:]) for row in _compare_ops(case, load, half, deadline)
    ]
