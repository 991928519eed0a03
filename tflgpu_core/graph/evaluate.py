"""What each primitive means, in NumPy. Constant folding uses it, and the kernels are tested against it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import assert_never

import numpy as np

from tflgpu_kernels.primitives.formula import DType, Map, NDArray, Shape, Step, View, whole_box
from tflgpu_kernels.primitives.functions import FUNCTIONS, convertible
from tflgpu_kernels.primitives.kinds import (
    PANEL,
    POSITION_BITS,
    ROW_REDUCTIONS,
    Attention,
    Combiner,
    Concat,
    Conv,
    Depthwise,
    Fused,
    Gather,
    MatMul,
    Merge,
    PackedMatMul,
    Pool,
    Primitive,
    Reduce,
    Resample,
    RowMap,
    Scan,
    Scatter,
    Softmax,
    TopK,
    Window,
    neutral_element,
)

_COMBINERS: dict[Combiner, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
_WORK_PER_CALL = 4096


def evaluate(primitive: Primitive, operands: Sequence[NDArray], dtype: DType) -> NDArray:
    with np.errstate(all="ignore"):
        result = _evaluate(primitive, [operand.ravel() for operand in operands])
        return np.asarray(result, dtype, order="C").reshape(primitive.shape)


def as_view(primitive: Primitive, operands: Sequence[NDArray]) -> NDArray | None:
    """The result without a copy, and so in any layout, if the primitive only transposes or slices."""
    match primitive:
        case Map(steps=[Step(op="load", view=View(box=None)) as step]):
            return _leaf(step, primitive.shape, [operand.ravel() for operand in operands])
        case _:
            return None


def work_of(primitive: Primitive) -> int:
    """About how many operations on elements `evaluate` takes as long as."""
    calls = len(primitive.steps) if isinstance(primitive, Map) else 4
    if isinstance(primitive, Conv | Depthwise | Pool):
        calls *= primitive.window.taps
    return max(primitive.flops, math.prod(primitive.shape)) + _WORK_PER_CALL * calls


def _evaluate(op: Primitive, operands: list[NDArray]) -> NDArray:
    match op:
        case Map():
            return _map(op, operands, None)
        case Fused():
            head = _evaluate(op.head, operands[: len(op.head.operand_sizes)])
            return _map(op.tail, operands, head.reshape(op.shape))
        case Conv() | MatMul() | Depthwise() if op.zero_points:
            centred = [x.astype(np.float64) - zero for x, zero in zip(operands, op.zero_points, strict=True)]
            return _evaluate(replace(op, zero_points=None), centred).astype(np.int64).astype(np.int32)
        case Conv():
            return _conv(op, *operands)
        case MatMul():
            right = operands[1].reshape(op.batch, -1, op.columns).astype(operands[0].dtype, copy=False)
            return np.asarray(operands[0].reshape(op.batch, op.rows, -1) @ right)
        case PackedMatMul():
            return np.asarray(operands[0].reshape(op.batch, op.rows, -1) @ _unpacked(op, *operands[1:]))
        case Depthwise():
            taps = _taps(operands[0].reshape(op.image), op.window, 0)
            products = (
                tap * row for tap, row in zip(taps, operands[1].reshape(op.window.taps, -1), strict=True)
            )
            return np.asarray(sum(products))
        case Pool(combiner="add") if operands[0].itemsize == 1:
            return _evaluate(op, [operands[0].astype(np.int32)])
        case Pool():
            taps = _taps(
                operands[0].reshape(op.image), op.window, neutral_element(op.combiner, operands[0].dtype)
            )
            return np.asarray(functools.reduce(_COMBINERS[op.combiner], taps))
        case Resample():
            return _interpolate(_interpolate(operands[0].reshape(op.image), operands[2], 2), operands[1], 1)
        case Reduce():
            return np.asarray(
                _COMBINERS[op.combiner].reduce(operands[0].reshape(op.outer, op.extent, -1), axis=1)
            )
        case Softmax():
            return _softmax(operands[0].reshape(op.shape))
        case Attention():
            return _attention(op, operands)
        case RowMap():
            return _map(op.formula, operands, None)
        case TopK():
            return _top_k(op, operands[0].reshape(op.rows, op.extent))
        case Gather():
            indices = operands[1].reshape(op.batch, 1, op.count, 1)
            valid = (indices >= 0) & (indices < op.extent)
            x = operands[0].reshape(op.batch, op.outer, op.extent, op.inner)
            return np.where(valid, np.take_along_axis(x, np.where(valid, indices, 0), axis=2), 0)
        case Scatter():
            return _scatter(op, *operands)
        case Concat():
            return np.concatenate([part.reshape(op.rows, -1) for part in operands], axis=1)
        case Scan():
            return _scan(op, operands[0].reshape(op.shape))
        case Merge():
            return _merge(op, operands[0].reshape(op.rows, op.extent))
        case _:
            assert_never(op)


def _map(op: Map, operands: list[NDArray], head: NDArray | None) -> NDArray:
    values: list[NDArray] = []
    for step in op.steps:
        if step.view is not None:
            value = _leaf(step, op.shape, operands)
        elif step.op == "head":
            assert head is not None
            value = head
        elif step.op == "literal":
            value = np.asarray(step.value)
        elif step.op == "lookup":
            value = operands[step.slot][values[step.args[0]].astype(np.uint8)]
        elif step.op in ROW_REDUCTIONS:
            terms = np.broadcast_to(values[step.args[0]], op.shape)
            value = _COMBINERS[ROW_REDUCTIONS[step.op]].reduce(terms, axis=-1, keepdims=True)
        elif step.op == "cast":
            value = _before_cast(values[step.args[0]], step.dtype)
        else:
            value = FUNCTIONS[step.op].numpy(*(values[arg] for arg in step.args))
        values.append(np.asarray(value).astype(step.dtype, copy=False))
    return np.broadcast_to(values[-1], op.shape)


def _before_cast(values: NDArray, dtype: DType) -> NDArray:
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        return values
    lowest, highest = convertible(dtype)
    return np.asarray(np.minimum(np.fmax(values.astype(np.float32), lowest), highest)).astype(np.int64)


def _leaf(step: Step, shape: Shape, operands: list[NDArray]) -> NDArray:
    view = step.view
    assert view is not None
    if view.span(shape) is None:
        return np.zeros(shape, step.dtype)
    box = view.box or whole_box(shape)
    extents = tuple(stop - start for start, stop in box)
    first = view.offset + sum(start * stride for (start, _), stride in zip(box, view.strides, strict=True))
    if step.op == "load":
        flat = operands[step.slot]
        strides = [stride * flat.itemsize for stride in view.strides]
        inside: NDArray = np.ndarray(extents, flat.dtype, flat, first * flat.itemsize, strides)
    elif step.op == "index":
        grids = np.indices(extents, sparse=True)
        inside = np.asarray(
            first + sum(grid * stride for grid, stride in zip(grids, view.strides, strict=True))
        )
    else:
        inside = np.ones(extents, step.dtype)
    if view.box is None:
        return inside
    result = np.zeros(shape, step.dtype)
    result[tuple(slice(*bounds) for bounds in box)] = inside
    return result


def _taps(image: NDArray, window: Window, outside: float) -> Iterator[NDArray]:
    """For each tap, what every output reads there."""
    padded = np.pad(image, [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=outside)
    for tap in np.ndindex(*window.size):
        picks = []
        for axis, extent in enumerate(image.shape[1:3]):
            positions = (
                window.position(axis, 0, tap[axis]) + np.arange(window.output[axis]) * window.stride[axis]
            )
            picks.append(np.where((positions >= 0) & (positions < extent), positions, extent))
        yield padded[:, picks[0][:, None], picks[1]]


def _conv(op: Conv, image: NDArray, weights: NDArray) -> NDArray:
    channels = op.image[3] // op.groups
    by_tap = weights.reshape(op.window.taps, channels, op.groups, -1).transpose(0, 2, 1, 3)
    taps = _taps(image.reshape(op.image), op.window, 0)
    products = (
        tap.reshape(-1, op.groups, channels).swapaxes(0, 1) @ matrix
        for tap, matrix in zip(taps, by_tap, strict=True)
    )
    return np.asarray(sum(products)).swapaxes(0, 1)


def _unpacked(
    op: PackedMatMul, words: NDArray, scales: NDArray, zero_points: NDArray | None = None
) -> NDArray:
    def by_block(operand: NDArray) -> NDArray:
        panels = operand.reshape(op.batch, op.columns // PANEL, -1, PANEL)
        return panels.swapaxes(1, 2).reshape(op.batch, op.blocks, -1, op.columns)

    shifts = np.arange(32 - op.bits, -1, -op.bits, dtype=np.int32)[:, None]
    steps = (by_block(words)[..., None, :] << shifts) >> (32 - op.bits)
    weights = steps.reshape(op.batch, op.blocks, op.block, op.columns).astype(np.float32)
    if zero_points is not None:
        weights -= by_block(zero_points)
    weights *= by_block(scales)
    return np.asarray(weights.reshape(op.batch, op.depth, op.columns))


def _softmax(logits: NDArray) -> NDArray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _attention(op: Attention, operands: list[NDArray]) -> NDArray:
    queries, keys, values = (
        _leaf(Step("load", operands[slot].dtype, slot=slot, view=view), space, operands)
        for slot, (view, space) in enumerate(zip(op.views, op.spaces, strict=True))
    )
    scores = (keys @ (queries * np.float32(op.scale))[..., None])[..., 0]
    weights = _map(op.weights, operands, _softmax(_map(op.logits, operands, scores)))
    return np.asarray(weights[..., None, :] @ values)


def _top_k(op: TopK, x: NDArray) -> NDArray:
    if x.dtype.kind == "f":
        magnitude = np.abs(x).view(np.int32)
        x = np.where(np.isnan(x), np.iinfo(np.int32).min, np.where(x < 0, -magnitude, magnitude))
    keys = (x.astype(np.int64) << 32) + (2**32 - 1 - np.arange(op.extent))
    parts = np.split(keys, range(op.span, op.extent, op.span), axis=1)
    return np.concatenate([np.sort(part)[:, ::-1][:, : op.count] for part in parts], axis=1)


def _scan(op: Scan, x: NDArray) -> NDArray:
    direction = -1 if op.reverse else 1
    sums = np.cumsum(x[:, ::direction], axis=1, dtype=x.dtype)
    if op.exclusive:
        sums = np.concatenate([np.zeros_like(sums[:, :1]), sums[:, :-1]], axis=1)
    return sums[:, ::direction]


def _scatter(op: Scatter, x: NDArray, indices: NDArray, updates: NDArray) -> NDArray:
    result, taken = x.reshape(op.shape).copy(), np.flatnonzero((indices >= 0) & (indices < op.extent))
    updates = updates.reshape(op.outer, op.count, op.inner)
    if op.combiner in ("max", "min") and x.dtype.kind == "f":  # They pass over an update that is NaN.
        updates = np.where(np.isnan(updates), neutral_element(op.combiner, x.dtype), updates)
    if op.combiner:
        _COMBINERS[op.combiner].at(result.swapaxes(0, 1), indices[taken], updates.swapaxes(0, 1)[taken])
    else:
        rows, last = np.unique(indices[taken[::-1]], return_index=True)
        result[:, rows] = updates[:, taken[::-1][last]]
    return result


def _merge(op: Merge, keys: NDArray) -> NDArray:
    span = op.run * op.ways
    padded = np.pad(keys, [(0, 0), (0, -op.extent % span)], constant_values=keys.min())
    kept = np.sort(padded.reshape(op.rows, -1, span))[..., ::-1][..., : op.keep]
    return kept.reshape(op.rows, -1)[:, : op.shape[1]]


def _interpolate(image: NDArray, positions: NDArray, axis: int) -> NDArray:
    if positions.dtype.kind == "i":
        whole = 1 << POSITION_BITS
        return np.asarray(_interpolate(image.astype(np.float64), positions / whole, axis) * whole, np.int32)
    positions = np.clip(positions, 0, image.shape[axis] - 1)
    low, high = (image.take(side(positions).astype(np.intp), axis) for side in (np.floor, np.ceil))
    return np.asarray(low + (high - low) * (positions % 1).reshape(-1, *[1] * (3 - axis)))
