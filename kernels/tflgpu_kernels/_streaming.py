"""Schedules of the primitives that do little work per element: map, concat, gather and resample."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from tflgpu_kernels._formula import INT32, Map, Step, View
from tflgpu_kernels._grid import choose_lanes, make_grid
from tflgpu_kernels._kernel import Kernel, Site
from tflgpu_kernels._primitives import Concat, Gather, Resample
from tflgpu_kernels._render import render


def schedule_map(primitive: Map, site: Site) -> Kernel:
    # Axes merge only where the store allows it too.
    placed = Step("index", INT32, view=site.store or View.contiguous(primitive.shape))
    merged = Map(primitive.shape, (*primitive.steps, placed)).coalesced()
    tail, store = Map(merged.shape, merged.steps[:-1]), merged.steps[-1].view
    lanes = None if store and store.strides[-1] == 1 else 1
    grid = make_grid(math.prod(tail.shape[:-1]), tail.shape[-1], site.target, len(tail.steps), lanes)
    return render("map", "map.cl", replace(site, tail=tail, store=store), grid.launch, {}, grid=grid)


def schedule_concat(primitive: Concat, site: Site) -> Kernel:
    # No vector may straddle two operands.
    lanes = math.gcd(choose_lanes(primitive.shape[-1], site.target), *primitive.widths)
    grid = make_grid(primitive.rows, primitive.shape[-1], site.target, cost=2, lanes=lanes)
    pointers = {f"part{slot}": slot for slot in range(len(primitive.widths))}
    parts = tuple(zip(pointers, primitive.widths, itertools.accumulate(primitive.widths), strict=True))
    return render("concat", "concat.cl", site, grid.launch, pointers, grid=grid, parts=parts)


def schedule_gather(primitive: Gather, site: Site) -> Kernel:
    grid = make_grid(math.prod(primitive.shape[:-1]), primitive.inner, site.target, cost=4)
    return render("gather", "gather.cl", site, grid.launch, {"x": 0, "indices": 1}, grid=grid, op=primitive)


def schedule_resample(primitive: Resample, site: Site) -> Kernel:
    grid = make_grid(math.prod(primitive.shape[:-1]), primitive.shape[-1], site.target, cost=10)
    pointers = {"x": 0, "ys": 1, "xs": 2}
    return render("resample", "resample.cl", site, grid.launch, pointers, grid=grid, op=primitive)
