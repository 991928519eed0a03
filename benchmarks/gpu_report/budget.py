"""The time that is left, and calls in workers that keep within it."""

from __future__ import annotations

import contextlib
import operator
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Concatenate, ParamSpec, TypeVar

from tflgpu_core.errors import StageError
from tflgpu_core.workers.worker import Worker

State = TypeVar("State")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class OutOfTimeError(Exception):
    """The budget ended, which says nothing of the work that it cut."""


@dataclass(frozen=True)
class Budget:
    end: float  # On the monotonic clock.
    step_seconds: float  # A step that takes longer counts as hung.
    jobs: int  # How many steps may run at once.

    @property
    def left(self) -> float:
        return self.end - time.monotonic()

    def share(self, share: float) -> Budget:
        """The first part of what is left."""
        return replace(self, end=self.end - (1 - share) * max(self.left, 0))

    def worker(self, state: State) -> Worker[State]:
        """A worker for `call`, which gives it its deadlines."""
        if self.left <= 0:
            raise OutOfTimeError
        return Worker(state, 0)

    def call(
        self,
        worker: Worker[State],
        method: Callable[Concatenate[State, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Raises `StageError` if the step fails, crashes or hangs, and `OutOfTimeError` if it is cut."""
        if (left := self.left) <= 0:
            raise OutOfTimeError
        try:
            with worker.allowing(min(left, self.step_seconds)):
                return worker.call(method, *args, **kwargs)
        except StageError as error:
            if error.status == "timeout" and left < self.step_seconds:
                raise OutOfTimeError from None
            raise

    def call_once(self, function: Callable[..., Result], *args: object) -> Result:
        """One call in a worker of its own."""
        with self.worker(function) as worker:
            result: Result = self.call(worker, operator.call, *args)
        return result

    def for_each(self, work: Callable[[State], object], items: Iterable[State]) -> None:
        """Works through the items in their order, `jobs` at a time, until the budget ends."""

        def attempt(item: State) -> None:
            with contextlib.suppress(OutOfTimeError):
                work(item)

        with ThreadPoolExecutor(self.jobs) as pool:
            list(pool.map(attempt, items))
