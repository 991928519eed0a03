"""The two ways to put calls and moves on a queue: one by one, or as a table for the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, cast

import numpy as np
import pyopencl as cl

from tflgpu_core.errors import DeviceError
from tflgpu_core.targets.opencl.codegen.code import Call, Move
from tflgpu_core.targets.opencl.runtime.standby import Standby
from tflgpu_core.targets.opencl.runtime.storage import Place, host_buffer
from tflgpu_kernels.primitives.formula import NDArray
from tflgpu_kernels.schedules import dispatch
from tflgpu_kernels.schedules.kernel import DeviceTraits

Bound = tuple[Call | Move, Sequence[Place]]  # With the places of its arguments at one step.
_MOST_IN_A_SHORT_RUN = 1024  # Calls and moves.


class Launcher(Protocol):
    def prepare(self, work: Sequence[Bound]) -> Callable[[cl.CommandQueue], object]:
        """Gives a function that enqueues the work."""

    def prepare_standby(self, work: Sequence[Bound], queue: cl.CommandQueue) -> Standby | None:
        """Gives a function that does the work to its end, if it has a faster way than to enqueue and wait."""

    def warm_up(self, work: Sequence[Bound], queue: cl.CommandQueue) -> None:
        """Launches each OpenCL kernel of the work, since some drivers finish compiling only then."""

    def time(self, work: Sequence[Bound], queue: cl.CommandQueue) -> list[float]:
        """Runs the work on a profiling queue, and gives the seconds of each piece."""


class DirectLauncher:
    """Each call has a kernel object of its own, so only the arguments that move are set again."""

    def __init__(self, program: cl.Program, names: Mapping[Call, str]) -> None:
        self._kernels = {call: cl.Kernel(program, name) for call, name in names.items()}
        self._bound: set[Call] = set()

    def prepare(self, work: Sequence[Bound]) -> Callable[[cl.CommandQueue], list[cl.Event]]:
        steps = [
            self._call(each, places) if isinstance(each, Call) else _move(each, places)
            for each, places in work
        ]
        return lambda queue: [step(queue) for step in steps]

    def prepare_standby(self, work: Sequence[Bound], queue: cl.CommandQueue) -> None:
        return None

    def warm_up(self, work: Sequence[Bound], queue: cl.CommandQueue) -> None:
        self.prepare(work)(queue)
        queue.finish()

    def time(self, work: Sequence[Bound], queue: cl.CommandQueue) -> list[float]:
        events = self.prepare(work)(queue)
        queue.finish()
        return list(map(_seconds, events))

    def _call(self, call: Call, places: Sequence[Place]) -> Callable[[cl.CommandQueue], cl.Event]:
        kernel, sizes = self._kernels[call], (call.kernel.global_size, call.kernel.local_size)
        moving = []
        for position, (ref, (buffer, start)) in enumerate(zip(call.refs, places, strict=True)):
            offset = np.int32(start // ref.block.dtype.itemsize)
            if call not in self._bound:
                kernel.set_arg(2 * position, buffer)
                kernel.set_arg(2 * position + 1, offset)
            if ref.walks:
                moving.append((2 * position + 1, offset))
        self._bound.add(call)

        def launch(queue: cl.CommandQueue) -> cl.Event:
            for position, offset in moving:
                kernel.set_arg(position, offset)
            return cl.enqueue_nd_range_kernel(queue, kernel, *sizes)

        return launch


def _move(move: Move, places: Sequence[Place]) -> Callable[[cl.CommandQueue], cl.Event]:
    (source, start), (target, end) = places
    return lambda queue: cl.enqueue_copy(
        queue, target, source, src_offset=start, dst_offset=end, byte_count=move.bytes
    )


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
        return list((cycles / max(cycles.sum(), 1) * _seconds(event)).tolist())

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


def _seconds(event: cl.Event) -> float:
    return float(event.profile.end - event.profile.start) * 1e-9
