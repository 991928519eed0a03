"""The schedule that runs a whole loop in one kernel, and when that pays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tflgpu_kernels.primitives.formula import DType
from tflgpu_kernels.primitives.kinds import Attention, Conv, Depthwise, Fused, Pool, Primitive
from tflgpu_kernels.schedules import _c
from tflgpu_kernels.schedules.kernel import NAME, DeviceTraits, Kernel
from tflgpu_kernels.schedules.render import fill

_GPU_WORK_GROUP = 256
# About what one compute unit gets done in the time that a launch takes.
_FLOPS_PER_LAUNCH = {"cpu": 1 << 20, "gpu": 1 << 18}
# A driver's watchdog ends a launch after a second or two. A phone's core does this much in a tenth of that.
_MAX_FLOPS_PER_LAUNCH = 1 << 27
_FLOPS_PER_BARRIER = 1 << 13


class Walk(NamedTuple):
    """At each step of a loop, a value lies in the row `(step + lead) % rows` of its buffer."""

    lead: int
    rows: int
    pitch: int

    def offset(self, step: int) -> int:
        return (step + self.lead) % self.rows * self.pitch


class Address(NamedTuple):
    pointer: int  # Which of the kernel's arguments.
    offset: int
    walk: Walk | None


class Stage(NamedTuple):
    kernel: Kernel  # Scheduled as a stage.
    addresses: tuple[Address, ...]


class Copy(NamedTuple):
    source: Address
    traits: Address
    size: int


def runs_best_in_one_kernel(body: Sequence[Primitive], traits: DeviceTraits) -> bool:
    """One kernel saves every launch but the first, and gives up every compute unit but one."""
    heads = [primitive.head if isinstance(primitive, Fused) else primitive for primitive in body]
    if traits.dispatched:
        return False  # The dispatcher already runs all steps in one launch, and on every core.
    if traits.schedule == "gpu" and any(
        isinstance(head, Conv | Depthwise | Pool | Attention) for head in heads
    ):
        return False  # Their gpu schedules arrange work-groups of their own.
    return sum(primitive.flops for primitive in body) <= len(body) * _FLOPS_PER_LAUNCH[traits.schedule]


def steps_per_launch(flops: int, stages: int) -> int:
    """For a body with this much work and this many stages."""
    return max(1, _MAX_FLOPS_PER_LAUNCH // (flops + max(stages, 1) * _FLOPS_PER_BARRIER))


def schedule_loop(
    pointers: Sequence[DType],
    before: Sequence[Stage | Copy],
    body: Sequence[Stage | Copy],
    after: Sequence[Stage | Copy],
    steps: int,
    traits: DeviceTraits,
) -> Kernel:
    """The last of the `pointers` holds the first step of a launch, and the one at which it stops.

    The body has its stages first. `before` and `after` only copy, as at step 0 and step `steps`.
    """
    work_group = min(_GPU_WORK_GROUP, traits.max_work_group) if traits.schedule == "gpu" else 1
    source = fill(
        "loop.cl",
        name=NAME,
        pointers=[_c.storage(dtype) for dtype in pointers],
        work_group=work_group,
        steps=steps,
        before=before,
        body=body,
        after=after,
    )
    return Kernel("loop", source, (work_group,), (work_group,), tuple(range(len(pointers) - 1)))
