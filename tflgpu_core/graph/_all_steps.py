"""Turns a node that works on one step of a sequence into one that works on all steps at once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array
from tflgpu_core.graph.ir import Node, Value
from tflgpu_kernels.primitives.formula import Map, Step, View
from tflgpu_kernels.primitives.kinds import (
    Concat,
    Conv,
    Depthwise,
    Gather,
    MatMul,
    PackedMatMul,
    Pool,
    Reduce,
)

# A result for all steps that is larger than this costs more in memory than it saves in time.
_MAX_ELEMENTS = 1 << 25


def for_all_steps(builder: Builder, node: Node, sequences: Mapping[Value, Array], steps: int) -> Array | None:
    """`sequences` has every step of the operands that vary. Gives None if the node must stay in its loop."""
    primitive, dtype = node.primitive, node.output.dtype
    operands = [sequences.get(value) or Array.of(value) for value in node.inputs]
    varying = [value in sequences for value in node.inputs]
    only_first = varying[0] and not any(varying[1:])
    if steps * node.output.size > _MAX_ELEMENTS:
        return None
    match primitive:
        case Map():
            pitches = [value.size * (value in sequences) for value in node.inputs]
            formula = tuple(_with_time_axis(step, pitches, steps) for step in primitive.steps)
            return builder.emit(Map((steps, *primitive.shape), formula), operands, dtype)
        case MatMul(batch=1) | PackedMatMul(batch=1) if only_first:
            return builder.emit(replace(primitive, rows=steps * primitive.rows), operands, dtype)
        case Conv() | Depthwise() | Pool() if only_first:
            image = (steps * primitive.image[0], *primitive.image[1:])
            return builder.emit(replace(primitive, image=image), operands, dtype)
        case Reduce():
            return builder.emit(replace(primitive, outer=steps * primitive.outer), operands, dtype)
        case Concat():
            parts = [
                builder.compute(operand.reshape(steps if varies else 1, size), (steps, size))
                for operand, varies, size in zip(operands, varying, primitive.operand_sizes, strict=True)
            ]
            return builder.emit(replace(primitive, rows=steps * primitive.rows), parts, dtype)
        case Gather(batch=1) if not varying[0]:
            return _gather(builder, primitive, operands[0], operands[1].reshape(steps, primitive.count))
        case _:
            return None


def _with_time_axis(step: Step, pitches: list[int], steps: int) -> Step:
    if (view := step.view) is None:
        return step
    pitch = pitches[step.slot] if step.op == "load" else 0
    return step._replace(view=View(view.offset, (pitch, *view.strides), view.box and ((0, steps), *view.box)))


def _gather(builder: Builder, primitive: Gather, x: Array, picks: Array) -> Array:
    x = x.reshape(primitive.outer, primitive.extent, primitive.inner)
    in_order = np.arange(primitive.extent)
    if builder.is_static(picks) and np.array_equal(builder.static_data(picks).ravel(), in_order):
        picked = x.reshape(primitive.outer, *picks.shape, primitive.inner)
    else:
        picked = builder.gather(x, picks, axis=1)
    return builder.transpose(picked, (1, 0, 2, 3)).reshape(picks.shape[0], math.prod(primitive.shape))
