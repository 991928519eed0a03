"""Launches kernels one by one, or replays a recording of those launches where the driver can."""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyopencl as cl

from tflgpu_core.errors import DeviceError
from tflgpu_core.targets.opencl.codegen.code import Call, Move
from tflgpu_core.targets.opencl.runtime.command_buffers import Launch, record, set_scalars
from tflgpu_core.targets.opencl.runtime.launcher import Bound, seconds_of
from tflgpu_core.targets.opencl.runtime.storage import Enqueue, Place
from tflgpu_kernels.primitives.formula import Shape
from tflgpu_kernels.schedules.kernel import DeviceTraits
from tflgpu_kernels.schedules.limits import WorkGroupLimits

# A driver's watchdog ends a launch after a second or two. A phone's core does this much in a fifth of that.
_MAX_FLOPS_PER_CORE = 1 << 31
_MAX_LAUNCHES_AT_ONCE = 512  # In a recording, or between two flushes.
_MIN_RECORDED = 4
_REFUSALS = (cl.status_code.INVALID_WORK_GROUP_SIZE, cl.status_code.OUT_OF_RESOURCES)
_pack_int = struct.Struct("i").pack


class WorkGroupError(DeviceError):
    def __init__(self, limits: WorkGroupLimits) -> None:
        super().__init__(f"the OpenCL driver refused the work-groups of {len(limits)} kernels")
        self.limits = limits


def work_group_limit(kernel: cl.Kernel, device: cl.Device) -> int:
    """Mali and Adreno lower it as a kernel takes more registers."""
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))


def check_work_groups(program: cl.Program, names: Mapping[Call, str], device: cl.Device) -> None:
    limits = {}
    for name, kernel in {name: call.kernel for call, name in names.items()}.items():
        limit = max(work_group_limit(cl.Kernel(program, name), device), 1)
        if limit < math.prod(kernel.local_size):
            limits[kernel.source] = limit
    if limits:
        raise WorkGroupError(limits)


class _Prepared(NamedTuple):
    kernel: cl.Kernel
    slices: Sequence[tuple[Shape, Shape, Shape | None]]  # The global size, the local size and the offset.
    moving: Sequence[tuple[int, int]]  # For each argument that moves in a loop, its position and item size.


class DirectLauncher:
    """Each call has a kernel object of its own, so only the arguments that move are set again."""

    def __init__(self, program: cl.Program, names: Mapping[Call, str], traits: DeviceTraits) -> None:
        self._program, self._names, self._traits = program, names, traits
        self._prepared: dict[Call, _Prepared] = {}

    def prepare(self, work: Sequence[Bound]) -> Enqueue:
        parts: list[Enqueue] = []
        for are_calls, group in itertools.groupby(work, lambda bound: isinstance(bound[0], Call)):
            if are_calls:
                launches = [launch for bound in group for launch in self._launches(*bound)]
                parts += map(self._sequence, self._cut(launches))
            else:
                parts += itertools.starmap(_move, group)
        return parts[0] if len(parts) == 1 else lambda queue: [part(queue) for part in parts]

    def prepare_standby(self, work: Sequence[Bound], queue: cl.CommandQueue) -> None:
        return None

    def warm_up(self, work: Sequence[Bound], queue: cl.CommandQueue) -> None:
        """A driver may also refuse here a work-group that it had allowed."""
        limits = {}
        for call, places in work:
            assert isinstance(call, Call)
            try:
                _events(self._launches(call, places), queue)
            except cl.Error as error:
                if error.code not in _REFUSALS or (items := math.prod(call.kernel.local_size)) == 1:
                    raise
                limits[call.kernel.source] = items // 2
            queue.flush()
        queue.finish()
        if limits:
            raise WorkGroupError(limits)

    def time(self, work: Sequence[Bound], queue: cl.CommandQueue) -> list[float]:
        events = []
        for count, (each, places) in enumerate(work, 1):
            if isinstance(each, Call):
                events.append(_events(self._launches(each, places), queue))
            else:
                events.append([_move(each, places)(queue)])
            if count % self._period == 0:
                queue.flush()
        queue.finish()
        return [sum(map(seconds_of, each)) for each in events]

    @property
    def _period(self) -> int:
        return self._traits.family.flush_period or _MAX_LAUNCHES_AT_ONCE

    def _cut(self, launches: Sequence[Launch]) -> Iterator[Sequence[Launch]]:
        """A watchdog times all that is submitted together, so a flush follows each long launch."""
        first = 0
        for stop, each in enumerate(launches, 1):
            if each.is_long or stop in (first + _MAX_LAUNCHES_AT_ONCE, len(launches)):
                yield launches[first:stop]
                first = stop

    def _sequence(self, launches: Sequence[Launch]) -> Enqueue:
        period, flushes_last = self._period, bool(self._traits.family.flush_period) or launches[-1].is_long
        batches = [launches[first : first + period] for first in range(0, len(launches), period)]
        recording = functools.cache(lambda queue: len(launches) >= _MIN_RECORDED and record(launches, queue))

        def enqueue(queue: cl.CommandQueue) -> None:
            if (replay := recording(queue)) and replay():
                queue.flush()
                return
            launch = cl.enqueue_nd_range_kernel
            for batch in batches:
                for kernel, offsets, global_size, local_size, first, _ in batch:
                    if offsets:
                        set_scalars(kernel, offsets)
                    launch(queue, kernel, global_size, local_size, first)
                if flushes_last or len(batch) == period:
                    queue.flush()

        return enqueue

    def _launches(self, call: Call | Move, places: Sequence[Place]) -> list[Launch]:
        assert isinstance(call, Call)
        kernel, slices, moving = self._prepared.get(call) or self._bind(call, places)
        offsets: tuple[int | bytes, ...] = ()
        for position, item_size in moving:
            offsets += 2 * position + 1, _pack_int(places[position][1] // item_size)
        return [Launch(kernel, offsets, *ranges, call.is_long or len(slices) > 1) for ranges in slices]

    def _bind(self, call: Call, places: Sequence[Place]) -> _Prepared:
        kernel = cl.Kernel(self._program, self._names[call])
        for position, (ref, (buffer, start)) in enumerate(zip(call.refs, places, strict=True)):
            kernel.set_arg(2 * position, buffer)
            set_scalars(kernel, (2 * position + 1, _pack_int(start // ref.block.dtype.itemsize)))
        moving = [(position, ref.block.dtype.itemsize) for position, ref in enumerate(call.refs) if ref.walks]
        self._prepared[call] = prepared = _Prepared(kernel, _slices(call, self._traits), moving)
        return prepared


def _slices(call: Call, traits: DeviceTraits) -> list[tuple[Shape, Shape, Shape | None]]:
    """Cuts a launch of much work between its work-groups, as long as each core still gets one."""
    global_size, local_size = call.kernel.global_size, call.kernel.local_size
    most = _MAX_FLOPS_PER_CORE * traits.cores
    if traits.schedule != "gpu" or call.flops <= most:
        return [(global_size, local_size, None)]
    (items,), (group,) = global_size, local_size
    span = group * max(items // group * most // call.flops, traits.cores)
    return [((min(span, items - first),), local_size, (first,)) for first in range(0, items, span)]


def _events(launches: Sequence[Launch], queue: cl.CommandQueue) -> list[cl.Event]:
    events = []
    for each in launches:
        events.append(
            cl.enqueue_nd_range_kernel(queue, each.bound(), each.global_size, each.local_size, each.offset)
        )
        if each.is_long:
            queue.flush()
    return events


def _move(move: Call | Move, places: Sequence[Place]) -> Callable[[cl.CommandQueue], cl.Event]:
    assert isinstance(move, Move)
    ((source, start), (target, end)), size = places, move.bytes
    return lambda queue: cl._cl._enqueue_copy_buffer(queue, source, target, size, start, end)
