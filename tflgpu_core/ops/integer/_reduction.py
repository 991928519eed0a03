"""Reductions and the softmax."""

from __future__ import annotations

import math

import numpy as np

from tflgpu_core.graph.expr import Expr, call, lookup, reinterpret
from tflgpu_core.ops.integer._grid import (
    EIGHT_BITS,
    XNNPACK_MAX_RANK,
    grid_of,
    grids_of,
    kernel_set_of,
    nearest,
    require,
    saturated,
)
from tflgpu_core.ops.integer._tables import in_libm
from tflgpu_core.ops.op import Op, resolve_axes
from tflgpu_core.ops.reduction import reduced
from tflgpu_core.ops.registry import Exact, lowers_exactly
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, INT64, TABLE_SIZE
from tflgpu_kernels.primitives.kinds import Scan

_MANTISSA_BITS = 23


@lowers_exactly("REDUCE_MAX", "REDUCE_MIN")
def extreme(op: Op) -> Exact:
    x, output = grids_of(op, 0)
    require(x == output)
    return Exact(reduced(op, "max" if op.operator.name == "REDUCE_MAX" else "min", op.stored(0)), "builtin")


@lowers_exactly("MEAN", "SUM")
def total(op: Op) -> Exact:
    (grid, output), x, builder, axes = grids_of(op, 0), op.stored(0), op.builder, op.tensor(1)
    listed = op.ints(1)
    is_plain = axes.raw is not None and axes.type == "INT32" and len(axes.shape) <= 1
    require(kernel_set_of(op, is_plain and x.rank and 0 < len(listed) <= XNNPACK_MAX_RANK) == "xnnpack")
    require(x.size and len(resolve_axes(listed, x.rank)) == len(listed))
    sums = reduced(op, "add", x, INT32)
    count, scale = x.size // sums.size, grid.scale / output.scale
    require(count < 2**_MANTISSA_BITS)
    if op.operator.name == "MEAN":
        scale *= np.float32(1) / np.float32(count)
    shift = np.float32(output.zero_point) - np.float32(count * grid.zero_point) * scale
    require(abs(shift) < 2**16)  # Beyond that the kernel's floats cancel, and leave errors of whole steps.
    factor, offset = builder.scalars([scale, shift], FLOAT32)
    steps = _rounded(sums.cast(FLOAT32) * factor) + offset
    return Exact(nearest(builder, steps, output._replace(zero_point=0), output.limits), "xnnpack")


def _rounded(product: Expr) -> Expr:
    """Keeps a compiler from contracting a product with the sum that it goes into."""
    return call("min", product, 2.0**30)


def _reciprocal(x: Expr) -> Expr:
    """Of a positive normal float, correctly rounded, which OpenCL's division need not be."""
    bits, one = reinterpret(x, INT32), 1 << _MANTISSA_BITS
    mantissa = (call("and", bits, one - 1) + one).cast(INT64)
    inverse = call("shift_right", (4 * one * one / mantissa).cast(INT32) + 1, 1)
    return reinterpret(252 * one - call("and", bits, -one) + inverse, FLOAT32)


@lowers_exactly("SOFTMAX")
def softmax(op: Op) -> Exact:
    """The kernel looks up float exponentials, and adds each row up from its start, as a running sum does."""
    grid, output = grid_of(op.tensor(0)), grid_of(op.output(), (*EIGHT_BITS, "INT16"))
    x, builder, beta = op.stored(0), op.builder, np.float32(op.options("SoftmaxOptions").beta)
    is_unsigned = output.dtype == np.uint8
    require(x.rank and x.size and 0 < beta < 2**30 and not (is_unsigned and output.zero_point))
    require(output.dtype in (grid.dtype, np.int16) and output.scale > 2**-24)
    rows, extent = math.prod(x.shape[:-1]), x.shape[-1]
    lines = x.reshape(rows, extent)
    table = builder.constant(in_libm("expf", -grid.scale * beta * np.arange(TABLE_SIZE, dtype=FLOAT32)))
    distances = builder.reduce("max", lines, [1]).cast(INT32) - lines.cast(INT32)
    weights = builder.compute(lookup(table, distances))
    running = builder.emit(Scan(rows, extent, 1, False, False), [weights], FLOAT32).reshape(rows, extent)
    sums = builder.slice_axis(running, 1, range(extent - 1, extent))
    shares = weights * builder.compute(_reciprocal(sums * builder.constant(output.scale, FLOAT32)))
    if is_unsigned:
        steps = (_rounded(shares) + 0.5).cast(INT32)
    else:
        steps = call("shift_right", (shares * 2).cast(INT32) + 1, 1)
    return Exact(builder.compute(saturated(builder, steps, output)).reshape(*x.shape), "builtin")
