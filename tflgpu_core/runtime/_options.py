"""The choices that a compilation takes."""

from collections.abc import Collection

from tflgpu_core._errors import UsageError

PRECISIONS = ("fp32", "fp16")
SCHEDULES = ("cpu", "gpu")


def check_choice(kind: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"there is no {kind} {value!r}; choose from {', '.join(choices)}")


def check_build_options(precision: str, schedule: str | None) -> None:
    check_choice("precision", precision, PRECISIONS)
    if schedule is not None:
        check_choice("schedule", schedule, SCHEDULES)
