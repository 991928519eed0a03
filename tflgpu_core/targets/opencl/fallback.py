"""Runs the ops that stay off the device in LiteRT, as a sub-model cut from the file."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tflgpu_core.errors import InterpreterError
from tflgpu_core.planning.litert_check import folded_constants
from tflgpu_core.planning.partition import Segment
from tflgpu_core.planning.plan import Plan
from tflgpu_core.rewrites.accessors import with_accessors
from tflgpu_core.rewrites.expansions import expand_custom_ops
from tflgpu_core.targets.opencl.sharing import Use
from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.resources import initialised_by, variable_type, variables_of
from tflgpu_kernels.primitives.formula import NDArray


@dataclass(frozen=True)
class SubModel:
    """A segment on the CPU."""

    content: bytes
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    description: str
    variables: tuple[str, ...]
    initialised: dict[int, tuple[str, ...]]  # Variables, by the subgraph that assigns their first values.
    types: dict[str, str]
    kernel_sets: tuple[str, ...]  # In the order in which to try them.


def cut_out(plan: Plan, segment: Segment, graph: GraphEditor) -> SubModel:
    folded = folded_constants(plan.scope, segment.operators, set(segment.inputs))
    indices = [operator.index for operator in segment.operators]
    names = tuple(variables_of(plan.model, plan.subgraph, segment.operators))
    initialised = {at: tuple(each) for at, each in initialised_by(plan.model, segment.operators).items()}
    held = dict.fromkeys(itertools.chain(names, *initialised.values()))
    # Only XNNPACK has MediaPipe's ops. Only the builtin kernels manage some dynamic shapes, such as that
    # of a variable which another signature assigns.
    is_shared = held and len(plan.model.signatures) > 1
    return SubModel(
        expand_custom_ops(graph.cut(indices, segment.inputs, segment.outputs, folded)).standalone(),
        segment.inputs,
        segment.outputs,
        f"{len(indices)} ops that stay on the CPU, from {segment.operators[0]}",
        names,
        initialised,
        {name: kind for name in held if (kind := variable_type(plan.model, name))},
        ("builtin", "xnnpack") if is_shared else ("xnnpack", "builtin"),
    )


class Fallback:
    def __init__(self, model: SubModel) -> None:
        self._model = model
        self._runner: CpuRunner | None = None
        self._unwritten: dict[str, NDArray] = {}
        names = itertools.chain(model.variables, *model.initialised.values())
        held = {name: _Variable(self, name) for name in names}
        self.uses = {name: Use(held[name]) for name in model.variables}
        self.initialisers = {
            at: {name: held[name] for name in each} for at, each in model.initialised.items()
        }

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        if self._runner is not None:
            return self._run(self._runner, inputs)
        model = self._model
        content = with_accessors(model.content, model.types) if model.types else model.content
        failures = []
        for kernel_set in model.kernel_sets:
            try:
                runner = CpuRunner(content, kernel_set, threads=1)
                outputs = self._run(runner, inputs)
            except InterpreterError as error:
                failures.append(error)
            else:
                self._runner = runner
                return outputs
        raise InterpreterError(f"LiteRT cannot run the {model.description}: {failures[0]}")

    def _run(self, runner: CpuRunner, inputs: Sequence[NDArray]) -> list[NDArray]:
        for name, values in self._unwritten.items():
            runner.sibling(f"write {self._accessible(name)}").run([values])
        outputs = runner.run(inputs)
        self._unwritten.clear()
        return outputs

    def read(self, name: str) -> NDArray | None:
        if self._runner is None or name in self._unwritten:
            return self._unwritten.get(name)
        reader = self._runner.sibling(f"read {self._accessible(name)}")
        with contextlib.suppress(InterpreterError):  # Nothing has assigned it yet.
            return reader.run([])[0]
        return None

    def write(self, name: str, values: NDArray) -> None:
        self._unwritten[name] = values

    def _accessible(self, name: str) -> str:
        if name not in self._model.types:
            raise InterpreterError(
                f"{name} cannot be shared with ops on the CPU, since its type is not known"
            )
        return name

    def reset(self) -> None:
        """Only a fresh interpreter has fresh resource variables."""
        self._runner, self._unwritten = None, {}


@dataclass(frozen=True, eq=False)
class _Variable:
    fallback: Fallback
    name: str

    def read(self) -> NDArray | None:
        return self.fallback.read(self.name)

    def write(self, values: NDArray) -> None:
        self.fallback.write(self.name, values)
