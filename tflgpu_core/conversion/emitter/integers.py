"""Exact integers of any width, in int32 tensors.

A number is a sum of limbs, each worth 2¹⁵ times the one before. Limbs need not be digits: every term knows
its range, so carries are moved only when the next step could overflow. Most numbers have one limb.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from tflgpu_core.conversion.emitter import elementwise as scalar
from tflgpu_core.conversion.emitter.elementwise import binary, exact_range, fits
from tflgpu_core.conversion.emitter.movement import gather
from tflgpu_core.conversion.emitter.terms import Term, constant
from tflgpu_core.graph.builder import Unsupported
from tflgpu_kernels.primitives.formula import INT32, DType, NDArray

Number = tuple[Term, ...]  # A float or a boolean is its one term, and a complex number its two parts.

BITS = 15  # The sum of two products of digits fits an int32.
_BASE = 1 << BITS
_MOST_LIMBS = 5  # What lies beyond them wraps away in an int64.
_ZERO = constant(0)


def number(values: NDArray | int) -> Number:
    data = np.asarray(values)
    if data.dtype.kind == "c":
        return constant(data.real), constant(data.imag)
    if data.dtype.kind not in "iu" or not data.size or fits((int(data.min()), int(data.max()))):
        return (constant(data),)
    return constant(data % _BASE), *number(data >> BITS)


def bounds(x: Number) -> tuple[int, int]:
    low, high = (sum(int(limb.range[side]) << BITS * at for at, limb in enumerate(x)) for side in (0, 1))
    return low, high


def pairs(a: Number, b: Number) -> list[tuple[Term, Term]]:
    return list(itertools.zip_longest(a, b, fillvalue=_ZERO))


def digits(x: Number, least: int = 1) -> Number:
    """Every limb but the last lies from 0 to the base, and the last has the sign."""
    result, carry = [], _ZERO
    for at in itertools.count():
        limb, rest = x[at] if at < len(x) else _ZERO, _ZERO
        if not fits(exact_range("ADD", limb.range, carry.range)):
            limb, rest = binary("FLOOR_MOD", limb, _BASE), binary("RIGHT_SHIFT", limb, BITS)
        total = scalar.add(limb, carry)
        if (
            at + 1 >= max(len(x), least)
            and rest is _ZERO
            and -_BASE <= total.range[0] <= total.range[1] < _BASE
        ):
            break
        result.append(binary("FLOOR_MOD", total, _BASE))
        carry = scalar.add(binary("RIGHT_SHIFT", total, BITS), rest)
    return *result, total


def wrap(x: Number, dtype: DType) -> Number:
    """Its value in a type that overflows by wrapping round, in one limb if that holds it."""
    limits, (low, high) = np.iinfo(dtype), bounds(x)
    is_within = limits.min <= low and high <= limits.max
    if limits.bits < 32 or dtype == INT32 or (is_within and fits((low, high))):
        word = functools.reduce(scalar.add, (scalar.mul(limb, _BASE**at) for at, limb in enumerate(x[:3])))
        if is_within or dtype == INT32:
            return (word.within(low, high) if is_within else word,)
        return (scalar.add(binary("FLOOR_MOD", scalar.sub(word, limits.min), 1 << limits.bits), limits.min),)
    if is_within:
        return x
    whole, bits = divmod(limits.bits, BITS)
    *lower, top = digits(x, whole + 1)[: whole + 1]
    least = limits.min >> BITS * whole
    return *lower, scalar.add(binary("FLOOR_MOD", scalar.sub(top, least), 1 << bits), least)


def _limb_by_limb(name: str, a: Number, b: Number) -> Number:
    if not all(fits(exact_range(name, x.range, y.range)) for x, y in pairs(a, b)):
        a, b = digits(a), digits(b)
    return tuple(binary(name, x, y) for x, y in pairs(a, b))


def add(a: Number, b: Number) -> Number:
    return _limb_by_limb("ADD", a, b)


def sub(a: Number, b: Number) -> Number:
    return _limb_by_limb("SUB", a, b)


def mul(a: Number, b: Number) -> Number:
    if not all(fits(exact_range("MUL", x.range, y.range)) for x in a for y in b):
        a, b = digits(a), digits(b)
    rows = ((*[_ZERO] * at, *(scalar.mul(x, y) for y in b))[:_MOST_LIMBS] for at, x in enumerate(a))
    return functools.reduce(add, rows)


def less(a: Number, b: Number) -> Term:
    return binary("LESS", *a, *b) if len(a) == len(b) == 1 else binary("LESS", digits(sub(a, b))[-1], 0)


def equal(a: Number, b: Number) -> Term:
    if len(a) == len(b) == 1:
        return binary("EQUAL", *a, *b)
    zeros = (binary("EQUAL", digit, 0) for digit in digits(sub(a, b)))
    return functools.reduce(functools.partial(binary, "LOGICAL_AND"), zeros)


def select(condition: Term, a: Number, b: Number) -> Number:
    return tuple(scalar.select(condition, x, y) for x, y in pairs(a, b))


def extreme(name: str, a: Number, b: Number) -> Number:
    """MAXIMUM or MINIMUM."""
    if len(a) == len(b) == 1:
        return (binary(name, *a, *b),)
    return select(less(a, b), b, a) if name == "MAXIMUM" else select(less(a, b), a, b)


def clamped(x: Number, low: int, high: int) -> Term:
    """For bounds that an int32 holds."""
    (result,) = wrap(extreme("MINIMUM", extreme("MAXIMUM", x, number(low)), number(high)), INT32)
    return result.within(low, high)


def negated_where(condition: Term, x: Number) -> Number:
    return x if condition.equals(0) else select(condition, sub((_ZERO,), x), x)


def power_of_two(count: Number) -> Number:
    exponent = clamped(count, 0, 62)
    table = number(1 << np.arange(int(exponent.range[1]) + 1))
    return tuple(gather(limb, exponent, 0).reshape(*exponent.shape) for limb in table)


def shift_right(x: Number, count: Number) -> Number:
    if len(x) == 1:
        return (binary("RIGHT_SHIFT", *x, clamped(count, 0, 31)),)
    least, most = map(int, (steps := clamped(count, 0, 62)).range)
    if least < most:
        # A product makes all counts equal. Nothing of it may wrap away, so it may take several turns.
        x, steps = shift_right(x, number(least)), scalar.sub(steps, least)
        room = BITS * _MOST_LIMBS - 1 - max(map(abs, bounds(x))).bit_length()
        if most - least > room:
            first = binary("MINIMUM", steps, room)
            rest = scalar.sub(steps, first).within(0, most - least - room)
            return shift_right(shift_right(x, (first,)), (rest,))
        most -= least
        x = mul(x, power_of_two((scalar.sub(most, steps),)))
    whole, bits = divmod(most, BITS)
    first, *others = digits(x, whole + 1)[whole:]
    higher = tuple(scalar.mul(digit, _BASE >> bits) for digit in others)
    return add((binary("RIGHT_SHIFT", first, bits),), higher)


def shift_right_rounding(x: Number, count: Number) -> Number:
    """Rounds halves away from zero."""
    half = shift_right(power_of_two(count), number(1))
    sign = binary("RIGHT_SHIFT", (x if len(x) == 1 else digits(x))[-1], 31)
    return shift_right(add(x, add(half, (scalar.mul(sign, clamped(count, 0, 1)),))), count)


def low_bits(x: Number, count: int) -> Number:
    whole, bits = divmod(count, BITS)
    if len(x) == 1 and count < 31:
        return (binary("FLOOR_MOD", *x, 1 << count),)
    *lower, top = digits(x, whole + 1)[: whole + 1]
    return *lower, binary("FLOOR_MOD", top, 1 << bits)


def masked(x: Number, mask: Number) -> Number:
    """The bitwise and with one run of ones."""
    low, high = bounds(mask)
    zeros = (low & -low).bit_length() - 1
    if low != high or low <= 0 or (low >> zeros) & ((low >> zeros) + 1):
        raise Unsupported("the accelerator has no bitwise operations")
    return mul(low_bits(shift_right(x, number(zeros)), low.bit_length() - zeros), number(1 << zeros))


def divide(a: Number, b: Number) -> Number:
    """Rounds toward zero. A divisor of zero counts as 1, as it does in the IR."""
    if len(b) > 1 or (len(a) > 1 and max(map(abs, bounds(b))) >> 30):
        raise Unsupported("it divides an int64 by a value that may be above 2³⁰")
    divisor = scalar.add(b[0], scalar.cast(binary("EQUAL", b[0], 0), "int32"))
    if len(a) == 1:
        largest = max(map(abs, a[0].range)) // max(b[0].range[0], 1)
        is_positive = min(a[0].range[0], b[0].range[0]) >= 0
        return (binary("DIV", *a, divisor).within(0 if is_positive else -largest, largest),)
    is_negative, size = less(a, (_ZERO,)), scalar.unary("ABS", divisor)
    magnitude, chunk = negated_where(is_negative, a), min(31 - int(size.range[1]).bit_length(), BITS)
    quotient: Number = (_ZERO,)
    rest = _ZERO
    for at in reversed(range(0, max(map(abs, bounds(a))).bit_length(), chunk)):  # Long division.
        (digit,) = wrap(low_bits(shift_right(magnitude, number(at)), chunk), INT32)
        rest = scalar.add(scalar.mul(rest, 1 << chunk), digit)
        part = binary("DIV", rest, size).within(0, (1 << chunk) - 1)
        rest = scalar.sub(rest, scalar.mul(part, size)).within(0, size.range[1] - 1)
        quotient = add(quotient, mul((part,), number(1 << min(at, 62))))
    return negated_where(_differ(is_negative, binary("LESS", divisor, 0)), quotient)


def remainder(a: Number, b: Number) -> Number:
    """It has the sign of the dividend."""
    is_zero, largest = equal(b, (_ZERO,)), max(map(abs, bounds(b)))
    quotient = divide(a, b)
    (product,), (dividend,), (whole,) = (wrap(each, INT32) for each in (b, a, quotient))
    result = scalar.select(is_zero, 0, scalar.sub(dividend, scalar.mul(whole, product)))
    return (result.within(0 if bounds(a)[0] >= 0 else -largest, largest),)


def _differ(a: Term, b: Term) -> Term:
    return scalar.select(b, scalar.unary("LOGICAL_NOT", a), a)


def to_float(x: Number) -> Term:
    limbs = (scalar.cast(limb, "float32") for limb in reversed(x if len(x) == 1 else digits(x)))
    return functools.reduce(lambda high, low: scalar.add(scalar.mul(high, _BASE), low), limbs)


def from_float(x: Term, dtype: DType) -> Number:
    """Truncates. No half is beyond an int32."""
    is_half = x.held and x.writer.options.precision == "fp16"
    if dtype.itemsize < 4 or dtype == INT32 or fits(scalar.whole_range(x)) or is_half:
        return (scalar.cast(x, "int32"),)
    limbs: list[Term] = []
    rest = scalar.clamp(x, -(2.0**63), 2.0**63 - 2**39)
    for unit in (2.0**60, 2.0**30, 1.0):
        whole = scalar.cast(scalar.mul(rest, 1 / unit), "int32").within(-(2**30), 2**30)
        limbs = [whole, _ZERO, *limbs]
        rest = scalar.sub(rest, scalar.mul(scalar.cast(whole, "float32"), unit))
    return tuple(limbs[:-1])
