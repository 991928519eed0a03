"""STABLEHLO_RNG_BIT_GENERATOR. Each block of words is a function of a key and of its own counter.

The generators are Philox 4×32-10 and Threefry 2×32-20. A word is held in the low half of an int64.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ai_edge_litert.schema_py_generated import RngAlgorithm

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.expr import Expr, Iota, call, select
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import columns
from tflgpu_core.ops.registry import lowers
from tflgpu_core.tflite.model import DTYPES
from tflgpu_kernels.primitives.formula import INT64, ceil_div

_PHILOX_FACTORS, _PHILOX_KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_THREEFRY_ROTATIONS, _THREEFRY_PARITY = (13, 15, 26, 6, 17, 29, 16, 24), 0x1BD11BDA

_xor = functools.partial(call, "xor")


def _low(x: Expr) -> Expr:
    return call("and", x, 2**32 - 1)


def _high(x: Expr) -> Expr:
    return _low(call("shift_right", x, 32))


def _philox(key: Expr, counter: Expr, upper: Expr) -> list[Expr]:
    a, b, c, d = _low(counter), _high(counter), _low(upper), _high(upper)
    for step in range(10):
        first, second = a * _PHILOX_FACTORS[0], c * _PHILOX_FACTORS[1]
        keys = [
            _low(half(key) + step * by) for half, by in zip((_low, _high), _PHILOX_KEY_STEPS, strict=True)
        ]
        a, c = _xor(_xor(_high(second), b), keys[0]), _xor(_xor(_high(first), d), keys[1])
        b, d = _low(second), _low(first)
    return [a, b, c, d]


def _threefry(key: Expr, counter: Expr) -> list[Expr]:
    keys = _low(key), _high(key), _xor(_xor(_low(key), _high(key)), _THREEFRY_PARITY)
    a, b = _low(counter + keys[0]), _low(_high(counter) + keys[1])
    for step in range(20):
        doubled = b * (2**32 + 1)  # A shift of this rotates the word.
        a = _low(a + b)
        b = _xor(_low(call("shift_right", doubled, 32 - _THREEFRY_ROTATIONS[step % 8])), a)
        if step % 4 == 3:
            injection = step // 4 + 1
            a, b = _low(a + keys[injection % 3]), _low(b + keys[(injection + 1) % 3] + injection)
    return [a, b]


def _side_by_side(parts: Sequence[Expr]) -> Expr:
    """Joins columns in one formula, so that they share their steps."""
    column, result = Iota((len(parts),)), parts[0]
    for position, part in enumerate(parts[1:], 1):
        result = select(call("eq", column, position), part, result)
    return result


@lowers("STABLEHLO_RNG_BIT_GENERATOR")
def rng_bit_generator(op: Op) -> list[Expr]:
    """Gives the state with its counter moved on, and bits of the shape that the file declares."""
    state, algorithm, builder = (
        op.stored(0),
        op.options("StablehloRngBitGeneratorOptions").algorithm,
        op.builder,
    )
    lengths = {RngAlgorithm.DEFAULT: (2, 3), RngAlgorithm.PHILOX: (2, 3), RngAlgorithm.THREEFRY: (2,)}
    if state.dtype != DTYPES["UINT64"] or state.rank != 1 or state.size not in lengths.get(algorithm, ()):
        raise InvalidModelError(f"{state.dtype}{list(state.shape)} is no state for algorithm {algorithm}")
    if len(op.operator.outputs) != 2 or op.output(1).type not in ("INT32", "UINT32", "INT64", "UINT64"):
        raise InvalidModelError("it must give a state, and integers of 32 or 64 bits")
    signed, output, is_threefry = (
        builder.compute(state.cast(INT64)),
        op.output(1),
        algorithm == RngAlgorithm.THREEFRY,
    )
    dtype, (key, first, *rest) = DTYPES[output.type], columns(builder, signed)
    blocks = ceil_div(output.size * dtype.itemsize, 8 if is_threefry else 16)
    counter = Iota((blocks, 1), INT64) + first
    words = _threefry(key, counter) if is_threefry else _philox(key, counter, rest[0] if rest else key)
    if dtype.itemsize == 8:
        words = [low + high * 2**32 for low, high in zip(words[::2], words[1::2], strict=True)]
    bits = builder.compute(_side_by_side(words).cast(dtype)).reshape(blocks * len(words))
    following = select(call("eq", Iota(state.shape), 1), signed + blocks, signed)
    return [following.cast(state.dtype), builder.slice(bits, [range(output.size)]).reshape(*output.shape)]
