"""A bfloat16 is the upper half of a float32. Activations are held as float32, and constants by their bits."""

from __future__ import annotations

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, call, reinterpret, select
from tflgpu_core.tflite.model import DTYPES
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, NDArray


def widen(builder: Builder, data: NDArray) -> Array:
    bits = Array.holding(data.view(DTYPES["UINT16"]))
    return builder.compute(reinterpret(call("shift_left", bits.cast(INT32), 16), FLOAT32))


def nearest(x: Expr) -> Expr:
    """Ties go to the even one. The carry would turn some NaNs into zeros."""
    bits = reinterpret(x, INT32)
    carried = bits + 0x7FFF + call("and", call("shift_right", bits, 16), 1)
    return select(call("eq", x, x), reinterpret(call("and", carried, -0x10000), FLOAT32), x)
