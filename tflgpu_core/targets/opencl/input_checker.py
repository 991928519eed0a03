"""Checks the arrays that a caller gives, and brings them to the types that the model holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from tflgpu_core.errors import UsageError
from tflgpu_core.options import check_choice
from tflgpu_core.tflite.model import DTYPES, Tensor, as_held, as_in_file
from tflgpu_kernels.primitives.formula import NDArray

Inputs = Sequence[npt.ArrayLike] | Mapping[str, npt.ArrayLike]


class InputChecker:
    def __init__(self, tensors: Sequence[Tensor], names: Mapping[str, int]) -> None:
        self._tensors, self._names = tensors, names
        # An array of this shape and type is taken as it is. A bfloat16 must always be rounded.
        self._exact = [
            (each.shape, DTYPES[each.type]) if each.type in DTYPES and each.type != "BFLOAT16" else None
            for each in tensors
        ]

    def accept(self, inputs: Inputs) -> list[NDArray]:
        """Gives contiguous arrays in the file's order, which may be the caller's own."""
        if type(inputs) is not list or len(inputs) != len(self._exact):
            inputs = self._in_order(inputs)
        return [
            given
            if type(given) is np.ndarray and (given.shape, given.dtype) == exact and given.flags.c_contiguous
            else _converted(given, tensor)
            for given, exact, tensor in zip(inputs, self._exact, self._tensors, strict=True)
        ]

    def _in_order(self, inputs: Inputs) -> Sequence[npt.ArrayLike]:
        if isinstance(inputs, Mapping):
            for name in inputs:
                check_choice("input", name, self._names)
            given = {self._names[name]: array for name, array in inputs.items()}
            return [given.get(tensor.index, _MISSING) for tensor in self._tensors]
        if not isinstance(inputs, Sequence):
            raise UsageError(f"inputs are a list of arrays or a dict by name, not {type(inputs).__name__}")
        if len(inputs) != len(self._tensors):
            raise UsageError(f"the model takes {len(self._tensors)} inputs, not {len(inputs)}")
        return inputs


_MISSING: npt.ArrayLike = []


def _converted(given: npt.ArrayLike, tensor: Tensor) -> NDArray:
    if given is _MISSING:
        raise UsageError(f"the input {tensor} is missing")
    array = as_held(np.asarray(given))
    dtype = DTYPES.get(tensor.type, array.dtype)
    if array.shape != tensor.shape:
        raise UsageError(
            f"the input {tensor} must have the shape {list(tensor.shape)}, not {list(array.shape)}"
        )
    if array.dtype != dtype and not _converts(array, dtype):
        raise UsageError(f"the input {tensor} must be {dtype}, not {array.dtype}")
    return as_held(as_in_file(tensor, np.asarray(array, dtype, order="C")))


def _converts(array: NDArray, dtype: np.dtype[np.generic]) -> bool:
    """Floats may be rounded to the input's width, and integers narrowed if every value fits."""
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        return np.array_equal(array.astype(dtype), array)
    return array.dtype.kind == dtype.kind == "f"
