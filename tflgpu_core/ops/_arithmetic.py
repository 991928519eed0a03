"""Elementwise arithmetic, broadcast from the right on both sides."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.expr import Expr, call, select
from tflgpu_core.ops._quantization import dequantize
from tflgpu_core.ops.activations import activate, named_activation
from tflgpu_core.ops.complex_numbers import join, product, split
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import unrescaled
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import Rule, real_result, rule

_TERMS_PER_KERNEL = 16
_MULTIPLIED_OUT = (2, 3, 4)  # Exponents for which products are as accurate as pow, and far faster.


@rule("the result must not be bool")
def numeric_result(op: Op) -> bool:
    return op.output().type != "BOOL"


def _sign(x: Expr) -> Expr:
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def _squared_difference(a: Expr, b: Expr) -> Expr:
    difference = a - b
    return difference * difference


def _overshoots(remainder: Expr, divisor: Expr) -> Expr:
    """Whether a quotient that was rounded toward zero lies above the true one."""
    return call("and", call("ne", remainder, 0), call("ne", remainder < 0, divisor < 0))


def _floor_mod(a: Expr, b: Expr) -> Expr:
    remainder = call("rem", a, b)
    return select(_overshoots(remainder, b), remainder + b, remainder)


def _floor_div(a: Expr, b: Expr) -> Expr:
    remainder, quotient = call("rem", a, b), a / b
    if a.dtype.kind == "f":
        # The remainder is exact, whereas a / b may round across a whole number. It is NaN if a is infinite.
        whole = call("round_half_even", (a - remainder) / b)
        return select(
            call("eq", remainder, remainder), whole - _overshoots(remainder, b).cast(a.dtype), quotient
        )
    return quotient - _overshoots(remainder, b).cast(a.dtype)


def _register(name: str, arity: int, function: Callable[..., Expr], *rules: Rule) -> None:
    lowers(name, *rules)(lambda op: activate(op, function(*map(op.input, range(arity)))))


def _of(function: str) -> Callable[..., Expr]:
    return functools.partial(call, function)


def _exact(op: Op, position: int) -> Expr:
    """An input's real values, straight from the stored ones. As halves, the smallest could become zero."""
    real, grid = op.input(position), op.tensor(position).quantization
    if grid is None or real.dtype.kind != "f":
        return real
    return dequantize(op.builder, op.stored(position), grid)


def _divide(function: Callable[[Expr, Expr], Expr], op: Op) -> Expr:
    """LiteRT raises on a zero divisor, except in a float DIV or FLOOR_MOD."""
    result = function(op.input(0), op.input(1))
    if op.stored(1).dtype.kind != "f" or function is _floor_div:
        op.forbid(call("eq", _exact(op, 1), 0), "it divides by zero")
    return activate(op, result)


lowers("DIV", numeric_result, named_activation)(functools.partial(_divide, _of("div")))
lowers("FLOOR_DIV", numeric_result)(functools.partial(_divide, _floor_div))
lowers("FLOOR_MOD", numeric_result)(functools.partial(_divide, _floor_mod))
for _name in ("ADD", "SUB"):
    _register(_name, 2, _of(_name.lower()), numeric_result, named_activation)
for _name in ("CEIL", "COS", "EXP", "FLOOR", "SIN"):
    _register(_name, 1, _of(_name.lower()), real_result)
_register("ABS", 1, _of("abs"), numeric_result)
_register("ATAN2", 2, _of("atan2"), real_result)
_register("NEG", 1, operator.neg, numeric_result)
_register("ROUND", 1, _of("round_half_even"), real_result)
_register("SIGN", 1, _sign, numeric_result)
_register("SQUARE", 1, lambda x: x * x, numeric_result)
_register("SQUARED_DIFFERENCE", 2, _squared_difference, numeric_result)
_register("STABLEHLO_ADD", 2, operator.add, numeric_result)
_register("STABLEHLO_MULTIPLY", 2, operator.mul, numeric_result)


@lowers("MUL", numeric_result, named_activation)
def multiply(op: Op) -> Expr:
    if op.output().type == "COMPLEX64":
        return activate(op, join(op.builder, product(split(op, 0), split(op, 1))))
    return activate(op, op.input(0) * op.input(1))


def _extreme(function: str, op: Op) -> Expr:
    """As on the CPU, a NaN comes through from the second operand."""
    return call(function, unrescaled(op, 1), unrescaled(op, 0))


for _prefix in ("", "STABLEHLO_"):
    lowers(f"{_prefix}MAXIMUM")(functools.partial(_extreme, "max"))
    lowers(f"{_prefix}MINIMUM")(functools.partial(_extreme, "min"))


def _within_domain(op: Op) -> Expr:
    """A quantised result cannot hold a NaN, so a negative operand counts as zero."""
    return op.input(0) if op.output().quantization is None else call("max", op.input(0), 0)


@lowers("LOG", real_result)
def log(op: Op) -> Expr:
    return call("log", _within_domain(op))


def _root(op: Op) -> Expr:
    root, grid, dtype = call("sqrt", _within_domain(op)), op.tensor(0).quantization, op.stored(0).dtype
    if grid is not None and dtype.kind != "f" and grid.zero_point.max() > np.iinfo(dtype).min:
        op.forbid(_exact(op, 0) < 0, "it takes the root of a negative quantised value")
    return root


@lowers("SQRT", real_result)
def sqrt(op: Op) -> Expr:
    return _root(op)


@lowers("RSQRT", real_result)
def rsqrt(op: Op) -> Expr:
    return 1 / _root(op)


@lowers("POW", numeric_result)
def power(op: Op) -> Expr:
    base, exponent = op.input(0), op.input(1)
    general = call("pow", base, exponent) if base.dtype.kind == "f" else _integer_power(base, exponent)
    if base.dtype.kind == "i":
        op.forbid(exponent < 0, "it raises an integer to a negative power")
    if op.is_static(1) and exponent.size == 1 and general.shape == base.shape:
        times = op.builder.static_data(exponent).item()
        if times in _MULTIPLIED_OUT:
            return functools.reduce(operator.mul, [base] * int(times))
    return general


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By repeated squaring. Past the type's width only 0 and ±1 do not overflow, and parity decides those."""
    width = 8 * base.dtype.itemsize
    exponent = call("min", exponent, call("and", exponent, 1) + (width - 2))
    result = select(call("and", exponent, 1), base, 1)
    for bit in range(1, (width - 1).bit_length()):
        base = base * base
        result = select(call("and", exponent, 1 << bit), result * base, result)
    return result


@lowers("ADD_N", numeric_result)
def add_n(op: Op) -> Expr:
    total: Expr = op.input(0)
    for count, term in enumerate(op.inputs()[1:], start=1):
        if term.shape != total.shape:
            raise InvalidModelError(f"its inputs differ in shape: {list(total.shape)} and {list(term.shape)}")
        total = (total if count % _TERMS_PER_KERNEL else op.builder.compute(total)) + term
    return total
