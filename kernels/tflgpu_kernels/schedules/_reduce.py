"""The schedules of a reduction and of a softmax."""

from __future__ import annotations

from tflgpu_kernels.primitives.formula import ceil_div
from tflgpu_kernels.primitives.kinds import Reduce, Softmax
from tflgpu_kernels.schedules._grid import ceil_power_of_two, choose_lanes, floor_power_of_two, make_grid
from tflgpu_kernels.schedules.kernel import Kernel, KernelSpec
from tflgpu_kernels.schedules.render import Launch, render

_GPU_WORK_GROUP = 256
_GPU_ITEMS_PER_CORE = 1024
_GPU_MIN_TERMS_PER_ITEM = 4


def schedule_reduce(primitive: Reduce, spec: KernelSpec) -> Kernel:
    shares_sums = spec.traits.schedule == "gpu" and not spec.traits.staged
    return (_in_work_groups if shares_sums else _in_work_items)(primitive, spec)


def _in_work_items(primitive: Reduce, spec: KernelSpec) -> Kernel:
    grid = make_grid(primitive.outer, primitive.inner, spec.traits, cost=primitive.extent)
    # With nothing inside the reduced axis, the vectors run along that axis itself.
    along = choose_lanes(primitive.extent, spec.traits) if primitive.inner == 1 else 1
    chains = min(4, primitive.extent // along)
    return render(
        "reduce",
        "reduce_cpu.cl",
        spec,
        grid.launch,
        {"x": 0},
        grid=grid,
        op=primitive,
        along=along,
        chains=chains,
    )


def _in_work_groups(primitive: Reduce, spec: KernelSpec) -> Kernel:
    traits = spec.traits
    lanes = choose_lanes(primitive.inner, traits)
    vectors = primitive.inner // lanes
    outputs = primitive.outer * vectors
    work_group = floor_power_of_two(min(_GPU_WORK_GROUP, traits.max_work_group))
    # Split each sum until the chip is full. A thin row needs a warp's worth anyway, to read coalesced.
    wanted = max(ceil_div(_GPU_ITEMS_PER_CORE * traits.cores, outputs), 32 // vectors)
    most = min(work_group, floor_power_of_two(primitive.extent // _GPU_MIN_TERMS_PER_ITEM))
    candidates = list(
        dict.fromkeys(min(most, count) for count in (ceil_power_of_two(wanted), 1, 8, 32, most))
    )
    splits = candidates[spec.choice]
    across = min(work_group // splits, ceil_power_of_two(vectors))
    down = work_group // splits // across
    groups_across = ceil_div(vectors, across)
    groups = groups_across * ceil_div(primitive.outer, down)
    launch = Launch((groups * work_group,), (work_group,), lanes, aligned=True)
    return render(
        "reduce",
        "reduce_gpu.cl",
        spec,
        launch,
        {"x": 0},
        choices=len(candidates),
        op=primitive,
        across=across,
        splits=splits,
        down=down,
        groups_across=groups_across,
    )


_MAX_KEPT = 1 << 16  # Exponentials on a CPU's stack. Otherwise each is computed twice.
_OPERATIONS_PER_VECTOR = 40


def schedule_softmax(primitive: Softmax, spec: KernelSpec) -> Kernel:
    traits, extent = spec.traits, primitive.extent
    lanes = choose_lanes(extent, traits)
    if traits.schedule == "gpu" and not traits.staged:
        work_group = floor_power_of_two(min(_GPU_WORK_GROUP, traits.max_work_group))
        splits = min(work_group, floor_power_of_two(extent // lanes))
        groups = ceil_div(primitive.rows, work_group // splits)
        launch = Launch((groups * work_group,), (work_group,), lanes, aligned=True)
        return render("softmax", "softmax_gpu.cl", spec, launch, {"x": 0}, op=primitive, splits=splits)
    grid = make_grid(primitive.rows, 1, traits, cost=_OPERATIONS_PER_VECTOR * ceil_div(extent, lanes))
    launch = Launch(grid.launch.global_size, grid.launch.local_size, lanes, aligned=extent % lanes == 0)
    keeps = traits.is_cpu and extent <= _MAX_KEPT
    return render("softmax", "softmax_cpu.cl", spec, launch, {"x": 0}, grid=grid, op=primitive, keeps=keeps)
