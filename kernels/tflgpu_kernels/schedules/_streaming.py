"""Schedules of the primitives that do little per element."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tflgpu_kernels.primitives.formula import INT32, Map, Step, View
from tflgpu_kernels.primitives.kinds import POSITION_BITS, Concat, Gather, Merge, Resample, Scan, Scatter
from tflgpu_kernels.schedules._grid import choose_lanes, make_grid
from tflgpu_kernels.schedules.kernel import Kernel, KernelSpec
from tflgpu_kernels.schedules.render import render


def schedule_map(primitive: Map, spec: KernelSpec) -> Kernel:
    # Axes merge only where the store allows it too.
    placed = Step("index", INT32, view=spec.store or View.contiguous(primitive.shape))
    merged = Map(primitive.shape, (*primitive.steps, placed)).coalesced()
    tail, store = Map(merged.shape, merged.steps[:-1]), merged.steps[-1].view
    lanes = None if store and store.strides[-1] == 1 else 1
    grid = make_grid(math.prod(tail.shape[:-1]), tail.shape[-1], spec.traits, len(tail.steps), lanes)
    return render("map", "map.cl", replace(spec, tail=tail, store=store), grid.launch, {}, grid=grid)


def schedule_concat(primitive: Concat, spec: KernelSpec) -> Kernel:
    # No vector may straddle two operands.
    lanes = math.gcd(choose_lanes(primitive.shape[-1], spec.traits), *primitive.widths)
    grid = make_grid(primitive.rows, primitive.shape[-1], spec.traits, cost=2, lanes=lanes)
    pointers = {f"part{slot}": slot for slot in range(len(primitive.widths))}
    parts = tuple(zip(pointers, primitive.widths, itertools.accumulate(primitive.widths), strict=True))
    return render("concat", "concat.cl", spec, grid.launch, pointers, grid=grid, parts=parts)


def schedule_gather(primitive: Gather, spec: KernelSpec) -> Kernel:
    grid = make_grid(math.prod(primitive.shape[:-1]), primitive.inner, spec.traits, cost=4)
    return render("gather", "gather.cl", spec, grid.launch, {"x": 0, "indices": 1}, grid=grid, op=primitive)


def schedule_scatter(primitive: Scatter, spec: KernelSpec) -> Kernel:
    """In place, the grid covers only the updates. Its vectors must then not overlap."""
    lanes, rows = choose_lanes(primitive.inner, spec.traits), primitive.extent
    if spec.in_place:
        lanes, rows = math.gcd(lanes, primitive.inner), primitive.count
    search = primitive.count.bit_length() if primitive.ascending else primitive.count
    grid = make_grid(primitive.outer * rows, primitive.inner, spec.traits, cost=2 + search, lanes=lanes)
    pointers = {"x": 0, "indices": 1, "updates": 2}
    return render(
        "scatter", "scatter.cl", spec, grid.launch, pointers, grid=grid, op=primitive, in_place=spec.in_place
    )


def schedule_resample(primitive: Resample, spec: KernelSpec) -> Kernel:
    grid = make_grid(math.prod(primitive.shape[:-1]), primitive.shape[-1], spec.traits, cost=10)
    pointers = {"x": 0, "ys": 1, "xs": 2}
    one = 1 if spec.operands[0].dtype.kind == "f" else 1 << POSITION_BITS
    return render("resample", "resample.cl", spec, grid.launch, pointers, grid=grid, op=primitive, one=one)


def schedule_scan(primitive: Scan, spec: KernelSpec) -> Kernel:
    grid = make_grid(primitive.outer, primitive.inner, spec.traits, cost=primitive.extent)
    return render("scan", "scan.cl", spec, grid.launch, {"x": 0}, grid=grid, op=primitive)


def schedule_merge(primitive: Merge, spec: KernelSpec) -> Kernel:
    """The grid covers the operand, not the result: each key finds its own place."""
    cost = primitive.ways * primitive.run.bit_length()
    grid = make_grid(primitive.rows, primitive.extent, spec.traits, cost=cost, lanes=1)
    return render("merge", "merge.cl", spec, grid.launch, {"keys": 0}, grid=grid, op=primitive)
