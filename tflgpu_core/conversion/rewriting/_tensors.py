"""Between a file's tensors, of any type and rank, and the terms that the emitter computes with."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

import numpy as np

from tflgpu_core.conversion.emitter import integers
from tflgpu_core.conversion.emitter.elementwise import add, binary, cast, clamp, mul, sub, unary
from tflgpu_core.conversion.emitter.integers import Number, number
from tflgpu_core.conversion.emitter.movement import expand
from tflgpu_core.conversion.emitter.terms import Kind, Term, Writer, constant, grid_of, plain, rank_4
from tflgpu_core.graph.builder import Unsupported
from tflgpu_core.ops.classic.view import is_constant
from tflgpu_core.ops.op import Scope
from tflgpu_core.tflite.editor import TensorRef
from tflgpu_core.tflite.model import DTYPES
from tflgpu_kernels.primitives.formula import Shape

_OWN_KINDS: dict[str, Kind] = {"float32": "float32", "int32": "int32", "bool": "bool"}
NOT_AN_INDEX = "it reads an int64 that comes from outside the GPU, and an int32 may not hold that"


def within_rank_4(shape: Shape) -> Shape:
    return shape if len(shape) <= 4 else (1, int(np.prod(shape[:-2])), *shape[-2:])


class Tensors:
    """A result that only rewritten ops read never gets its own type and shape back."""

    def __init__(self, scope: Scope, writer: Writer, needed: Container[int]) -> None:
        self._scope, self._writer, self._graph, self._needed = scope, writer, writer.graph, needed
        self._first_new = len(self._graph.table.tensors)
        self._known: dict[tuple[int, bool], Number] = {}  # By index, and whether these are the real values.
        self.aliases: dict[int, int] = {}  # New tensors, and those of the file that they turn out to be.
        self.witnesses: dict[int, int] = {}

    def is_constant(self, index: int) -> bool:
        tensors = self._scope.subgraph.tensors
        return index < len(tensors) and is_constant(self._scope, tensors[index]) and self._scope.knows(index)

    def get(self, index: int, real: bool, as_index: bool = False) -> Number:
        """Its real or its stored values. An int64 from outside is read only `as_index`."""
        ref = self._graph[index]
        real = real and bool(ref.quant) and ref.dtype != "float32"
        if (index, real) in self._known:
            return self._known[index, real]
        if self.is_constant(index):
            array = self._scope.real(index) if real else self._scope.stored(index)
            return number(self._scope.builder.static_data(array))
        if index < len(self._scope.subgraph.tensors) and not self._scope.knows(index):
            raise Unsupported("the shape of an input is known only at run time")
        if ref.dtype == "int64" and not as_index:
            raise Unsupported(NOT_AN_INDEX)
        if ref.dtype == "complex64":
            raise Unsupported("it reads a complex tensor that comes from outside the GPU")
        return (self._read(ref, real),)

    def _read(self, ref: TensorRef, real: bool) -> Term:
        writer, shape = self._writer, ref.shape or ()
        if 0 in shape:
            return constant(np.zeros(shape, "float32" if real else ref.dtype))
        source, layout = self._before_reshape(ref), within_rank_4(shape)
        if len(shape) > 4:
            source = writer.op("RESHAPE", source, layout, shape=layout)
        if _is_held_as_reals(ref):
            return _view(writer.term(source, shape, "float32"), real)
        if ref.dtype in _OWN_KINDS:
            x = writer.term(replace(source, quant=None), shape, _OWN_KINDS[ref.dtype])
        elif ref.dtype in ("int8", "uint8", "int16", "uint16", "int64", "float16") and not grid_of(ref):
            kind: Kind = "float32" if real or ref.dtype == "float16" else "int32"
            limits = None if ref.dtype in ("int64", "float16") else np.iinfo(ref.dtype)
            wide = writer.op("CAST", source, shape=source.shape, dtype=kind)
            x = writer.term(wide, shape, kind, (limits.min, limits.max) if limits else None)
        else:
            raise Unsupported(f"the accelerator has no way to read this kind of {ref.dtype} tensor")
        return _dequantized(x, ref) if real else x

    def _before_reshape(self, ref: TensorRef) -> TensorRef:
        writer = self._scope.writers.get(ref.index)
        if not writer or writer.name != "RESHAPE" or self.is_constant(writer.inputs[0]):
            return ref
        source = self._graph[writer.inputs[0]]
        is_at_hand = self._graph.producer(ref.index) is self._graph.originals[writer.index]
        is_alike = (source.dtype, grid_of(source)) == (ref.dtype, grid_of(ref)) and self._scope.knows(
            source.index
        )
        return (
            source
            if is_at_hand and is_alike and max(len(source.shape or ()), len(ref.shape or ())) <= 4
            else ref
        )

    def define(
        self, index: int, value: Number, real: bool, on_grid: bool = False, needed: bool = False
    ) -> None:
        """Gives a tensor its real or its stored values. With `on_grid`, real ones need no rounding."""
        ref = self._graph[index]
        shape = ref.shape or ()
        value = tuple(
            limb.reshape(*shape) if limb.size == np.prod(shape) else expand(limb, shape) for limb in value
        )
        whole: Number = ()  # The stored values as floats, which need no int32 on their way out.
        if not ref.quant or ref.dtype == "float32":
            stored = shown = value
        elif _is_held_as_reals(ref) and value[0].held:
            held = self._quantized(value[0], ref, real)
            stored, shown = (_view(held, False),), (_view(held, True),)
        elif real:
            steps = _steps(value[0], ref, on_grid)
            whole = (expand(add(steps, _parameter(ref, 1)), shape),)
            stored = (expand(add(cast(steps, "int32"), _parameter(ref, 1, "int32")), shape),)
            shown = value if on_grid else (expand(mul(steps, _parameter(ref, 0)), shape),)
        else:
            stored, shown = value, (_dequantized(integers.to_float(value), ref),)
        self._known[index, False], self._known[index, True] = stored, shown
        witness = (shown if real else stored)[0]
        if witness.held and len(stored) == 1:
            self.witnesses[index] = witness.ref.index
        if needed or index in self._needed:
            self._store(ref, whole or stored)

    def _quantized(self, x: Term, ref: TensorRef, real: bool) -> Term:
        if x.grid == grid_of(ref):
            return x
        x = plain(x) if real else _dequantized(x, ref)
        if not all(map(math.isfinite, x.range)):  # Far out of range the CPU's QUANTIZE does not saturate.
            limit = 256 * _parameter(ref, 0).range[1]
            x = clamp(x, -limit, limit)
        layout = x.layout if 2 <= len(x.layout) <= 4 else rank_4([x.size])
        options = {"shape": layout, "dtype": ref.dtype, "quant": (grid_of(ref) or ())[1:]}
        return x.moved(self._writer.op("QUANTIZE", self._writer.tensor(x, layout), **options), x.shape)

    def _store(self, ref: TensorRef, value: Number) -> None:
        writer, shape = self._writer, ref.shape or ()
        if ref.dtype == "complex64":
            raise Unsupported("its complex result leaves the GPU, where only the two parts can be held")
        if len(value) > 1 or ref.dtype not in (
            *_OWN_KINDS,
            "int8",
            "uint8",
            "int16",
            "uint16",
            "int64",
            "uint32",
            "float16",
        ):
            raise Unsupported(f"its {ref.dtype} result leaves the GPU, and an int32 may not hold that")
        (x,) = value
        if x.data is not None:
            self._graph.fill(ref.index, np.asarray(x.data.astype(ref.dtype), order="C"))
            return
        x = x if _is_held_as_reals(ref) else plain(x)
        if x.ref.dtype != ref.dtype:
            if grid_of(ref):
                raise Unsupported(
                    "the accelerator has no way to write a result with a scale for each channel"
                )
            # A float holds every byte, and the profile need not ask whether an int32 would fit.
            x, layout = (
                cast(x, "float32") if DTYPES[ref.dtype.upper()].itemsize == 1 else x,
                within_rank_4(shape),
            )
            x = x.moved(writer.op("CAST", writer.tensor(x, layout), shape=layout, dtype=ref.dtype), shape)
        result = writer.tensor(x, shape)
        if (
            result.index >= self._first_new
            and self._graph.producer(result.index)
            and result.index not in self.aliases
        ):
            self.aliases[result.index] = ref.index
        else:
            self._graph.reshape(result, ref)


def _is_held_as_reals(ref: TensorRef) -> bool:
    return bool((grid := grid_of(ref)) and ref.quant and np.size(ref.quant[0]) == 1 and grid[1] > 0)


def _view(x: Term, real: bool) -> Term:
    assert x.grid
    dtype, scale, zero_point = x.grid
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    known = ((low - zero_point) * scale, (high - zero_point) * scale) if real else (low, high)
    return Term(x.shape, "float32" if real else "int32", known, None, x.held)


def _parameter(ref: TensorRef, which: int, kind: Kind = "float32") -> Term:
    """Its scales or its zero points, to be broadcast."""
    assert ref.quant
    values, trailing = np.ravel(ref.quant[which]), len(ref.shape or ()) - 1 - (*ref.quant, 0)[2]
    return constant(values.reshape((-1, *[1] * trailing) if values.size > 1 else ()), kind)


def _dequantized(stored: Term, ref: TensorRef) -> Term:
    return expand(mul(sub(cast(stored, "float32"), _parameter(ref, 1)), _parameter(ref, 0)), stored.shape)


def _steps(x: Term, ref: TensorRef, on_grid: bool) -> Term:
    """From the zero point. The largest float32 that an int32 holds is 2³¹ − 128."""
    limits, zero_point = np.iinfo(ref.dtype), _parameter(ref, 1)
    low, high = sub(limits.min, zero_point), sub(min(limits.max, 2**31 - 128), zero_point)
    steps = unary("ROUND", binary("DIV", x, _parameter(ref, 0)))
    return (steps if on_grid else clamp(steps, low, high)).within(low.range[0], high.range[1])
