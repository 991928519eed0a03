"""Convolutions: plain, grouped, depthwise and transposed. Weights may arrive at run time."""

from __future__ import annotations

from collections.abc import Callable

from ai_edge_litert.schema_py_generated import Padding

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr
from tflgpu_core.ops._windows import image_of, make_window, mediapipe_padding, real_input
from tflgpu_core.ops.activations import activate, named_activation
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known, real_result
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, Shape, View, ceil_div, row_major_strides
from tflgpu_kernels.primitives.kinds import Conv, Depthwise, Pair, Window


def add_bias(op: Op, position: int, result: Array, weights: int = 1, x: int = 0) -> Expr:
    """Adds the bias, if any. The inputs at `weights` and `x` set the scale of an integer one."""
    if not op.has(position):
        return result
    bias: Expr = op.stored(position)
    if bias.size != result.shape[-1]:
        raise InvalidModelError(f"its bias has {bias.size} elements for {result.shape[-1]} channels")
    bias = op.stored(position).reshape(bias.size).cast(FLOAT32)
    scales = op.tensor(x).quantization, op.tensor(weights).quantization
    if op.stored(position).dtype.kind == "i" and scales[0] and scales[1]:
        # The CPU adds it to the integer sum, whatever scale the file gives it.
        bias = bias * op.builder.constant(scales[0].scale[0] * scales[1].scale, FLOAT32)
    return result + bias


def convolve(
    builder: Builder, x: Array, weights: Array, window: Window, zero_points: Pair | None = None
) -> Array:
    """`weights` is `[height, width, channels per group, filters]`."""
    channels, (per_group, filters) = x.shape[3], weights.shape[2:]
    if not per_group or not channels or channels % per_group or filters % (channels // per_group):
        raise InvalidModelError(
            f"{filters} filters of {per_group} channels do not fit an input of {channels}"
        )
    dtype = INT32 if zero_points else FLOAT32
    if per_group > 1 or channels == 1:
        return builder.emit(
            Conv(image_of(x), window, filters, channels // per_group, zero_points), [x, weights], dtype
        )
    repeated = builder.compute(x.reshape(*x.shape, 1), (*x.shape, filters // channels)).reshape(
        *x.shape[:3], filters
    )
    return builder.emit(Depthwise(image_of(repeated), window, zero_points), [repeated, weights], dtype)


def window_sums(op: Op, x: Array, weights: Array, zero_points: Pair | None = None) -> Array:
    """Of a CONV_2D or a DEPTHWISE_CONV_2D, from the weights as the file lays them out.

    The multiplier follows from the shapes; converters do not always fill in the option.
    """
    _, height, width, last = weights.shape
    if op.operator.name == "CONV_2D":
        weights, options = op.builder.transpose(weights, (1, 2, 3, 0)), op.options("Conv2DOptions")
    else:
        weights, options = weights.reshape(height, width, 1, last), op.options("DepthwiseConv2DOptions")
    stride, dilation = (options.strideH, options.strideW), (options.dilationHFactor, options.dilationWFactor)
    window = make_window(x.shape[1:3], (height, width), stride, options.padding, dilation)
    return convolve(op.builder, x, weights, window, zero_points)


@lowers("CONV_2D", real_result, named_activation)
@lowers("DEPTHWISE_CONV_2D", real_result, named_activation)
def conv_2d(op: Op) -> Expr:
    weights = real_input(op, 1, rank=4)
    return activate(op, add_bias(op, 2, window_sums(op, real_input(op, 0, rank=4), weights)))


def _phase_groups(size: int, stride: int) -> list[tuple[range, int]]:
    """The phases of a stride, grouped by how many taps of the window each has."""
    taps, longer = divmod(size, stride)
    return [group for group in ((range(longer), taps + 1), (range(longer, stride), taps)) if group[0]]


def _convolve_transposed(
    builder: Builder,
    x: Array,
    weights: Array,
    stride: Pair,
    before: Pair,
    output: Shape,
    zero_points: Pair | None = None,
    finish: Callable[[Array], Array] | None = None,
) -> Array:
    """Plain convolutions compute the phases of the stride as channels; an index map interleaves them.

    Phases with fewer taps have a convolution of their own. Zeros in their weights would cost time, and carry
    an infinity or a NaN to outputs that it does not reach. `finish` narrows the sums of each convolution.
    """
    filters, height, width, channels = weights.shape
    if channels != x.shape[3]:
        raise InvalidModelError(f"its weights take {channels} channels, but its input has {x.shape[3]}")
    (down, across), batch = stride, x.shape[0]
    rows, columns = ceil_div(before[0] + output[0], down), ceil_div(before[1] + output[1], across)
    per_filter, per_row, per_column, _ = row_major_strides(weights.shape)

    dtype = INT32 if zero_points else FLOAT32

    def convolve_phases(ys: range, tall: int, xs: range, wide: int) -> Array:
        sums = sum_phases(ys, tall, xs, wide)
        return (finish(sums) if finish else sums).reshape(batch, rows, columns, len(ys), len(xs), filters)

    def sum_phases(ys: range, tall: int, xs: range, wide: int) -> Array:
        count = len(ys) * len(xs) * filters
        if not (tall and wide):
            return builder.full((batch, rows, columns, count), 0, dtype)
        last_tap = ((tall - 1) * down + ys[0]) * per_row + ((wide - 1) * across + xs[0]) * per_column
        view = View(last_tap, (-down * per_row, -across * per_column, 1, per_row, per_column, per_filter))
        turned = builder.strided(weights, (tall, wide, channels, len(ys), len(xs), filters), view)
        window = Window((tall, wide), (rows, columns), before=(tall - 1, wide - 1))
        conv = Conv(image_of(x), window, count, zero_points=zero_points)
        return builder.emit(conv, [x, turned], dtype)

    phases = builder.concat(
        [
            builder.concat([convolve_phases(*ys, *xs) for xs in _phase_groups(width, across)], 4)
            for ys in _phase_groups(height, down)
        ],
        3,
    )
    woven = builder.transpose(phases, (0, 1, 3, 2, 4, 5))
    kept = [range(start, start + extent) for start, extent in zip(before, output, strict=True)]
    return builder.slice(
        woven.reshape(batch, rows * down, columns * across, filters), [range(batch), *kept, range(filters)]
    )


@lowers("TRANSPOSE_CONV", real_result, named_activation, known(0, "output shape"))
def transpose_conv(op: Op) -> Expr:
    weights, x = real_input(op, 1, rank=4), real_input(op, 2, rank=4)
    return activate(op, add_bias(op, 3, transposed_sums(op, x, weights), x=2))


def transposed_sums(
    op: Op,
    x: Array,
    weights: Array,
    zero_points: Pair | None = None,
    finish: Callable[[Array], Array] | None = None,
) -> Array:
    options = op.options("TransposeConvOptions")
    batch, height, width, filters = op.ints(0, count=4)
    if (batch, filters) != (x.shape[0], weights.shape[0]) or min(height, width) < 1:
        raise InvalidModelError(f"the output shape {op.ints(0)} does not fit its input and weights")
    # It is the gradient of this convolution, and so has its padding.
    stride = options.strideH, options.strideW
    forward = make_window((height, width), (weights.shape[1], weights.shape[2]), stride, options.padding)
    return _convolve_transposed(
        op.builder, x, weights, stride, forward.before, (height, width), zero_points, finish
    )


@lowers("Convolution2DTransposeBias", real_result, custom=True)
def convolution_2d_transpose_bias(op: Op) -> Expr:
    code, across, down = op.custom_ints(3)
    padding, stride = mediapipe_padding(code), (down, across)
    x, weights = real_input(op, 0, rank=4), real_input(op, 1, rank=4)
    size = weights.shape[1], weights.shape[2]
    output = tuple(
        extent * step if padding == Padding.SAME else (extent - 1) * step + taps
        for extent, step, taps in zip(x.shape[1:3], stride, size, strict=True)
    )
    forward = make_window(output, size, stride, padding)
    return add_bias(op, 2, _convolve_transposed(op.builder, x, weights, stride, forward.before, output))
