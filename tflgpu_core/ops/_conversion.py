"""Ops that change how values are stored."""

from __future__ import annotations

import math

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.expr import Expr, Iota, Literal, call, clamp, reinterpret, select
from tflgpu_core.ops.complex_numbers import Parts, join, split
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known, real_result, rule
from tflgpu_core.tflite.model import DTYPES, NARROW_FLOATS, PACKED_BITS
from tflgpu_kernels.primitives.formula import COMPLEX64, FLOAT32, INT32, INT64


@lowers("QUANTIZE", real_result)
@lowers("DEQUANTIZE", real_result)
def requantize(op: Op) -> Expr:
    """Every op reads real values and has its results rounded, which is all that these two do."""
    return op.input(0).cast(FLOAT32)


@lowers("DENSIFY", known(0, "sparse tensor"))
def densify(op: Op) -> Expr:
    """Sparse constants are made dense as they are read."""
    return op.stored(0)


@rule("the result must have whole bytes")
def unpacked_result(op: Op) -> bool:
    return op.output().type not in PACKED_BITS


@lowers("CAST", unpacked_result)
def cast(op: Op) -> Expr:
    """Ignores quantisation. Integers wrap; floats saturate, and a NaN gives the highest integer."""
    x: Expr = op.stored(0)
    dtype = DTYPES[op.output().type]
    if x.dtype == COMPLEX64 != dtype:
        x = split(op, 0).real
    elif x.dtype != COMPLEX64 == dtype:
        return join(op.builder, Parts(x.cast(FLOAT32), Literal((), FLOAT32, 0)))
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.cast(dtype)
    real, limits = x.cast(FLOAT32), np.iinfo(dtype)
    return select(real < float(limits.max + 1), call("max", real, float(limits.min)).cast(dtype), limits.max)


@rule("tensors must be float32 or whole-byte integers")
def plain_bits(op: Op) -> bool:
    return not any(tensor.type in ("BOOL", *NARROW_FLOATS, *PACKED_BITS) for tensor in op.tensors)


@lowers("BITCAST", plain_bits)
def bitcast(op: Op) -> Expr:
    """Little-endian. A narrower type adds a last axis of parts, and a wider one consumes it."""
    x, dtype = op.stored(0), DTYPES[op.output().type]
    width, new_width = 8 * x.dtype.itemsize, 8 * dtype.itemsize
    if width > new_width:
        x = x.reshape(*x.shape, 1)
    bits = reinterpret(x, INT32) if x.dtype == FLOAT32 else x
    if width > new_width:
        bits = call("shift_right", bits.cast(INT64), Iota((width // new_width,), INT64) * new_width)
    elif width < new_width:
        parts = new_width // width
        if x.shape[-1:] != (parts,):
            raise InvalidModelError(
                f"{x.dtype}{list(x.shape)} needs a last axis of {parts} to become {dtype}"
            )
        unsigned = call("and", bits.cast(INT64), 2**width - 1)
        placed = call("shift_left", unsigned, Iota((parts,), INT64) * width)
        bits = op.builder.reduce("add", placed, [x.rank - 1]).reshape(*x.shape[:-1])
    return reinterpret(bits.cast(INT32), dtype) if dtype == FLOAT32 else bits.cast(dtype)


@rule("narrow_range must be off")
def full_range(op: Op) -> bool:
    """The CPU refuses it, so there is no result to agree with."""
    return not op.options("FakeQuantOptions").narrowRange


@lowers("FAKE_QUANT", real_result, full_range)
def fake_quant(op: Op) -> Expr:
    """Rounds to a grid over [min, max], shifted so that zero lies on it."""
    options = op.options("FakeQuantOptions")
    if not (2 <= options.numBits <= 16 and 0 < options.max - options.min < math.inf):
        raise InvalidModelError(f"{options.numBits} bits over [{options.min}, {options.max}] make no grid")
    steps, least, most = np.array([2**options.numBits - 1, options.min, options.max], FLOAT32)
    step = (most - least) / steps
    zero = np.floor(np.clip(-least / step, 0, steps) + np.float32(0.5))
    low, high, scale, inverse = (
        op.builder.constant(number, FLOAT32)
        for number in (-zero * step, (steps - zero) * step, step, 1 / step)
    )
    return call("round_half_away", (clamp(op.input(0), low, high) - low) * inverse) * scale + low
