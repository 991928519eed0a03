"""The schedules of a reduction."""

from __future__ import annotations

from tflgpu_kernels._formula import ceil_div
from tflgpu_kernels._grid import ceil_power_of_two, choose_lanes, floor_power_of_two, make_grid
from tflgpu_kernels._kernel import Kernel, Site
from tflgpu_kernels._primitives import Reduce
from tflgpu_kernels._render import Launch, render

_GPU_WORK_GROUP = 256
_GPU_ITEMS_PER_UNIT = 1024
_GPU_MIN_TERMS_PER_ITEM = 4


def schedule_reduce(primitive: Reduce, site: Site) -> Kernel:
    shares_sums = site.target.schedule == "gpu" and not site.target.staged
    return (_in_work_groups if shares_sums else _in_work_items)(primitive, site)


def _in_work_items(primitive: Reduce, site: Site) -> Kernel:
    grid = make_grid(primitive.outer, primitive.inner, site.target, cost=primitive.extent)
    # With nothing inside the reduced axis, the vectors run along that axis itself.
    along = choose_lanes(primitive.extent, site.target) if primitive.inner == 1 else 1
    chains = min(4, primitive.extent // along)
    return render(
        "reduce",
        "reduce_cpu.cl",
        site,
        grid.launch,
        {"x": 0},
        grid=grid,
        op=primitive,
        along=along,
        chains=chains,
    )


def _in_work_groups(primitive: Reduce, site: Site) -> Kernel:
    target = site.target
    lanes = choose_lanes(primitive.inner, target)
    vectors = primitive.inner // lanes
    outputs = primitive.outer * vectors
    work_group = floor_power_of_two(min(_GPU_WORK_GROUP, target.max_work_group))
    # Split each sum until the chip is full. A thin row needs a warp's worth anyway, to read coalesced.
    wanted = max(ceil_div(_GPU_ITEMS_PER_UNIT * target.compute_units, outputs), 32 // vectors)
    most = min(work_group, floor_power_of_two(primitive.extent // _GPU_MIN_TERMS_PER_ITEM))
    candidates = list(
        dict.fromkeys(min(most, count) for count in (ceil_power_of_two(wanted), 1, 8, 32, most))
    )
    splits = candidates[site.choice]
    across = min(work_group // splits, ceil_power_of_two(vectors))
    down = work_group // splits // across
    groups_across = ceil_div(vectors, across)
    groups = groups_across * ceil_div(primitive.outer, down)
    launch = Launch((groups * work_group,), (work_group,), lanes, aligned=True)
    return render(
        "reduce",
        "reduce_gpu.cl",
        site,
        launch,
        {"x": 0},
        choices=len(candidates),
        op=primitive,
        across=across,
        splits=splits,
        down=down,
        groups_across=groups_across,
    )
