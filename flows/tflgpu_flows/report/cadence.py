"""How often a series runs, and when it did not. Without a `[schedule]`, that goes by its usual pause."""

import statistics
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from tflgpu_flows.regressions.runs import StoredRun

_DAY, _LONGEST_PERIOD = timedelta(days=1), timedelta(days=31)
_FEWEST_PAUSES, _RECENT_PAUSES = 3, 15
_GRACE = 1.5  # Of the period, so that a late start or a change of the clocks is no gap.


class Gap(NamedTuple):
    start: datetime  # Of the last run before it.
    end: datetime  # And of the first after it.

    @property
    def days(self) -> int:
        return round((self.end - self.start) / _DAY)


class Cadence:
    """`runs` are the series' complete ones, the oldest first. Ad hoc runs are never due, so leave no gaps."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        started = [run for run in runs if run["started_at"]]
        pauses = [Gap(*pair) for pair in pairwise(run["started_at"] for run in started)]
        lengths = [pause.end - pause.start for pause in pauses[-_RECENT_PAUSES:]]
        usual = statistics.median_low(lengths) if len(lengths) >= _FEWEST_PAUSES else _DAY
        self.period_days = round(min(max(usual, _DAY), _LONGEST_PERIOD) / _DAY)
        self.is_regular = not all(run["ad_hoc"] for run in runs)
        self.gaps = [
            pause
            for run, pause in zip(started, pauses, strict=False)
            if self.is_regular and pause.end - pause.start > self.patience(run)
        ]

    def patience(self, run: StoredRun) -> timedelta:
        """How long after that run the next may come."""
        if due := run.get("next_due_at"):
            return max(due - run["started_at"], _DAY) + (_GRACE - 1) * _DAY
        return _GRACE * self.period_days * _DAY
