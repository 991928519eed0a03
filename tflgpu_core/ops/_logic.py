"""Comparisons, logical and bitwise ops, and selection."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.expr import Array, Expr, call, clamp, select
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import carried, outside
from tflgpu_core.ops.registry import lowers
from tflgpu_kernels.primitives.formula import BOOL

_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "EQUAL": lambda a, b: call("eq", a, b),
    "NOT_EQUAL": lambda a, b: call("ne", a, b),
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
}


def _register(name: str, compare: Callable[[Expr, Expr], Expr]) -> None:
    lowers(name)(lambda op: compare(op.input(0), op.input(1)))


for _name, _compare in _COMPARISONS.items():
    _register(_name, _compare)


def boolean_input(op: Op, position: int) -> Array:
    if op.stored(position).dtype != BOOL:
        raise InvalidModelError(f"its input {position} must be bool, not {op.stored(position).dtype}")
    return op.stored(position)


@lowers("LOGICAL_AND")
def logical_and(op: Op) -> Expr:
    return call("and", boolean_input(op, 0), boolean_input(op, 1))


@lowers("LOGICAL_OR")
def logical_or(op: Op) -> Expr:
    return call("or", boolean_input(op, 0), boolean_input(op, 1))


@lowers("LOGICAL_NOT")
def logical_not(op: Op) -> Expr:
    return call("eq", boolean_input(op, 0), 0)


@lowers("BITWISE_XOR")
def bitwise_xor(op: Op) -> Expr:
    return call("xor", op.stored(0), op.stored(1))


@lowers("STABLEHLO_AND")
def bitwise_and(op: Op) -> Expr:
    return call("and", op.stored(0), op.stored(1))


@lowers("STABLEHLO_SHIFT_LEFT")
def left_shift(op: Op) -> Expr:
    """A count that is negative or beyond the type's width gives 0."""
    x, count = op.stored(0), op.stored(1)
    last = 8 * x.dtype.itemsize - 1
    return select(outside(count, last), 0, call("shift_left", x, clamp(count, 0, last)))


@lowers("RIGHT_SHIFT")
def right_shift(op: Op) -> Expr:
    x = op.stored(0)
    return call("shift_right", x, clamp(op.stored(1), 0, 8 * x.dtype.itemsize - 1))


@lowers("SELECT")
def select_rows(op: Op) -> Expr:
    """The condition has the shape of the values, or is a scalar, or has one entry per row of axis 0."""
    condition, if_true, if_false = boolean_input(op, 0), carried(op, 1), carried(op, 2)
    if condition.size == if_true.size == if_false.size == 1:
        return _select_broadcast(op)
    shape = if_true.shape
    if if_false.shape != shape or condition.shape not in (shape, shape[:1], ()):
        choices = f"{list(shape)} and {list(if_false.shape)}"
        raise InvalidModelError(f"a condition {list(condition.shape)} cannot choose between {choices}")
    return select(
        condition.reshape(*condition.shape, *[1] * (len(shape) - condition.rank)), if_true, if_false
    )


def _select_broadcast(op: Op) -> Expr:
    result = select(boolean_input(op, 0), carried(op, 1), carried(op, 2))
    declared = op.output().shape
    if result.size == math.prod(declared) == 1:
        # Converters mix scalars and one-element tensors here, and the CPU keeps the file's shape.
        return op.builder.compute(result).reshape(*declared)
    return result


lowers("SELECT_V2")(_select_broadcast)
