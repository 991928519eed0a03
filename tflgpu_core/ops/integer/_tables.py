"""Functions of one 8-bit value as tables, worked out on the host."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, lookup
from tflgpu_core.ops.integer._grid import Grid
from tflgpu_kernels.primitives.formula import FLOAT32, TABLE_SIZE, NDArray


def every_value(grid: Grid) -> NDArray:
    """In the order of a table's entries."""
    return np.arange(TABLE_SIZE, dtype=np.uint8).view(grid.dtype)


def every_real(grid: Grid) -> NDArray:
    return np.asarray((every_value(grid).astype(FLOAT32) - np.float32(grid.zero_point)) * grid.scale)


def rounded_by_xnnpack(real: NDArray, output: Grid) -> NDArray:
    return np.asarray(np.rint(real * (np.float32(1) / output.scale) + np.float32(output.zero_point)))


def looked_up(builder: Builder, x: Expr, entries: NDArray, output: Grid) -> Expr:
    """Entries beyond the output's range saturate."""
    return lookup(builder.constant(entries.clip(*output.limits).astype(output.dtype)), x)


def tabulated(builder: Builder, x: Expr, grid: Grid, formula: Callable[[Array], Expr]) -> Expr:
    """For a formula that costs more than a lookup."""
    entries = builder.static_data(builder.compute(formula(builder.constant(every_value(grid)))))
    return lookup(builder.constant(entries), x)


def in_libm(name: str, x: NDArray) -> NDArray:
    """A float function of the C library, which LiteRT calls too. NumPy's own differ in the last bit."""
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, ctypes.CDLL(None)))
    return np.array([function(value) for value in x.tolist()], FLOAT32)
