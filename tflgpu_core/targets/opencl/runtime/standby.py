"""Spares short runs that follow each other closely a launch of their own.

Waking one of PoCL's threads and being woken by it takes longer than such a run. So a single worker does the
run, and then stands by for some tens of microseconds. The host asks for the next run by counting up the
bell on the board, and polls for the worker to copy the count. If the launch has ended without that, the
worker missed the bell and is launched again. Either way each run is done exactly once.
"""

from __future__ import annotations

import os
import statistics
import weakref
from collections.abc import Callable
from time import perf_counter

import pyopencl as cl

from tflgpu_kernels.primitives.formula import NDArray
from tflgpu_kernels.schedules.dispatch import BELL, SERVED

Launch = Callable[[cl.CommandQueue], cl.Event]

_SHORT_SECONDS = 250e-6  # The host polls for no longer than this, and then sleeps without the GIL.
_HEAT = 9  # The runs by which each way is judged.
_RUNS_BETWEEN_RACES = 1000


class Standby:
    """Does a run to its end, by the launch of all workers or by the one that stands by.

    Which is faster depends on the work, the free cores and the caller's pace. So now and then it times
    some runs of each kind. Their results are the same.
    """

    def __init__(self, queue: cl.CommandQueue, board: NDArray, together: Launch, alone: Launch) -> None:
        self._board, self._launch_together, self._launch_alone = board.data, together, alone
        self._event: cl.Event | None = None
        self._chosen: Callable[[Standby, cl.CommandQueue], None] = Standby._together
        self._runs_left = 0
        self._seconds: list[float] = []
        weakref.finalize(self, _dismiss, queue, board, os.getpid())

    def __call__(self, queue: cl.CommandQueue) -> None:
        try:
            if self._runs_left:
                self._runs_left -= 1
                self._chosen(self, queue)
            else:
                self._race(queue)
        except BaseException:
            queue.finish()
            self._board[BELL] = self._board[SERVED]
            raise

    def _race(self, queue: cl.CommandQueue) -> None:
        seconds, start = self._seconds, perf_counter()
        (self._together if len(seconds) < _HEAT else self._alone)(queue)
        seconds.append(perf_counter() - start)
        if len(seconds) < _HEAT:
            return
        together = statistics.median(seconds[:_HEAT])
        if together > _SHORT_SECONDS or len(seconds) >= 2 * _HEAT:
            alone = statistics.median(seconds[_HEAT:] or [together])
            self._chosen = Standby._alone if alone < together else Standby._together
            self._seconds, self._runs_left = [], _RUNS_BETWEEN_RACES

    def _together(self, queue: cl.CommandQueue) -> None:
        self._launch_together(queue)
        queue.finish()

    def _alone(self, queue: cl.CommandQueue) -> None:
        board, deadline = self._board, perf_counter() + _SHORT_SECONDS
        ticket = board[BELL] = (board[SERVED] + 1) % 2**31
        while board[SERVED] != ticket:
            event = self._event
            if event is None or event.command_execution_status <= cl.command_execution_status.COMPLETE:
                self._event = None
                if event is not None:
                    event.wait()  # Raises if it failed.
                if board[SERVED] != ticket:  # It may have served this one just before it left.
                    self._event = self._launch_alone(queue)
            elif perf_counter() > deadline:
                self._runs_left //= 2  # The worker may lack a core, so the next race comes sooner.
                queue.finish()


def _dismiss(queue: cl.CommandQueue, board: NDArray, process: int) -> None:
    """Holds the board until the worker has left. A forked child has no worker to wait for."""
    if os.getpid() == process:
        queue.finish()
