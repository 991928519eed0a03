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


class Fallback:
    def __init__(self, plan: Plan, segment: Segment, graph: GraphEditor) -> None:
        folded = folded_constants(plan.scope, segment.operators, set(segment.inputs))
        indices = [operator.index for operator in segment.operators]
        self._content = expand_custom_ops(
            graph.cut(indices, segment.inputs, segment.outputs, folded)
        ).standalone()
        self._description = f"{len(indices)} ops that stay on the CPU, from {segment.operators[0]}"
        self._runner: CpuRunner | None = None
        self._unwritten: dict[str, NDArray] = {}
        names = variables_of(plan.model, plan.subgraph, segment.operators)
        initialised = initialised_by(plan.model, segment.operators)
        held = {name: _Variable(self, name) for name in itertools.chain(names, *initialised.values())}
        self._types = {name: kind for name in held if (kind := variable_type(plan.model, name))}
        self.uses = {name: Use(held[name]) for name in names}
        self.initialisers = {at: {name: held[name] for name in each} for at, each in initialised.items()}
        # Only XNNPACK has MediaPipe's ops. Only the builtin kernels manage some dynamic shapes, such as that
        # of a variable which another signature assigns.
        is_shared = held and len(plan.model.signatures) > 1
        self._kernel_sets = ("builtin", "xnnpack") if is_shared else ("xnnpack", "builtin")

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        if self._runner is not None:
            return self._run(self._runner, inputs)
        content = with_accessors(self._content, self._types) if self._types else self._content
        failures = []
        for kernel_set in self._kernel_sets:
            try:
                runner = CpuRunner(content, kernel_set, threads=1)
                outputs = self._run(runner, inputs)
            except InterpreterError as error:
                failures.append(error)
            else:
                self._runner = runner
                return outputs
        raise InterpreterError(f"LiteRT cannot run the {self._description}: {failures[0]}")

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
        if name not in self._types:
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
