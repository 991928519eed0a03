"""A checked, read-only description of a .tflite file."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tflgpu_core.errors import InvalidModelError, UsageError
from tflgpu_core.limits import Budget, Limits
from tflgpu_kernels.primitives.formula import DType, NDArray, Shape

Content = bytes | mmap.mmap
ABSENT = -1  # The tensor index of an optional input that is left out.

# The types that NumPy holds as they are. Sub-byte integers are widened to a byte when they are read, and
# bfloat16 to float32.
_NATIVE_TYPES = (
    *("BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    *("FLOAT16", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128"),
)
DTYPES: dict[str, DType] = {name: np.dtype(name.lower()) for name in _NATIVE_TYPES}
DTYPES |= {"INT4": DTYPES["INT8"], "INT2": DTYPES["INT8"], "UINT4": DTYPES["UINT8"]}
DTYPES["BFLOAT16"] = DTYPES["FLOAT32"]
_BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
NARROW_FLOATS = {"FLOAT16": DTYPES["FLOAT16"], "BFLOAT16": _BFLOAT16}
PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}
_SHOWN = 100  # Characters of a name, in a message.


def file_dtype(type_name: str) -> DType:
    """That in which a file holds such values, and LiteRT takes and gives them."""
    return NARROW_FLOATS.get(type_name) or DTYPES[type_name]


def shortened(name: str) -> str:
    """Converters put a tensor's whole path into its name, and the end tells it from the others."""
    return name if len(name) <= _SHOWN else f"{name[:20]}…{name[21 - _SHOWN :]}"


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
    details: Any  # The schema's table for blockwise, multi-axis or custom quantisation, or None.
    sparsity: Any  # The schema's SparsityParametersT, or None.
    is_variable: bool
    external_file: str | None = None  # The name of the file that holds a constant's bytes, if another does.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_usable_scales(self) -> bool:
        """LiteRT also loads scales that are not finite, and several on a tensor that declares no axis."""
        grid = self.quantization
        return grid is None or bool(np.isfinite(grid.scale).all() and (self.shape or grid.scale.size == 1))

    def bytes_as(self, shape: Shape) -> int:
        """What it takes when dense. An empty axis counts as 1, since the others still need addresses."""
        return math.prod(filter(None, shape)) * (DTYPES[self.type].itemsize if self.type in DTYPES else 1)

    def __str__(self) -> str:
        return f"tensor {self.index} ({shortened(self.name)!r})" if self.name else f"tensor {self.index}"


def as_in_file(tensor: Tensor, array: NDArray) -> NDArray:
    return array.astype(_BFLOAT16) if tensor.type == "BFLOAT16" else array


def as_held(array: NDArray) -> NDArray:
    return array.astype(np.float32) if array.dtype == _BFLOAT16 else array


@dataclass(eq=False, slots=True)
class Operator:
    index: int
    name: str  # A builtin's name in the schema, or a custom op's own.
    is_custom: bool
    version: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Any  # The schema's options object, or None.
    custom_options: bytes | memoryview
    intermediates: tuple[int, ...] = ()  # Tensors that only carry the scales of inner results.
    scales: tuple[int, ...] = ()  # Tensors that hold scales or zero points for its operands.

    @property
    def reads(self) -> tuple[int, ...]:
        return self.inputs + self.scales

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
    outputs: dict[str, int]


@dataclass(frozen=True, eq=False)
class Model:
    content: Content
    subgraphs: tuple[Subgraph, ...]
    signatures: dict[str, Signature]
    limits: Limits
    path: Path | None

    def new_budget(self) -> Budget:
        return Budget(self.limits, len(self.content))

    def entry(self, signature: str | None) -> Subgraph:
        if signature is None:
            return self.subgraphs[0]
        if signature not in self.signatures:
            known = ", ".join(map(repr, self.signatures)) or "none"
            raise UsageError(f"the model has no signature {signature!r}; it has {known}")
        found = self.signatures[signature]
        if fault := self._fault_of(found):
            raise InvalidModelError(f"signature {signature!r} {fault}")
        return self.subgraphs[found.subgraph]

    def _fault_of(self, signature: Signature) -> str | None:
        """A signature that an edit has left stale does no harm until it is called."""
        if signature.subgraph >= len(self.subgraphs):
            return f"refers to subgraph {signature.subgraph}, but there are only {len(self.subgraphs)}"
        strangers = set(signature.inputs.values()).difference(self.subgraphs[signature.subgraph].inputs)
        return f"takes tensor {min(strangers)}, which is not an input" if strangers else None

    def input_names(self, subgraph: Subgraph) -> dict[str, int]:
        """Every name that an input goes by, in the file or in a signature, with its tensor index."""
        names = {subgraph.tensors[index].name: index for index in subgraph.inputs}
        inputs = set(subgraph.inputs)
        for signature in self.signatures.values():
            if signature.subgraph == subgraph.index:
                names |= {name: index for name, index in signature.inputs.items() if index in inputs}
        return names

    def output_names(self, subgraph: Subgraph) -> list[list[str]]:
        """The names of each output, in the file and in signatures."""
        names = {index: [subgraph.tensors[index].name] for index in subgraph.outputs}
        for signature in self.signatures.values():
            for name, index in signature.outputs.items() if signature.subgraph == subgraph.index else ():
                names.get(index, []).append(name)
        return [names[index] for index in subgraph.outputs]
