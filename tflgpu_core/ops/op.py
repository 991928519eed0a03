"""One op of the file, as its support rules and its lowering see it."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder, Unsupported
from tflgpu_core.graph.expr import Array, Expr, Literal, call
from tflgpu_core.ops import _bfloat16
from tflgpu_core.ops._quantization import dequantize, dequantize_blocks, quantize
from tflgpu_core.ops.variables import Handle, Variables, initial_state, tensor_handle
from tflgpu_core.tflite.blockwise import blocks_of
from tflgpu_core.tflite.checks import check_size
from tflgpu_core.tflite.constants import decoding_bytes, dense_data
from tflgpu_core.tflite.model import ABSENT, DTYPES, PACKED_BITS, Model, Operator, Subgraph, Tensor
from tflgpu_kernels.primitives.formula import BOOL, FLOAT16, FLOAT32, NDArray, Shape

_BYTES_PER_INT = 64  # In a Python list, or in the shape that is made of one.


class Check(NamedTuple):
    """A condition under which LiteRT stops a run with an error."""

    failed: Array  # One boolean.
    cause: str
    source: int  # The op of the entry subgraph.


class Scope:
    """The arrays that stand for a subgraph's tensors. A quantised tensor has a stored and a real form."""

    def __init__(self, model: Model, subgraph: Subgraph, builder: Builder, variables: Variables) -> None:
        self.model = model
        self.subgraph = subgraph
        self.builder = builder
        self.variables = variables
        self.handles: dict[int, Handle] = {}  # For the tensors that name a resource variable.
        self.is_nested = False
        self.reached: Expr = Literal((), BOOL, 1)  # Whether the CPU would run these ops at all.
        self.checks: list[Check] = []
        self.exact: dict[Operator, str] = {}  # The ops that equal a kernel of LiteRT's, with its kernel set.
        self._stored: MutableMapping[int, Array] = {}
        self._real: dict[Tensor, Array] = {}
        # The forms of the file's constants. Nested scopes share them, so a body's weights exist once.
        self._constants: dict[Tensor, Array] = {}
        self._real_constants: dict[Tensor, Array] = {}

    @functools.cached_property
    def writers(self) -> dict[int, Operator]:
        """The op that writes each tensor, where one does."""
        return {index: operator for operator in self.subgraph.operators for index in operator.outputs}

    @functools.cached_property
    def readers(self) -> dict[int, list[Operator]]:
        """The ops that read each tensor, once for every input at which they do."""
        readers: dict[int, list[Operator]] = {}
        for operator in self.subgraph.operators:
            for index in operator.inputs:
                readers.setdefault(index, []).append(operator)
        return readers

    @functools.cached_property
    def _static(self) -> dict[int, Array]:
        return {index: array for index, array in self._stored.items() if self.builder.is_static(array)}

    def static_part(self) -> Scope:
        """A scope that knows only the tensors that follow from constants. For after all ops are lowered."""
        scope = Scope(self.model, self.subgraph, self.builder, self.variables.for_another_graph())
        scope._stored, scope.handles = ChainMap({}, self._static), self.handles
        return scope

    def nested(self, subgraph: Subgraph, condition: Expr | None = None) -> Scope:
        """The scope of a subgraph that is called from this one, where the condition holds."""
        scope = Scope(self.model, subgraph, self.builder, self.variables)
        scope.is_nested, scope.exact = True, self.exact
        scope._constants, scope._real_constants = self._constants, self._real_constants
        scope.reached = self.reached if condition is None else call("and", self.reached, condition)
        return scope

    def forbid(self, failed: Expr, cause: str) -> None:
        """Makes a run raise if any element of `failed` is true. What is known now costs no kernel."""
        builder = self.builder
        flag = builder.reduce("max", failed, range(failed.rank)).reshape()
        if builder.is_static(flag):
            if not builder.static_data(flag):
                return
            if not self.is_nested:
                raise Unsupported(f"it fails on every input: {cause}")
        self.checks.append(Check(flag, cause, builder.source))
        self.reached = builder.compute(call("and", self.reached, call("xor", flag, 1)))

    @contextlib.contextmanager
    def collecting_checks(self) -> Iterator[list[Check]]:
        """Keeps the block's checks out of this scope, as those of one step of a loop must be."""
        before, self.checks = (self.checks, self.reached), []
        try:
            yield self.checks
        finally:
            self.checks, self.reached = before

    def is_state(self, index: int) -> bool:
        """Whether the tensor keeps its value between runs."""
        tensor = self.subgraph.tensors[index]
        return tensor.is_variable and tensor.type in DTYPES and index not in self._stored

    def knows(self, index: int) -> bool:
        """Whether the tensor has an array, and so a shape."""
        tensor = self.subgraph.tensors[index]
        has_values = tensor.type in DTYPES and (tensor.raw is not None or tensor.is_variable)
        return has_values or index in self._stored or index in self.handles

    def is_static(self, index: int) -> bool:
        if index in self._stored:
            return self.builder.is_static(self._stored[index])
        return self.knows(index) and not self.is_state(index)

    def shape(self, index: int) -> Shape:
        """The tensor's shape if it is known, else the one that the file declares."""
        return self._stored[index].shape if index in self._stored else self.subgraph.tensors[index].shape

    def stored(self, index: int) -> Array:
        if self.is_state(index):
            return self.variables.read(self._declared(index))
        if index not in self._stored:
            tensor = self.subgraph.tensors[index]
            if tensor not in self._constants:
                if tensor.sparsity or tensor.type in PACKED_BITS:  # Any other stays in the file.
                    self.builder.pay(memory=decoding_bytes(tensor))
                data = dense_data(tensor)
                is_wide = tensor.type == "BFLOAT16"
                self._constants[tensor] = (
                    _bfloat16.widen(self.builder, data) if is_wide else Array.holding(data)
                )
            self._stored[index] = self._constants[tensor]
        return self._stored[index]

    def real(self, index: int) -> Array:
        tensor, stored = self.subgraph.tensors[index], self.stored(index)
        blocks = blocks_of(self.subgraph, tensor)
        if tensor.quantization is None and blocks is None and tensor.type != "FLOAT16":
            return stored
        known = self._real_constants if stored is self._constants.get(tensor) else self._real
        if tensor not in known or self.is_state(index):
            if blocks:
                real: Expr = dequantize_blocks(self.builder, stored, blocks)
            elif tensor.quantization:
                real = dequantize(self.builder, stored, tensor.quantization)
            else:
                real = stored.cast(FLOAT32)
            known[tensor] = self.builder.compute(real)
        return known[tensor]

    def add_input(self, index: int, shape: Shape) -> Array:
        """Makes a tensor one whose values arrive at run time."""
        self._stored[index] = self.builder.input(shape, DTYPES[self.subgraph.tensors[index].type])
        return self._stored[index]

    def define(self, index: int, result: Expr | Handle, on_grid: bool = False) -> None:
        """Gives a tensor its value. `on_grid` promises that real values need no rounding to be stored."""
        tensor = self.subgraph.tensors[index]
        if isinstance(result, Handle):
            if tensor.type != "RESOURCE":
                raise InvalidModelError(f"it gives a variable's handle, but {tensor} is {tensor.type}")
            self.handles[index] = result
            return
        check_size(tensor, result.shape, self.model.limits)
        if on_grid and result.dtype == FLOAT32:
            result = self._real[tensor] = self.builder.compute(result)
        self._stored[index] = self._as_stored(tensor, result, on_grid)

    def update(self, index: int, result: Expr) -> None:
        """Gives a state tensor its next value. Any other is set anew before it is read again."""
        if self.is_state(index):
            tensor = self.subgraph.tensors[index]
            self.variables.write(
                self._declared(index), self._as_stored(tensor, result).reshape(*tensor.shape)
            )

    def _as_stored(self, tensor: Tensor, result: Expr, on_grid: bool = False) -> Array:
        if result.dtype == FLOAT32:
            if tensor.quantization is not None:
                result = quantize(self.builder, result, tensor.quantization, tensor.type)
            elif tensor.type == "FLOAT16":
                result = result.cast(FLOAT16)
            elif tensor.type == "BFLOAT16" and not on_grid:
                result = _bfloat16.nearest(result)
        if tensor.type not in DTYPES or result.dtype != DTYPES[tensor.type]:
            raise InvalidModelError(f"it computes {result.dtype}, but {tensor} is {tensor.type}")
        return self.builder.compute(result)

    def _declared(self, index: int) -> Handle:
        handle = tensor_handle(self.subgraph, index)
        if not self.variables.is_declared(handle):
            self.variables.declare(handle, initial_state(self.subgraph.tensors[index]))
        return handle


class Op:
    """Inputs are addressed by their position in the op."""

    def __init__(self, operator: Operator, scope: Scope) -> None:
        self.operator = operator
        self.scope = scope
        self.builder = scope.builder

    @property
    def positions(self) -> list[int]:
        """The positions of the inputs that are present."""
        return [position for position, index in enumerate(self.operator.inputs) if index != ABSENT]

    @property
    def tensors(self) -> list[Tensor]:
        """Every input and output."""
        indices = (*self.operator.inputs, *self.operator.outputs)
        return [self.scope.subgraph.tensors[index] for index in indices if index != ABSENT]

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] != ABSENT

    def tensor(self, position: int) -> Tensor:
        if not self.has(position):
            raise InvalidModelError(f"its input {position} is missing")
        return self.scope.subgraph.tensors[self.operator.inputs[position]]

    def output(self, position: int = 0) -> Tensor:
        return self.scope.subgraph.tensors[self.operator.outputs[position]]

    def shape(self, position: int) -> Shape:
        return self.scope.shape(self.tensor(position).index)

    def is_static(self, position: int) -> bool:
        return self.scope.is_static(self.tensor(position).index)

    def input(self, position: int, rank: int | None = None) -> Array:
        """The input's real values: float32, if it is quantised or a narrower float.

        The CPU computes on int32 and int64 as plain integers, whatever scale the file gives them.
        """
        tensor = self.tensor(position)
        plain = tensor.type in ("INT32", "INT64") and self.operator.name not in ("QUANTIZE", "DEQUANTIZE")
        stored = self.stored(position, rank)
        return stored if plain else self.scope.real(tensor.index)

    def inputs(self) -> list[Array]:
        return [self.input(position) for position in range(len(self.operator.inputs))]

    def stored(self, position: int, rank: int | None = None) -> Array:
        """The input as the file's type, even if it is quantised."""
        array = self.scope.stored(self.tensor(position).index)
        if rank is not None and array.rank != rank:
            raise InvalidModelError(
                f"its input {position} must have rank {rank}, not the shape {list(array.shape)}"
            )
        return array

    def update(self, position: int, result: Expr) -> None:
        """Sets what a variable input holds from now on."""
        self.scope.update(self.tensor(position).index, result)

    def forbid(self, failed: Expr, cause: str) -> None:
        """Raises at run time, as LiteRT's kernel does, if any element of `failed` is true."""
        scope = self.scope
        place = f"{self.operator.name} of subgraph {scope.subgraph.index}: " if scope.is_nested else ""
        scope.forbid(failed, place + cause)

    def data(self, position: int) -> NDArray:
        """The values of an input that a `known` rule has vouched for."""
        self.builder.pay(work=self.stored(position).size)
        return self.builder.static_data(self.stored(position))

    def ints(self, position: int, count: int | None = None) -> list[int]:
        values = self.data(position)
        if values.dtype.kind != "i" or count not in (None, values.size):
            wanted = "integers" if count is None else f"{count} integers"
            raise InvalidModelError(
                f"its input {position} must be {wanted}, not {values.dtype}{list(values.shape)}"
            )
        self.builder.pay(memory=_BYTES_PER_INT * values.size)
        return list(values.ravel().tolist())

    def options(self, table: str) -> Any:
        """The op's options, such as `Conv2DOptions`, or the schema's defaults if it has none of that kind."""
        kind = getattr(schema, f"{table}T")
        return self.operator.options if isinstance(self.operator.options, kind) else kind()

    def custom_ints(self, count: int) -> tuple[int, ...]:
        """The first fields of custom options that are a raw struct of int32."""
        raw = self.operator.custom_options
        if len(raw) < 4 * count:
            raise InvalidModelError(f"its custom options have {len(raw)} bytes, not at least {4 * count}")
        return struct.unpack_from(f"<{count}i", raw)


def resolve_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidModelError(f"axis {axis} does not exist at rank {rank}")
    return axis % rank


def resolve_axes(axes: Iterable[int], rank: int) -> list[int]:
    return sorted({resolve_axis(axis, rank) for axis in axes})
