"""Times several runners fairly on a machine whose speed drifts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter, thread_time

import numpy as np

_ROUNDS = 5
# A thread pool spins for a while after its turn, which slows the start of the next runner's.
_SETTLING_SHARE = 0.25


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p90_ms: float
    min_ms: float
    iqr_ms: float
    runs: int


def alternate(sides: Mapping[str, Callable[[float], list[float]]], seconds: float) -> dict[str, Timing]:
    """Gives the sides five equal turns each, for about `seconds` in all.

    A side calls `take_turn`, perhaps in another process. One that ever gives no times is left out.
    """
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(_ROUNDS):
        for name in list(samples):
            if durations := sides[name](seconds / (_ROUNDS * len(sides))):
                samples[name] += durations
            else:
                del samples[name]
    return {name: _summarize(durations) for name, durations in samples.items()}


def take_turn(run: Callable[[], object], seconds: float) -> list[float]:
    _repeat(run, seconds * _SETTLING_SHARE)
    return _repeat(run, seconds * (1 - _SETTLING_SHARE))


def core_share(seconds: float) -> float:
    """The share of the time for which a busy thread gets a core. Other programs take the rest."""
    start, used = perf_counter(), thread_time()
    while (elapsed := perf_counter() - start) < seconds:
        pass
    return (thread_time() - used) / elapsed


def _repeat(run: Callable[[], object], seconds: float) -> list[float]:
    durations: list[float] = []
    deadline = perf_counter() + seconds
    while not durations or perf_counter() < deadline:
        start = perf_counter()
        run()
        durations.append(perf_counter() - start)
    return durations


def _summarize(durations: list[float]) -> Timing:
    least, lower, median, upper, p90 = (1e3 * np.percentile(durations, [0, 25, 50, 75, 90])).tolist()
    return Timing(median, p90, least, upper - lower, len(durations))
