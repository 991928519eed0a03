"""Matrix products."""

from __future__ import annotations

import math

from ai_edge_litert.schema_py_generated import ActivationFunctionType

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, broadcast_shapes, call
from tflgpu_core.ops import _packed
from tflgpu_core.ops._windows import real_input
from tflgpu_core.ops.activations import activate, fused_code, named_activation
from tflgpu_core.ops.convolution import add_bias
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import real_result, rule
from tflgpu_kernels.primitives.formula import FLOAT32, INT32
from tflgpu_kernels.primitives.kinds import Pair


@rule("the weights must be in the default format")
def default_weights_format(op: Op) -> bool:
    return not op.options("FullyConnectedOptions").weightsFormat


@lowers("FULLY_CONNECTED", real_result, named_activation, default_weights_format)
def fully_connected(op: Op) -> Expr:
    x, packed = real_input(op, 0), _packed.packable(op, 1)
    weights = packed if packed and len(packed.shape) == 2 else real_input(op, 1, rank=2)
    return _activate_fully(op, add_bias(op, 2, dense_sums(op, x, weights)))


def dense_sums(op: Op, x: Array, weights: Array | _packed.Weights, zero_points: Pair | None = None) -> Array:
    (units, depth), builder = weights.shape, op.builder
    if not depth or x.size % depth:
        raise InvalidModelError(f"its input {list(x.shape)} is not made of rows of {depth}")
    rows = x.size // depth
    if isinstance(weights, Array):
        result = builder.matmul(x.reshape(rows, depth), builder.transpose(weights, (1, 0)), zero_points)
    else:
        result = _packed.matmul(builder, x.reshape(1, rows, depth), weights).reshape(rows, units)
    if op.options("FullyConnectedOptions").keepNumDims:
        result = result.reshape(*x.shape[:-1], units)
    return result


def _activate_fully(op: Op, x: Expr) -> Expr:
    """Unlike its other kernels, the CPU's one for dynamic-range weights knows more than clamps."""
    if fused_code(op) == ActivationFunctionType.TANH:
        return call("tanh", x)
    if fused_code(op) == ActivationFunctionType.SIGN_BIT:
        return (x < 0).cast(FLOAT32)
    return activate(op, x)


@lowers("BATCH_MATMUL", real_result)
def batch_matmul(op: Op) -> Expr:
    """To int32, LiteRT multiplies the stored integers, whatever their scales and zero points."""
    options, stored = op.options("BatchMatMulOptions"), op.output().type == "INT32"

    def operand(position: int, adjoint: bool) -> Array:
        x = op.builder.compute(op.stored(position).cast(INT32)) if stored else real_input(op, position)
        return adjoint_of(op.builder, x) if adjoint else x

    left = operand(0, options.adjX)
    if not stored and left.rank > 1 and (packed := _packed.packable(op, 1)):
        weights = packed if options.adjY else packed.transposed()
        if left.shape[-1] == weights.shape[-1]:
            return _batch_with_packed(op.builder, left, weights)
    return op.builder.matmul(left, operand(1, options.adjY))


def adjoint_of(builder: Builder, x: Array) -> Array:
    return builder.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _batch_with_packed(builder: Builder, x: Array, weights: _packed.Weights) -> Array:
    """The axes along which the weights broadcast join the rows."""
    (*sets, columns, depth), rows = weights.shape, x.shape[-2]
    batch = broadcast_shapes(x.shape[:-2], tuple(sets))
    sets = [1] * (len(batch) - len(sets)) + sets
    order = sorted(range(len(batch)), key=lambda axis: sets[axis] == 1)
    matrix = len(batch), len(batch) + 1
    x = builder.transpose(builder.compute(x, (*batch, rows, depth)), (*order, *matrix))
    count = math.prod(sets)
    product = _packed.matmul(builder, x.reshape(count, x.size // count // depth, depth), weights)
    return builder.transpose(
        product.reshape(*x.shape[:-1], columns), (*map(order.index, range(len(batch))), *matrix)
    )
