"""Runs one graph: buffers are allocated and arguments bound once, then each run only enqueues."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from tflgpu_core.graph._ir import Value
from tflgpu_core.runtime._codegen import Code
from tflgpu_core.runtime._memory import Block, plan_memory
from tflgpu_kernels._formula import NDArray

# Offsets reach kernels as 32-bit integers.
_MAX_BUFFER = 2**31 - 1

Place = tuple[cl.Buffer, int]


class Executor:
    def __init__(
        self, code: Code, kernels: Sequence[cl.Kernel], queue: cl.CommandQueue, share_memory: bool
    ) -> None:
        self.code = code
        self.kernels = kernels
        self._queue = queue
        self._share_memory = share_memory
        lifetimes = _lifetimes(code)
        places, self.activation_bytes = self._allocate(list(lifetimes.values()))
        self._places = dict(zip(lifetimes, places, strict=True))
        constants = {
            id(item): item for call in code.calls for item in call.arguments if not isinstance(item, Value)
        }
        places, self.constant_bytes = self._allocate(
            [Block(data.nbytes, 0, 0) for data in constants.values()]
        )
        self._constant_places = dict(zip(constants, places, strict=True))
        for data, (buffer, offset) in zip(constants.values(), places, strict=True):
            if data.size:
                cl.enqueue_copy(queue, buffer, np.ascontiguousarray(data), dst_offset=offset)
        self._launches = []
        for call, kernel in zip(code.calls, kernels, strict=True):
            for position, argument in enumerate(call.arguments):
                if isinstance(argument, Value):
                    (buffer, offset), dtype = self._places[argument], code.storage[argument]
                else:
                    (buffer, offset), dtype = self._constant_places[id(argument)], argument.dtype
                kernel.set_arg(2 * position, buffer)
                kernel.set_arg(2 * position + 1, np.int32(offset // dtype.itemsize))
            self._launches.append((kernel, call.kernel.global_size, call.kernel.local_size))
        # Some drivers finish compiling a kernel only at its first launch.
        self.run([np.zeros(value.shape, value.dtype) for value in code.graph.inputs])

    def _allocate(self, blocks: Sequence[Block]) -> tuple[list[Place], int]:
        layout = plan_memory(
            blocks, min(self._queue.device.max_mem_alloc_size, _MAX_BUFFER), self._share_memory
        )
        buffers = [
            cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size) for size in layout.buffer_sizes
        ]
        return [(buffers[index], offset) for index, offset in layout.places], sum(layout.buffer_sizes)

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        """Takes contiguous arrays of the graph's own types and sizes."""
        queue = self._queue
        transfers = self._write(inputs)  # Each event waits for its transfer when it is dropped.
        for kernel, global_size, local_size in self._launches:
            cl.enqueue_nd_range_kernel(queue, kernel, global_size, local_size)
        outputs = []
        for value in self.code.graph.outputs:
            result = np.empty(value.shape, value.dtype) if value.data is None else value.data.copy()
            if value.data is None and result.size:
                buffer, offset = self._places[value]
                transfers.append(cl.enqueue_copy(queue, result, buffer, src_offset=offset, is_blocking=False))
            outputs.append(result)
        queue.finish()
        return outputs

    def _write(self, inputs: Sequence[NDArray]) -> list[cl.Event]:
        events = []
        for value, data in zip(self.code.graph.inputs, inputs, strict=True):
            if data.size:
                buffer, offset = self._places[value]
                events.append(
                    cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset, is_blocking=False)
                )
        return events

    def time_kernels(self, inputs: Sequence[NDArray], repeats: int) -> list[float]:
        """The median seconds of each launch, by the driver's own clock."""
        queue = cl.CommandQueue(self._queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        rounds = []
        for _ in range(repeats):
            for transfer in self._write(inputs):
                transfer.wait()
            events = [cl.enqueue_nd_range_kernel(queue, *launch) for launch in self._launches]
            queue.finish()
            rounds.append([(event.profile.end - event.profile.start) * 1e-9 for event in events])
        return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _lifetimes(code: Code) -> dict[Value, Block]:
    graph = code.graph
    first = dict.fromkeys(graph.inputs, -1) | {node.output: step for step, node in enumerate(graph.nodes)}
    last = first | {value: step for step, node in enumerate(graph.nodes) for value in node.inputs}
    last |= dict.fromkeys(graph.outputs, len(graph.nodes))
    return {value: Block(code.bytes_of(value), step, last[value]) for value, step in first.items()}
