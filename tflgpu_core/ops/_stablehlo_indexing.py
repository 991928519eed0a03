"""StableHLO's gather and scatter, which read and update a window of the operand at each start index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.expr import Array, Expr, Literal, clamp
from tflgpu_core.ops._indexing import flat_index
from tflgpu_core.ops._scattering import scatter
from tflgpu_core.ops.calls import ops_of_body
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import along, columns, indices, listed, unscaled
from tflgpu_core.ops.registry import lowers
from tflgpu_kernels.primitives.formula import INT32, INT64, Shape
from tflgpu_kernels.primitives.kinds import Combiner, Pair

_COMBINERS: dict[tuple[str, ...], Combiner | None] = {
    (): None,
    ("STABLEHLO_ADD",): "add",
    ("STABLEHLO_MULTIPLY",): "mul",
    ("STABLEHLO_MAXIMUM",): "max",
    ("STABLEHLO_MINIMUM",): "min",
}


class _Windows(NamedTuple):
    """All windows, as rows of the operand. They are the gather's result, or the scatter's updates."""

    shape: Shape
    operand: Shape  # As `[outer, rows, inner]`. The windows take the outer and inner axes whole.
    rows: Array  # -1 outside the operand.
    order: list[int]  # The permutation of `shape` that gives `[outer, rows, inner]`.


def _operand_axes(window_axes: Sequence[int], dropped: Sequence[int], rank: int) -> dict[int, int]:
    """For each axis of the windows that runs within one, its axis of the operand."""
    kept = [axis for axis in range(rank) if axis not in dropped]
    if not len(window_axes) == len(kept) == rank - len(dropped) or window_axes != sorted({*window_axes}):
        raise InvalidModelError(
            f"its window axes {window_axes} and dropped axes {dropped} do not fit rank {rank}"
        )
    return dict(zip(window_axes, kept, strict=True))


def _starts(op: Op, vector_axis: int, axes: Sequence[int], rank: int) -> tuple[Shape, dict[int, Array]]:
    """The shape of the batch of windows, and their starts on each indexed axis of the operand."""
    points = indices(op, 1)
    if vector_axis == points.rank:
        points = points.reshape(*points.shape, 1)
    if not 0 <= vector_axis < points.rank or not points.shape[vector_axis] == len(axes) == len(
        {*axes} & {*range(rank)}
    ):
        raise InvalidModelError(
            f"axis {vector_axis} of indices {list(points.shape)} cannot address axes {axes}"
        )
    points = op.builder.transpose(points, sorted(range(points.rank), key=lambda axis: axis == vector_axis))
    return points.shape[:-1], dict(zip(axes, columns(op.builder, points), strict=True))


def _locate(
    op: Op,
    sizes: Shape,
    operand_axes: dict[int, int],
    batch: Shape,
    starts: dict[int, Array],
    bounds: Sequence[Pair],
) -> _Windows:
    """`sizes` is a window's shape, and `bounds` are those that its start is clamped to."""
    whole, rank, others = op.shape(0), len(operand_axes) + len(batch), iter(batch)
    if not operand_axes.keys() <= {*range(rank)}:
        raise InvalidModelError(f"its window axes {list(operand_axes)} do not exist at rank {rank}")
    shape = tuple(sizes[operand_axes[at]] if at in operand_axes else next(others) for at in range(rank))
    cut = [axis for axis, extent in enumerate(whole) if axis in starts or sizes[axis] != extent]
    span = range(cut[0], cut[-1] + 1) if cut else range(0)
    outer = [at for at, axis in operand_axes.items() if axis < span.start]
    inner = [at for at, axis in operand_axes.items() if axis >= span.stop]
    # These keep their order, which is that in which the CPU applies updates that overlap.
    middle = [at for at in range(rank) if at not in (*outer, *inner)]
    grid = tuple(shape[at] for at in middle)
    coordinates: dict[int, Expr] = dict.fromkeys(span, Literal((), INT32, 0))
    for axis, start in starts.items():
        spread = start.reshape(*(1 if at in operand_axes else shape[at] for at in middle))
        coordinates[axis] = clamp(spread.cast(INT64), *bounds[axis]).cast(INT32)
    for at in operand_axes.keys() & middle:
        coordinates[operand_axes[at]] += along(middle.index(at), grid)
    parts = whole[: span.start], whole[span.start : span.stop], whole[span.stop :]
    rows = op.builder.compute(flat_index(list(coordinates.values()), parts[1]), grid)
    return _Windows(shape, tuple(map(math.prod, parts)), rows, [*outer, *middle, *inner])


@lowers("STABLEHLO_GATHER")
def gather_windows(op: Op) -> Expr:
    """A window moves as far as is needed to lie inside the operand."""
    x, options, builder = unscaled(op, 0), op.options("StablehloGatherOptions"), op.builder
    sizes, collapsed = tuple(listed(options.sliceSizes)), listed(options.collapsedSliceDims)
    operand_axes = _operand_axes(listed(options.offsetDims), collapsed, x.rank)
    if (
        len(sizes) != x.rank
        or any(not 0 <= size <= extent for size, extent in zip(sizes, x.shape, strict=True))
        or any(sizes[axis] != 1 for axis in collapsed)
    ):
        raise InvalidModelError(
            f"it cannot take slices {list(sizes)} of {list(x.shape)} and drop axes {collapsed}"
        )
    batch, starts = _starts(op, options.indexVectorDim, listed(options.startIndexMap), x.rank)
    bounds = [(0, extent - size) for extent, size in zip(x.shape, sizes, strict=True)]
    windows = _locate(op, sizes, operand_axes, batch, starts, bounds)
    picked = builder.gather(x.reshape(*windows.operand), windows.rows, 1)
    picked = picked.reshape(*(windows.shape[at] for at in windows.order))
    return builder.transpose(picked, np.argsort(windows.order).tolist())


@lowers("STABLEHLO_SCATTER")
def scatter_windows(op: Op) -> Expr:
    """The elements of a window that lie outside the operand are skipped."""
    x, updates, options = unscaled(op, 0), unscaled(op, 2), op.options("StablehloScatterOptions")
    if (body := ops_of_body(op)) not in _COMBINERS:
        raise InvalidModelError("its body must be empty, or one StableHLO sum, product, maximum or minimum")
    operand_axes = _operand_axes(listed(options.updateWindowDims), listed(options.insertedWindowDims), x.rank)
    given = {operand_axes[at]: size for at, size in enumerate(updates.shape) if at in operand_axes}
    sizes = tuple(given.get(axis, 1) for axis in range(x.rank))
    batch, starts = _starts(op, options.indexVectorDim, listed(options.scatterDimsToOperandDims), x.rank)
    bounds = [(-size, extent) for extent, size in zip(x.shape, sizes, strict=True)]
    windows = _locate(op, sizes, operand_axes, batch, starts, bounds)
    if updates.shape != windows.shape:
        raise InvalidModelError(
            f"its updates must have the shape {list(windows.shape)}, not {list(updates.shape)}"
        )
    outer, _, inner = windows.operand
    updates = op.builder.transpose(updates, windows.order).reshape(outer, windows.rows.size, inner)
    result = scatter(op.builder, x.reshape(*windows.operand), windows.rows, updates, 1, _COMBINERS[body])
    return result.reshape(*x.shape)
