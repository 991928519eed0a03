"""The options of planning and of building. Each record is passed on whole."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tflgpu_core.errors import UsageError
from tflgpu_core.limits import MAX_TENSOR_BYTES

PRECISIONS = ("fp32", "fp16")
SCHEDULES = ("cpu", "gpu")
TARGETS = OPENCL, LITERT_GPU = "opencl", "litert-gpu"
LITERT_PROFILE = "litert"  # Predicts litert-gpu. The other profiles are those of opencl.
CONVERT_PROFILES = (LITERT_PROFILE, "classic")
MAX_CONVERTED_OPS = 60_000
TUNE_SECONDS = 60.0  # The tuner's budget for a model, unless one is given.

OpChoice = Collection[str | int]  # Op names and node indices.
InputShapes = Mapping[str, Sequence[int]] | Sequence[Sequence[int]]  # By name, or one for each input.


@dataclass(frozen=True)
class PlanOptions:
    """Decides which ops go to the device. `make_plan` checks it against the model."""

    profile: str = "full"
    signature: str | None = None
    input_shapes: InputShapes | None = field(default=None, hash=False)
    keep_on_cpu: OpChoice = ()
    max_partitions: int | None = None
    quantized_ops: bool = True
    keep_fp32: OpChoice = ()
    max_tensor_bytes: int = MAX_TENSOR_BYTES  # The device's largest allocation.
    in_integers: bool = True  # Off, 8-bit ops are imitated in float under any profile.

    def __or__(self, other: "PlanOptions") -> "PlanOptions":
        """Joins both: lists add up, and what the other sets wins."""
        return PlanOptions(
            self.profile if other.profile == PlanOptions.profile else other.profile,
            other.signature or self.signature,
            other.input_shapes or self.input_shapes,
            (*self.keep_on_cpu, *other.keep_on_cpu),
            other.max_partitions or self.max_partitions,
            self.quantized_ops and other.quantized_ops,
            (*self.keep_fp32, *other.keep_fp32),
            min(self.max_tensor_bytes, other.max_tensor_bytes),
            self.in_integers and other.in_integers,
        )


@dataclass(frozen=True)
class BuildOptions:
    """Decides which kernels our engine makes of a plan."""

    precision: str = "fp32"
    schedule: str | None = None  # By default the device's own.
    tune_seconds: float | None = None  # None gives the default kernels, and 0 the stored winners.
    tuning_folder: Path | None = None  # Where winners are kept; by default the user's cache.

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        if self.schedule is not None:
            check_choice("schedule", self.schedule, SCHEDULES)


@dataclass(frozen=True)
class ConvertOptions:
    """Decides what a model is converted for."""

    profile: str = LITERT_PROFILE
    precision: str = "fp32"
    signature: str | None = None  # The one that `input_shapes` are for. Every signature is converted.
    input_shapes: InputShapes | None = field(default=None, hash=False)
    adapt_io: bool = False  # Whether inputs and outputs may lose axes beyond four, and int64 become int32.
    max_ops: int = MAX_CONVERTED_OPS  # The limit on unrolling: the ops that may stand for one op.

    def __post_init__(self) -> None:
        check_choice("profile", self.profile, CONVERT_PROFILES)
        check_choice("precision", self.precision, PRECISIONS)
        if type(self.max_ops) is not int or self.max_ops < 1:
            raise UsageError(f"max_ops must be a whole number from 1 up, not {self.max_ops!r}")


def check_choice(kind: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"there is no {kind} {value!r}; choose from {', '.join(choices)}")


def expand_home(path: str | Path) -> Path:
    """As a shell does: a `~name` that is nobody's stays a plain name, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
