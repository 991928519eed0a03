"""Ops that search a sorted table, or combine the rows that they pick from one."""

from __future__ import annotations

import math

import numpy as np
from ai_edge_litert.schema_py_generated import CombinerType

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Literal, call, select
from tflgpu_core.ops._indexing import flat_index
from tflgpu_core.ops._scattering import scatter
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import columns, extents, indices, outside, unscaled
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known, real_result, rule
from tflgpu_core.tflite.model import DTYPES
from tflgpu_kernels.primitives.formula import FLOAT32, INT32

_FEW_BOUNDARIES = 16  # Up to here one kernel compares with them all.


def _search(builder: Builder, table: Array, x: Expr) -> Array:
    """For each value, the last position of an ascending table that is not above it, or else 0."""
    position, left = builder.full((), 0, INT32), table.size
    while left > 1:
        middle = builder.compute(position + builder.constant(left // 2, INT32))
        position = builder.compute(select(x < builder.gather(table, middle, 0), position, middle))
        left -= left // 2
    return builder.compute(position, x.shape)


@lowers("BUCKETIZE")
def bucketize(op: Op) -> Expr:
    """Counts the boundaries that are not above the value, which for a NaN is all of them."""
    x, given, builder = unscaled(op, 0).cast(FLOAT32), op.options("BucketizeOptions").boundaries, op.builder
    boundaries = np.asarray(() if given is None else given, FLOAT32)
    if not (boundaries[:-1] <= boundaries[1:]).all():
        raise InvalidModelError("its boundaries must be sorted")
    if boundaries.size > _FEW_BOUNDARIES:
        table = builder.constant(boundaries)
        position = _search(builder, table, x)
        return select(x < builder.gather(table, position, 0), position, position + 1)
    bucket: Expr = Literal(x.shape, INT32, boundaries.size)
    for boundary in boundaries:
        bucket -= (x < builder.constant(boundary)).cast(INT32)
    return bucket


@rule("the keys must be known at compile time, and rise strictly")
def rising_keys(op: Op) -> bool:
    return op.is_static(1) and bool(((keys := op.data(1).ravel())[:-1] < keys[1:]).all())


@lowers("HASHTABLE_LOOKUP", rising_keys)
def hashtable_lookup(op: Op) -> list[Expr]:
    """Gives the row of each key, or zeros, and whether there was one."""
    wanted, keys, rows, builder = indices(op, 0), indices(op, 1), unscaled(op, 2), op.builder
    if (wanted.rank, keys.rank) != (1, 1) or keys.shape != rows.shape[:1] or not keys.size:
        raise InvalidModelError(
            f"it cannot look up {list(wanted.shape)} among keys {list(keys.shape)} of rows {list(rows.shape)}"
        )
    position = _search(builder, keys, wanted)
    found = builder.compute(call("eq", builder.gather(keys, position, 0), wanted))
    return [
        builder.gather(rows, builder.compute(select(found, position, -1)), 0),
        found.cast(DTYPES["UINT8"]),
    ]


@lowers("EMBEDDING_LOOKUP_SPARSE", real_result, known(2, "dense shape"))
def embedding_lookup_sparse(op: Op) -> Expr:
    """Combines weighted rows of a table. All coordinates of an entry but the last name its bag."""
    ids, points, weights, table = indices(op, 0), indices(op, 1), op.input(3, rank=1), op.input(4)
    shape, builder = extents(op, 2, "dense shape"), op.builder
    if not shape or table.rank < 2 or ids.shape != weights.shape or points.shape != (ids.size, len(shape)):
        given = ", ".join(str(list(each.shape)) for each in (ids, points, weights, table))
        raise InvalidModelError(f"its ids, indices, weights and table do not match: {given}")
    op.forbid(outside(ids, table.shape[0] - 1), f"an index is out of range for an axis of {table.shape[0]}")
    bags = builder.compute(flat_index(columns(builder, points)[:-1], shape[:-1]), ids.shape)
    op.forbid(bags < 0, f"an index is out of range for the shape {list(shape)}")
    weights = weights.reshape(ids.size, *(1,) * (table.rank - 1))

    def totals(terms: Expr) -> Array:
        zeros = builder.full((math.prod(shape[:-1]), *terms.shape[1:]), 0, FLOAT32)
        return scatter(builder, zeros, bags, builder.compute(terms), 0, "add")

    result: Expr = totals(builder.gather(table, ids, 0) * weights)
    combiner = op.options("EmbeddingLookupSparseOptions").combiner
    if combiner in (CombinerType.MEAN, CombinerType.SQRTN):
        earlier, later = (builder.slice(bags, [range(ids.size)[part]]) for part in np.s_[:-1, 1:])
        op.forbid(later < earlier, "its indices are out of order")  # LiteRT would divide a bag twice.
        norms = totals(weights) if combiner == CombinerType.MEAN else call("sqrt", totals(weights * weights))
        result = select(totals(Literal(weights.shape, FLOAT32, 1)) > 0, result / norms, 0)
    return builder.compute(result).reshape(*shape[:-1], *table.shape[1:])
