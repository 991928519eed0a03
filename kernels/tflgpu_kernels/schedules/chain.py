"""Runs a depthwise convolution with the convolutions around it line by line, in the cpu schedule.

The wide tensors between them then exist only as a few lines per work-item, which stay in its cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tflgpu_kernels.primitives.formula import DType, Shape, ceil_div
from tflgpu_kernels.primitives.kinds import Conv, Depthwise, Primitive, Window
from tflgpu_kernels.schedules import _c
from tflgpu_kernels.schedules.kernel import NAME, DeviceTraits, Kernel
from tflgpu_kernels.schedules.render import fill

# A smaller tensor stays in the caches anyway, and separate kernels share the cores more evenly.
_MIN_TENSOR_BYTES = 2 << 20
# The weights are read again for each line, so they and the lines must fit in one such cache.
_MAX_WEIGHT_BYTES = 96 * 1024
_MAX_RING_BYTES = 320 * 1024
_BANDS_PER_CORE = 4
# Neighbouring bands both compute the lines that their windows share. That may add this share of work.
_MAX_OVERLAP = 1 / 12


def ring_lines(op: Depthwise) -> int:
    return (op.window.size[0] - 1) * op.window.dilation[0] + 1


def feeds_by_line(conv: Primitive, op: Depthwise, traits: DeviceTraits) -> bool:
    """Whether a convolution gains from computing the lines of `op`'s input as they are needed."""
    fewest_lines = ceil_div(op.shape[0] * op.shape[1], traits.compute_units) * op.window.stride[0]
    return (
        isinstance(conv, Conv)
        and conv.shape == op.image
        and (
            conv.window.taps == 1 or conv.image[3] <= 4
        )  # Any other takes longer than its result does to store.
        and _fits(conv, op.image, ring_lines(op), traits)
        and ring_lines(op) - op.window.stride[0] <= 2 * _MAX_OVERLAP * fewest_lines
    )


def follows_by_line(op: Depthwise, conv: Primitive, traits: DeviceTraits) -> bool:
    """Whether a convolution gains from taking each line of `op`'s result at once."""
    return (
        isinstance(conv, Conv)
        and conv.window == Window((1, 1), op.window.output)
        and conv.image == op.shape
        and _fits(conv, op.shape, 1, traits)
    )


def _fits(conv: Conv, between: Shape, lines: int, traits: DeviceTraits) -> bool:
    return (
        traits.schedule == "cpu"
        and conv.groups == 1
        and not conv.zero_points  # Bytes take little room in the caches.
        and 4 * conv.operand_sizes[1] <= _MAX_WEIGHT_BYTES
        and 4 * math.prod(between) >= _MIN_TENSOR_BYTES
        and 4 * lines * math.prod(between[2:]) <= _MAX_RING_BYTES
        and between[0] * between[1] >= _BANDS_PER_CORE * traits.compute_units
        and between[2] > 1
    )


@dataclass(frozen=True)
class Chain:
    op: Depthwise
    fed: bool  # Whether a convolution comes first.
    traits: DeviceTraits

    @property
    def lines(self) -> int:
        return self.op.shape[0] * self.op.shape[1]

    @property
    def band(self) -> int:
        stride, cores = self.op.window.stride[0], self.traits.compute_units
        least = math.ceil(self.fed * (ring_lines(self.op) - stride) / stride / _MAX_OVERLAP)
        rounds = max(1, min(_BANDS_PER_CORE, self.lines // (cores * max(least, 1))))
        return ceil_div(self.lines, rounds * cores)

    @property
    def items(self) -> int:
        return ceil_div(self.lines, self.band)

    def ring_shape(self, stage: int) -> Shape:
        """Of the scratch memory for a stage's result: work-items, lines and the size of one."""
        if self.fed and stage == 0:
            return self.items, ring_lines(self.op), math.prod(self.op.image[2:])
        return self.items, 1, math.prod(self.op.shape[2:])


class _Stage(NamedTuple):
    kernel: Kernel
    arguments: list[str]


def schedule_chain(chain: Chain, stages: Sequence[Kernel], pointers: Sequence[DType]) -> Kernel:
    """`stages` are scheduled by line. `pointers` has each one's arguments in turn, its result last."""
    rendered, first = [], 0
    for index, kernel in enumerate(stages):
        arguments = [f"p{first + position}" for position in range(kernel.pointers)]
        if index:  # The depthwise stage finds its own lines in the ring.
            arguments[0] += _in_ring(chain.ring_shape(index - 1), by_line=index != chain.fed)
        if index < len(stages) - 1:
            arguments[-1] += _in_ring(chain.ring_shape(index), by_line=True)
        rendered.append(_Stage(kernel, arguments))
        first += kernel.pointers
    source = fill(
        "chain.cl",
        name=NAME,
        pointers=[_c.storage(dtype) for dtype in pointers],
        work_group=1,
        stages=rendered,
        op=chain.op,
        middle=int(chain.fed),
        ring=ring_lines(chain.op),
        lines=chain.lines,
        band=chain.band,
    )
    return Kernel("chain", source, (chain.items,), (1,), tuple(range(len(pointers) - 1)))


def _in_ring(shape: Shape, by_line: bool) -> str:
    """Moves a pointer to the work-item's ring and, `by_line`, so that the current line falls into it."""
    _, lines, size = shape
    return f" + (long)(item * {lines}{f' + {{line}} % {lines} - {{line}}' * by_line}) * {size}"
