"""The schedules of a softmax."""

from __future__ import annotations

from tflgpu_kernels._formula import ceil_div
from tflgpu_kernels._grid import choose_lanes, floor_power_of_two, make_grid
from tflgpu_kernels._kernel import Kernel, Site
from tflgpu_kernels._primitives import Softmax
from tflgpu_kernels._render import Launch, render

_GPU_WORK_GROUP = 256
_MAX_KEPT = 1 << 16  # Exponentials on a CPU's stack. Otherwise each is computed twice.
_OPERATIONS_PER_VECTOR = 40


def schedule_softmax(primitive: Softmax, site: Site) -> Kernel:
    target, extent = site.target, primitive.extent
    lanes = choose_lanes(extent, target)
    if target.schedule == "gpu" and not target.staged:
        work_group = floor_power_of_two(min(_GPU_WORK_GROUP, target.max_work_group))
        splits = min(work_group, floor_power_of_two(extent // lanes))
        groups = ceil_div(primitive.rows, work_group // splits)
        launch = Launch((groups * work_group,), (work_group,), lanes, aligned=True)
        return render("softmax", "softmax_gpu.cl", site, launch, {"x": 0}, op=primitive, splits=splits)
    grid = make_grid(primitive.rows, 1, target, cost=_OPERATIONS_PER_VECTOR * ceil_div(extent, lanes))
    launch = Launch(grid.launch.global_size, grid.launch.local_size, lanes, aligned=extent % lanes == 0)
    keeps = target.is_cpu and extent <= _MAX_KEPT
    return render("softmax", "softmax_cpu.cl", site, launch, {"x": 0}, grid=grid, op=primitive, keeps=keeps)
