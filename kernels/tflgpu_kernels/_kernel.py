"""What goes into a schedule and what comes out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tflgpu_kernels._formula import DType, Map, NDArray, Shape

Schedule = Literal["cpu", "gpu"]

# Stands for a kernel's name in its source, so that equal kernels have equal text.
NAME = "KERNEL"


@dataclass(frozen=True)
class Target:
    """The schedule, and what it needs to know of the device."""

    schedule: Schedule
    is_cpu: bool
    compute_units: int
    vector_width: int
    max_work_group: int
    local_memory: int
    half_arithmetic: bool = False
    staged: bool = False  # Kernels are then functions that the kernel of a loop calls, once per work-item.


@dataclass(frozen=True, eq=False)
class Operand:
    """A buffer as it is stored. `data` is set if it is a constant, which a schedule may then repack."""

    dtype: DType
    size: int
    data: NDArray | None = None


@dataclass(frozen=True)
class Site:
    """One use of a primitive: its operands, its epilogue, how the result is stored, and the device."""

    operands: tuple[Operand, ...]
    tail: Map
    result: DType
    target: Target
    choice: int = 0  # Which of the schedule's candidates. The first is the one that it expects to be fastest.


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
    choices: int = 1  # How many candidates the schedule has for this site.
