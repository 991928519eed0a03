"""Discrete Fourier transforms, as matrix products with constants.

A batch of signals has the shape [rows, parts, samples]: one part if they are real, and two if complex.
"""

from __future__ import annotations

import math

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder, require_addressable
from tflgpu_core.graph.expr import Array, Expr
from tflgpu_core.ops._windows import real_input
from tflgpu_core.ops.complex_numbers import Parts, join
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known, rule
from tflgpu_kernels.primitives.formula import FLOAT32, NDArray, ceil_div

_MAX_UNFACTORED = 64
_BITS_PER_STAGE = 5  # A product over 64 complex samples adds more noise than another stage does.
_BYTES_PER_ROOT = 64  # While a table of them is worked out.


@rule("the last FFT length must not be 1")
def several_columns(op: Op) -> bool:
    """The CPU's result is then no Fourier transform."""
    return not op.is_static(1) or op.data(1).ravel()[-1:].tolist() != [1]


@lowers("RFFT2D", known(1, "FFT length"), several_columns)
def rfft2d(op: Op) -> Expr:
    """Crops the last two axes to the FFT length, or pads them with zeros."""
    x, builder, (height, width) = real_input(op, 0), op.builder, op.ints(1, count=2)
    if x.rank < 2:
        raise InvalidModelError(f"its input must have rank 2 or more, not the shape {list(x.shape)}")
    if any(length < 1 or length.bit_count() != 1 for length in (height, width)):
        raise InvalidModelError(f"its FFT lengths must be powers of two, not {[height, width]}")
    *batch, rows, columns = x.shape
    rows, columns, count, bins = min(rows, height), min(columns, width), math.prod(batch), width // 2 + 1
    x = builder.slice(x, [*map(range, batch), range(rows), range(columns)])
    sums = fourier_sums(builder, x.reshape(count * rows, 1, columns), width, bins)
    if (rows, height) != (1, 1):
        sums = builder.transpose(sums.reshape(count, rows, 2, bins), (0, 3, 2, 1))
        sums = fourier_sums(builder, sums.reshape(count * bins, 2, rows), height, height)
        sums = builder.transpose(sums.reshape(count, bins, 2, height), (0, 2, 3, 1))
    real, imag = parts_of(builder, sums.reshape(count, 2, height * bins))
    # Conjugating last gives the bins that are real an imaginary part of −0, and so the CPU's phase.
    return join(builder, Parts(real, -imag)).reshape(*batch, height, bins)


def parts_of(builder: Builder, z: Array) -> Parts:
    return Parts(*(builder.slice_axis(z, 1, range(part, part + 1)) for part in range(2)))


def fourier_sums(builder: Builder, x: Array, length: int, bins: int) -> Array:
    """Σₙ x[n]·exp(2πi·n·k / length) for k below `bins`. For a real x that is the conjugate of its DFT.

    The length is a power of two, and x may be shorter. A long sum is factored as by Cooley and Tukey.
    """
    require_addressable(length)
    (rows, parts, samples), bits = x.shape, length.bit_length() - 1
    stages = ceil_div(bits, _BITS_PER_STAGE)
    if length <= _MAX_UNFACTORED:
        matrix = _as_real(_roots(builder, samples, bins, length))[:parts].transpose(0, 2, 1, 3)
        weights = builder.constant(matrix.reshape(parts * samples, 2 * bins), FLOAT32)
        return builder.matmul(x.reshape(rows, parts * samples), weights).reshape(rows, 2, bins)

    # With n = inner·a + b and k = c + radix·d: sum over a, turn by b·c, and sum over b.
    radix = 1 << ceil_div(bits, stages)
    inner, blocks = length // radix, ceil_div(samples, length // radix)
    x = builder.pad(x, [(0, 0), (0, 0), (0, blocks * inner - samples)])
    x = builder.transpose(x.reshape(rows, parts, blocks, inner), (0, 3, 1, 2))
    x = fourier_sums(builder, x.reshape(rows * inner, parts, blocks), radix, radix)
    real, imag = (
        builder.transpose(builder.compute(part).reshape(rows, inner, 1, radix), (0, 3, 2, 1))
        for part in parts_of(builder, x)
    )
    twiddles = _as_real(_roots(builder, radix, inner, length)).transpose(0, 2, 1, 3)
    of_real, of_imag = (builder.constant(np.ascontiguousarray(each), FLOAT32) for each in twiddles)
    x, kept = builder.compute(real * of_real + imag * of_imag), ceil_div(bins, radix)
    x = fourier_sums(builder, x.reshape(rows * radix, 2, inner), inner, kept)
    x = builder.transpose(x.reshape(rows, radix, 2, kept), (0, 2, 3, 1))
    return builder.slice_axis(x.reshape(rows, 2, kept * radix), 2, range(bins))


def _roots(builder: Builder, rows: int, columns: int, length: int) -> NDArray:
    """exp(2πi·row·column / length), with exact zeros at the quarter turns."""
    builder.pay(memory=_BYTES_PER_ROOT * rows * columns)
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    return np.asarray(np.exp(2j * np.pi * turns)).round(15)


def _as_real(factors: NDArray) -> NDArray:
    """Adds two leading axes: what each part of a number gives to each part of its product with a factor."""
    return np.array([[factors.real, factors.imag], [-factors.imag, factors.real]], FLOAT32)
