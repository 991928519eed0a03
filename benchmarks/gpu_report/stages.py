"""The steps that load a driver or an interpreter, as they run in a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gpu_report.findings import Outcome, Profile
from tflgpu_core.errors import InterpreterError, StageError
from tflgpu_core.inputs.steps import make_inputs, validation_steps
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.targets.base import Compiler, Target
from tflgpu_core.targets.isolated import Isolated
from tflgpu_core.targets.opencl.executable import Executable
from tflgpu_core.targets.opencl.roofline import Roofline
from tflgpu_core.targets.timing import take_turn
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.reference import Reference, run_reference
from tflgpu_core.validation.verdict import validate

_SEED = 0
_PROFILE_REPEATS = 5
_SLOWEST_KERNELS = 3
_PART_SECONDS = 30


def compute_references(path: Path, kernel_sets: Sequence[str]) -> list[Reference]:
    plan, references = make_plan(read_model(path)), []
    steps = validation_steps(plan, _SEED)
    for kernel_set in kernel_sets:
        with contextlib.suppress(InterpreterError):
            references.append(run_reference(plan, steps, kernel_set))
    if not references:
        raise StageError("no_reference", "no CPU interpreter can run it")
    return references


class Stages:
    """One model on one target."""

    def __init__(self, path: Path, target: Target) -> None:
        self._path, self._target = path, target

    def load(self) -> bool:
        """Says whether all of it is on the target's device."""
        self._plan = make_plan(read_model(self._path))
        self._runner = self._target.load(self._plan)
        return self._runner.delegation.whole

    def validate(self, references: Sequence[Reference]) -> Outcome:
        case = Case(self._plan, validation_steps(self._plan, _SEED), references)
        with Isolated(self._target, _PART_SECONDS) as isolated:  # The accelerator may die of a model's part.
            verdict = validate(
                case, self._target if isinstance(self._target, Compiler) else isolated, self._runner
            )
        return Outcome(verdict.status, verdict.message)

    def warm_up(self) -> None:
        """A driver may compile during the first run."""
        self._inputs = make_inputs(self._plan, _SEED)
        self._runner.run(self._inputs)

    def take_turn(self, seconds: float) -> list[float]:
        return take_turn(partial(self._runner.run, self._inputs), seconds)

    def profile(self, roofline: Roofline | None) -> Profile | None:
        if not isinstance(self._runner, Executable):
            return None
        kernels = self._runner.profile_kernels(self._inputs, _PROFILE_REPEATS)
        kernels.sort(key=lambda kernel: -kernel.seconds)
        return Profile(
            sum(kernel.seconds for kernel in kernels),
            sum(map(roofline.least_seconds, kernels)) if roofline else None,
            tuple(
                (f"{kernel.kind}@{min(kernel.source_ops, default='')}", kernel.seconds)
                for kernel in kernels[:_SLOWEST_KERNELS]
            ),
        )
