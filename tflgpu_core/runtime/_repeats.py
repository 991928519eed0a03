"""Lays a loop out so that no step copies its inputs or results: its kernels' arguments move instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tflgpu_core.graph._ir import Loop, Value, row_pitch
from tflgpu_core.runtime._code import Instruction, Move, Ref, Repeat
from tflgpu_core.runtime._homes import Homes
from tflgpu_kernels._loop import Walk


def repeat(loop: Loop, depth: int, homes: Homes, schedule_body: Callable[[], list[Instruction]]) -> Repeat:
    """The body is scheduled once its inputs and results have their homes."""
    count, steps = len(loop.initial), loop.steps or 0
    carried, rows = loop.body.inputs[:count], loop.body.inputs[count:]
    following, stacked = loop.body.outputs[:count], loop.body.outputs[count:]

    def row_of(whole: Value, row: Value, lead: int) -> Ref:
        pitch = max(row_pitch(row.size), 1)
        return homes[whole].walking(depth, Walk(lead, whole.size // pitch, pitch))

    def moves(sources: Sequence[Value], targets: Sequence[Value]) -> list[Move]:
        pairs = zip(sources, targets, strict=True)
        return [Move(homes[source], homes[target], source.size) for source, target in pairs]

    for row, sequence in zip(rows, loop.sequences, strict=True):
        homes[row] = row_of(sequence, row, 0)
    stacks = list(zip(stacked, loop.stacks, strict=True))
    results = {row_of(stack, row, stack.shape[0] - steps): row for row, stack in stacks}
    histories = {row: stack for row, stack in stacks if stack.shape[0] > steps}
    for current, after in zip(carried, following, strict=True):
        # Two rows that take turns, unless every step's value is kept anyway.
        whole = histories.pop(after, None) or Value((2, row_pitch(current.size)), current.dtype)
        homes[current] = row_of(whole, current, 0)
        results[row_of(whole, current, 1)] = after
    computed = {value for node in loop.body.nodes for value in node.outputs}
    for home, value in results.items():
        if value in computed:
            homes.offer(value, home)
    body = schedule_body()
    body += (Move(homes[value], home, value.size) for home, value in results.items() if homes[value] != home)
    until = homes[carried[0]] if loop.steps is None else loop.steps
    return Repeat(moves(loop.initial, carried), body, moves(carried, loop.finals), until)
