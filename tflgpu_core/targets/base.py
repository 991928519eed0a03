"""A target is a runtime that models are judged on. Validation, diagnosis and timing take any."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from tflgpu_core.errors import InterpreterError
from tflgpu_core.planning.plan import OpPlacement, Plan
from tflgpu_core.planning.transform import Transformed
from tflgpu_kernels.primitives.formula import NDArray


@dataclass(frozen=True)
class Delegation:
    """What a runtime says of the ops that it put on the GPU."""

    whole: bool  # Whether it put all of them there.
    refusals: tuple[str, ...] = ()  # Why not, each as "OP: reason".
    counts: tuple[int, int] | None = None  # Of the ops on the GPU and on the CPU, if it tells them.


class Runner(Protocol):
    """A loaded model. Arrays come and go in the file's order, and state lasts until `reset`."""

    @property
    def delegation(self) -> Delegation: ...

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]: ...

    def reset(self) -> None: ...


class Target(ABC):
    """A small value that can be sent to a worker. It opens no driver before it loads a model."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def precision(self) -> str: ...

    @abstractmethod
    def prepare(self, plan: Plan) -> Callable[[], Runner]:
        """Brings the model into the runtime's form, and gives the call that loads it, to be timed alone."""

    def load(self, plan: Plan) -> Runner:
        return self.prepare(plan)()

    def load_together(self, plans: Sequence[Plan]) -> Sequence[Runner]:
        """Loads several signatures of one model, on one set of variables."""
        raise InterpreterError(f"{self.name} runs each signature apart")

    def placements(self, plan: Plan, delegation: Delegation) -> list[OpPlacement]:
        """Where each op of a loaded model runs, and why."""
        return plan.ops


class Compiled(Runner, Protocol):
    """A runner whose kernels can be looked at."""

    @property
    def source(self) -> str: ...

    def run_partition(self, number: int, inputs: Sequence[NDArray]) -> list[NDArray]: ...


class Compiler(Target):
    """A target that runs our IR, so that its passes and kernels can be judged one by one."""

    disabled_passes: Collection[str]

    @abstractmethod
    def build(self, transformed: Transformed) -> Compiled: ...

    @abstractmethod
    def without(self, passes: Collection[str]) -> Compiler: ...

    @abstractmethod
    def load(self, plan: Plan) -> Compiled: ...
