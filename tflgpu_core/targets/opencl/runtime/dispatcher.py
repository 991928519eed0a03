"""Runs calls and moves as a table that one kernel works through. `schedules/dispatch.py` has the protocol."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

import numpy as np
import pyopencl as cl

from tflgpu_core.errors import DeviceError
from tflgpu_core.targets.opencl.codegen.code import Call, Move
from tflgpu_core.targets.opencl.runtime.launcher import Bound, seconds_of
from tflgpu_core.targets.opencl.runtime.standby import Standby
from tflgpu_core.targets.opencl.runtime.storage import Place, host_buffer
from tflgpu_kernels.primitives.formula import NDArray
from tflgpu_kernels.schedules import dispatch
from tflgpu_kernels.schedules.kernel import DeviceTraits

_MOST_IN_A_SHORT_RUN = 1024  # Calls and moves.


class Dispatcher:
    """`functions` has the number of each call's function in the program.

    A worker that stands by holds up the queue, so that is only for a dispatcher that `owns_queue`.
    """

    def __init__(
        self,
        program: cl.Program,
        functions: Mapping[Call, int],
        buffers: Iterable[cl.Buffer],
        traits: DeviceTraits,
        owns_queue: bool,
    ) -> None:
        self._owns_queue = owns_queue
        self._functions = functions
        self._traits = traits
        self._buffers = {buffer: number for number, buffer in enumerate(dict.fromkeys(buffers))}
        if len(self._buffers) > dispatch.BUFFERS:
            raise DeviceError(f"the model needs more than {dispatch.BUFFERS} of the device's largest buffers")
        self._kernel = cl.Kernel(program, dispatch.ENTRY_POINT)
        self._context = self._kernel.context
        board = dispatch.empty_board(traits)
        self._board = host_buffer(self._context, board.nbytes)
        self._counters = cast(NDArray, self._board.hostbuf).view(board.dtype)
        self._counters[...] = board
        self._table: cl.Buffer | None = None  # The one that the kernel is bound to.
        self._kernel.set_arg(1, self._board)
        unused = [self._board] * (dispatch.BUFFERS - len(self._buffers))
        for number, buffer in enumerate([*self._buffers, *unused]):
            self._kernel.set_arg(3 + number, buffer)

    def prepare(self, work: Sequence[Bound]) -> Callable[[cl.CommandQueue], cl.Event]:
        return self._prepare(work, apart=False)[0]

    def prepare_standby(self, work: Sequence[Bound], queue: cl.CommandQueue) -> Standby | None:
        if not self._owns_queue or len(work) > _MOST_IN_A_SHORT_RUN:
            return None
        alone, _ = self._prepare(work, apart=False, alone=True)
        return Standby(queue, self._counters, self.prepare(work), alone)

    def warm_up(self, work: Sequence[Bound], queue: cl.CommandQueue) -> None:
        """There is only one kernel, and an empty table launches it as well as any."""
        launch = self.prepare([])
        launch(queue)
        queue.finish()

    def time(self, work: Sequence[Bound], queue: cl.CommandQueue) -> list[float]:
        """Shares the launch's time out by the processor's cycle counter."""
        launch, clock = self._prepare(work, apart=True)
        event, stamps = launch(queue), np.empty(len(work) + 1, np.int64)
        cl.enqueue_copy(queue, stamps, clock)
        cycles = np.maximum(np.diff(stamps), 1)
        return list((cycles / max(cycles.sum(), 1) * seconds_of(event)).tolist())

    def _prepare(
        self, work: Sequence[Bound], apart: bool, alone: bool = False
    ) -> tuple[Callable[[cl.CommandQueue], cl.Event], cl.Buffer]:
        words = dispatch.encode([self._command(*each) for each in work], apart)
        table, clock = self._upload(words), self._upload(np.zeros(words[0] + 1, np.int64))
        size = 1 if alone else dispatch.work_groups(words, self._traits), 1, 1

        def launch(queue: cl.CommandQueue) -> cl.Event:
            if self._table is not table:
                self._table = None  # In case of an interrupt between the two.
                self._kernel.set_arg(0, table)
                self._kernel.set_arg(2, clock)
                self._table = table
            return cl.enqueue_nd_range_kernel(queue, self._kernel, size, (1, 1, 1))

        return launch, clock

    def _command(self, each: Call | Move, places: Sequence[Place]) -> dispatch.Command:
        arguments = [(self._buffers[buffer], offset) for buffer, offset in places]
        if isinstance(each, Move):
            return dispatch.Command(dispatch.COPY, (each.bytes,), arguments)
        if max(each.kernel.local_size) > 1:
            raise DeviceError("a dispatched kernel must have work-groups of one item")
        return dispatch.Command(self._functions[each], each.kernel.global_size, arguments)

    def _upload(self, array: np.ndarray) -> cl.Buffer:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=array)
