"""Checks models side by side, and then times each alone."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpu_report.budget import Budget, OutOfTimeError
from gpu_report.findings import AGREEING, NOT_RUN, Findings, Outcome, Result, Row
from gpu_report.stages import Stages, compute_references
from tflgpu_core.errors import StageError
from tflgpu_core.options import BuildOptions
from tflgpu_core.targets.base import Target
from tflgpu_core.targets.litert_gpu.target import LiteRtGpu
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.targets.timing import alternate
from tflgpu_core.tflite.interpreter import KERNEL_SETS
from tflgpu_core.validation.reference import Reference
from tflgpu_core.workers.worker import Worker

_CHECKING_SHARE = 0.65
_LOADING_SHARE = 0.6
_TIMED_SECONDS = 0.5  # For each target of a row.
_MOST_LOADED_ROWS = 8  # Each loaded model holds a context in the card's memory.


class _Side(NamedTuple):
    target: Target
    result: Result


class _Loaded(NamedTuple):
    worker: Worker[Stages]
    result: Result


class Measurer:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._references: dict[Path, list[Reference]] = {}
        self._locks = defaultdict[Path, threading.Lock](threading.Lock)

    def measure(self, rows: Sequence[Row], budget: Budget) -> None:
        """Does what the rows still lack."""
        checking = budget.share(_CHECKING_SHARE)
        checking.for_each(partial(self._check, checking), rows)
        untimed = [row for row in rows if self._untimed(row)]
        size = min(budget.jobs, _MOST_LOADED_ROWS)
        for first in range(0, len(untimed), size):
            self._time(untimed[first : first + size], budget)

    def _sides(self, row: Row) -> list[_Side]:
        device, adapter, sides = self._findings.device, self._findings.adapter, []
        if device:
            sides.append(_Side(OpenCl(device, BuildOptions(row.precision, "gpu")), row.ours))
        if adapter and not row.product_flops:
            sides.append(_Side(LiteRtGpu(row.precision, adapter), row.accelerator))
        return sides

    def _untimed(self, row: Row) -> list[_Side]:
        """Those that ran to a verdict. Both are timed again if one is due, since they must take turns."""
        ran = [side for side in self._sides(row) if side.result.outcome.status in (*AGREEING, "mismatch")]
        due = (result.latency_ms is None or (result is row.ours and not result.profile) for _, result in ran)
        return ran if any(due) else []

    def _check(self, budget: Budget, row: Row) -> None:
        for target, result in self._sides(row):
            if result.outcome.status == NOT_RUN:
                with _recording(result):
                    references = self._references_of(row, budget)
                    with budget.worker(Stages(row.path, target)) as worker:
                        result.whole = budget.call(worker, Stages.load)
                        result.outcome = budget.call(worker, Stages.validate, references)

    def _references_of(self, row: Row, budget: Budget) -> list[Reference]:
        with self._locks[row.path]:
            if row.path not in self._references:
                # The plainer kernel sets would take minutes over a large product.
                kernel_sets = ("xnnpack",) if row.product_flops else KERNEL_SETS
                self._references[row.path] = budget.call_once(compute_references, row.path, kernel_sets)
            return self._references[row.path]

    def _time(self, rows: Sequence[Row], budget: Budget) -> None:
        """Loads all at once, from the caches that the check filled. The rest stay idle while one is timed."""
        loaded: list[dict[str, _Loaded]] = [{} for _ in rows]
        loading = budget.share(_LOADING_SHARE)

        def load(job: tuple[int, _Side]) -> None:
            number, (target, result) = job
            with _recording(result), contextlib.ExitStack() as attempt:
                worker = attempt.enter_context(loading.worker(Stages(rows[number].path, target)))
                loading.call(worker, Stages.load)
                loading.call(worker, Stages.warm_up)
                loaded[number][target.name] = _Loaded(worker, result)
                workers.enter_context(attempt.pop_all())

        with contextlib.ExitStack() as workers, contextlib.suppress(OutOfTimeError):
            loading.for_each(load, [(n, side) for n, row in enumerate(rows) for side in self._untimed(row)])
            for sides in loaded:
                turns = {name: partial(_take_turn, side, budget) for name, side in sides.items()}
                for name, timing in alternate(turns, _TIMED_SECONDS * len(sides)).items():
                    worker, result = sides[name]
                    result.latency_ms = timing.median_ms
                    with _recording(result):
                        result.profile = budget.call(worker, Stages.profile, self._findings.roofline)


def _take_turn(side: _Loaded, budget: Budget, seconds: float) -> list[float]:
    with _recording(side.result):
        return budget.call(side.worker, Stages.take_turn, seconds)
    return []


@contextlib.contextmanager
def _recording(result: Result) -> Iterator[None]:
    """A step that fails costs only this result."""
    try:
        yield
    except StageError as error:
        result.outcome = Outcome(error.status, error.message)
