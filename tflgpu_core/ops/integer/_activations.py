"""Ops of one 8-bit input: plain arithmetic where that is short, else a table."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tflgpu_core.graph.expr import Expr, call, select
from tflgpu_core.ops.integer._grid import (
    CLAMPS,
    OPEN,
    Grid,
    centred,
    clamped,
    fixed,
    grid_of,
    grids_of,
    kernel_set_of,
    require,
    round_half_away,
    saturated,
)
from tflgpu_core.ops.integer._tables import (
    every_real,
    every_value,
    in_libm,
    looked_up,
    rounded_by_xnnpack,
    tabulated,
)
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.recurrent.fixed_point import high_product, inverse_square_root, split_factor
from tflgpu_core.ops.registry import Exact, lowers_exactly
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, INT64, NDArray
from tflgpu_kernels.primitives.functions import FUNCTIONS

_MOST_STEPS_OFF = 4  # An approximation that is further from its op's definition is not followed.
_ROOT_ONE = 1 << 20  # One, in the fixed point of an inverse root.

_IN_XNNPACK: dict[str, Callable[[NDArray], NDArray]] = {
    "LOGISTIC": lambda x: (1 / (1 + in_libm("expf", -x).astype(np.float64))).astype(FLOAT32),
    "TANH": lambda x: in_libm("tanhf", x),
    "ELU": lambda x: np.where(x < 0, in_libm("expm1f", x), x),
}


@lowers_exactly(*_IN_XNNPACK)
def xnnpack_table(op: Op) -> Exact:
    x, output = grids_of(op, 0)
    require(kernel_set_of(op, op.operator.name != "ELU" or x.dtype == np.int8) == "xnnpack")
    entries = rounded_by_xnnpack(_IN_XNNPACK[op.operator.name](every_real(x)), output)
    return Exact(looked_up(op.builder, op.stored(0), entries, output), "xnnpack")


def _builtin_table(op: Op, function: Callable[[NDArray], NDArray]) -> Exact:
    x, output = grids_of(op, 0)
    steps = round_half_away(function(every_real(x)) * (np.float32(1) / output.scale))
    require(np.abs(steps).max() < 2**30)  # The kernel's conversion to an integer overflows.
    return Exact(looked_up(op.builder, op.stored(0), steps + output.zero_point, output), "builtin")


@lowers_exactly("EXP")
def exp(op: Op) -> Exact:
    return _builtin_table(op, lambda x: in_libm("expf", x))


@lowers_exactly("LOG")
def log(op: Op) -> Exact:
    """What has no logarithm gives the lowest value."""
    output = grid_of(op.output(), ("INT8",))
    lowest = np.float32(output.limits[0] - output.zero_point) * output.scale
    return _builtin_table(op, lambda x: np.where(x > 0, in_libm("logf", x), lowest))


def _radicand(op: Op, x: Grid) -> Expr:
    require(x.dtype == np.int8)
    if x.zero_point > x.limits[0]:
        op.forbid(centred(op.builder, op.stored(0), x) < 0, "it takes the root of a negative quantised value")
    return op.stored(0)


@lowers_exactly("SQRT")
def sqrt(op: Op) -> Exact:
    """The kernel rounds down."""
    x, output = grids_of(op, 0)
    steps = np.trunc(np.sqrt(every_real(x).clip(0)) / output.scale)
    require(steps.max() < 2**30)
    return Exact(looked_up(op.builder, _radicand(op, x), steps + output.zero_point, output), "builtin")


@lowers_exactly("RSQRT")
def rsqrt(op: Op) -> Exact:
    """Zero gives the highest value."""
    (x, output), builder = grids_of(op, 0), op.builder
    rescale = fixed(builder, 1 / float(np.sqrt(x.scale) * output.scale) / _ROOT_ONE, _ROOT_ONE)

    def formula(stored: Expr) -> Expr:
        steps = centred(builder, stored, x)
        root = inverse_square_root(call("max", steps, 1).cast(INT64))
        one = call("shift_right", _ROOT_ONE, root.right).cast(INT64)  # No bit is lost, so it rounds once.
        inverse = rescale.times(high_product(one, root.fraction).cast(INT32))
        return saturated(builder, select(steps > 0, inverse, 255), output)

    return Exact(tabulated(builder, _radicand(op, x), x, formula), "builtin")


@lowers_exactly("GELU")
def gelu(op: Op) -> Exact:
    half, one, cubic, slope, root = np.array(
        [0.5, 1, 0.044715, math.sqrt(2 / math.pi), math.sqrt(0.5)], FLOAT32
    )
    if op.options("GeluOptions").approximate:
        return _builtin_table(
            op, lambda x: half * x * (one + in_libm("tanhf", slope * (x + cubic * x * x * x)))
        )
    return _builtin_table(op, lambda x: half * x * in_libm("erfcf", x * -root))


@lowers_exactly(*CLAMPS, "ABS")
def rescale_and_clamp(op: Op) -> Exact:
    (x, output), builder, name = grids_of(op, 0), op.builder, op.operator.name
    limits = output.steps_of(CLAMPS.get(name, OPEN), "builtin")
    if x == output and name != "ABS":
        return Exact(clamped(builder, op.stored(0), output, limits), "builtin")

    def formula(stored: Expr) -> Expr:
        steps = centred(builder, stored, x)
        steps = call("abs", steps) if name == "ABS" else steps
        return saturated(builder, fixed(builder, x.scale / output.scale, 256).times(steps), output, limits)

    return Exact(tabulated(builder, op.stored(0), x, formula), "builtin")


def times_256ths(op: Op, steps: Expr, factor: Expr, output: Grid) -> Expr:
    """XNNPACK's rescaling of one 8-bit value."""
    return saturated(op.builder, call("shift_right", steps * factor + 128, 8), output)


@lowers_exactly("LEAKY_RELU")
def leaky_relu(op: Op) -> Exact:
    (x, output), builder = grids_of(op, 0), op.builder
    alpha, above = np.float32(op.options("LeakyReluOptions").alpha), x.scale / output.scale
    below = above * alpha
    in_range = 2**-8 <= above <= 128 and 2**-8 - 128 <= below <= 128 and abs(below) >= 2**-8
    if kernel_set_of(op, in_range) == "xnnpack":
        steps = centred(builder, op.stored(0), x)
        factors = builder.scalars(np.rint([256 * below, 256 * above]), INT32)
        return Exact(times_256ths(op, steps, select(steps < 0, *factors), output), "xnnpack")

    def formula(stored: Expr) -> Expr:
        steps = centred(builder, stored, x)
        sides = (
            fixed(builder, factor, 256).times(steps) for factor in (x.scale * alpha / output.scale, above)
        )
        return saturated(builder, select(steps < 0, *sides), output)

    return Exact(tabulated(builder, op.stored(0), x, formula), "builtin")


def _split_16(factor: np.float32) -> tuple[int, int]:
    """A Q0.15 fraction and its exponent."""
    fraction, exponent = map(int, split_factor(factor))
    return min((fraction + 2**15) >> 16, 2**15 - 1), exponent


@lowers_exactly("HARD_SWISH")
def hard_swish(op: Op) -> Exact:
    """The kernel has 16 bits for the input on the output's scale, and for the ramp from 0 to 1."""
    x, output = grids_of(op, 0)
    fine, fine_scale = (every_value(x).astype(np.int64) - x.zero_point) * 128, x.scale / np.float32(128)
    to_output, output_exponent = _split_16(fine_scale / output.scale)
    to_ramp, ramp_exponent = _split_16(fine_scale / np.float32(3 / 2**15))
    require(-15 <= output_exponent <= 0 and abs(ramp_exponent) <= 15)
    shift_right = FUNCTIONS["shift_right_rounding"].numpy

    def shift_left(values: NDArray, count: int) -> NDArray:
        return np.asarray(np.clip(values << count, -(2**15), 2**15 - 1))

    ramp = (shift_left(fine, max(ramp_exponent - 1, 0)) * to_ramp + 2**14) >> 15
    ramp = shift_left(ramp, 1) if ramp_exponent > 0 else shift_right(ramp, -ramp_exponent)
    product = ((ramp + 2**15) >> 1) * ((fine * to_output + 2**14) >> 15)
    steps = shift_right(np.sign(product) * (np.abs(product) >> 15), -output_exponent)
    real = every_real(x)
    require(np.abs(steps - real * np.clip(real + 3, 0, 6) / 6 / output.scale).max() <= _MOST_STEPS_OFF)
    return Exact(looked_up(op.builder, op.stored(0), steps + output.zero_point, output), "builtin")
