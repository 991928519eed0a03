"""Picks the schedule of a primitive."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace
from typing import assert_never

from tflgpu_kernels._formula import DType, Map, Step, View
from tflgpu_kernels._kernel import Kernel, Operand, Site, Target
from tflgpu_kernels._ordered import schedule_merge, schedule_scan
from tflgpu_kernels._primitives import (
    Concat,
    Conv,
    Depthwise,
    Fused,
    Gather,
    MatMul,
    Merge,
    Pool,
    Primitive,
    Reduce,
    Resample,
    Scan,
    Softmax,
    Window,
)
from tflgpu_kernels._product import as_product
from tflgpu_kernels._product_cpu import schedule_on_cpu
from tflgpu_kernels._product_gpu import schedule_on_gpu
from tflgpu_kernels._reduce import schedule_reduce
from tflgpu_kernels._softmax import schedule_softmax
from tflgpu_kernels._streaming import schedule_concat, schedule_gather, schedule_map, schedule_resample
from tflgpu_kernels._window import schedule_window


@dataclass(frozen=True)
class Problem:
    """A primitive to compute from these operands, and to store as `result`. `Site` explains the rest."""

    primitive: Primitive
    operands: tuple[Operand, ...]
    result: DType
    target: Target
    store: View | None = None
    by_line: bool = False
    ring: int = 0

    def kernel(self, choice: int = 0) -> Kernel:
        primitive = self.primitive
        if isinstance(primitive, Fused):
            tail = primitive.tail
        elif isinstance(primitive, Map):
            tail = primitive
        else:
            tail = Map(primitive.shape, (Step("head", self.result),))
        site = Site(
            self.operands, tail, self.result, self.target, choice, self.store, self.by_line, self.ring
        )
        return _schedule(primitive, site)


def _lying(op: Conv | Depthwise | Pool) -> Conv | Depthwise | Pool:
    """Schedules work along lines, so an image that is one column becomes one line. No data moves."""
    (batch, height, width, channels), window = op.image, op.window
    if (width, window.size[1], window.output[1], window.before[1]) != (1, 1, 1, 0):
        return op
    turned = Window(*(pair[::-1] for pair in astuple(window)))
    return replace(op, image=(batch, 1, height, channels), window=turned)


def _schedule(primitive: Primitive, site: Site) -> Kernel:
    head = primitive.head if isinstance(primitive, Fused) else primitive
    if isinstance(head, Conv | Depthwise | Pool) and not site.by_line:
        head = _lying(head)
    match head:
        case Map():
            return schedule_map(head, site)
        case Conv() | MatMul():
            return (schedule_on_gpu if site.target.schedule == "gpu" else schedule_on_cpu)(
                as_product(head, site.by_line), site
            )
        case Depthwise() | Pool():
            return schedule_window(head, site)
        case Reduce():
            return schedule_reduce(head, site)
        case Softmax():
            return schedule_softmax(head, site)
        case Resample():
            return schedule_resample(head, site)
        case Gather():
            return schedule_gather(head, site)
        case Concat():
            return schedule_concat(head, site)
        case Scan():
            return schedule_scan(head, site)
        case Merge():
            return schedule_merge(head, site)
        case _:
            assert_never(head)
