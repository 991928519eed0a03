"""map(f, x, reduce(g(x))) = one kernel that works through each row, as for a layer norm or an RMS norm"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from tflgpu_core.graph.compose import read_through
from tflgpu_core.graph.ir import Node
from tflgpu_core.passes._splice import loads_of, splice
from tflgpu_core.passes.rewrite import Context
from tflgpu_kernels.primitives.formula import FLOAT32, Map, Shape, Step, StepList, View
from tflgpu_kernels.primitives.kinds import ROW_REDUCTIONS, Fused, Reduce, RowMap, varies_along_rows

_MAX_EXTENT = 16384  # One core takes a whole row, which should stay in its cache.
# Each pass over a row works out anew what it needs, which is quicker than a store only for these.
_CHEAP = {"load", "literal", "cast", "add", "sub", "mul", "neg", "abs", "max", "min"}
# A near tie in one of these would move a whole row, which validation could not tell from a fault.
_ROUNDINGS = {"floor", "ceil", "round_half_even", "round_half_away"}


def fuse_rows(node: Node, context: Context) -> Node | None:
    formula = node.primitive
    if not isinstance(formula, Map) or not formula.shape:
        return None
    size = node.output.size
    # A value with one element to a row tells how long the rows may be.
    extents = (size // each.size for each in node.inputs if context.producer(each) and size % each.size == 0)
    for extent in dict.fromkeys((formula.shape[-1], *extents)):
        if not 1 < extent <= _MAX_EXTENT:
            continue
        shape = formula.shape if extent == formula.shape[-1] else (size // extent, extent)
        steps = read_through(formula, View.contiguous(shape), shape)
        if steps and (fused := _grow(node, Map(shape, steps), context)):
            return fused
    return None


def _grow(node: Node, formula: Map, context: Context) -> Node | None:
    """Takes in each producer once all its readers are in, so that nothing is computed in two kernels."""
    operands, sources = node.inputs, node.sources
    readers = Counter(set(node.inputs))
    pending = list(operands)
    while pending:
        value = pending.pop()
        producer = context.producer(value)
        if producer is None or value not in operands or readers[value] != context.count_readers(value):
            continue
        producer = _in_one_stage(producer, context)
        replacements = {
            position: _inlined(producer, formula.steps[position].view, formula.shape, readers[value] > 1)
            for position in loads_of(formula, operands, value)
        }
        if not replacements or not all(replacements.values()):
            continue
        if spliced := splice(formula, operands, replacements, producer.inputs):
            formula, operands = spliced
            sources |= producer.sources
            readers.update(set(producer.inputs))
            pending += producer.inputs
    if not any(step.op in ROW_REDUCTIONS for step in formula.steps):
        return None
    return Node(RowMap(formula, tuple(value.size for value in operands)), operands, node.output, sources)


def _in_one_stage(node: Node, context: Context) -> Node:
    """Undoes the two stages in which a long row is reduced."""
    second = node.head
    if not isinstance(second, Reduce) or not context.has_one_reader(node.inputs[0]):
        return node
    before = context.producer(node.inputs[0])
    if before is None or node.inputs[0] in node.inputs[1:] or _tail_reads(node, 0):
        return node
    first = before.primitive
    if not isinstance(first, Reduce) or (first.inner, first.combiner) != (1, second.combiner):
        return node
    head = replace(second, extent=first.extent * second.extent)
    primitive = replace(node.primitive, head=head) if isinstance(node.primitive, Fused) else head
    return Node(primitive, (*before.inputs, *node.inputs[1:]), node.output, node.sources | before.sources)


def _tail_reads(node: Node, slot: int) -> bool:
    return isinstance(node.primitive, Fused) and any(step.slot == slot for step in node.primitive.tail.steps)


def _inlined(producer: Node, view: View | None, shape: Shape, shared: bool) -> tuple[Step, ...]:
    """The steps that stand for a load of the producer's result, or none if they would repeat its work."""
    if view is None or view.box or _rounds(producer):
        return ()
    primitive, size, extent = producer.primitive, producer.output.size, shape[-1]
    per_row = view.strides[-1] == 0 and size == math.prod(shape[:-1])
    if not per_row and size != math.prod(shape):
        return ()
    match producer.head:
        case Map() as inner if per_row or not shared or _is_cheap(inner):
            return read_through(inner, view, shape) or ()
        case RowMap(formula=inner) if inner.shape[-1] == extent and view.strides[-1] == 1:
            if any(term % extent for term in (view.offset, *view.strides[:-1])):
                return ()
            return (read_through(inner, view, shape) or ()) if not shared or _is_cheap(inner) else ()
        case Reduce(inner=1) as op if per_row and op.extent == extent and op.combiner != "mul":
            if producer.inputs[0].dtype != FLOAT32:
                return ()
            terms = View(view.offset * extent, (*(stride * extent for stride in view.strides[:-1]), 1))
            steps = StepList()
            result = steps.extend(
                (Step("load", FLOAT32, slot=0, view=terms), Step(f"row_{op.combiner}", FLOAT32, (0,)))
            )
            if isinstance(primitive, Fused):
                if not (tail := read_through(primitive.tail, view, shape)):
                    return ()
                result = steps.extend(tail, {at: result for at, step in enumerate(tail) if step.op == "head"})
            return steps.formula(result)
        case _:
            return ()


def _rounds(node: Node) -> bool:
    formula = node.primitive.tail if isinstance(node.primitive, Fused) else node.primitive
    formula = formula.formula if isinstance(formula, RowMap) else formula
    return isinstance(formula, Map) and any(step.op in _ROUNDINGS for step in formula.steps)


def _is_cheap(formula: Map) -> bool:
    """Steps that are the same along a row are worked out once for it."""
    return all(
        step.op in _CHEAP and (step.view is None or step.view.strides[-1] in (0, 1))
        for step, varies in zip(formula.steps, varies_along_rows(formula), strict=True)
        if varies
    )
