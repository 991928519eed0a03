"""Runs one graph: buffers are allocated and arguments bound once, then each run only enqueues."""

from __future__ import annotations

import math
import statistics
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from tflgpu_core.graph.ir import Value
from tflgpu_core.targets.opencl.codegen.code import Call, Code, Instruction, Move, Ref, Repeat
from tflgpu_core.targets.opencl.runtime.launcher import Bound, Launcher
from tflgpu_core.targets.opencl.runtime.lifetimes import lifetimes
from tflgpu_core.targets.opencl.runtime.memory import Layout
from tflgpu_core.targets.opencl.runtime.storage import Enqueue, Place, Storage
from tflgpu_kernels.primitives.formula import NDArray

_ROUNDS = 3
# Nested loops can take any number of launches. A longer run is prepared piece by piece, as it goes.
_MAX_BATCH = 1 << 18
_COST_OF_A_BATCH = 32  # Prepared batches are kept, while they take no more memory than that many launches.

_Step = tuple[Call | Move, tuple[int, ...]]  # With the step of each enclosing loop.


class Timed(NamedTuple):
    launches: int  # In one run.
    seconds: float


class Activations(NamedTuple):
    blocks: list[Value]
    layout: Layout

    @classmethod
    def of(cls, code: Code, storage: Storage) -> Activations:
        blocks = lifetimes(code)
        return cls(list(blocks), storage.lay_out(list(blocks.values())))


class Executor:
    """`residents` has a place for each constant and variable. `make_launcher` is told every buffer."""

    def __init__(
        self,
        code: Code,
        activations: Activations,
        names: Mapping[Call, str],
        make_launcher: Callable[[Mapping[Call, str], Iterable[cl.Buffer]], Launcher],
        storage: Storage,
        residents: Mapping[Value, Place],
    ) -> None:
        self.code = code
        self.names = {call: names[call] for call in code.calls}
        self._storage = storage
        queue = self._queue = storage.queue
        places, self.activation_bytes = storage.allocate_as(activations.layout)
        self._places = {**residents, **dict(zip(activations.blocks, places, strict=True))}
        self._launcher = make_launcher(self.names, [buffer for buffer, _ in self._places.values()])
        self._write(code.inputs, [np.zeros(block.shape, block.dtype) for block in code.inputs])
        self._launcher.warm_up(self._each_once(), queue)
        computed = [block for block in code.outputs if block.data is None]
        self._constant_outputs = [(i, each) for i, each in enumerate(code.outputs) if each.data is not None]
        inputs, outputs = ([(self._places[each], each) for each in side] for side in (code.inputs, computed))
        self._run = storage.runner(inputs, outputs, self._enqueuer())

    def _enqueuer(self) -> Enqueue:
        if _launches(self.code.instructions) < _MAX_BATCH:
            work = self._bound(next(self._batches(self._queue)))
            return self._launcher.prepare_standby(work, self._queue) or self._launcher.prepare(work)
        executor = weakref.proxy(self)  # A cycle would keep the buffers until the next collection.
        prepared: dict[tuple[_Step, ...], Enqueue] = {}
        room = _MAX_BATCH

        def piece_by_piece(queue: cl.CommandQueue) -> None:
            nonlocal room
            for batch in executor._batches(queue):
                if not (enqueue := prepared.get(batch)):
                    enqueue = executor._launcher.prepare(executor._bound(batch))
                    if (cost := len(batch) + _COST_OF_A_BATCH) <= room:
                        prepared[batch], room = enqueue, room - cost
                enqueue(queue)

        return piece_by_piece

    def _each_once(self) -> list[Bound]:
        return [(call, [self._places[ref.block] for ref in call.refs]) for call in self.code.calls]

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        """Takes contiguous arrays of the graph's own types and sizes."""
        outputs = self._run(inputs)
        for position, block in self._constant_outputs:
            outputs.insert(position, np.array(block.data, order="C"))
        return outputs

    def _write(self, blocks: Iterable[Value], arrays: Sequence[NDArray]) -> list[cl.Event]:
        return self._storage.write(zip(map(self._places.__getitem__, blocks), arrays, strict=True))

    def _batches(self, queue: cl.CommandQueue) -> Iterator[tuple[_Step, ...]]:
        """The work of a run, step by step. It is cut where the host must ask whether a loop goes on."""
        batch: list[_Step] = []
        for each in self._unroll(self.code.instructions, queue, ()):
            if each is not None:
                batch.append(each)
            if each is None or len(batch) == _MAX_BATCH:
                yield tuple(batch)
                batch.clear()
                if each is not None:
                    queue.finish()
        yield tuple(batch)

    def _unroll(
        self, instructions: Sequence[Instruction], queue: cl.CommandQueue, steps: tuple[int, ...]
    ) -> Iterator[_Step | None]:
        """At a None, all so far must be enqueued. Steps whose arguments lie alike have the same number."""
        for each in instructions:
            if not isinstance(each, Repeat):
                yield each, steps
                continue
            step, inner, until, period = 0, (*steps, 0), each.until, each.periods.get(len(steps), 1)
            yield from self._unroll(each.before, queue, inner)
            while isinstance(until, Ref) or step < until:
                if isinstance(until, Ref):
                    yield None
                    if not self._read_flag(until, queue, inner):
                        break
                yield from self._unroll(each.body, queue, inner)
                step += 1
                inner = *steps, step % period
            yield from self._unroll(each.after, queue, inner)

    def _read_flag(self, ref: Ref, queue: cl.CommandQueue, steps: Sequence[int]) -> bool:
        flag, (buffer, offset) = bytearray(1), self._locate(ref, steps)
        cl._cl._enqueue_read_buffer(queue, buffer, flag, offset)
        return bool(flag[0])

    def _bound(self, batch: Iterable[_Step]) -> list[Bound]:
        return [(each, [self._locate(ref, steps) for ref in each.refs]) for each, steps in batch]

    def _locate(self, ref: Ref, steps: Sequence[int]) -> Place:
        place = self._places[ref.block]
        return (place[0], place[1] + ref.offset(steps) * ref.block.dtype.itemsize) if ref.walks else place

    def time_each_once(self) -> dict[Call, float]:
        """The seconds of one launch of each call, on whatever its buffers hold."""
        rounds = [self._launcher.time(self._each_once(), self._profiling_queue()) for _ in range(_ROUNDS)]
        return dict(zip(self.code.calls, map(min, zip(*rounds, strict=True)), strict=True))

    def _profiling_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def time_kernels(self, inputs: Sequence[NDArray], repeats: int) -> dict[Call, Timed]:
        """The median time that a run spends in each call, by the device's own clock. State moves on."""
        queue = self._profiling_queue()
        rounds = [defaultdict[object, float](float) for _ in range(repeats)]
        counts = Counter[object]()
        for totals in rounds:
            for transfer in self._write(self.code.inputs, inputs):
                transfer.wait()
            for batch in self._batches(queue):
                durations = self._launcher.time(self._bound(batch), queue)
                for (each, _), seconds in zip(batch, durations, strict=True):
                    totals[each] += seconds
                    counts[each] += 1
        return {
            call: Timed(counts[call] // repeats, statistics.median(totals[call] for totals in rounds))
            for call in self.code.calls
        }


def _launches(instructions: Sequence[Instruction]) -> float:
    """Infinite if a loop's length depends on data."""
    total = 0.0
    for each in instructions:
        if not isinstance(each, Repeat):
            total += 1
        elif isinstance(each.until, Ref):
            return math.inf
        else:
            total += len(each.before) + each.until * _launches(each.body) + len(each.after)
    return total
