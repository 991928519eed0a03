"""Spells types, literals, loads and stores in OpenCL C, for scalars and vectors."""

from __future__ import annotations

import functools
import math

import numpy as np

from tflgpu_kernels.primitives.formula import FLOAT16, DType

_STORAGE = {
    "float32": "float",
    "float16": "half",
    "bool": "uchar",
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "int64": "long",
    "uint64": "long",  # Such values are only moved, or cast from and to int64.
    "complex64": "long",  # Such values are only moved, or taken apart by their bits.
}


@functools.cache  # NumPy is slow to name a type.
def storage(dtype: DType) -> str:
    return _STORAGE[dtype.name]


def register(dtype: DType) -> str:
    """The scalar type in which a dtype is computed."""
    if dtype.kind == "f":
        return "float"
    return storage(dtype) if dtype.itemsize >= 4 else "int"


def vector(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"{scalar}{lanes}"


def lane(text: str, index: int, lanes: int) -> str:
    return text if lanes == 1 else f"{text}.s{index:x}"


def literal(value: float, dtype: DType) -> str:
    if dtype.kind == "f":
        if math.isnan(value):
            return "NAN"
        if math.isinf(value):
            return "INFINITY" if value > 0 else "-INFINITY"
        return f"{np.float32(value)!s}f"
    suffix = {"long": "L", "uint": "U"}.get(register(dtype), "")
    # The lowest integer has no literal of its own type.
    return f"({int(value) + 1}{suffix} - 1)" if value <= -(2**31) else f"{int(value)}{suffix}"


def convert(text: str, source: str, result: str, lanes: int) -> str:
    if source == result:
        return text
    return f"({result})({text})" if lanes == 1 else f"CONVERT({result}{lanes}, {text})"


def load(pointer: str, address: str, dtype: DType, lanes: int, aligned: bool) -> str:
    """Reads `lanes` neighbours into registers. `aligned` promises that `lanes` divides the address."""
    if dtype == FLOAT16:
        function = "vloada_half" if aligned and lanes > 1 else "vload_half"
        return f"LOAD_HALF({lanes}, {vector(function, lanes)}, {pointer} + ({address}))"
    return convert(
        read(pointer, address, storage(dtype), lanes, aligned), storage(dtype), register(dtype), lanes
    )


def read(pointer: str, address: str, scalar: str, lanes: int, aligned: bool) -> str:
    if lanes == 1:
        return f"{pointer}[{address}]"
    return f"{'LOAD_ALIGNED' if aligned else 'LOAD'}({scalar}, {lanes}, {pointer} + ({address}))"


def store(pointer: str, address: str, value: str, dtype: DType, lanes: int, aligned: bool) -> str:
    if dtype == FLOAT16:
        function = "vstorea_half" if aligned and lanes > 1 else "vstore_half"
        return f"STORE_HALF({lanes}, {vector(function, lanes)}, {pointer} + ({address}), {value})"
    value = convert(value, register(dtype), storage(dtype), lanes)
    if lanes == 1:
        return f"{pointer}[{address}] = {value}"
    macro = "STORE_ALIGNED" if aligned else "STORE"
    return f"{macro}({storage(dtype)}, {lanes}, {pointer} + ({address}), {value})"
