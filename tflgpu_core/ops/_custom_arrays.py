"""The arrays and functions that a user's custom op is written with: a part of NumPy's interface, over the IR.

Every name here without a leading underscore is documented in docs/reference/api.md, and so is public.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Term, call, select
from tflgpu_core.ops.op import resolve_axes, resolve_axis
from tflgpu_kernels.primitives.formula import FLOAT32, DType, Shape
from tflgpu_kernels.primitives.kinds import Combiner

_DTYPES = ("float32", "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
_Axes = int | Sequence[int] | None


def _operator(function: str, swapped: bool = False) -> Callable[..., Any]:
    def apply(x: OpaqueArray, *others: Any) -> OpaqueArray:
        return x._xp._call(function, *((*others, x) if swapped else (x, *others)))

    return apply


def _function(function: str) -> Callable[..., OpaqueArray]:
    return lambda xp, *operands: xp._call(function, *operands)


def _reduction(combiner: Combiner) -> Callable[..., OpaqueArray]:
    def reduce(xp: ArrayFunctions, x: Any, axis: _Axes = None, *, keepdims: bool = False) -> OpaqueArray:
        array = xp._unwrap(x)
        axes = resolve_axes(range(array.rank) if axis is None else np.ravel(axis).tolist(), array.rank)
        result = xp._builder.reduce(combiner, array, axes)
        return xp._wrap(result.reshape(*(n for i, n in enumerate(result.shape) if keepdims or i not in axes)))

    return reduce


class OpaqueArray:
    """Stands for values that exist only when the model runs."""

    __array_ufunc__ = None  # A NumPy array on the left then defers to the operators here.

    def __init__(self, array: Array, xp: ArrayFunctions) -> None:
        self._array = array
        self._xp = xp

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    def astype(self, dtype: npt.DTypeLike) -> OpaqueArray:
        return self._xp._wrap(self._array.cast(_device_dtype(dtype)))

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __and__, __or__ = _operator("and"), _operator("or")
    __neg__, __abs__ = _operator("neg"), _operator("abs")

    def __matmul__(self, other: Any) -> OpaqueArray:
        left, right = self._array, self._xp._unwrap(other)
        if not left.dtype == right.dtype == FLOAT32:
            raise TypeError(f"@ needs float32 operands, not {left.dtype} and {right.dtype}")
        return self._xp._wrap(self._xp._builder.matmul(left, right))

    def __getitem__(self, key: Any) -> OpaqueArray:
        keys = list(key) if isinstance(key, tuple) else [key]
        gap = next((position for position, item in enumerate(keys) if item is ...), len(keys))
        del keys[gap : gap + 1]
        if len(keys) > len(self.shape):
            raise IndexError(f"{len(keys)} indices are too many for the shape {self.shape}")
        keys[gap:gap] = [slice(None)] * (len(self.shape) - len(keys))
        picks = [range(extent)[item] for extent, item in zip(self.shape, keys, strict=True)]
        ranges = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
        shape = [len(pick) for pick in picks if isinstance(pick, range)]
        return self._xp._wrap(self._xp._builder.slice(self._array, ranges).reshape(*shape))

    def __bool__(self) -> bool:
        raise TypeError("an array has no values while the model is compiled; use xp.where to choose")


class ArrayFunctions:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    exp, log, sqrt, tanh = _function("exp"), _function("log"), _function("sqrt"), _function("tanh")
    sin, cos, floor = _function("sin"), _function("cos"), _function("floor")
    maximum, minimum = _function("max"), _function("min")
    sum, max, min = _reduction("add"), _reduction("max"), _reduction("min")

    def where(self, condition: Any, if_true: Any, if_false: Any) -> OpaqueArray:
        return self._wrap(select(self._unwrap(condition), *self._terms(if_true, if_false)))

    def reshape(self, x: Any, shape: Sequence[int]) -> OpaqueArray:
        array = self._unwrap(x)
        return self._wrap(array.reshape(*np.broadcast_to(0, array.shape).reshape(shape).shape))

    def transpose(self, x: Any, axes: Sequence[int]) -> OpaqueArray:
        array = self._unwrap(x)
        return self._wrap(self._builder.transpose(array, [resolve_axis(axis, array.rank) for axis in axes]))

    def concatenate(self, arrays: Sequence[Any], axis: int = 0) -> OpaqueArray:
        parts = list(map(self._unwrap, arrays))
        return self._wrap(self._builder.concat(parts, resolve_axis(axis, parts[0].rank)))

    def take(self, x: Any, indices: Any, axis: int) -> OpaqueArray:
        array = self._unwrap(x)
        return self._wrap(self._builder.gather(array, self._unwrap(indices), resolve_axis(axis, array.rank)))

    def _call(self, function: str, *operands: Any) -> OpaqueArray:
        terms = self._terms(*operands)
        dtypes = {term.dtype for term in terms if isinstance(term, Expr)}
        if function == "div" and dtypes != {FLOAT32}:
            raise TypeError("/ needs float32 operands; use astype")
        if function in ("add", "sub", "mul", "neg") and np.dtype(bool) in dtypes:
            raise TypeError("arithmetic needs numbers, not bool; use astype")
        return self._wrap(call(function, *terms))

    def _terms(self, *operands: Any) -> list[Term]:
        """Numbers and NumPy arrays take the type of the operands that are opaque."""
        dtypes = {operand.dtype for operand in operands if isinstance(operand, OpaqueArray)}
        if len(dtypes) > 1:
            raise TypeError(
                f"operands have different types, {' and '.join(sorted(map(str, dtypes)))}; use astype"
            )
        if not dtypes:
            return list(
                map(
                    self._unwrap,
                    np.broadcast_arrays(*(np.asarray(x, np.result_type(*operands)) for x in operands)),
                )
            )
        (dtype,) = dtypes
        return [
            operand._array if isinstance(operand, OpaqueArray) else self._constant(operand, dtype)
            for operand in operands
        ]

    def _constant(self, values: npt.ArrayLike, dtype: DType) -> Array:
        given = np.asarray(values)
        if given.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
            raise TypeError(f"cannot use {values!r} as {dtype}")
        return self._builder.constant(values, dtype)

    def _wrap(self, expr: Expr) -> OpaqueArray:
        return OpaqueArray(self._builder.compute(expr), self)

    def _unwrap(self, x: Any) -> Array:
        if isinstance(x, OpaqueArray):
            return x._array
        dtype = np.asarray(x).dtype
        return self._constant(x, FLOAT32 if dtype.kind not in "biu" else _device_dtype(dtype))


def _device_dtype(given: npt.DTypeLike) -> DType:
    dtype = np.dtype(given)
    if dtype.name not in _DTYPES:
        raise TypeError(f"the device has no {dtype}; it has {', '.join(_DTYPES)}")
    return dtype
