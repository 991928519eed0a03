"""Ops that move values to another grid: QUANTIZE, and a concatenation of uint8 parts."""

from __future__ import annotations

import numpy as np

from tflgpu_core.graph.expr import Array, Iota
from tflgpu_core.ops.activations import fused_code
from tflgpu_core.ops.integer._activations import times_256ths
from tflgpu_core.ops.integer._grid import (
    EIGHT_BITS,
    centred,
    fixed,
    grid_of,
    grids_of,
    kernel_set_of,
    nearest,
    require,
    round_half_away,
    saturated,
    times_in_vectors,
)
from tflgpu_core.ops.integer._tables import every_value, looked_up, tabulated
from tflgpu_core.ops.joining import concatenated
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import stays_in_8_bits
from tflgpu_core.ops.registry import Exact, lowers_exactly
from tflgpu_kernels.primitives.formula import FLOAT32, INT32


@lowers_exactly("QUANTIZE")
def quantize(op: Op) -> Exact:
    builder, stored = op.builder, op.stored(0)
    if op.tensor(0).type == "FLOAT32":
        output = grid_of(op.output())
        require(kernel_set_of(op, op.tensor(0).quantization is None) == "xnnpack")
        steps = stored * builder.constant(np.float32(1) / output.scale, FLOAT32)
        return Exact(nearest(builder, steps, output, output.limits), "xnnpack")
    x, output = (grid_of(tensor, (*EIGHT_BITS, "INT16", "INT32")) for tensor in (op.tensor(0), op.output()))
    require(x.dtype != INT32 and not x.dtype == output.dtype == np.int16)
    ratio, is_narrow = x.scale / output.scale, x.dtype.itemsize == 1
    if kernel_set_of(op, x.dtype == output.dtype and 2**-8 <= ratio <= 128) == "xnnpack":
        factor = builder.constant(np.rint(256 * ratio), INT32)
        return Exact(times_256ths(op, centred(builder, stored, x), factor, output), "xnnpack")
    if x.scale == output.scale:
        return Exact(saturated(builder, centred(builder, stored, x), output), "builtin")
    rescale = fixed(builder, float(x.scale) / float(output.scale), 256**x.dtype.itemsize)
    if is_narrow and output.dtype.itemsize == 1 and ratio < 0.5:  # Only then is there a second rounding.
        steps = times_in_vectors(rescale, centred(builder, stored, x), Iota(stored.shape), stored.size, 16)
        return Exact(saturated(builder, steps, output), "builtin")

    def formula(values: Array) -> Array:
        return builder.compute(saturated(builder, rescale.times(centred(builder, values, x)), output))

    return Exact(tabulated(builder, stored, x, formula) if is_narrow else formula(stored), "builtin")


def _part(op: Op, position: int) -> Array:
    """The CPU rescales the parts only if they are uint8."""
    require(stays_in_8_bits(op, position))
    if op.output().type == "INT8":
        return op.stored(position)
    x, output = grids_of(op, position)
    if x == output:
        return op.stored(position)
    factor = x.scale * (np.float32(1) / output.scale)
    require(factor < 2**20)
    steps = round_half_away(every_value(x).astype(FLOAT32) * factor + np.float32(-x.zero_point) * factor)
    return op.builder.compute(looked_up(op.builder, op.stored(position), steps + output.zero_point, output))


@lowers_exactly("CONCATENATION")
def concatenation(op: Op) -> Exact:
    require(not fused_code(op))
    parts = [_part(op, position) for position in range(len(op.operator.inputs))]
    return Exact(concatenated(op, parts), "builtin")
