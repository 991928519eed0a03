"""Runs the ops that stay off the device in LiteRT, as a sub-model cut from the file."""

from __future__ import annotations

from collections.abc import Sequence

from tflgpu_core.errors import InterpreterError
from tflgpu_core.planning.litert_check import folded_constants
from tflgpu_core.planning.partition import Segment
from tflgpu_core.planning.plan import Plan
from tflgpu_core.rewrites.expansions import expand_custom_ops
from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.interpreter import CpuRunner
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

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        if self._runner is not None:
            return self._runner.run(inputs)
        # Only XNNPACK has MediaPipe's ops, and only the builtin kernels manage some dynamic shapes.
        failures = []
        for kernel_set in ("xnnpack", "builtin"):
            try:
                runner = CpuRunner(self._content, kernel_set, threads=1)
                outputs = runner.run(inputs)
            except InterpreterError as error:
                failures.append(error)
            else:
                self._runner = runner
                return outputs
        raise InterpreterError(f"LiteRT cannot run the {self._description}: {failures[0]}")

    def reset(self) -> None:
        """Only a fresh interpreter has fresh resource variables."""
        self._runner = None
