"""Convolutions and matrix products: 8-bit operands, int32 sums and one requantisation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from ai_edge_litert.schema_py_generated import Padding

from tflgpu_core.graph.expr import Array, Expr, Iota, call
from tflgpu_core.ops.convolution import transposed_sums, window_sums
from tflgpu_core.ops.dense import adjoint_of, dense_sums
from tflgpu_core.ops.integer._grid import (
    Grid,
    declares_images,
    fixed,
    fused_bounds,
    grids_of,
    kernel_set_of,
    nearest,
    require,
    require_usable,
    saturated,
    times_in_vectors,
)
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.recurrent.fixed_point import Multiplier
from tflgpu_core.ops.registry import Exact, Inexact, KernelSet, lowers_exactly
from tflgpu_core.tflite.model import Tensor
from tflgpu_kernels.primitives.formula import FLOAT32, NDArray
from tflgpu_kernels.primitives.kinds import Pair

_LARGEST_FACTOR = 256  # XNNPACK fails to load a model with this or more.
_MOST_UNPACKED = 1 << 22  # A larger matrix of int4 weights stays packed, and is multiplied in float.
_TAKE_INT4 = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")

_Times = Callable[[Multiplier, Expr], Expr]


@dataclass(frozen=True)
class _Product:
    op: Op
    x: Grid
    output: Grid
    scales: NDArray  # Of the weights: one, or one for each channel.
    zero_points: Pair
    bias: Array | None
    has_constants: bool  # Whether the weights and the bias are as XNNPACK needs them.

    def requantize(self, sums: Array, kernel_set: KernelSet, times: _Times = Multiplier.times) -> Array:
        """The last axis of the sums is the channels, or several runs of them.

        `times` is how the builtin kernel rounds. Those that call the matrix library round halves up.
        """
        builder, width = self.op.builder, sums.shape[-1]
        total: Expr = sums
        if (bias := self.bias) is not None:
            total += builder.compute(bias, (width // bias.size, bias.size)).reshape(width)
        scales = np.resize(self.scales, width) if self.scales.size > 1 else self.scales[0]
        limits = self.output.steps_of(fused_bounds(self.op), kernel_set)
        if kernel_set == "xnnpack":
            steps = total.cast(FLOAT32) * builder.constant(self.x.scale * scales / self.output.scale, FLOAT32)
            return builder.compute(nearest(builder, steps, self.output, limits))
        # With one scale for all, some kernels round the product of the scales to a float.
        is_rounded = self.scales.size == 1 and (
            self.x.dtype.kind == "u" or self.op.operator.name in ("FULLY_CONNECTED", "BATCH_MATMUL")
        )
        product = self.x.scale * (scales if is_rounded else scales.astype(np.float64))
        factor = fixed(builder, product.astype(np.float64) / float(self.output.scale), 2**22)
        steps = times(factor, total)
        return builder.compute(saturated(builder, steps, self.output, limits))


def _is_constant(tensor: Tensor) -> bool:
    return tensor.raw is not None and not tensor.sparsity


def _product(op: Op, channel_axis: int, *, x: int = 0, bias: int = 2, symmetric: bool = True) -> _Product:
    """`symmetric` kernels ignore the zero point of int8 weights, which must therefore be zero."""
    (grid, output), weights, shape = grids_of(op, x), op.tensor(1), op.shape(1)
    quantization = weights.quantization
    name = op.operator.name
    is_int4 = weights.type == "INT4" and _is_constant(weights) and name in _TAKE_INT4
    stored_type = "INT8" if is_int4 else weights.type
    if quantization is None or stored_type != op.output().type or len(shape) < 2 or 0 in shape:
        raise Inexact
    scales, channels = quantization.scale.astype(FLOAT32), shape[channel_axis]
    if scales.size > 1:
        require(stored_type == "INT8" and not quantization.zero_point.any())
        require((quantization.axis, scales.size) == (channel_axis % len(shape), channels))
    require_usable(scales)
    require(grid.scale * scales.max() / output.scale < _LARGEST_FACTOR)
    zero_point = int(quantization.zero_point[0])
    require(grid.limits[0] <= zero_point <= grid.limits[1])
    require(not (zero_point and (is_int4 or (symmetric and stored_type == "INT8"))))
    offsets, has_constants = None, _is_constant(weights)
    if is_int4:  # XNNPACK takes these only in a matrix whose rows are whole bytes.
        has_constants = name == "FULLY_CONNECTED" and shape[-1] % 2 == 0
    if op.has(bias):
        tensor = op.tensor(bias)
        require(tensor.type == "INT32" and op.stored(bias).size == channels)
        offsets = op.stored(bias).reshape(channels)
        has_constants &= _is_constant(tensor) and tensor.quantization is not None
    return _Product(op, grid, output, scales, (grid.zero_point, zero_point), offsets, has_constants)


def _by_channels(channels: int) -> _Times:
    return lambda factor, x: times_in_vectors(
        factor, x, call("rem", Iota(x.shape[-1:]), channels), channels, 8
    )


@lowers_exactly("CONV_2D")
def conv_2d(op: Op) -> Exact:
    weights, x = op.stored(1, rank=4), op.stored(0, rank=4)
    product = _product(op, 0)
    kernel_set = kernel_set_of(op, product.has_constants and op.has(2) and declares_images(op))
    sums = window_sums(op, x, weights, product.zero_points)
    times = Multiplier.times_rounding_up if weights.shape[3] == x.shape[3] else Multiplier.times
    return Exact(product.requantize(sums, kernel_set, times), kernel_set)


@lowers_exactly("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(op: Op) -> Exact:
    weights, x = op.stored(1, rank=4), op.stored(0, rank=4)
    product, stated = _product(op, 3), op.options("DepthwiseConv2DOptions").depthMultiplier
    kernel_set = kernel_set_of(
        op,
        product.has_constants
        and op.has(2)
        and declares_images(op)
        and stated > 0
        and weights.shape[3] % stated == 0,
    )
    sums = window_sums(op, x, weights, product.zero_points)
    times = _by_channels(weights.shape[3]) if x.dtype == np.int8 else Multiplier.times
    return Exact(product.requantize(sums, kernel_set, times), kernel_set)


@lowers_exactly("TRANSPOSE_CONV")
def transpose_conv(op: Op) -> Exact:
    weights, x = op.stored(1, rank=4), op.stored(2, rank=4)
    product, options = _product(op, 0, x=2, bias=3), op.options("TransposeConvOptions")
    has_gaps = weights.shape[1] < options.strideH or weights.shape[2] < options.strideW
    fits = declares_images(op, 2) and not (has_gaps and options.padding == Padding.SAME)
    kernel_set = kernel_set_of(op, product.has_constants and _is_constant(op.tensor(0)) and fits)
    require(kernel_set == "xnnpack" or x.dtype == np.int8)  # In uint8 it rounds the last pixels apart.
    times = _by_channels(weights.shape[0])
    result = transposed_sums(
        op, x, weights, product.zero_points, lambda sums: product.requantize(sums, kernel_set, times)
    )
    return Exact(result, kernel_set)


@lowers_exactly("FULLY_CONNECTED")
def fully_connected(op: Op) -> Exact:
    require(op.tensor(1).type != "INT4" or op.tensor(1).size <= _MOST_UNPACKED)
    product = _product(op, 0, symmetric=False)
    is_skewed = product.x.dtype.kind == "i" and product.zero_points[1]
    kernel_set = kernel_set_of(op, product.has_constants and not is_skewed)
    sums = dense_sums(op, op.stored(0), op.stored(1, rank=2), product.zero_points)
    return Exact(product.requantize(sums, kernel_set, Multiplier.times_rounding_up), kernel_set)


@lowers_exactly("BATCH_MATMUL")
def batch_matmul(op: Op) -> Exact:
    product, options = _product(op, -1, symmetric=False), op.options("BatchMatMulOptions")
    require(product.x.dtype == np.int8 and product.scales.size == 1 and product.bias is None)
    left, right = (
        adjoint_of(op.builder, op.stored(position)) if adjoint else op.stored(position)
        for position, adjoint in enumerate((options.adjX, options.adjY))
    )
    kernel_set = kernel_set_of(op, not product.zero_points[1])
    sums = op.builder.matmul(left, right, product.zero_points)
    return Exact(product.requantize(sums, kernel_set), kernel_set)
