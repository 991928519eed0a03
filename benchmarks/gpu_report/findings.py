"""What the report has found so far. Everything starts as not run, and threads fill it in."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tflgpu_core.targets.litert_gpu.adapter import Adapter
from tflgpu_core.targets.opencl.roofline import Roofline
from tflgpu_core.targets.opencl.runtime.devices import Device

NOT_RUN = "not run"
AGREEING = ("passed", "disputed", "inconclusive")
FAILING = ("failed", "mismatch", "invalid", "error", "crashed", "timeout")


class Outcome(NamedTuple):
    status: str = NOT_RUN
    message: str = ""


class Profile(NamedTuple):
    kernel_seconds: float  # By the device's clock.
    least_seconds: float | None  # At the roofline.
    slowest: tuple[tuple[str, float], ...]  # Each kernel with its seconds.


@dataclass
class Result:
    """Of one model in one precision on one target."""

    outcome: Outcome = field(default_factory=Outcome)
    whole: bool = False  # Whether the target left no op to the CPU.
    latency_ms: float | None = None
    profile: Profile | None = None

    @property
    def counts(self) -> bool:
        """Whether its latency is that of a right result, computed wholly on the target's device."""
        return self.outcome.status in AGREEING and self.whole and self.latency_ms is not None


@dataclass
class Row:
    name: str
    precision: str
    path: Path
    product_flops: int | None = None  # Only a large product has them.
    ours: Result = field(default_factory=Result)
    accelerator: Result = field(default_factory=Result)


@dataclass
class Findings:
    budget_seconds: float
    device: Device | None = None
    adapter: Adapter | None = None
    roofline: Roofline | None = None
    vouched_same_card: bool = False
    models: list[Row] = field(default_factory=list)
    products: list[Row] = field(default_factory=list)
    op_tests: dict[str, Outcome] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # Outside any row. They fail the report.
    notes: list[str] = field(default_factory=list)
    ending: str = "Unfinished"

    @property
    def on_gpu(self) -> bool:
        return self.device is not None and self.device.kind == "gpu"

    @property
    def outcomes(self) -> list[Outcome]:
        """Those of our engine. The accelerator's never fail the report."""
        return [*(row.ours.outcome for row in (*self.models, *self.products)), *self.op_tests.values()]

    @property
    def failures(self) -> int:
        return len(self.faults) + sum(outcome.status in FAILING for outcome in self.outcomes)

    @property
    def is_success(self) -> bool:
        return not self.failures and any(outcome.status in AGREEING for outcome in self.outcomes)

    @property
    def why_not_compared(self) -> str | None:
        """None if both targets run on the same card."""
        if not self.adapter:
            return "the accelerator has no adapter"
        if self.adapter.kind != "gpu":
            return "the accelerator runs on a software adapter"
        if not self.device or not self.on_gpu:
            return "our engine does not run on a GPU"
        if self.vouched_same_card or _card(self.device.name) == _card(self.adapter.name):
            return None
        return "the device and the adapter have different names; pass --same-card if they are one card"

    def ratio(self, row: Row) -> float | None:
        """Our latency over the accelerator's."""
        ours, theirs = row.ours, row.accelerator
        if self.why_not_compared or not (ours.counts and theirs.counts):
            return None
        return ours.latency_ms / theirs.latency_ms if ours.latency_ms and theirs.latency_ms else None


def _card(name: str) -> list[str]:
    """The words of a name, without what drivers add in brackets."""
    return re.findall(r"\w+", re.sub(r"\(.*?\)|\[.*?\]", " ", name).lower())
