"""Schedules of the primitives that depend on the order along an axis: scan and merge."""

from __future__ import annotations

from tflgpu_kernels._grid import make_grid
from tflgpu_kernels._kernel import Kernel, Site
from tflgpu_kernels._primitives import Merge, Scan
from tflgpu_kernels._render import render


def schedule_scan(primitive: Scan, site: Site) -> Kernel:
    grid = make_grid(primitive.outer, primitive.inner, site.target, cost=primitive.extent)
    return render("scan", "scan.cl", site, grid.launch, {"x": 0}, grid=grid, op=primitive)


def schedule_merge(primitive: Merge, site: Site) -> Kernel:
    """The grid covers the operand, not the result: each key finds its own place."""
    cost = primitive.ways * primitive.run.bit_length()
    grid = make_grid(primitive.rows, primitive.extent, site.target, cost=cost, lanes=1)
    return render("merge", "merge.cl", site, grid.launch, {"keys": 0}, grid=grid, op=primitive)
