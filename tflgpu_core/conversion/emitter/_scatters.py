"""Writes a `Scatter`. The accelerator cannot write at an index, so each row fetches its own updates."""

from __future__ import annotations

import numpy as np

from tflgpu_core.conversion.emitter import integers
from tflgpu_core.conversion.emitter._formulas import apply_function
from tflgpu_core.conversion.emitter._products import Origin, Products
from tflgpu_core.conversion.emitter.elementwise import binary, cast, mul, sub
from tflgpu_core.conversion.emitter.integers import Number, number
from tflgpu_core.conversion.emitter.movement import expand, gather, transpose
from tflgpu_core.conversion.emitter.reductions import reduce, reduce_number
from tflgpu_core.conversion.emitter.terms import Term, constant
from tflgpu_core.graph.builder import Unsupported
from tflgpu_kernels.primitives.formula import DType, NDArray
from tflgpu_kernels.primitives.kinds import Combiner, MatMul, Scatter, neutral_element

_GROUP = 8  # So many updates of a row are combined in one round.
_MOST_PAIRS = 1 << 24  # Of a row and an update. As floats they take half of WebGPU's default buffer.
_FEW_PAIRS = 1 << 20  # A larger sum is a matrix product.


def emit_scatter(
    op: Scatter, x: Number, indices: Term, updates: Number, dtype: DType, products: Products
) -> Number:
    x = tuple(limb.reshape(*op.shape) for limb in x)
    updates = tuple(limb.reshape(op.outer, op.count, op.inner) for limb in updates)
    if indices.data is not None:
        result = _at_constants(op, x, indices.data.ravel(), updates, dtype)
    elif op.combiner is None:
        result = _replaced(op, x, indices, updates)
    else:
        totals = _totals(op, op.combiner, indices, updates, dtype, products)
        result = apply_function(op.combiner, dtype, x, totals)
    return tuple(expand(limb, op.shape) for limb in result)


def _picked(updates: Number, positions: Term) -> Number:
    return tuple(gather(limb, positions, 1) for limb in updates)


def _at_constants(op: Scatter, x: Number, rows: NDArray, updates: Number, dtype: DType) -> Number:
    order = np.argsort(rows, kind="stable")
    order = order[(rows[order] >= 0) & (rows[order] < op.extent)]
    if not order.size:
        return x
    rows = rows[order]
    while op.combiner and (rows[:-1] == rows[1:]).any():
        rows, updates = _combined_in_groups(op.combiner, rows, order, updates, dtype)
        order = np.arange(rows.size)
    last = np.searchsorted(rows, np.arange(op.extent), side="right") - 1
    is_hit = constant((rows[last] == np.arange(op.extent))[:, None])
    picked = _picked(updates, constant(order[last]))
    return integers.select(
        is_hit, apply_function(op.combiner, dtype, x, picked) if op.combiner else picked, x
    )


def _combined_in_groups(
    combiner: Combiner, rows: NDArray, order: NDArray, updates: Number, dtype: DType
) -> tuple[NDArray, Number]:
    """Gives fewer updates and their rows. `rows` ascends, and `order` says where each update lies."""
    places = (np.arange(rows.size) - np.searchsorted(rows, rows)) % _GROUP
    groups = np.cumsum(places == 0) - 1
    members = np.full((groups[-1] + 1, places.max() + 1), -1)
    members[groups, places] = order
    outer, _, inner = updates[0].shape
    picked = _picked(updates, constant(np.maximum(members, 0)))
    terms = tuple(limb.reshape(outer, *members.shape, inner) for limb in picked)
    return rows[places == 0], _reduced(combiner, constant(members >= 0), terms, dtype)


def _reduced(combiner: Combiner, mask: Term, terms: Number, dtype: DType) -> Number:
    """For each row of the mask, combines the terms `[outer, rows or 1, columns, inner]` that it chooses."""
    (outer, _, _, inner), neutral = terms[0].shape, number(np.array(neutral_element(combiner, dtype), dtype))
    chosen = integers.select(mask.reshape(*mask.shape, 1), terms, neutral)
    chosen = tuple(expand(limb, (outer, *mask.shape, inner)) for limb in chosen)
    totals = (
        expand(limb, (outer, mask.shape[0], 1, inner)) for limb in reduce_number(combiner, chosen, 2, dtype)
    )
    return tuple(limb.reshape(outer, mask.shape[0], inner) for limb in totals)


def _hits(op: Scatter, indices: Term, width: int = 1) -> Term:
    """Whether each row is that of each update. The caller needs `width` values for each such pair."""
    if op.extent * op.count * width > _MOST_PAIRS:
        raise Unsupported(
            f"the accelerator has no scatter, and it is too much to compare {op.count:,} indices "
            f"that arrive at run time with each of {op.extent:,} rows"
        )
    hits = binary("EQUAL", indices.reshape(1, op.count), constant(np.arange(op.extent)[:, None]))
    return expand(hits, (op.extent, op.count))


def _replaced(op: Scatter, x: Number, indices: Term, updates: Number) -> Number:
    ordinals = mul(cast(_hits(op, indices), "int32"), constant(np.arange(op.count) + 1))
    last = expand(reduce("max", ordinals, 1, op.count), (op.extent, 1))
    if op.count > 1:
        updates = _picked(updates, expand(binary("MAXIMUM", sub(last, 1), 0), last.shape))
    return integers.select(binary("GREATER", last, 0), updates, x)


def _totals(
    op: Scatter, combiner: Combiner, indices: Term, updates: Number, dtype: DType, products: Products
) -> Number:
    width = op.outer * op.inner
    if combiner == "add" and dtype.kind == "f" and width > 1 and op.extent * op.count * width > _FEW_PAIRS:
        # The price is that an update which is not finite makes a NaN of the other rows.
        ones, columns = cast(_hits(op, indices), "float32"), transpose(updates[0], (1, 0, 2))
        sums = products.matmul(MatMul(1, op.extent, op.count, width), ones, columns, Origin())
        return (transpose(sums.reshape(op.extent, op.outer, op.inner), (1, 0, 2)),)
    terms = tuple(limb.reshape(op.outer, 1, op.count, op.inner) for limb in updates)
    return _reduced(combiner, _hits(op, indices, width), terms, dtype)
