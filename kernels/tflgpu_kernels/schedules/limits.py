"""The work-groups that a driver allows kernel by kernel, which it tells only once they are built."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from tflgpu_kernels.schedules._grid import floor_power_of_two
from tflgpu_kernels.schedules.kernel import DeviceTraits, Kernel

# For the source of each kernel that was refused, the work-items that it may have. That is fewer than it has.
WorkGroupLimits = Mapping[str, int]


def fit(schedule: Callable[[DeviceTraits], Kernel], traits: DeviceTraits, limits: WorkGroupLimits) -> Kernel:
    """Schedules for ever smaller work-groups, until the kernel is not one that was refused."""
    while (kernel := schedule(traits)).source in limits:
        traits = replace(traits, max_work_group=floor_power_of_two(limits[kernel.source]))
    return kernel
