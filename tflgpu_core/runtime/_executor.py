"""Runs one graph: buffers are allocated and arguments bound once, then each run only enqueues."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from tflgpu_core.graph._ir import Value
from tflgpu_core.runtime._code import Call, Code, Instruction, Move, Ref, Repeat, block_bytes, flatten
from tflgpu_core.runtime._lifetimes import lifetimes
from tflgpu_core.runtime._memory import Block, plan_memory
from tflgpu_kernels._formula import BOOL, NDArray

# Offsets reach kernels as 32-bit integers.
_MAX_BUFFER = 2**31 - 1

Place = tuple[cl.Buffer, int]


class Timed(NamedTuple):
    launches: int  # In one run.
    seconds: float


class Executor:
    """`variables` has a buffer for each variable's name."""

    def __init__(
        self,
        code: Code,
        kernels: Sequence[cl.Kernel],
        queue: cl.CommandQueue,
        variables: Mapping[str, cl.Buffer],
        share_memory: bool,
    ) -> None:
        self.code = code
        self.kernels = dict(zip(code.calls, kernels, strict=True))
        self._queue = queue
        self._share_memory = share_memory
        self._places = {block: (variables[variable.name], 0) for block, variable in code.variables.items()}
        self.activation_bytes = self._allocate(lifetimes(code))
        blocks = (ref.block for each in flatten(code.instructions) for ref in each.refs)
        constants = {block: block.data for block in blocks if block.data is not None}
        self.constant_bytes = self._allocate({block: Block(block_bytes(block), 0, 0) for block in constants})
        self._write(constants, [np.ascontiguousarray(data) for data in constants.values()])
        # For each call, the arguments that move from step to step.
        self._moving = {
            call: [(position, ref) for position, ref in enumerate(call.refs) if ref.walks]
            for call in self.kernels
        }
        # Some drivers finish compiling a kernel only at its first launch.
        self._write(code.inputs, [np.zeros(block.shape, block.dtype) for block in code.inputs])
        for call, kernel in self.kernels.items():
            for position, ref in enumerate(call.refs):
                buffer, offset = self._places[ref.block]
                kernel.set_arg(2 * position, buffer)
                kernel.set_arg(2 * position + 1, np.int32(offset // ref.block.dtype.itemsize))
            cl.enqueue_nd_range_kernel(queue, kernel, call.kernel.global_size, call.kernel.local_size)
        queue.finish()

    def _allocate(self, blocks: Mapping[Value, Block]) -> int:
        limit = min(self._queue.device.max_mem_alloc_size, _MAX_BUFFER)
        layout = plan_memory(list(blocks.values()), limit, self._share_memory)
        buffers = [
            cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size) for size in layout.buffer_sizes
        ]
        for block, (index, offset) in zip(blocks, layout.places, strict=True):
            self._places[block] = buffers[index], offset
        return sum(layout.buffer_sizes)

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        """Takes contiguous arrays of the graph's own types and sizes."""
        queue = self._queue
        transfers = self._write(self.code.inputs, inputs)
        self._enqueue(self.code.instructions, queue, [], None)
        outputs = []
        for block in self.code.outputs:
            result = np.empty(block.shape, block.dtype) if block.data is None else block.data.copy()
            if block.data is None and result.size:
                buffer, offset = self._places[block]
                transfers.append(cl.enqueue_copy(queue, result, buffer, src_offset=offset, is_blocking=False))
            outputs.append(result)
        queue.finish()
        return outputs

    def _write(self, blocks: Iterable[Value], arrays: Sequence[NDArray]) -> list[cl.Event]:
        """Each event waits for its transfer when it is dropped."""
        events = []
        for block, data in zip(blocks, arrays, strict=True):
            if data.size:
                buffer, offset = self._places[block]
                events.append(
                    cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset, is_blocking=False)
                )
        return events

    def _enqueue(
        self,
        instructions: Sequence[Instruction],
        queue: cl.CommandQueue,
        steps: list[int],
        launched: list[tuple[Call, cl.Event]] | None,
    ) -> None:
        """`steps` has the step of each enclosing loop."""
        for each in instructions:
            if isinstance(each, Call):
                kernel = self.kernels[each]
                for position, ref in self._moving[each]:
                    offset = self._locate(ref, steps)[1] // ref.block.dtype.itemsize
                    kernel.set_arg(2 * position + 1, np.int32(offset))
                event = cl.enqueue_nd_range_kernel(
                    queue, kernel, each.kernel.global_size, each.kernel.local_size
                )
                if launched is not None:
                    launched.append((each, event))
            elif isinstance(each, Move):
                self._move(each, queue, steps)
            else:
                inner = [*steps, 0]
                self._enqueue(each.before, queue, inner, launched)
                while self._goes_on(each, queue, inner):
                    self._enqueue(each.body, queue, inner, launched)
                    inner[-1] += 1
                self._enqueue(each.after, queue, inner, launched)

    def _move(self, move: Move, queue: cl.CommandQueue, steps: list[int]) -> None:
        (source, start), (target, end) = self._locate(move.source, steps), self._locate(move.target, steps)
        if count := move.size * move.source.block.dtype.itemsize:
            cl.enqueue_copy(queue, target, source, src_offset=start, dst_offset=end, byte_count=count)

    def _goes_on(self, loop: Repeat, queue: cl.CommandQueue, steps: list[int]) -> bool:
        """Only a loop whose length depends on data waits for the device."""
        if isinstance(loop.until, int):
            return steps[-1] < loop.until
        flag, (buffer, offset) = np.empty(1, BOOL), self._locate(loop.until, steps)
        cl.enqueue_copy(queue, flag, buffer, src_offset=offset)
        return bool(flag[0])

    def _locate(self, ref: Ref, steps: list[int]) -> Place:
        buffer, offset = self._places[ref.block]
        return buffer, offset + ref.offset(steps) * ref.block.dtype.itemsize

    def time_kernels(self, inputs: Sequence[NDArray], repeats: int) -> dict[Call, Timed]:
        """The median time that a run spends in each call, by the driver's own clock. State moves on."""
        queue = cl.CommandQueue(self._queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        rounds: list[dict[Call, float]] = []
        launched: list[tuple[Call, cl.Event]] = []
        for _ in range(repeats):
            for transfer in self._write(self.code.inputs, inputs):
                transfer.wait()
            launched.clear()
            self._enqueue(self.code.instructions, queue, [], launched)
            queue.finish()
            rounds.append(dict.fromkeys(self.kernels, 0.0))
            for call, event in launched:
                rounds[-1][call] += (event.profile.end - event.profile.start) * 1e-9
        counts = Counter(call for call, _ in launched)
        return {
            call: Timed(counts[call], statistics.median(each[call] for each in rounds))
            for call in self.kernels
        }
