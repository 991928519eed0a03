"""LiteRT's CPU interpreter as a target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tflgpu_core.planning.plan import Plan
from tflgpu_core.rewrites.expansions import expand_custom_ops, expanded_families
from tflgpu_core.targets.base import Delegation, Runner, Target
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.model import Model
from tflgpu_kernels.primitives.formula import NDArray

_MAX_COPIED = 64 << 20


@dataclass(frozen=True)
class LiteRtCpu(Target):
    """Runs the file as it is, but with builtin ops in place of the custom ops that it lacks."""

    kernel_set: str = "xnnpack"
    threads: int = 1
    name = "litert-cpu"
    precision = "fp32"

    def prepare(self, plan: Plan) -> Callable[[], Runner]:
        content, signature = file_of(plan.model), plan.options.signature
        if expanded_families(plan.model):
            content, signature = expand_custom_ops(plan.edit(), plan.scope.shape).standalone(), None
        return partial(_Runner, partial(CpuRunner, content, self.kernel_set, self.threads, signature))


class _Runner:
    delegation = Delegation(whole=False)

    def __init__(self, start: Callable[[], CpuRunner]) -> None:
        self._start = start
        self.reset()

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        return self._interpreter.run(inputs)

    def reset(self) -> None:
        self._interpreter = self._start()  # Only a fresh one has fresh resource variables.


def file_of(model: Model) -> bytes | Path:
    """LiteRT verifies only what it is given as bytes, so it maps the file itself only if a copy is dear."""
    if model.path and len(model.content) > _MAX_COPIED and str(model.path).isprintable():
        return model.path
    return bytes(model.content)
