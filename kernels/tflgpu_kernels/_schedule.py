"""Picks the schedule of a primitive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import assert_never

from tflgpu_kernels._formula import DType, Map, Step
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
)
from tflgpu_kernels._product import as_product
from tflgpu_kernels._product_cpu import schedule_on_cpu
from tflgpu_kernels._product_gpu import schedule_on_gpu
from tflgpu_kernels._reduce import schedule_reduce
from tflgpu_kernels._streaming import schedule_concat, schedule_gather, schedule_map, schedule_resample
from tflgpu_kernels._window import schedule_window


@dataclass(frozen=True)
class Problem:
    """A primitive to compute from these operands, and to store as `result`."""

    primitive: Primitive
    operands: tuple[Operand, ...]
    result: DType
    target: Target

    def kernel(self, choice: int = 0) -> Kernel:
        primitive = self.primitive
        if isinstance(primitive, Fused):
            tail = primitive.tail
        elif isinstance(primitive, Map):
            tail = primitive
        else:
            tail = Map(primitive.shape, (Step("head", self.result),))
        return _schedule(primitive, Site(self.operands, tail, self.result, self.target, choice))


def _schedule(primitive: Primitive, site: Site) -> Kernel:
    head = primitive.head if isinstance(primitive, Fused) else primitive
    match head:
        case Map():
            return schedule_map(head, site)
        case Conv() | MatMul():
            return (schedule_on_gpu if site.target.schedule == "gpu" else schedule_on_cpu)(
                as_product(head), site
            )
        case Depthwise() | Pool():
            return schedule_window(head, site)
        case Reduce():
            return schedule_reduce(head, site)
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
