"""Picks the schedule of a primitive."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace
from typing import assert_never

from tflgpu_kernels.primitives.formula import DType, Map, Step, View
from tflgpu_kernels.primitives.kinds import (
    Attention,
    Concat,
    Conv,
    Depthwise,
    Fused,
    Gather,
    MatMul,
    Merge,
    PackedMatMul,
    Pool,
    Primitive,
    Reduce,
    Resample,
    RowMap,
    Scan,
    Scatter,
    Softmax,
    TopK,
    Window,
)
from tflgpu_kernels.schedules._attention import schedule_attention
from tflgpu_kernels.schedules._packed_cpu import schedule_packed
from tflgpu_kernels.schedules._product import as_product
from tflgpu_kernels.schedules._product_cpu import schedule_on_cpu
from tflgpu_kernels.schedules._product_gpu import schedule_on_gpu
from tflgpu_kernels.schedules._reduce import schedule_reduce, schedule_softmax
from tflgpu_kernels.schedules._row_map import schedule_row_map
from tflgpu_kernels.schedules._streaming import (
    schedule_concat,
    schedule_gather,
    schedule_map,
    schedule_merge,
    schedule_resample,
    schedule_scan,
    schedule_scatter,
)
from tflgpu_kernels.schedules._top_k import schedule_top_k
from tflgpu_kernels.schedules._window import schedule_window
from tflgpu_kernels.schedules.kernel import DeviceTraits, Kernel, KernelSpec, Operand


@dataclass(frozen=True)
class Problem:
    """A primitive to compute from these operands, and to store as `result`. `KernelSpec` has the rest."""

    primitive: Primitive
    operands: tuple[Operand, ...]
    result: DType
    traits: DeviceTraits
    store: View | None = None
    by_line: bool = False
    ring: int = 0
    in_place: bool = False

    def kernel(self, choice: int = 0) -> Kernel:
        primitive = self.primitive
        if isinstance(primitive, Fused):
            tail = primitive.tail
        elif isinstance(primitive, Map):
            tail = primitive
        else:
            tail = Map(primitive.shape, (Step("head", self.result),))
        layout = self.store, self.by_line, self.ring, self.in_place
        spec = KernelSpec(self.operands, tail, self.result, self.traits, choice, *layout)
        return _schedule(primitive, spec)


def _lying(op: Conv | Depthwise | Pool) -> Conv | Depthwise | Pool:
    """Schedules work along lines, so an image that is one column becomes one line. No data moves."""
    (batch, height, width, channels), window = op.image, op.window
    if (width, window.size[1], window.output[1], window.before[1]) != (1, 1, 1, 0):
        return op
    turned = Window(*(pair[::-1] for pair in astuple(window)))
    return replace(op, image=(batch, 1, height, channels), window=turned)


def _schedule(primitive: Primitive, spec: KernelSpec) -> Kernel:
    head = primitive.head if isinstance(primitive, Fused) else primitive
    if isinstance(head, Conv | Depthwise | Pool) and not spec.by_line:
        head = _lying(head)
    match head:
        case Map():
            return schedule_map(head, spec)
        case PackedMatMul() if spec.traits.schedule == "cpu":
            return schedule_packed(head, spec)
        case Conv() | MatMul() | PackedMatMul():
            return (schedule_on_gpu if spec.traits.schedule == "gpu" else schedule_on_cpu)(
                as_product(head, spec.by_line), spec
            )
        case Depthwise() | Pool():
            return schedule_window(head, spec)
        case Reduce():
            return schedule_reduce(head, spec)
        case Softmax():
            return schedule_softmax(head, spec)
        case Attention():
            return schedule_attention(head, spec)
        case RowMap():
            return schedule_row_map(head, spec)
        case TopK():
            return schedule_top_k(head, spec)
        case Resample():
            return schedule_resample(head, spec)
        case Gather():
            return schedule_gather(head, spec)
        case Scatter():
            return schedule_scatter(head, spec)
        case Concat():
            return schedule_concat(head, spec)
        case Scan():
            return schedule_scan(head, spec)
        case Merge():
            return schedule_merge(head, spec)
        case _:
            assert_never(head)
