"""The schedules of a selection. Both hold the best keys so far, and look only at elements that beat them."""

from __future__ import annotations

from tflgpu_kernels.primitives.kinds import TopK
from tflgpu_kernels.schedules._grid import ceil_power_of_two, choose_lanes, floor_power_of_two, make_grid
from tflgpu_kernels.schedules.kernel import Kernel, KernelSpec
from tflgpu_kernels.schedules.render import Launch, render

_GPU_WORK_GROUP = 256
_GPU_ELEMENTS_PER_ITEM = 4
_GPU_MIN_SHARED_SPAN = 64
_OPERATIONS_PER_KEY = 100  # A key that is kept has displaced several, and each has gone through the heap.


def schedule_top_k(op: TopK, spec: KernelSpec) -> Kernel:
    traits, parts = spec.traits, op.rows * op.parts
    if traits.schedule == "gpu" and not traits.staged and op.span >= _GPU_MIN_SHARED_SPAN:
        work_group = floor_power_of_two(
            min(_GPU_WORK_GROUP, traits.max_work_group, ceil_power_of_two(op.span))
        )
        room = traits.local_memory // 8 - 2 * op.count - 1
        batch = min(_GPU_ELEMENTS_PER_ITEM * work_group, op.span, room)
        launch = Launch((parts * work_group,), (work_group,), 1, aligned=True)
        return render("top_k", "top_k_gpu.cl", spec, launch, {"x": 0}, op=op, batch=batch)
    along = choose_lanes(op.span, traits) if traits.schedule == "cpu" else 1
    grid = make_grid(parts, 1, traits, cost=op.span // 2 + _OPERATIONS_PER_KEY * op.count)
    return render("top_k", "top_k_cpu.cl", spec, grid.launch, {"x": 0}, op=op, grid=grid, along=along)
