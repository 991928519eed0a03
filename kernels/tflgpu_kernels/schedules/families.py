"""The families of GPUs: what the gpu schedule and the launcher must know that OpenCL does not tell them.

The figures follow the vendors' offline compilers, and the choices of TFLite's delegate and of CLBlast.
"""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str
    # A core is what runs a work-group and owns its local memory. Intel counts the execution units of one.
    units_per_core: int = 1
    # Whether a product gains by tiles in local memory. On phones that is no faster than the cache.
    has_fast_local_memory: bool = True
    max_sums: int = 32  # The floats that a work-item can accumulate beside its operands, without a spill.
    work_group: int = 128  # For kernels whose work-items share little or nothing.
    flush_period: int = (
        0  # If not 0, the driver holds launches back until it is flushed, or runs out of room.
    )


GENERIC = Family("generic")
# By the words that name each in a device's vendor or name.
_FAMILIES = {
    "nvidia": Family("nvidia", max_sums=64),
    "amd|advanced micro devices|radeon": Family("amd", max_sums=64),
    "intel": Family("intel", units_per_core=16),
    "mali|immortalis": Family(
        "mali", has_fast_local_memory=False, max_sums=16, work_group=64, flush_period=24
    ),
    "adreno|qualcomm": Family("adreno", has_fast_local_memory=False, work_group=64, flush_period=16),
    "powervr|imagination": Family(
        "powervr", has_fast_local_memory=False, max_sums=16, work_group=32, flush_period=16
    ),
}
FAMILIES = {family.name: family for family in (*_FAMILIES.values(), GENERIC)}


def family_of(vendor: str, name: str) -> Family:
    text = f"{vendor} {name}".lower()
    return next(
        (family for words, family in _FAMILIES.items() if re.search(rf"\b({words})\b", text)), GENERIC
    )
