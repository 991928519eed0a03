"""Complex tensors. Kernels only move them; arithmetic is done on their real and imaginary parts."""

from __future__ import annotations

from typing import NamedTuple

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, call, reinterpret, select
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_kernels.primitives.formula import COMPLEX64, FLOAT32, INT32, INT64, Map


class Parts(NamedTuple):
    real: Expr
    imag: Expr


def join(builder: Builder, z: Parts) -> Array:
    """One node, which does nothing else. The real part has the shape of the result."""
    low, high = (reinterpret(builder.compute(part, z.real.shape), INT32).cast(INT64) for part in z)
    bits = call("or", call("and", low, 2**32 - 1), call("shift_left", high, 32))
    return builder.compute(reinterpret(bits, COMPLEX64))


def split(op: Op, position: int) -> Parts:
    """One node for each part of an input, which does nothing else."""
    z = op.stored(position)
    if z.dtype != COMPLEX64:
        raise InvalidModelError(f"its input {position} must be complex64, not {z.dtype}")
    bits = reinterpret(z, INT64)
    words = bits, call("shift_right", bits, 32)
    return Parts(*(op.builder.compute(reinterpret(word.cast(INT32), FLOAT32)) for word in words))


def is_join(formula: Map) -> bool:
    return formula.dtype == COMPLEX64 and formula.steps[-1].op == "reinterpret"


def part_taken(formula: Map) -> int | None:
    """0 for the node of `split` that gives the real part, 1 for the other, and None for any other node."""
    if (formula.steps[0].dtype, formula.dtype) != (COMPLEX64, FLOAT32):
        return None
    return int(any(step.op == "shift_right" for step in formula.steps))


def product(a: Parts, b: Parts) -> Parts:
    return Parts(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def magnitude(z: Parts) -> Expr:
    """Squares only a ratio of at most 1, so it neither overflows nor underflows on the way."""
    x, y = (call("abs", part) for part in z)
    larger, smaller = call("max", x, y), call("min", y, x)
    ratio = select(call("eq", smaller, larger), 1, smaller / larger)
    return larger * call("sqrt", ratio * ratio + 1)


lowers("REAL")(lambda op: split(op, 0).real)
lowers("IMAG")(lambda op: split(op, 0).imag)
lowers("COMPLEX_ABS")(lambda op: magnitude(split(op, 0)))
