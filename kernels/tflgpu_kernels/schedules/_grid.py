"""Spreads the vectors of a `[rows, columns]` result over work-items."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tflgpu_kernels.primitives.formula import ceil_div
from tflgpu_kernels.schedules.kernel import DeviceTraits
from tflgpu_kernels.schedules.render import Launch

_GPU_LANES = 4
_CPU_ITEMS_PER_CORE = 8
# Below this many vector operations, a second core costs more than it saves. The dispatcher's are awake.
_CPU_MIN_WORK_PER_ITEM = 4096
_DISPATCHED_MIN_WORK_PER_ITEM = 1024


def floor_power_of_two(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def ceil_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def choose_lanes(columns: int, traits: DeviceTraits) -> int:
    """The vector width for a row.

    A GPU gets a width that divides the row, so that every access is aligned. A CPU gets its full width
    whenever the row is that long, and the first two vectors overlap if it does not divide.
    """
    if traits.schedule == "gpu":
        return math.gcd(columns, _GPU_LANES)
    return floor_power_of_two(min(columns, max(traits.vector_width, 4)))


def cpu_items(work: int, traits: DeviceTraits) -> int:
    """How many work-items should share `work` vector operations."""
    least = _DISPATCHED_MIN_WORK_PER_ITEM if traits.dispatched else _CPU_MIN_WORK_PER_ITEM
    return max(1, min(_CPU_ITEMS_PER_CORE * traits.compute_units, work // least))


@dataclass(frozen=True)
class Grid:
    """The parameters of the `each_vector` macro. On a GPU each work-item takes one vector."""

    rows: int
    columns: int
    lanes: int
    rows_per_item: int
    vectors_per_item: int
    work_group: int | None  # None in the cpu schedule.

    @property
    def vectors(self) -> int:
        return ceil_div(self.columns, self.lanes)

    @property
    def launch(self) -> Launch:
        aligned = self.columns % self.lanes == 0
        if self.work_group is None:
            items = ceil_div(self.vectors, self.vectors_per_item), ceil_div(self.rows, self.rows_per_item)
            return Launch(items, (1, 1), self.lanes, aligned)
        groups = ceil_div(self.rows * self.vectors, self.work_group)
        return Launch((groups * self.work_group,), (self.work_group,), self.lanes, aligned)


def make_grid(rows: int, columns: int, traits: DeviceTraits, cost: int = 1, lanes: int | None = None) -> Grid:
    """`cost` is about how many operations one vector takes."""
    lanes = lanes or choose_lanes(columns, traits)
    if traits.schedule == "gpu":
        return Grid(rows, columns, lanes, 1, 1, traits.plain_work_group)
    vectors = ceil_div(columns, lanes)
    items = cpu_items(rows * vectors * cost, traits)
    # At least two vectors, so that the overlapping pair belongs to one work-item.
    vectors_per_item = min(vectors, max(2, ceil_div(vectors, ceil_div(items, rows))))
    return Grid(rows, columns, lanes, ceil_div(rows, items), vectors_per_item, None)
