"""A checked, read-only description of a .tflite file."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflgpu_core._errors import UsageError
from tflgpu_kernels._formula import DType, NDArray, Shape

Content = bytes | mmap.mmap
ABSENT = -1  # The tensor index of an optional input that is left out.

# The types that NumPy holds as they are. Sub-byte integers are widened to a byte when they are read.
_NATIVE_TYPES = (
    *("BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    *("FLOAT16", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128"),
)
DTYPES: dict[str, DType] = {name: np.dtype(name.lower()) for name in _NATIVE_TYPES}
DTYPES |= {"INT4": DTYPES["INT8"], "INT2": DTYPES["INT8"], "UINT4": DTYPES["UINT8"]}
PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}


@dataclass(frozen=True, eq=False)
class Quantization:
    """`real = scale * (stored - zero_point)`, with one pair per tensor or per index of `axis`."""

    scale: NDArray
    zero_point: NDArray
    axis: int

    def matches(self, other: Quantization | None) -> bool:
        return (
            other is not None
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )


@dataclass(eq=False, slots=True)
class Tensor:
    index: int
    name: str
    type: str  # The schema's name for it, such as FLOAT32.
    shape: Shape
    dynamic_axes: tuple[int, ...]
    raw: NDArray | None  # A constant's bytes, as a view of the file.
    quantization: Quantization | None
    has_block_quantization: bool
    sparsity: Any  # The schema's SparsityParametersT, or None.
    is_variable: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"tensor {self.index} ({self.name!r})" if self.name else f"tensor {self.index}"


@dataclass(eq=False, slots=True)
class Operator:
    index: int
    name: str  # A builtin's name in the schema, or a custom op's own.
    is_custom: bool
    version: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Any  # The schema's options object, or None.
    custom_options: bytes
    intermediates: tuple[int, ...] = ()  # Tensors that only carry the scales of inner results.

    def __str__(self) -> str:
        return f"op {self.index} ({self.name})"


@dataclass(frozen=True, eq=False)
class Subgraph:
    index: int
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    subgraph: int
    inputs: dict[str, int]  # Tensor indices, by the names that the signature gives them.


@dataclass(frozen=True, eq=False)
class Model:
    content: Content
    subgraphs: tuple[Subgraph, ...]
    signatures: dict[str, Signature]

    def entry(self, signature: str | None) -> Subgraph:
        if signature is None:
            return self.subgraphs[0]
        if signature not in self.signatures:
            known = ", ".join(map(repr, self.signatures)) or "none"
            raise UsageError(f"the model has no signature {signature!r}; it has {known}")
        return self.subgraphs[self.signatures[signature].subgraph]

    def input_names(self, subgraph: Subgraph) -> dict[str, int]:
        """Every name that an input goes by, in the file or in a signature, with its tensor index."""
        names = {subgraph.tensors[index].name: index for index in subgraph.inputs}
        for signature in self.signatures.values():
            if signature.subgraph == subgraph.index:
                names |= signature.inputs
        return names
