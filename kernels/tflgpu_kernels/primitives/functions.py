"""The scalar functions of a formula, each in NumPy and in OpenCL C.

The C text holds for scalars and vectors alike. `{0}`, `{1}`, ... are the arguments, `{T}` is their
type and `{U}` its unsigned twin. A boolean is an int that is 0 or 1. Operators are preferred to built-in
functions because the embedded PoCL does not inline those: a call in an epilogue makes a matrix product four
times slower.

Each function must be defined for every argument. A formula also runs in lanes that a `select` then drops, and
a compiler that meets undefined behaviour in one of those may discard the live lanes with it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflgpu_kernels.primitives.formula import DType, NDArray


@dataclass(frozen=True)
class Function:
    numpy: Callable[..., Any]
    for_floats: str | None
    for_integers: str | None = None
    compares: bool = False

    def spell(self, arguments: Sequence[str], vector: str) -> str:
        """The C text for arguments of the type `vector`."""
        template = self.for_floats if vector.startswith("float") else self.for_integers
        assert template is not None, f"it is not defined on {vector}"
        return template.format(*arguments, T=vector, U="u" + vector.removeprefix("u"))


def _for_all(numpy: Callable[..., Any], text: str) -> Function:
    return Function(numpy, text, text)


def _wrapping(numpy: Callable[..., Any], operator: str) -> Function:
    """Signed overflow is undefined, and compilers make use of that. The CPU's kernels wrap."""
    return Function(numpy, f"{{0}} {operator} {{1}}", f"as_{{T}}(as_{{U}}({{0}}) {operator} as_{{U}}({{1}}))")


def _comparison(numpy: Callable[..., Any], operator: str) -> Function:
    text = f"{{0}} {operator} {{1}}"
    return Function(numpy, text, text, compares=True)


def _divide(dividend: NDArray, divisor: NDArray) -> Any:
    if dividend.dtype.kind == "f":
        return dividend / divisor
    safe = np.where(divisor == 0, 1, divisor)
    return (dividend - np.fmod(dividend, safe)) // safe


def _remainder(dividend: NDArray, divisor: NDArray) -> Any:
    return np.fmod(dividend, divisor if dividend.dtype.kind == "f" else np.where(divisor == 0, 1, divisor))


def _round_half_away(x: NDArray) -> Any:
    whole = np.trunc(x)
    return whole + np.where(np.abs(x - whole) >= 0.5, np.sign(x), 0)


def _shift_right_rounding(x: NDArray, count: NDArray) -> Any:
    mask = ~(-np.ones_like(x) << count)
    return (x >> count) + ((x & mask) > (mask >> 1) + (x < 0))


def convertible(dtype: DType) -> tuple[float, float]:
    """The lowest and highest float that convert to the integer type in which `dtype` is computed."""
    limits = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
    return float(limits.min), float(np.nextafter(np.float32(limits.max + 1), np.float32(0)))


# On a CPU device integer division traps on x / 0 and on the lowest integer / -1. Both divide by 1 instead.
_BY_MINUS_ONE = "({1} < ({T})0 && {1} == ({T})(-1))"
_SAFE_DIVISOR = "({1} == ({T})0 || " + _BY_MINUS_ONE + " ? ({T})1 : {1})"
_NEGATED = "as_{T}(-as_{U}({0}))"
_QUOTIENT = _BY_MINUS_ONE + " ? " + _NEGATED + " : {0} / " + _SAFE_DIVISOR
_LOW_BITS = "~(~({T})0 << {1})"
_ROUNDS_UP = "({0} & " + _LOW_BITS + ") > (" + _LOW_BITS + " >> 1) + ({0} < ({T})0 ? ({T})1 : ({T})0)"

FUNCTIONS: dict[str, Function] = {
    "add": _wrapping(np.add, "+"),
    "sub": _wrapping(np.subtract, "-"),
    "mul": _wrapping(np.multiply, "*"),
    "div": Function(_divide, "{0} / {1}", _QUOTIENT),  # Integers round toward zero.
    "rem": Function(_remainder, "fmod({0}, {1})", "{0} % " + _SAFE_DIVISOR),  # The sign of the dividend.
    "neg": Function(np.negative, "-{0}", _NEGATED),
    "abs": Function(np.abs, "{0} <= ({T})0 ? ({T})0 - {0} : {0}", "{0} < ({T})0 ? " + _NEGATED + " : {0}"),
    # A NaN in the first argument comes through, so that a clamp does not hide one.
    "max": _for_all(lambda a, b: np.where(a < b, b, a), "{0} < {1} ? {1} : {0}"),
    "min": _for_all(lambda a, b: np.where(a > b, b, a), "{0} > {1} ? {1} : {0}"),
    "select": _for_all(np.where, "{0} ? {1} : {2}"),
    "eq": _comparison(np.equal, "=="),
    "ne": _comparison(np.not_equal, "!="),
    "lt": _comparison(np.less, "<"),
    "le": _comparison(np.less_equal, "<="),
    "and": Function(np.bitwise_and, None, "{0} & {1}"),
    "or": Function(np.bitwise_or, None, "{0} | {1}"),
    "xor": Function(np.bitwise_xor, None, "{0} ^ {1}"),
    # The count is from 0 to the width of the type, less one.
    "shift_left": Function(np.left_shift, None, "{0} << {1}"),
    "shift_right": Function(np.right_shift, None, "{0} >> {1}"),
    # Divides by a power of two, and rounds halves away from zero.
    "shift_right_rounding": Function(
        _shift_right_rounding, None, "({0} >> {1}) + (" + _ROUNDS_UP + " ? ({T})1 : ({T})0)"
    ),
    # The bits of the first argument, as the type of the second. Both have 32 bits, or both 64.
    "reinterpret": _for_all(lambda x, like: x.view(like.dtype), "as_{T}({0})"),
    "floor": Function(np.floor, "floor({0})"),
    "ceil": Function(np.ceil, "ceil({0})"),
    "round_half_even": Function(np.rint, "rint({0})"),
    "round_half_away": Function(_round_half_away, "round({0})"),
    "sqrt": Function(np.sqrt, "sqrt({0})"),
    "exp": Function(np.exp, "EXP({0})"),
    "expm1": Function(np.expm1, "expm1({0})"),
    "log": Function(np.log, "log({0})"),
    "sin": Function(np.sin, "SIN({0})"),
    "cos": Function(np.cos, "COS({0})"),
    "tanh": Function(np.tanh, "TANH({0})"),
    "pow": Function(np.power, "pow({0}, {1})"),
    "atan2": Function(np.arctan2, "ATAN2({0}, {1})"),
}
