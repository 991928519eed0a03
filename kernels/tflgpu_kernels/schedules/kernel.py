"""What goes into a schedule and what comes out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tflgpu_kernels.primitives.formula import DType, Map, NDArray, Shape, View
from tflgpu_kernels.schedules.families import GENERIC, Family

Schedule = Literal["cpu", "gpu"]
# Instructions that multiply four pairs of bytes and add them up. `dots.cl` spells each.
ByteDot = Literal["avx512_vnni", "avx_vnni", "khr", "arm", "amd", "nvidia"]

# Stands for a kernel's name in its source, so that equal kernels have equal text.
NAME = "KERNEL"


@dataclass(frozen=True)
class DeviceTraits:
    """The schedule, and what it needs to know of the device."""

    schedule: Schedule
    is_cpu: bool
    compute_units: int
    vector_width: int
    max_work_group: int
    local_memory: int
    half_arithmetic: bool = False
    dispatched: bool = False  # Whether one launch runs many kernels; see `dispatch.py`.
    shares_weights: bool = False  # Whether weights must be laid out alike for every tile.
    staged: bool = False  # Kernels are then functions that the kernel of a loop calls, once per work-item.
    has_pair_dot: bool = False  # Whether one instruction multiplies two pairs of shorts and adds them up.
    byte_dot: ByteDot | None = None
    has_avx512: bool = False  # Whether the processor does, whatever the compiler takes it for.
    family: Family = GENERIC
    has_own_memory: bool = False  # Whether inputs and outputs cross a bus.

    @property
    def cores(self) -> int:
        """How many work-groups run side by side without sharing local memory."""
        return max(1, self.compute_units // self.family.units_per_core)

    @property
    def plain_work_group(self) -> int:
        return min(self.family.work_group, self.max_work_group)

    @property
    def has_vnni(self) -> bool:
        return self.byte_dot in ("avx512_vnni", "avx_vnni")


@dataclass(frozen=True, eq=False)
class Operand:
    """A buffer as it is stored. `data` is set if it is a constant, which a schedule may then repack."""

    dtype: DType
    size: int
    data: NDArray | None = None


@dataclass(frozen=True)
class KernelSpec:
    """One use of a primitive: its operands, its epilogue, how the result is stored, and the device."""

    operands: tuple[Operand, ...]
    tail: Map
    result: DType
    traits: DeviceTraits
    choice: int = 0  # Which of the schedule's candidates. The first is the one that it expects to be fastest.
    store: View | None = None  # Where the result goes in its buffer, if not row by row from the start.
    by_line: bool = False  # Whether the second axis of the work-items must be the lines of the result.
    ring: int = 0  # If not 0, line `i` of the image is at line `i % ring` of its buffer.
    in_place: bool = False  # Whether the result's buffer is the first operand's.


@dataclass(frozen=True)
class Kernel:
    """OpenCL C and how to launch it.

    Each of `arguments` is an operand's position or a constant of the schedule's own; the result follows
    them. Each is passed as a buffer and an offset in elements, which is a multiple of 16.
    """

    kind: str
    source: str
    global_size: Shape
    local_size: Shape
    arguments: tuple[int | NDArray, ...]
    computes_in_half: bool = False
    choices: int = 1  # How many candidates the schedule has for this spec.

    @property
    def pointers(self) -> int:
        return len(self.arguments) + 1
