"""The device's buffers, and the copies to and from them.

A run calls PyOpenCL's own binding for each kind of copy, since `enqueue_copy` takes microseconds to pick it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

import numpy as np
import pyopencl as cl

from tflgpu_core.graph.ir import Value
from tflgpu_core.limits import ALIGNMENT, MAX_BUFFER
from tflgpu_core.targets.opencl.codegen.code import block_bytes
from tflgpu_core.targets.opencl.runtime.memory import Block, Layout, plan_memory
from tflgpu_core.targets.opencl.runtime.standby import Standby
from tflgpu_kernels.primitives.formula import NDArray
from tflgpu_kernels.schedules.kernel import DeviceTraits

Place = tuple[cl.Buffer, int]  # With an offset in bytes.
Slot = tuple[Place, Value]
Enqueue = Callable[[cl.CommandQueue], object]
Run = Callable[[Sequence[NDArray]], list[NDArray]]
_MAX_PINNED_BYTES = 64 << 20  # For one partition. The system cannot page such memory out.


class Storage:
    """`share=False` gives every block a buffer of its own, so that a checker can see overruns."""

    def __init__(self, queue: cl.CommandQueue, share: bool = True) -> None:
        self.queue, self._share = queue, share

    def allocate(self, blocks: Sequence[Block]) -> tuple[list[Place], int]:
        """Gives each block's place, and the bytes that all take together."""
        return self.allocate_as(self.lay_out(blocks))

    def lay_out(self, blocks: Sequence[Block]) -> Layout:
        return plan_memory(blocks, min(self.queue.device.max_mem_alloc_size, MAX_BUFFER), self._share)

    def allocate_as(self, layout: Layout) -> tuple[list[Place], int]:
        buffers = list(map(self._buffer, layout.buffer_sizes))
        return [(buffers[index], offset) for index, offset in layout.places], sum(layout.buffer_sizes)

    def _buffer(self, size: int) -> cl.Buffer:
        return cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)

    def write(self, arrays: Iterable[tuple[Place, NDArray]]) -> list[cl.Event]:
        """Takes contiguous arrays. Each event waits for its transfer when it is dropped."""
        return [
            cl._cl._enqueue_write_buffer(self.queue, buffer, array, offset, None, False)
            for (buffer, offset), array in arrays
            if array.size
        ]

    def keep(self, place: Place, constant: NDArray) -> NDArray:
        """Stores a constant, and gives an equal array for the host to hold in its stead."""
        self.write([(place, np.ascontiguousarray(constant))])
        return constant

    def read(self, arrays: Iterable[tuple[Place, NDArray]]) -> None:
        """Fills the arrays once all that is enqueued has run."""
        transfers = [
            cl._cl._enqueue_read_buffer(self.queue, buffer, array, offset, None, False)
            for (buffer, offset), array in arrays
            if array.size
        ]
        self.queue.finish()
        del transfers

    def runner(self, inputs: Sequence[Slot], outputs: Sequence[Slot], enqueue: Enqueue) -> Run:
        """Gives a function that writes the inputs, does the work, and reads the outputs into new arrays."""
        sources, targets = [place for place, _ in inputs], [place for place, _ in outputs]

        def run(arrays: Sequence[NDArray]) -> list[NDArray]:
            results = [np.empty(block.shape, block.dtype) for _, block in outputs]
            self._exchange(zip(sources, arrays, strict=True), enqueue, zip(targets, results, strict=True))
            return results

        return run

    def _exchange(
        self,
        inputs: Iterable[tuple[Place, NDArray]],
        enqueue: Enqueue,
        outputs: Iterable[tuple[Place, NDArray]],
    ) -> None:
        transfers = self.write(inputs)
        try:
            enqueue(self.queue)
        except BaseException:
            self.queue.finish()
            raise
        self.read(outputs)
        del transfers


class _PinnedStorage(Storage):
    """A run's arrays pass through page-locked memory, which a card reads and writes without the driver."""

    def runner(self, inputs: Sequence[Slot], outputs: Sequence[Slot], enqueue: Enqueue) -> Run:
        blocks = [block for _, block in (*inputs, *outputs)]
        if sum(map(block_bytes, blocks)) > _MAX_PINNED_BYTES:
            return super().runner(inputs, outputs, enqueue)
        staged = self._pinned(blocks)
        sources, targets = staged[: len(inputs)], staged[len(inputs) :]
        writes, reads = (
            [(place, array) for (place, _), array in zip(slots, arrays, strict=True)]
            for slots, arrays in ((inputs, sources), (outputs, targets))
        )

        def run(arrays: Sequence[NDArray]) -> list[NDArray]:
            for source, array in zip(sources, arrays, strict=True):
                source[...] = array.reshape(source.shape)
            self._exchange(writes, enqueue, reads)
            return [target.copy() for target in targets]

        return run

    def _pinned(self, blocks: Sequence[Value]) -> list[NDArray]:
        """Drivers lock the memory of a buffer that they allocate on the host, while it is mapped."""
        sizes = [block_bytes(block) + -block_bytes(block) % ALIGNMENT for block in blocks]
        *starts, size = itertools.accumulate(sizes, initial=0)
        buffer = cl.Buffer(self.queue.context, cl.mem_flags.ALLOC_HOST_PTR, size or ALIGNMENT)
        both_ways = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
        memory = cl.enqueue_map_buffer(self.queue, buffer, both_ways, 0, (buffer.size,), np.dtype(np.uint8))[
            0
        ]
        return [
            np.ndarray(each.shape, each.dtype, memory, at) for each, at in zip(blocks, starts, strict=True)
        ]


class _HostStorage(Storage):
    """PoCL's CPU device works on the host's memory in place. A copy then need not wake one of its threads."""

    def _buffer(self, size: int) -> cl.Buffer:
        return host_buffer(self.queue.context, size)

    def write(self, arrays: Iterable[tuple[Place, NDArray]]) -> list[cl.Event]:
        self.queue.finish()
        for place, array in arrays:
            _view(place, array)[...] = array
        return []

    def keep(self, place: Place, constant: NDArray) -> NDArray:
        self.write([(place, constant)])
        return _view(place, constant)

    def read(self, arrays: Iterable[tuple[Place, NDArray]]) -> None:
        self.queue.finish()
        for place, array in arrays:
            array[...] = _view(place, array)

    def runner(self, inputs: Sequence[Slot], outputs: Sequence[Slot], enqueue: Enqueue) -> Run:
        sources, targets = ([_view(*slot) for slot in slots] for slots in (inputs, outputs))
        queue, execute = self.queue, enqueue if isinstance(enqueue, Standby) else partial(_finish, enqueue)

        def run(arrays: Sequence[NDArray]) -> list[NDArray]:
            for view, array in zip(sources, arrays, strict=True):
                view[...] = array if array.shape == view.shape else array.reshape(view.shape)
            execute(queue)
            return [view.copy() for view in targets]

        return run


def host_buffer(context: cl.Context, size: int) -> cl.Buffer:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % ALIGNMENT :][:size]
    return cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=aligned)


def open_storage(context: cl.Context, traits: DeviceTraits, share: bool = True) -> Storage:
    kind = _HostStorage if traits.dispatched else _PinnedStorage if traits.has_own_memory else Storage
    return kind(cl.CommandQueue(context), share)


def _finish(enqueue: Enqueue, queue: cl.CommandQueue) -> None:
    try:
        enqueue(queue)
    finally:
        queue.finish()  # Also after an interrupt, since the device's memory goes with the model.


def _view(place: Place, like: NDArray | Value) -> NDArray:
    return np.ndarray(like.shape, like.dtype, cast(NDArray, place[0].hostbuf), place[1])
