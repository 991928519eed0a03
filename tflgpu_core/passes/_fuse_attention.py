"""matmul(mask * softmax(f(matmul(q, k))), v) = one kernel that never stores the scores

The match works backwards from the result. It restates each node over the result's own axes, so that
transposes, reshapes and broadcasts anywhere along the way end up as the strides of a view.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tflgpu_core.graph.compose import read_through
from tflgpu_core.graph.ir import Node, Value
from tflgpu_core.passes._splice import loads_of, splice
from tflgpu_core.passes.rewrite import Context
from tflgpu_kernels.primitives.formula import FLOAT32, Map, Shape, Step, View, row_major_strides
from tflgpu_kernels.primitives.kinds import Attention, Fused, MatMul, Softmax

_MAX_DEPTH = 256  # A tile of deeper heads outgrows a GPU's registers and local memory.
_MIN_ROWS = 4  # Only rows are shared among cores, where separate products also share their columns.
_SAFE_FACTORS = (2.0**-16, 2.0**16)  # Moving one of these from a key to a query overflows nothing real.
_HEAD = (Step("head", FLOAT32),)


class _Declined(Exception):
    pass


class _Split(Exception):
    """A view is affine only if this axis of the rows becomes two, the second of extent `inner`."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


class _Access(NamedTuple):
    value: Value
    view: View
    scale: float = 1.0


def fuse_attention(node: Node, context: Context) -> Node | None:
    if isinstance(node.primitive, Map):
        products = (context.producer(value) for value in node.inputs if context.has_one_reader(value))
        return next((fused for each in products if each and (fused := _fuse(each, node, context))), None)
    if not _may_weigh_values(node, context):
        return None
    reader = context.only_reader(node.output)
    if reader and _fuse(node, reader, context):
        return None  # The reader's turn comes, and its transpose then goes too.
    return _fuse(node, None, context)


def _may_weigh_values(node: Node, context: Context) -> bool:
    return isinstance(node.primitive, MatMul) and any(_softmax_behind(each, context) for each in node.inputs)


def _softmax_behind(value: Value, context: Context) -> Value | None:
    """The result of a softmax that is the value, or that its formula reads."""
    node = context.producer(value)
    for each in node.inputs if node and isinstance(node.primitive, Map) else (value,):
        if (producer := context.producer(each)) and isinstance(producer.primitive, Softmax):
            return each
    return None


def _fuse(product: Node, reader: Node | None, context: Context) -> Node | None:
    if not _may_weigh_values(product, context):
        return None
    reader = reader or Node(
        Node.copy_of(product.output, product.primitive.shape, product.sources).primitive,
        product.outputs,
        product.output,
        product.sources,
    )
    tail = reader.primitive
    if not isinstance(tail, Map) or not tail.shape or reader.output.size != product.output.size:
        return None
    rows = [extent for extent in tail.shape[:-1] if extent > 1]
    while True:
        try:
            return _Match(context, tuple(rows)).node(product, reader, tail)
        except _Split as split:
            rows[split.axis : split.axis + 1] = rows[split.axis] // split.inner, split.inner
        except _Declined:
            return None


def _require(condition: object) -> None:
    if not condition:
        raise _Declined


def _without(view: View, axis: int) -> View:
    """Drops an axis along which the view must not move."""
    strides = list(view.strides)
    _require(not strides.pop(axis))
    return View(view.offset, tuple(strides))


def _with_head(
    formula: Map, operands: tuple[Value, ...], head: Value, leading: tuple[Value, ...]
) -> tuple[Map, tuple[Value, ...]]:
    """Makes the loads of a value the formula's head. The new operands start with `leading`."""
    heads = dict.fromkeys(loads_of(formula, operands, head), _HEAD)
    if not (spliced := splice(formula, operands, heads, (), leading)):
        raise _Declined
    return spliced


class _Match:
    """One attempt, over one way to cut the result's rows into axes."""

    def __init__(self, context: Context, rows: Shape) -> None:
        self._context, self._rows = context, rows
        self._sources: set[int] = set()

    def node(self, product: Node, reader: Node, tail: Map) -> Node:
        rows, width = self._rows, tail.shape[-1]
        positions = loads_of(tail, reader.inputs, product.output)
        result = self._read(self._only_load(tail, positions), View.contiguous((*rows, width)), width)
        sides = self._factors(product, result, width)
        # The weights are the factor that does not move along the width.
        weights, values = sorted(sides, key=lambda side: side.view.strides[-2] != 0)
        _require(weights.value is not values.value)
        keys = self._matmul(product).depth
        _require(min(keys, width) > 1 and math.prod(rows) >= _MIN_ROWS)
        *leading, along_width, along_keys = values.view.strides
        values = values._replace(view=View(values.view.offset, (*leading, along_keys, along_width)))

        weighing, factors, softmax, view = self._weights(weights.value, _without(weights.view, -2), keys)
        formula, operands, scores, view = self._logits(softmax, view, keys)
        depth = self._matmul(scores).depth
        query, key = sorted(self._factors(scores, view, keys), key=lambda side: side.view.strides[-2] != 0)
        query = self._in_place(query._replace(view=_without(query.view, -2)), depth)
        key, values = self._in_place(key, keys, depth), self._in_place(values, keys, width, scaled=False)
        # Products with weights are faster as they are, since those are packed ahead of time.
        _require(max(depth, width) <= _MAX_DEPTH and key.value.data is None and values.value.data is None)

        logits, inputs = _with_head(formula, operands, scores.output, (query.value, key.value, values.value))
        weighing, inputs = _with_head(weighing, factors, softmax.output, inputs)
        views, sizes = (query.view, key.view, values.view), tuple(value.size for value in inputs)
        head = Attention(logits, weighing, depth, width, views, query.scale * key.scale, sizes)
        tail, inputs = _with_head(tail, reader.inputs, product.output, inputs)
        return Node(Fused(head, tail), inputs, reader.output, reader.sources | self._sources)

    def _weights(self, weights: Value, view: View, keys: int) -> tuple[Map, tuple[Value, ...], Node, View]:
        """The formula after the softmax and its operands; the softmax, and how it is read."""
        shape, node = (*self._rows, keys), self._absorb(weights)
        if not isinstance(node.primitive, Map):
            return Map(shape, (Step("load", FLOAT32, slot=0, view=view),)), node.outputs, node, view
        if not (softmax := _softmax_behind(weights, self._context)):
            raise _Declined
        formula = Map(shape, self._restate(node.primitive, view, keys))
        positions = loads_of(formula, node.inputs, softmax)
        view = self._read(self._only_load(formula, positions), View.contiguous(shape), keys)
        # The kernels normalise last, which only a factor allows.
        *others, last = formula.steps
        _require(not others or (last.op == "mul" and last.args.count(positions[0]) == 1))
        _require(not any(positions[0] in step.args for step in others))
        return formula, node.inputs, self._absorb(softmax), view

    def _logits(self, softmax: Node, view: View, keys: int) -> tuple[Map, tuple[Value, ...], Node, View]:
        """The formula before the softmax and its operands; the product in it, and how it is read."""
        shape = *self._rows, keys
        _require(softmax.primitive == Softmax(math.prod(self._rows), keys) and view.strides[-1] == 1)
        _require(not any(term % keys for term in (view.offset, *view.strides[:-1])))
        node = self._absorb(softmax.inputs[0])
        if not isinstance(node.primitive, Map):
            return Map(shape, (Step("load", FLOAT32, slot=0, view=view),)), node.outputs, node, view
        formula = Map(shape, self._restate(node.primitive, view, keys))
        for value in node.inputs:
            producer = self._context.producer(value)
            if producer and isinstance(producer.primitive, MatMul) and value.size == node.output.size:
                load = self._only_load(formula, loads_of(formula, node.inputs, value))
                scores = self._read(load, View.contiguous(shape), keys)
                return formula, node.inputs, self._absorb(value), scores
        raise _Declined

    def _factors(self, product: Node, view: View, last: int) -> list[_Access]:
        """How the points that read a product through `view` read its two operands, along one more axis."""
        op = self._matmul(product)
        self._sources |= product.sources
        left = (op.rows * op.depth, op.depth, 0), 1
        right = (op.depth * op.columns, 0, 1), op.columns
        found = []
        for value, (strides, along) in zip(product.inputs, (left, right), strict=True):
            start = self._read(Map(op.shape, (Step("index", FLOAT32, view=View(0, strides)),)), view, last)
            found.append(_Access(value, View(start.offset, (*start.strides, along))))
        return found

    def _in_place(self, access: _Access, *last: int, scaled: bool = True) -> _Access:
        """Reads from before the index maps and constant factors that lead up to an operand."""
        while (node := self._context.producer(access.value)) and isinstance(node.primitive, Map):
            load, factor = _as_scaled_load(node.primitive, node.inputs)
            if load is None or (factor != 1 and not scaled):
                break
            try:
                view = self._read(Map(node.primitive.shape, (load,)), access.view, *last)
            except _Declined:
                break
            if 1 not in view.strides[-len(last) :]:
                break  # No vector could be loaded.
            self._sources |= node.sources
            access = _Access(node.inputs[load.slot], view, access.scale * factor)
        return access

    def _absorb(self, value: Value) -> Node:
        producer = self._context.producer(value)
        if producer is None or not self._context.has_one_reader(value):
            raise _Declined
        self._sources |= producer.sources
        return producer

    @staticmethod
    def _matmul(node: Node) -> MatMul:
        if not isinstance(node.primitive, MatMul) or any(value.dtype != FLOAT32 for value in node.inputs):
            raise _Declined
        return node.primitive

    @staticmethod
    def _only_load(formula: Map, positions: list[int]) -> Map:
        _require(len(positions) == 1)
        return Map(formula.shape, (formula.steps[positions[0]],))

    def _read(self, move: Map, view: View, *last: int) -> View:
        """Composes two index maps, of which neither may pad."""
        (step,) = self._restate(move, view, *last)
        if step.view is None or step.view.box:
            raise _Declined
        return step.view

    def _restate(self, inner: Map, view: View, *last: int) -> tuple[Step, ...]:
        if steps := read_through(inner, view, (*self._rows, *last)):
            return steps
        for pitch in row_major_strides(inner.coalesced().shape):
            for axis, (extent, stride) in enumerate(zip(self._rows, view.strides, strict=False)):
                if (
                    0 < stride < pitch < stride * extent
                    and not pitch % stride
                    and not stride * extent % pitch
                ):
                    raise _Split(axis, pitch // stride)
        raise _Declined


def _as_scaled_load(formula: Map, operands: tuple[Value, ...]) -> tuple[Step | None, float]:
    """The load and the factor, if the formula is no more than that."""
    *leaves, last = formula.steps
    if not leaves:
        return (last if last.op == "load" else None), 1.0
    if last.op == "mul" and len(leaves) == 2 and set(last.args) == {0, 1}:
        for load, other in (leaves, leaves[::-1]):
            factor = _constant(other, operands)
            if load.op == "load" and factor and _SAFE_FACTORS[0] <= abs(factor) <= _SAFE_FACTORS[1]:
                return load, factor
    return None, 1.0


def _constant(step: Step, operands: tuple[Value, ...]) -> float | None:
    if step.op == "literal":
        return step.value
    if step.op != "load" or step.view is None or step.view.box:
        return None
    data = operands[step.slot].data
    return float(data.item()) if data is not None and data.size == 1 else None
