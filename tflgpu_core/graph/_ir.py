"""The IR: a list of primitives in execution order, over values that are each assigned once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tflgpu_kernels._formula import DType, NDArray, Shape
from tflgpu_kernels._primitives import Fused, Primitive


@dataclass(eq=False, slots=True)
class Value:
    """A row-major buffer. Readers may see it under any shape of the same size. `data` makes it a constant."""

    shape: Shape
    dtype: DType
    data: NDArray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    primitive: Primitive
    inputs: tuple[Value, ...]
    output: Value
    sources: frozenset[int]  # The indices of the file's ops whose work this node does.

    @property
    def kind(self) -> str:
        return type(
            self.primitive.head if isinstance(self.primitive, Fused) else self.primitive
        ).__name__.lower()


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
