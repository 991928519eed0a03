"""Builds IR from array operations. Each one checks its shapes, so that no kernel can leave its buffers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import numpy.typing as npt

from tflgpu_core.errors import InvalidModelError, UnsafeModelError
from tflgpu_core.graph.evaluate import evaluate, work_of
from tflgpu_core.graph.expr import Array, Call, Element, Expr, Iota, Literal, Lookup, broadcast_shapes
from tflgpu_core.graph.invariants import MAX_ELEMENTS, address_range
from tflgpu_core.graph.ir import Graph, Loop, Node, Value
from tflgpu_core.limits import MAX_RANK, Budget
from tflgpu_kernels.primitives.formula import (
    BOOL,
    INT32,
    DType,
    Map,
    NDArray,
    Shape,
    Step,
    StepList,
    View,
    row_major_strides,
)
from tflgpu_kernels.primitives.kinds import (
    MAX_OPERANDS,
    Combiner,
    Concat,
    Gather,
    MatMul,
    Pair,
    Primitive,
    Reduce,
    Scatter,
    neutral_element,
)

# A longer reduction is done in two stages, which is more parallel and rounds less.
_LONG_REDUCTION = 4096

_Key = TypeVar("_Key", bound=Hashable)
_Made = TypeVar("_Made")


class Unsupported(Exception):
    """The op is valid, but this engine cannot run it. The message is the reason."""


def require_addressable(elements: int) -> None:
    if elements > MAX_ELEMENTS:
        raise Unsupported(f"tensors must have at most {MAX_ELEMENTS:,} elements")


class Builder:
    def __init__(
        self, budget: Budget | None = None, *, for_converter: bool = False, in_integers: bool = False
    ) -> None:
        self.budget = budget or Budget()
        # Its graphs then become TFLite ops, which do not sort, unpack weights or update in place.
        self.for_converter = for_converter
        self.in_integers = in_integers  # Whether 8-bit ops compute as LiteRT does, or are imitated in float.
        self.source = -1  # The op being lowered.
        self._nodes: list[Node | Loop] = []
        self._positions: dict[Value, int] = {}
        self._static: set[Value] = set()
        self._evaluated: dict[Value, NDArray] = {}
        self._derived: dict[tuple[Primitive, tuple[Value, ...]], Value] = {}
        self._made: dict[Hashable, Any] = {}

    def once(self, make: Callable[[Builder, _Key], _Made], key: _Key) -> _Made:
        """For constants that many ops or steps share."""
        if (make, key) not in self._made:
            self._made[make, key] = make(self, key)
        return cast(_Made, self._made[make, key])

    def input(self, shape: Shape, dtype: DType) -> Array:
        return Array(shape, dtype, Value(shape, dtype))

    def constant(self, values: npt.ArrayLike, dtype: DType | None = None) -> Array:
        data = np.asarray(values, dtype)
        self.pay(memory=data.nbytes)
        return Array.holding(data)

    def scalars(self, numbers: npt.ArrayLike, dtype: DType) -> list[Expr]:
        """Constants that together are one operand of a kernel."""
        vector = self.constant(numbers, dtype)
        return [Element((), dtype, vector, position) for position in range(vector.size)]

    def pay(self, memory: int = 0, work: int = 0) -> None:
        """Call it ahead of any computing on the host whose cost the file can choose."""
        if memory:
            self.budget.spend("constant_bytes", memory, "the bytes of constants, once worked out")
        if work:
            self.budget.spend("constant_work", work, "the operations needed to work out constants")

    def pay_to_evaluate(self, node: Node) -> None:
        self.pay(node.output.size * node.output.dtype.itemsize, work_of(node.primitive))

    def is_static(self, array: Array) -> bool:
        """Whether the array follows from constants alone."""
        return array.value.data is not None or array.value in self._static

    def static_data(self, array: Array) -> NDArray:
        """Works out a static array now."""

        def data(value: Value) -> NDArray:
            return self._evaluated[value] if value.data is None else value.data

        nodes = cast(list[Node], self._ancestors([array.value], skip=self._evaluated))  # No loop is static.
        for node in nodes:
            self.pay_to_evaluate(node)
        for node in nodes:
            operands = [data(value) for value in node.inputs]
            self._evaluated[node.output] = evaluate(node.primitive, operands, node.output.dtype)
        return data(array.value).reshape(array.shape)

    @property
    def position(self) -> int:
        """How many nodes have been built."""
        return len(self._nodes)

    def graph(self, inputs: Sequence[Array], outputs: Sequence[Array], since: int = 0) -> Graph:
        """The nodes that the outputs need, of those built from a position on."""
        results = tuple(array.value for array in outputs)
        return Graph(
            tuple(array.value for array in inputs), tuple(self._ancestors(results, (), since)), results
        )

    def _ancestors(
        self, values: Sequence[Value], skip: Container[Value], since: int = 0
    ) -> list[Node | Loop]:
        found: set[int] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            position = self._positions.get(value, -1)
            if position >= since and position not in found and value not in skip:
                found.add(position)
                pending += self._nodes[position].inputs
        return [self._nodes[position] for position in sorted(found)]

    def emit(self, primitive: Primitive, operands: Sequence[Array], dtype: DType) -> Array:
        shape = primitive.shape
        size = math.prod(shape)
        if min(shape, default=0) < 0:
            raise InvalidModelError(f"the result would have the shape {list(shape)}")
        if len(shape) > MAX_RANK:
            raise Unsupported(f"it must need at most {MAX_RANK} axes")
        span = size or math.prod(filter(None, shape))
        self.budget.limits.check("tensor_bytes", span * dtype.itemsize, "the bytes of a result")
        require_addressable(max([span, *(operand.size for operand in operands)]))
        if size == 0:
            return self.constant(np.zeros(shape, dtype))
        if not isinstance(primitive, Map) and any(operand.size == 0 for operand in operands):
            return self.full(shape, 0, dtype)
        if address_range(primitive) > MAX_ELEMENTS:
            raise Unsupported("its window or its positions must lie within reach of 32-bit numbers")
        inputs, output = tuple(item.value for item in operands), Value(shape, dtype)
        if all(map(self.is_static, operands)):
            # Weights that many ops or steps share are transposed or widened once.
            if isinstance(primitive, Map) and [value.size for value in inputs] == [size]:
                known = self._derived.setdefault((primitive, inputs), output)
                if known is not output:
                    return Array(shape, dtype, known)
            self._static.add(output)
        self.append(Node(primitive, inputs, output, frozenset([self.source])))
        return Array(shape, dtype, output)

    def append(self, node: Node | Loop) -> None:
        self._positions.update(dict.fromkeys(node.outputs, len(self._nodes)))
        self._nodes.append(node)

    def compute(self, expr: Expr, shape: Shape | None = None) -> Array:
        """Stores an expression, broadcast to `shape` if one is given."""
        shape = expr.shape if shape is None else shape
        if broadcast_shapes(shape, expr.shape) != shape:
            raise InvalidModelError(f"cannot broadcast {list(expr.shape)} to {list(shape)}")
        if isinstance(expr, Array) and expr.size == math.prod(shape):
            return expr.reshape(*shape)
        steps = StepList()
        slots: dict[Value, int] = {}
        operands: list[Array] = []
        done: dict[Expr, int] = {}

        def visit(term: Expr) -> int:
            if term not in done:
                done[term] = steps.add(step_for(term))
            return done[term]

        def step_for(term: Expr) -> Step:
            if isinstance(term, Call):
                return Step(term.function, term.dtype, tuple(map(visit, term.args)))
            if isinstance(term, Lookup):
                return Step("lookup", term.dtype, (visit(term.index),), slot_of(term.table))
            if isinstance(term, Literal):
                return Step("literal", term.dtype, value=term.number)
            view = _broadcast_view(term.shape, len(shape))
            if isinstance(term, Element):
                view = view._replace(offset=term.position)
                return Step("load", term.dtype, slot=slot_of(term.vector), view=view)
            if isinstance(term, Iota):
                return Step("index", term.dtype, view=view)
            assert isinstance(term, Array)
            return Step("load", term.dtype, slot=slot_of(term), view=view)

        def slot_of(array: Array) -> int:
            if array.value not in slots:
                slots[array.value] = len(operands)
                operands.append(array)
            return slots[array.value]

        result = visit(expr)
        return self.emit(Map(shape, steps.formula(result)), operands, expr.dtype)

    def full(self, shape: Shape, number: float, dtype: DType) -> Array:
        return self.compute(Literal(shape, dtype, number))

    def strided(self, x: Array, shape: Shape, view: View) -> Array:
        """The general index map. Slices, transposes and pads are cases of it."""
        span = view.span(shape)
        if span is not None and not 0 <= span[0] <= span[1] < x.size:
            raise UnsafeModelError(f"it would read outside its operand of shape {list(x.shape)}")
        if math.prod(shape) == x.size and view.is_contiguous(shape):
            return x.reshape(*shape)
        return self.emit(Map(shape, (Step("load", x.dtype, slot=0, view=view),)), [x], x.dtype)

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        if sorted(order) != list(range(x.rank)):
            raise InvalidModelError(f"{list(order)} is not a permutation of {x.rank} axes")
        strides = row_major_strides(x.shape)
        return self.strided(
            x, tuple(x.shape[axis] for axis in order), View(0, tuple(strides[axis] for axis in order))
        )

    def slice(self, x: Array, ranges: Sequence[range]) -> Array:
        """Takes the positions of one range along each axis."""
        for picked, extent in zip(ranges, x.shape, strict=True):
            if picked and not (0 <= picked[0] < extent and 0 <= picked[-1] < extent):
                raise UnsafeModelError(
                    f"positions {picked[0]} to {picked[-1]} lie outside an axis of {extent}"
                )
        axes = list(zip(ranges, row_major_strides(x.shape), strict=True))
        view = View(
            sum(picked.start * stride for picked, stride in axes),
            tuple(picked.step * stride if len(picked) > 1 else stride for picked, stride in axes),
        )
        return self.strided(x, tuple(map(len, ranges)), view)

    def slice_axis(self, x: Array, axis: int, picked: range) -> Array:
        return self.slice(
            x, [picked if other == axis else range(extent) for other, extent in enumerate(x.shape)]
        )

    def pad(self, x: Array, widths: Sequence[tuple[int, int]], fill: Array | None = None) -> Array:
        """Pads with zeros or with a scalar. A negative width crops."""
        shape = tuple(
            before + extent + after for extent, (before, after) in zip(x.shape, widths, strict=True)
        )
        strides = row_major_strides(x.shape)
        box = tuple(
            (min(max(before, 0), extent), max(min(extent - after, extent), 0))
            for extent, (before, after) in zip(shape, widths, strict=True)
        )
        offset = -sum(before * stride for stride, (before, _) in zip(strides, widths, strict=True))
        view = View(offset, strides, box if any(max(pair) > 0 for pair in widths) else None)
        if fill is None or view.box is None:
            return self.strided(x, shape, view)
        nowhere = View(0, (0,) * x.rank)
        steps = (
            Step("inside", BOOL, view=nowhere._replace(box=box)),
            Step("load", x.dtype, slot=0, view=view),
            Step("load", x.dtype, slot=1, view=nowhere),
            Step("select", x.dtype, (0, 1, 2)),
        )
        return self.emit(Map(shape, steps), [x, fill.reshape()], x.dtype)

    def concat(self, parts: Sequence[Array], axis: int) -> Array:
        first = parts[0]
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for part in parts:
            if (part.rank, part.shape[:axis], part.shape[axis + 1 :], part.dtype) != (
                first.rank,
                before,
                after,
                first.dtype,
            ):
                raise InvalidModelError(
                    f"cannot join {first.dtype}{list(first.shape)} "
                    f"and {part.dtype}{list(part.shape)} on axis {axis}"
                )
        shape = (*before, sum(part.shape[axis] for part in parts), *after)
        parts = [part for part in parts if part.size] or [self.full(shape, 0, first.dtype)]
        if len(parts) == 1:
            return parts[0]
        self.pay(work=sum(part.size for part in parts if part.value.data is not None))
        contents = [i for i, part in enumerate(parts) if part.value.data is None or part.value.data.any()]
        if len(contents) == 1:  # Joining zeros is padding, which fuses into its reader.
            sides = parts[: contents[0]], parts[contents[0] + 1 :]
            ahead, behind = (sum(part.shape[axis] for part in side) for side in sides)
            widths = [(ahead, behind) if other == axis else (0, 0) for other in range(first.rank)]
            return self.pad(parts[contents[0]], widths)
        if len(parts) > MAX_OPERANDS:
            starts = range(0, len(parts), MAX_OPERANDS)
            return self.concat(
                [self.concat(parts[start : start + MAX_OPERANDS], axis) for start in starts], axis
            )
        rows = math.prod(before)
        return self.emit(
            Concat(rows, tuple(part.size // rows for part in parts)), parts, first.dtype
        ).reshape(*shape)

    def gather(self, x: Array, indices: Array, axis: int, batch_axes: int = 0) -> Array:
        """Replaces an axis by the shape of `indices`. The first `batch_axes` axes of both correspond."""
        if (
            indices.dtype.kind != "i"
            or batch_axes > axis
            or x.shape[:batch_axes] != indices.shape[:batch_axes]
        ):
            raise InvalidModelError(f"cannot index {list(x.shape)} by {indices.dtype}{list(indices.shape)}")
        batch, outer, inner, picks = (
            x.shape[:batch_axes],
            x.shape[batch_axes:axis],
            x.shape[axis + 1 :],
            indices.shape[batch_axes:],
        )
        primitive = Gather(
            math.prod(batch), math.prod(outer), x.shape[axis], math.prod(inner), math.prod(picks)
        )
        return self.emit(primitive, [x, indices], x.dtype).reshape(*batch, *outer, *picks, *inner)

    def scatter(
        self,
        x: Array,
        indices: Array,
        updates: Array,
        axis: int,
        combiner: Combiner | None = None,
        *,
        ascending: bool = False,
    ) -> Array:
        """The updates are shaped as `x`, but have one row along the axis for each of the int32 indices."""
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if (indices.dtype, updates.dtype, updates.shape) != (INT32, x.dtype, (*before, indices.size, *after)):
            raise InvalidModelError(
                f"cannot update {x.dtype}{list(x.shape)} with {updates.dtype}{list(updates.shape)} "
                f"at {indices.dtype}{list(indices.shape)}"
            )
        if not updates.size:
            return x
        sizes = math.prod(before), x.shape[axis], math.prod(after), indices.size
        return self.emit(Scatter(*sizes, combiner, ascending), [x, indices, updates], x.dtype).reshape(
            *x.shape
        )

    def reduce(
        self, combiner: Combiner, expr: Expr, axes: Sequence[int], dtype: DType | None = None
    ) -> Array:
        """Reduces over some axes, which stay in the shape with extent 1. Sums of 8 bits may ask for int32."""
        x, dtype = self.compute(expr), expr.dtype if dtype is None else dtype
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        if x.size == 0:
            return self.full(shape, neutral_element(combiner, dtype), dtype)
        while x.shape != shape:
            # One primitive takes a run of neighbouring axes.
            start = stop = next(axis for axis, extent in enumerate(x.shape) if extent != shape[axis])
            while stop < x.rank and shape[stop] == 1:
                stop += 1
            outer, extent, inner = (
                math.prod(part) for part in (x.shape[:start], x.shape[start:stop], x.shape[stop:])
            )
            reduced = (*shape[:stop], *x.shape[stop:])
            if extent > _LONG_REDUCTION:
                parts = next(count for count in range(math.isqrt(extent) // 2, 0, -1) if extent % count == 0)
                x, extent = (
                    self.emit(Reduce(outer * parts, extent // parts, inner, combiner), [x], dtype),
                    parts,
                )
            if extent > 1:
                x = self.emit(Reduce(outer, extent, inner, combiner), [x], dtype)
            x = x.reshape(*reduced)
        return self.compute(x.cast(dtype))

    def matmul(self, left: Array, right: Array, zero_points: Pair | None = None) -> Array:
        """Multiplies matrices, broadcasting the leading axes.

        `left` is float32 or int32, and so are the sums. `right` may be narrower, and stays so in memory.
        With `zero_points`, both have 8 bits and the sums are int32.
        """
        if min(left.rank, right.rank) < 2 or left.shape[-1] != right.shape[-2]:
            raise InvalidModelError(f"cannot multiply matrices {list(left.shape)} and {list(right.shape)}")
        batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        rows, (depth, columns) = left.shape[-2], right.shape[-2:]
        if math.prod(right.shape[:-2]) == 1:
            primitive = MatMul(1, math.prod(batch) * rows, depth, columns, zero_points)
        else:
            primitive = MatMul(math.prod(batch), rows, depth, columns, zero_points)
            left, right = (
                self.compute(left, (*batch, rows, depth)),
                self.compute(right, (*batch, depth, columns)),
            )
        return self.emit(primitive, [left, right], INT32 if zero_points else left.dtype).reshape(
            *batch, rows, columns
        )


@functools.lru_cache(maxsize=1024)
def _broadcast_view(shape: Shape, rank: int) -> View:
    strides = (
        0 if extent == 1 else stride for extent, stride in zip(shape, row_major_strides(shape), strict=True)
    )
    return View(0, (*(0,) * (rank - len(shape)), *strides))
