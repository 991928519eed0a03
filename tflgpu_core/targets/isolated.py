"""Runs any target in a child process, for a caller that must outlive the models that crash it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tflgpu_core.errors import InterpreterError, StageError
from tflgpu_core.limits import NO_LIMITS
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import OpPlacement, Plan, make_plan
from tflgpu_core.targets.base import Delegation, Runner, Target
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.workers.worker import Worker
from tflgpu_kernels.primitives.formula import NDArray


class Isolated(Target, ExitStack):
    """Holds one model at a time, until its `with` block ends. Any failure is an `InterpreterError`."""

    def __init__(self, target: Target, deadline_seconds: float) -> None:
        super().__init__()
        self._target, self._deadline_seconds = target, deadline_seconds

    @property
    def name(self) -> str:
        return self._target.name

    @property
    def precision(self) -> str:
        return self._target.precision

    def prepare(self, plan: Plan) -> Callable[[], Runner]:
        worker = self._new_worker()
        return lambda: self._load(worker, [plan])[0]

    def load_together(self, plans: Sequence[Plan]) -> Sequence[Runner]:
        return self._load(self._new_worker(), plans)

    def placements(self, plan: Plan, delegation: Delegation) -> list[OpPlacement]:
        return self._target.placements(plan, delegation)

    def _new_worker(self) -> Worker[_Child]:
        self.close()
        return self.enter_context(Worker(_Child(self._target), self._deadline_seconds))

    def _load(self, worker: Worker[_Child], plans: Sequence[Plan]) -> list[Runner]:
        with _translating_errors(self.name):
            found = worker.call(_Child.load, bytes(plans[0].model.content), [plan.options for plan in plans])
        return [_Proxy(self.name, worker, number, delegation) for number, delegation in enumerate(found)]


class _Child:
    def __init__(self, target: Target) -> None:
        self._target = target

    def load(self, content: bytes, options: Sequence[PlanOptions]) -> list[Delegation]:
        model, target = read_model(content, NO_LIMITS), self._target
        plans = [make_plan(model, each) for each in options]
        self._runners = target.load_together(plans) if len(plans) > 1 else [target.load(plans[0])]
        return [runner.delegation for runner in self._runners]

    def run(self, number: int, inputs: Sequence[NDArray]) -> list[NDArray]:
        return self._runners[number].run(inputs)

    def reset(self, number: int) -> None:
        self._runners[number].reset()


@dataclass(frozen=True)
class _Proxy:
    name: str
    worker: Worker[_Child]
    number: int
    delegation: Delegation

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        with _translating_errors(self.name):
            return self.worker.call(_Child.run, self.number, inputs)

    def reset(self) -> None:
        with _translating_errors(self.name):
            self.worker.call(_Child.reset, self.number)


@contextmanager
def _translating_errors(name: str) -> Iterator[None]:
    try:
        yield
    except StageError as error:
        stopped = f"{name} stopped: " if error.status in ("crashed", "timeout") else ""
        raise InterpreterError(stopped + error.message) from error
