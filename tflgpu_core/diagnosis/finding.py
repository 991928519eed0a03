"""What a diagnosis finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tflgpu_core.validation.case import Case
from tflgpu_core.validation.compare import Comparison
from tflgpu_core.validation.isolation import Site

# docs/diagnose.md says what each means.
Cause = Literal["none", "op", "pass", "fusion", "program", "overflow", "precision", "accumulation", "failure"]


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    message: str
    status: str  # Of the whole model.
    comparisons: Sequence[Comparison] = ()
    culprit: Site | None = None
    bad_pass: str | None = None
    confirmed: bool | None = None  # On the real program; None if there was nothing to try.
    reproducer: Case | None = None  # Only one that was seen to fail.
    kernel: str | None = None  # The reproducer's OpenCL source.
    keep_on_cpu: Sequence[int] = ()  # Either of these was seen to cure the model.
    keep_fp32: Sequence[int] = ()


def name_of_site(site: Site) -> str:
    frame, operator = site
    return (
        f"{operator} of subgraph {frame.subgraph.index}, in {frame.caller},"
        if frame.caller
        else str(operator)
    )


def listed(indices: Sequence[int], most: int = 8) -> str:
    more = f" and {len(indices) - most} more" if len(indices) > most else ""
    return f"op{'s' * (len(indices) != 1)} {', '.join(map(str, indices[:most]))}{more}"
