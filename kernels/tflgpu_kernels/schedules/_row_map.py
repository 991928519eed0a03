"""The schedules of a formula with row reductions: a pass over the row for each, then one to store."""

from __future__ import annotations

import math
from typing import NamedTuple

from tflgpu_kernels.primitives.formula import FLOAT32, ceil_div
from tflgpu_kernels.primitives.functions import FUNCTIONS
from tflgpu_kernels.primitives.kinds import ROW_REDUCTIONS, RowMap, neutral_element, varies_along_rows
from tflgpu_kernels.schedules import _c
from tflgpu_kernels.schedules._epilogue import Epilogue
from tflgpu_kernels.schedules._grid import choose_lanes, floor_power_of_two, make_grid
from tflgpu_kernels.schedules.kernel import Kernel, KernelSpec
from tflgpu_kernels.schedules.render import Launch, render

_GPU_WORK_GROUP = 256
_GPU_VECTORS_PER_ITEM = (2, 1, 8)


class _Pass(NamedTuple):
    scalars: tuple[str, ...]  # Statements for the whole row.
    vectors: tuple[str, ...]  # Statements for each vector of it.
    term: str
    result: str = ""  # The scalar that the terms are combined into. The last pass stores them instead.
    combine: str = ""  # A format of the two sides, `a` and `b`.
    neutral: str = ""


def _passes(op: RowMap, vectors: Epilogue) -> tuple[_Pass, ...]:
    steps, varies = op.formula.steps, varies_along_rows(op.formula)
    scalars = Epilogue(op.formula, vectors.operands, 1, aligned=False, prefix="u")

    def make(start: int, stop: int, term: int) -> _Pass:
        needed = {term}
        for position in range(term, -1, -1):
            if position in needed and varies[position]:
                needed.update(steps[position].args)
        return _Pass(
            tuple(scalars.definition(at) for at in range(start, stop) if not varies[at]),
            tuple(vectors.definition(at, None if varies[at] else f"u{at}") for at in sorted(needed)),
            f"v{term}",
        )

    passes, start = [], 0
    for position, step in enumerate(steps):
        if combiner := ROW_REDUCTIONS.get(step.op):
            combine = FUNCTIONS[combiner].spell(("%(a)s", "%(b)s"), "float")
            neutral = _c.literal(neutral_element(combiner, FLOAT32), FLOAT32)
            terms = make(start, position, step.args[0])
            passes.append(terms._replace(result=f"u{position}", combine=combine, neutral=neutral))
            start = position + 1
    return *passes, make(start, len(steps), len(steps) - 1)


def schedule_row_map(op: RowMap, spec: KernelSpec) -> Kernel:
    traits, extent = spec.traits, op.shape[-1]
    rows, lanes = math.prod(op.shape[:-1]), choose_lanes(extent, spec.traits)
    count, aligned = ceil_div(extent, lanes), extent % lanes == 0
    vectors = Epilogue(op.formula, tuple(operand.dtype for operand in spec.operands), lanes, aligned)
    passes, pointers = _passes(op, vectors), vectors.pointers
    if traits.schedule == "gpu" and not traits.staged:
        work_group = floor_power_of_two(min(_GPU_WORK_GROUP, traits.max_work_group))
        shares = (min(work_group, floor_power_of_two(count // each)) for each in _GPU_VECTORS_PER_ITEM)
        candidates = list(dict.fromkeys(shares))
        splits = candidates[spec.choice]
        launch = Launch((ceil_div(rows, work_group // splits) * work_group,), (work_group,), lanes, aligned)
        return render(
            "row_map",
            "row_map_gpu.cl",
            spec,
            launch,
            pointers,
            choices=len(candidates),
            rows=rows,
            extent=extent,
            passes=passes,
            splits=splits,
        )
    grid = make_grid(rows, 1, traits, cost=count * sum(len(each.vectors) for each in passes))
    launch = Launch(grid.launch.global_size, grid.launch.local_size, lanes, aligned)
    return render(
        "row_map", "row_map_cpu.cl", spec, launch, pointers, grid=grid, extent=extent, passes=passes
    )
