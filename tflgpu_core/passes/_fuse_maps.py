"""map(f, map(g, x)) = map(f ∘ g, x), for arithmetic and index maps alike"""

from __future__ import annotations

import math

from tflgpu_core.graph.compose import read_through
from tflgpu_core.graph.ir import Node, Value
from tflgpu_core.passes._splice import loads_of, splice
from tflgpu_core.passes.rewrite import Context
from tflgpu_kernels.primitives.formula import INT32, Map, Step, View, whole_box


def fuse_maps(node: Node, context: Context) -> Node | None:
    if not isinstance(node.primitive, Map):
        return None
    for value in node.inputs:
        producer = context.producer(value)
        if producer is not None and (fused := _inline(node, node.primitive, producer, context)):
            return fused
    return None


def _inline(node: Node, outer: Map, producer: Node, context: Context) -> Node | None:
    inner = producer.primitive
    if not isinstance(inner, Map) or _narrows_sums(producer, context):
        return None
    views = {i: view for i in loads_of(outer, node.inputs, producer.output) if (view := outer.steps[i].view)}
    points = sum(
        math.prod(high - low for low, high in view.box or whole_box(outer.shape)) for view in views.values()
    )
    only_moves = len(inner.steps) == 1
    if not only_moves and (points > producer.output.size or not context.has_one_reader(producer.output)):
        return None  # Arithmetic would be repeated.
    replacements: dict[int, tuple[Step, ...]] = {}
    for position, view in views.items():
        steps = read_through(inner, view, outer.shape)
        if steps is None:
            return _inline_at_inner_shape(node, outer, inner, producer, context)
        replacements[position] = steps
    spliced = splice(outer, node.inputs, replacements, producer.inputs)
    return None if spliced is None else Node(*spliced, node.output, node.sources | producer.sources)


def _narrows_sums(node: Node, context: Context) -> bool:
    """Such a formula must become an epilogue. Inside its reader it might not, and sums would be stored."""
    return (
        node.output.dtype.kind in "iu"
        and node.output.dtype.itemsize == 1
        and any(
            value.dtype == INT32
            and value.size == node.output.size
            and (head := context.producer(value)) is not None
            and not isinstance(head.primitive, Map)
            for value in node.inputs
        )
    )


def _inline_at_inner_shape(
    node: Node, outer: Map, inner: Map, producer: Node, context: Context
) -> Node | None:
    """A reshape that merges axes lies between the two: restate the reader over the axes before it."""
    if outer.shape == inner.shape or node.output.size != producer.output.size:
        return None
    steps = read_through(outer, View.contiguous(inner.shape), inner.shape)
    return None if steps is None else _inline(node, Map(inner.shape, steps), producer, context)


def drop_copies(node: Node, context: Context) -> Value | None:
    """copy(x) = x, for index maps that cancelled out"""
    formula = node.primitive
    if not isinstance(formula, Map) or len(formula.steps) > 1:
        return None
    (step,) = formula.steps
    if step.op != "load" or step.view is None or not step.view.is_contiguous(formula.shape):
        return None
    source = node.inputs[step.slot]
    return source if source.size == node.output.size else None
