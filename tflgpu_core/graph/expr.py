"""Elementwise arithmetic on arrays, written with Python's operators and broadcast from the right.

An expression computes nothing; `Builder.compute` turns a whole one into a single node.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.ir import Value
from tflgpu_kernels.primitives.formula import BOOL, INT32, TABLE_SIZE, DType, NDArray, Shape
from tflgpu_kernels.primitives.functions import FUNCTIONS


class Expr:
    shape: Shape
    dtype: DType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: Term) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: Term) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Term) -> Expr:
        return call("mul", self, other)

    def __truediv__(self, other: Term) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __lt__(self, other: Term) -> Expr:
        return call("lt", self, other)

    def __le__(self, other: Term) -> Expr:
        return call("le", self, other)

    def __gt__(self, other: Term) -> Expr:
        return call("lt", other, self)

    def __ge__(self, other: Term) -> Expr:
        return call("le", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def cast(self, dtype: DType) -> Expr:
        """As integers, floats are truncated and saturate at 32 or 64 bits; NaN is lowest. Integers wrap."""
        return self if dtype == self.dtype else Call(self.shape, dtype, "cast", (self,))


Term = Expr | float


@dataclass(eq=False)
class Array(Expr):
    """A value, seen under a shape."""

    shape: Shape
    dtype: DType
    value: Value

    @classmethod
    def of(cls, value: Value) -> Array:
        return cls(value.shape, value.dtype, value)

    @classmethod
    def holding(cls, data: NDArray) -> Array:
        return cls.of(Value(data.shape, data.dtype, data))

    def reshape(self, *shape: int) -> Array:
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise InvalidModelError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        return Array(shape, self.dtype, self.value)


@dataclass(eq=False)
class Call(Expr):
    shape: Shape
    dtype: DType
    function: str
    args: tuple[Expr, ...]


@dataclass(eq=False)
class Lookup(Expr):
    shape: Shape
    dtype: DType
    table: Array
    index: Expr


@dataclass(eq=False)
class Element(Expr):
    """One number of a constant vector."""

    shape: Shape
    dtype: DType
    vector: Array
    position: int


@dataclass(eq=False)
class Literal(Expr):
    """A number in the kernel's text. Make one that differs between layers a constant, so they share code."""

    shape: Shape
    dtype: DType
    number: float


@dataclass(eq=False)
class Iota(Expr):
    """Counts 0, 1, 2, ... through its shape."""

    shape: Shape
    dtype: DType = INT32


def broadcast_shapes(left: Shape, right: Shape) -> Shape:
    if left == right or not right:
        return left
    pairs = list(itertools.zip_longest(reversed(left), reversed(right), fillvalue=1))
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise InvalidModelError(f"shapes {list(left)} and {list(right)} do not broadcast")
    return tuple(second if first == 1 else first for first, second in reversed(pairs))


def _unify(terms: tuple[Term, ...]) -> tuple[Expr, ...]:
    """Gives plain numbers the type of the other terms, which must agree."""
    dtypes = {term.dtype for term in terms if isinstance(term, Expr)}
    if len(dtypes) != 1:
        raise InvalidModelError(f"operands have different types: {', '.join(sorted(map(str, dtypes)))}")
    (dtype,) = dtypes
    return tuple(term if isinstance(term, Expr) else Literal((), dtype, term) for term in terms)


def _common_shape(args: tuple[Expr, ...]) -> Shape:
    return functools.reduce(broadcast_shapes, (arg.shape for arg in args))


def call(function: str, *terms: Term) -> Expr:
    """Applies one of `FUNCTIONS`."""
    args = _unify(terms)
    dtype, definition = args[0].dtype, FUNCTIONS[function]
    if {"f": definition.for_floats, "c": None}.get(dtype.kind, definition.for_integers) is None:
        raise InvalidModelError(f"{function} is not defined on {dtype}")
    return Call(_common_shape(args), BOOL if definition.compares else dtype, function, args)


def select(condition: Expr, if_true: Term, if_false: Term) -> Expr:
    args = (condition.cast(BOOL), *_unify((if_true, if_false)))
    return Call(_common_shape(args), args[1].dtype, "select", args)


def reinterpret(x: Expr, dtype: DType) -> Expr:
    """The bits of a 32-bit type as another, or those of complex64 as int64 and the reverse."""
    return Call(x.shape, dtype, "reinterpret", (x, Literal((), dtype, 0)))


def lookup(table: Array, index: Expr) -> Expr:
    """The entry of a constant table of 256 at the low byte of an integer, so that −1 gives the last."""
    assert table.size == TABLE_SIZE and table.value.data is not None and index.dtype.kind in "iu"
    return Lookup(index.shape, table.dtype, table, index)


def clamp(x: Expr, lowest: Term, highest: Term) -> Expr:
    return call("min", call("max", x, lowest), highest)
