"""What puts calls and moves on a queue: `direct.py` one by one, or `dispatcher.py` as a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import pyopencl as cl

from tflgpu_core.targets.opencl.codegen.code import Call, Move
from tflgpu_core.targets.opencl.runtime.standby import Standby
from tflgpu_core.targets.opencl.runtime.storage import Place

Bound = tuple[Call | Move, Sequence[Place]]  # With the places of its arguments at one step.


class Launcher(Protocol):
    def prepare(self, work: Sequence[Bound]) -> Callable[[cl.CommandQueue], object]:
        """Gives a function that enqueues the work."""

    def prepare_standby(self, work: Sequence[Bound], queue: cl.CommandQueue) -> Standby | None:
        """Gives a function that does the work to its end, if it has a faster way than to enqueue and wait."""

    def warm_up(self, work: Sequence[Bound], queue: cl.CommandQueue) -> None:
        """Launches each OpenCL kernel of the work, since some drivers finish compiling only then."""

    def time(self, work: Sequence[Bound], queue: cl.CommandQueue) -> list[float]:
        """Runs the work on a profiling queue, and gives the seconds of each piece."""


def seconds_of(event: cl.Event) -> float:
    return float(event.profile.end - event.profile.start) * 1e-9
