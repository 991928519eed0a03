"""Spends a time budget on finding faster kernels for a program, and remembers them per device and driver."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import pyopencl as cl

from tflgpu_core.errors import DeviceError
from tflgpu_core.targets.opencl.codegen.calls import Chooser
from tflgpu_core.targets.opencl.runtime.binaries import identify
from tflgpu_core.targets.opencl.runtime.cache import Cache, make_key
from tflgpu_core.targets.opencl.runtime.program import Program
from tflgpu_core.targets.opencl.tuning.trial import Trial
from tflgpu_kernels.schedules.kernel import Kernel
from tflgpu_kernels.schedules.problem import Problem

_FORMAT = 1  # Part of every key, so records of another layout are never read.
_LIMIT_BYTES = 64 << 20
_BATCH = 3  # Candidates between two looks at the clock.


@dataclass
class _Search:
    """`best` is the winner among the first `tried` candidates."""

    problem: Problem
    choices: int
    best: int = 0
    tried: int = 1


class Tuner:
    """A problem is known by its default kernel and a winner by its own, so a new release voids stale ones."""

    def __init__(self, device: cl.Device, folder: Path) -> None:
        self._device, self._identity = device, identify(device)
        self._store = Cache(folder, _LIMIT_BYTES)
        self._searches: dict[str, _Search] = {}

    @property
    def winners(self) -> int:
        """How many distinct problems have another kernel than their default."""
        return sum(search.best != 0 for search in self._searches.values())

    def tune(self, build: Callable[[Chooser], Program], seconds: float) -> Program:
        """The budget is for the search: it leaves out the builds of the whole program, before and after."""
        program = build(self._choose)
        deadline = perf_counter() + seconds
        unfinished = {key: each for key, each in self._searches.items() if each.tried < each.choices}
        if not (seconds and unfinished):
            return program
        spent: dict[str, float] = defaultdict(float)
        for call, duration in program.time_calls().items():
            spent[self._key(call.kernel)] += duration
        before = [search.best for search in self._searches.values()]
        costs = {key: spent[self._key(each.problem.kernel(each.best))] for key, each in unfinished.items()}
        for key in sorted(costs, key=costs.__getitem__, reverse=True):
            if perf_counter() < deadline:
                with contextlib.suppress(DeviceError):
                    self._advance(key, deadline)
        if before == [search.best for search in self._searches.values()]:
            return program
        del program  # The device need not have room for both.
        return build(self._choose)

    def _choose(self, problem: Problem) -> Kernel:
        default = problem.kernel()
        if default.choices == 1 or problem.traits.staged:
            return default
        key = self._key(default)
        if key not in self._searches:
            self._searches[key] = self._recall(key, problem, default.choices)
        search = self._searches[key]
        # Once the driver has refused the winner, the problem has smaller work-groups, and other candidates.
        is_same = search.problem.traits == problem.traits
        return problem.kernel(search.best) if search.best and is_same else default

    def _advance(self, key: str, deadline: float) -> None:
        search = self._searches[key]
        trial = Trial(search.problem, self._device)
        while search.tried < search.choices and perf_counter() < deadline:
            batch = range(search.tried, min(search.tried + _BATCH, search.choices))
            search.best, search.tried = trial.fastest(search.best, batch), batch.stop
            winner = self._key(search.problem.kernel(search.best))
            self._store.put(key, json.dumps([search.choices, search.best, search.tried, winner]).encode())

    def _recall(self, key: str, problem: Problem, choices: int) -> _Search:
        if record := self._store.get(key):
            offered, best, tried, winner = json.loads(record)
            if offered == choices and (best == 0 or self._key(problem.kernel(best)) == winner):
                return _Search(problem, choices, best, tried)
        return _Search(problem, choices)

    def _key(self, kernel: Kernel) -> str:
        return make_key(_FORMAT, self._identity, kernel.source, kernel.global_size, kernel.local_size)
