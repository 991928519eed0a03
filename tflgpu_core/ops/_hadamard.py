"""The rotation that AI Edge Quantizer puts ahead of 4-bit weights, to spread the outliers of their input."""

from __future__ import annotations

import math

import numpy as np

from tflgpu_core.graph.expr import Expr
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import rule
from tflgpu_core.tflite.custom_options import OptionMap
from tflgpu_kernels.primitives.formula import FLOAT32, NDArray, ceil_div

_BITS_PER_PRODUCT = 6  # No matrix is larger than 64 × 64.


def _size(op: Op) -> int:
    return OptionMap(op.operator.custom_options).integer("hadamard_size")


@rule(
    "the input must be float32 of rank 2 or 3, with a last axis of whole blocks whose size is a power of two"
)
def whole_blocks(op: Op) -> bool:
    """LiteRT leaves any other input partly as it is."""
    size, shape = _size(op), op.shape(0)
    is_matrix = op.tensor(0).type == "FLOAT32" and len(shape) in (2, 3)
    return is_matrix and size > 0 and size.bit_count() == 1 and shape[-1] % size == 0


def _sylvester(bits: int) -> NDArray:
    matrix = np.ones((1, 1), FLOAT32)
    for _ in range(bits):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


@lowers("aeq.hadamard_rotation", whole_blocks, custom=True)
def hadamard_rotation(op: Op) -> Expr:
    """The matrix is a Kronecker product of small ones. Each takes the last axis, which then moves ahead.

    As in LiteRT, the signs in the options' `random_binary_vector` are not applied.
    """
    x, size, builder = op.input(0), _size(op), op.builder
    shape, total = x.shape, size.bit_length() - 1
    products = ceil_div(total, _BITS_PER_PRODUCT)
    for bits in ((total + step) // products for step in range(products)):
        blocks = x.reshape(x.size // size, size >> bits, 1 << bits)
        x = builder.transpose(builder.matmul(blocks, builder.constant(_sylvester(bits))), (0, 2, 1))
    return x.reshape(*shape) * builder.constant(1 / math.sqrt(size), FLOAT32)
