"""Packs a loop into one kernel. Its own values and its constants share one argument per type."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from functools import partial

import numpy as np

from tflgpu_core.graph.ir import Value, row_pitch
from tflgpu_core.targets.opencl.codegen.code import Call, Move, Ref, Repeat, flatten
from tflgpu_kernels.primitives.formula import INT32, DType
from tflgpu_kernels.primitives.kinds import MAX_OPERANDS
from tflgpu_kernels.schedules.kernel import DeviceTraits
from tflgpu_kernels.schedules.limits import WorkGroupLimits, fit
from tflgpu_kernels.schedules.loop import Address, Copy, Stage, Walk, schedule_loop, steps_per_launch


def in_one_kernel(
    loop: Repeat, depth: int, outer: Container[Value], traits: DeviceTraits, limits: WorkGroupLimits
) -> Repeat | None:
    """Gives the kernel's launches, each of which takes a range of the steps.

    `outer` has the blocks that are used outside the loop too. Gives None if they are too many.
    """
    assert isinstance(loop.until, int)
    pools = defaultdict[tuple[DType, bool], dict[Value, None]](dict)
    pointers: dict[Ref, int] = {}
    for instruction in flatten([loop]):
        for ref in instruction.refs:
            if ref.block in outer:
                pointers.setdefault(_outside(ref, depth), len(pointers))
            else:
                pools[ref.block.dtype, ref.block.data is None][ref.block] = None
    pooled: dict[Value, tuple[int, int]] = {}
    for blocks in pools.values():
        pool, offsets = _pool(list(blocks))
        pooled |= {block: (len(pointers), offset) for block, offset in zip(blocks, offsets, strict=True)}
        pointers[Ref(pool)] = len(pointers)
    if len(pointers) >= MAX_OPERANDS:
        return None

    def address(ref: Ref) -> Address:
        pointer, offset = pooled.get(ref.block) or (pointers[_outside(ref, depth)], 0)
        return Address(pointer, offset, dict(ref.walks).get(depth))

    def stage(each: Call | Move) -> Stage | Copy:
        if isinstance(each, Move):
            return Copy(address(each.source), address(each.target), each.size)
        return Stage(each.kernel, tuple(map(address, each.refs)))

    before, body, after = (list(map(stage, flatten(part))) for part in (loop.before, loop.body, loop.after))
    calls = [each for each in loop.body if isinstance(each, Call)]
    flops, moved = sum(call.flops for call in calls), sum(call.bytes_moved for call in calls)
    ranges = _ranges(loop.until, steps_per_launch(flops, len(body)))
    launches, pitch = ranges.shape
    refs = *pointers, Ref(ranges).walking(depth, Walk(0, launches, pitch))
    schedule = partial(schedule_loop, [ref.block.dtype for ref in refs], before, body, after, loop.until)
    sources = frozenset[int]().union(*(call.sources for call in calls))
    mean_flops, mean_moved = (loop.until * each // launches for each in (flops, moved))
    call = Call(fit(schedule, traits, limits), refs, sources, mean_flops, mean_moved, is_long=launches > 1)
    return Repeat([], [call], [], launches)


def _ranges(steps: int, most: int) -> Value:
    """A row for each launch, with its first step and the one at which it stops."""
    firsts = np.arange(0, steps, most)
    rows = np.zeros((len(firsts), row_pitch(2)), INT32)
    rows[:, 0], rows[:, 1] = firsts, np.minimum(firsts + most, steps)
    return Value(rows.shape, INT32, rows)


def _outside(ref: Ref, depth: int) -> Ref:
    return Ref(ref.block, tuple(walk for walk in ref.walks if walk[0] != depth))


def _pool(blocks: list[Value]) -> tuple[Value, list[int]]:
    *offsets, size = np.cumsum([0, *(row_pitch(block.size) for block in blocks)]).tolist()
    pool = Value((size,), blocks[0].dtype)
    if blocks[0].data is not None:
        pool.data = np.zeros(size, pool.dtype)
        for block, offset in zip(blocks, offsets, strict=True):
            pool.data[offset : offset + block.size] = np.ravel(np.asarray(block.data))
    return pool, offsets
