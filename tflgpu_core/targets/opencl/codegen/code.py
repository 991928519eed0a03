"""A graph as the device runs it: kernel launches and copies, some of them repeated."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tflgpu_core.graph.ir import Value, Variable
from tflgpu_kernels.schedules.kernel import Kernel
from tflgpu_kernels.schedules.loop import Walk


@dataclass(frozen=True)
class Ref:
    """Where a value lies. The type of `block` is the stored one; `walks` has loop depths and their moves."""

    block: Value
    walks: tuple[tuple[int, Walk], ...] = ()

    def walking(self, depth: int, walk: Walk) -> Ref:
        return Ref(self.block, (*self.walks, (depth, walk)))

    def offset(self, steps: Sequence[int]) -> int:
        """In elements from the start of the block, when the enclosing loops are at these steps."""
        return sum(walk.offset(steps[depth]) for depth, walk in self.walks)


@dataclass(frozen=True, eq=False)
class Call:
    kernel: Kernel
    refs: tuple[Ref, ...]  # The arguments.
    sources: frozenset[int]
    flops: int
    bytes_moved: int  # Each operand read once, and the result written once.
    is_long: bool = False  # Whether each launch does as much as a driver's watchdog can be trusted to allow.


@dataclass(frozen=True, eq=False)
class Move:
    source: Ref
    target: Ref
    size: int

    @property
    def refs(self) -> tuple[Ref, ...]:
        return self.source, self.target

    @property
    def bytes(self) -> int:
        return self.size * self.source.block.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Repeat:
    """`before` runs as at step 0, and `after` as at the step that follows the last."""

    before: list[Move]
    body: list[Instruction]
    after: list[Move]
    until: int | Ref  # A count, or a boolean that is read before each step.

    @functools.cached_property
    def periods(self) -> dict[int, int]:
        """By a loop's depth, the steps after which every argument in here is back where it started."""
        periods: dict[int, int] = {}
        for depth, walk in {walk for each in flatten([self]) for ref in each.refs for walk in ref.walks}:
            periods[depth] = math.lcm(periods.get(depth, 1), walk.rows)
        return periods


Instruction = Call | Move | Repeat


@dataclass(frozen=True)
class Code:
    inputs: list[Value]  # Blocks, as are the outputs.
    instructions: list[Instruction]
    outputs: list[Value]
    variables: dict[Value, Variable]  # By their blocks.

    @functools.cached_property
    def calls(self) -> list[Call]:
        return [each for each in flatten(self.instructions) if isinstance(each, Call)]

    @functools.cached_property
    def constants(self) -> list[Value]:
        blocks = (ref.block for each in flatten(self.instructions) for ref in each.refs)
        return list(dict.fromkeys(block for block in blocks if block.data is not None))


def flatten(instructions: Sequence[Instruction]) -> Iterator[Call | Move]:
    for each in instructions:
        if isinstance(each, Repeat):
            yield from flatten([*each.before, *each.body, *each.after])
        else:
            yield each


def block_bytes(block: Value) -> int:
    return block.size * block.dtype.itemsize
