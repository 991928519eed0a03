"""Measures on the real accelerator what the profile `litert` predicts."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from tflgpu_core.errors import InterpreterError, StageError
from tflgpu_core.inputs.steps import validation_steps
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.targets.litert_gpu.target import LiteRtGpu
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.reference import run_reference
from tflgpu_core.validation.verdict import validate
from tflgpu_core.workers.worker import Worker, preload

_SECONDS = 300


@dataclass(frozen=True)
class Measurement:
    outcome: str  # "clean", "wrong", "partial", "fails", or "invalid" if the CPU cannot run the model.
    message: str
    gpu_ops: int = 0


def predicted_outcome(prediction):
    if prediction.failures:
        return "fails"
    if not all(op.on_gpu for op in prediction.ops):
        return "wrong" if any(op.hazards for op in prediction.ops if op.on_gpu) else "partial"
    return "wrong" if prediction.fault else "clean"


class Bench(contextlib.ExitStack):
    """Keeps one worker for many models, until one of them may have damaged it."""

    def __init__(self, adapter, precision="fp32"):
        super().__init__()
        self.precision = precision
        self._target, self._worker = LiteRtGpu(precision, adapter), None

    def measure(self, model, confirm=True):
        """Of a path or a file's content. With `confirm`, a fault counts only if a fresh process shows it."""
        is_fresh, found = self._worker is None, self._attempt(model)
        if found.outcome == "wrong" or "the process" in found.message:
            self._discard()
            if confirm and not is_fresh:
                return self.measure(model)
        return found

    def _attempt(self, model):
        self._worker = self._worker or self._start()
        stage = "invalid"
        try:
            self._worker.call(_Trial.run_on_cpu, model)
            stage = "fails"
            return self._worker.call(_Trial.run_on_gpu)
        except StageError as error:
            return Measurement(stage, error.message)

    def _start(self):
        """The worker must find this module."""
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
        with mock.patch.dict(os.environ, PYTHONPATH=paths):
            preload(validate.__module__, LiteRtGpu.__module__)
            return self.enter_context(Worker(_Trial(self._target), _SECONDS))

    def _discard(self):
        self._worker = None
        self.close()


class _Trial:
    def __init__(self, target):
        self.target = target

    def run_on_cpu(self, model):
        plan, references, fault = make_plan(read_model(model)), [], None
        steps = validation_steps(plan, 0, ())
        for kernel_set in ("xnnpack", "builtin"):
            try:
                references.append(run_reference(plan, steps, kernel_set))
            except InterpreterError as error:
                fault = error
        if not references:
            raise fault
        self.case = Case(plan, steps, references)

    def run_on_gpu(self):
        runner = self.target.load(self.case.plan)
        delegation = runner.delegation
        if not delegation.whole:
            if delegation.counts[0]:
                verdict = validate(self.case, self.target, runner, placements=())
                if verdict.status == "mismatch":
                    return Measurement("wrong", verdict.message, delegation.counts[0])
            else:
                runner.run(self.case.steps[0])
            return Measurement("partial", "; ".join(delegation.refusals), delegation.counts[0])
        verdict = validate(self.case, self.target, runner)
        outcome = "wrong" if verdict.status == "mismatch" else "clean"
        return Measurement(outcome, f"{verdict.status}: {verdict.message}", delegation.counts[0])
