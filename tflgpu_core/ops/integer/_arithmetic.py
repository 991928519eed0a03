"""Elementwise arithmetic on two 8-bit operands."""

from __future__ import annotations

import math

import numpy as np

from tflgpu_core.graph.expr import Expr, call, clamp, select
from tflgpu_core.ops.integer._grid import (
    Grid,
    centred,
    fixed,
    fused_bounds,
    grids_of,
    kernel_set_of,
    nearest,
    require,
    saturated,
)
from tflgpu_core.ops.integer._tables import every_real, looked_up, rounded_by_xnnpack
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import Exact, lowers_exactly
from tflgpu_kernels.primitives.formula import FLOAT32, INT32

_SUM_BITS = 20  # After the point, in the terms of a sum.
_DIFFERENCE_BITS = 7  # And in those of a difference that is then squared.
# Beyond this factor so few bits put a square off by several steps, which is not the op's definition.
_COARSEST_SQUARE = 2**-6


def _aligned(op: Op, a: Grid, b: Grid, bits: int) -> tuple[Expr, Expr, float]:
    """Both operands in steps of one fine scale, and that scale, as the builtin kernels have them."""
    builder, common = op.builder, 2 * float(max(a.scale, b.scale))

    def operand(position: int, grid: Grid) -> Expr:
        steps, factor = centred(builder, op.stored(position), grid), float(grid.scale) / common
        if factor == 0.5:
            return steps * (1 << bits - 1)
        scaled = fixed(builder, factor, 256 << bits).times(steps * (1 << bits))
        return builder.compute(scaled) if op.is_static(position) else scaled

    return operand(0, a), operand(1, b), common / (1 << bits)


@lowers_exactly("ADD", "SUB")
def add(op: Op) -> Exact:
    (a, b, output), builder = grids_of(op, 0, 1), op.builder
    ratios, sign = (a.scale / output.scale, b.scale / output.scale), 1 if op.operator.name == "ADD" else -1
    kernel_set = kernel_set_of(op, all(2**-10 <= ratio < 256 for ratio in ratios))
    limits = output.steps_of(fused_bounds(op), kernel_set)
    if kernel_set == "builtin":
        left, right, scale = _aligned(op, a, b, _SUM_BITS)
        require(max(ratios) < 2**12)
        total = left + right if sign > 0 else left - right
        steps = fixed(builder, scale / float(output.scale), 2**28).times(total)
        return Exact(saturated(builder, steps, output, limits), kernel_set)
    bits = _SUM_BITS + 1 - math.frexp(max(ratios))[1]
    first, second = round(float(ratios[0]) * 2**bits), sign * round(float(ratios[1]) * 2**bits)
    offset = 2 ** (bits - 1) - first * a.zero_point - second * b.zero_point
    of_a, of_b, bias, shift, zero_point, low, high = builder.scalars(
        [first, second, offset, bits, output.zero_point, *limits], INT32
    )
    total = op.stored(0).cast(INT32) * of_a + op.stored(1).cast(INT32) * of_b + bias
    steps = call("shift_right", total, shift) + zero_point
    return Exact(clamp(steps, low, high).cast(output.dtype), kernel_set)


@lowers_exactly("MUL")
def multiply(op: Op) -> Exact:
    (a, b, output), builder = grids_of(op, 0, 1), op.builder
    factor = a.scale * b.scale / output.scale
    kernel_set = kernel_set_of(op, 2**-16 <= factor < 256)
    limits = output.steps_of(fused_bounds(op), kernel_set)
    if kernel_set == "xnnpack" and op.tensor(0) is op.tensor(1):  # XNNPACK rewrites it as a square.
        entries = rounded_by_xnnpack(np.square(every_real(a)), output).clip(*limits)
        return Exact(looked_up(builder, op.stored(0), entries, output), kernel_set)
    product = centred(builder, op.stored(0), a) * centred(builder, op.stored(1), b)
    if kernel_set == "builtin":
        steps = fixed(builder, factor, 2**16).times(product)
        return Exact(saturated(builder, steps, output, limits), kernel_set)
    steps = product.cast(FLOAT32) * builder.constant(factor, FLOAT32)
    return Exact(nearest(builder, steps, output, limits), kernel_set)


@lowers_exactly("MAXIMUM", "MINIMUM")
def extreme(op: Op) -> Exact:
    grids_of(op, 0, 1)
    return Exact(
        call("max" if op.operator.name == "MAXIMUM" else "min", op.stored(0), op.stored(1)), "builtin"
    )


@lowers_exactly("SQUARED_DIFFERENCE")
def squared_difference(op: Op) -> Exact:
    a, b, output = grids_of(op, 0, 1)
    left, right, scale = _aligned(op, a, b, _DIFFERENCE_BITS)
    factor, difference = scale * scale / float(output.scale), left - right
    require(output.dtype == np.int8 and factor < _COARSEST_SQUARE)
    steps = fixed(op.builder, factor, 2**30).times(difference * difference)
    return Exact(saturated(op.builder, steps, output), "builtin")


@lowers_exactly("PRELU")
def prelu(op: Op) -> Exact:
    (a, b, output), builder = grids_of(op, 0, 1), op.builder
    x, slope = centred(builder, op.stored(0), a), centred(builder, op.stored(1), b)
    above = fixed(builder, a.scale / output.scale, 2**8).times(x)
    below = fixed(builder, a.scale * b.scale / output.scale, 2**16).times(x * slope)
    return Exact(saturated(builder, select(x < 0, below, above), output), "builtin")
