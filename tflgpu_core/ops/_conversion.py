"""Ops that change how values are stored."""

from __future__ import annotations

from tflgpu_core.graph._expr import Expr
from tflgpu_core.ops._op import Op
from tflgpu_core.ops._registry import lowers
from tflgpu_core.ops._rules import known, real_result
from tflgpu_kernels._formula import FLOAT32


@lowers("QUANTIZE", real_result)
@lowers("DEQUANTIZE", real_result)
def requantize(op: Op) -> Expr:
    """Every op reads real values and has its results rounded, which is all that these two do."""
    return op.input(0).cast(FLOAT32)


@lowers("DENSIFY", known(0, "sparse tensor"))
def densify(op: Op) -> Expr:
    """Sparse constants are made dense as they are read."""
    return op.stored(0)
