"""Asks LiteRT whether it runs ops that make no sense to their lowering. A file that it runs is not invalid.

Such ops can crash LiteRT, so it tries them in a worker.

An op that LiteRT runs stays on the CPU. If it refuses or crashes, the file is invalid. It is not asked about
a file that is past a limit, that has an index outside its tables, or that would have it read foreign or
uninitialised memory.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from operator import call
from typing import Any

from tflgpu_core.errors import InterpreterError, StageError
from tflgpu_core.ops.op import Scope
from tflgpu_core.planning.shared_state import SharedState
from tflgpu_core.rewrites.expansions import expand_custom_ops
from tflgpu_core.tflite.editor import GraphEditor, ModelEditor
from tflgpu_core.tflite.interpreter import runs
from tflgpu_core.tflite.model import ABSENT, Operator
from tflgpu_core.workers.worker import Worker
from tflgpu_kernels.primitives.formula import NDArray, Shape

_DEADLINE_SECONDS = 10


def folded_constants(
    scope: Scope, operators: Sequence[Operator], inputs: Collection[int] = ()
) -> dict[int, NDArray]:
    """What these ops read that planning has worked out, and that a cut of them must therefore hold."""
    return {
        index: scope.builder.static_data(scope.stored(index))
        for index in _read_from_outside(scope, operators)
        if index not in inputs and scope.is_static(index)
    }


def _read_from_outside(scope: Scope, operators: Sequence[Operator]) -> list[int]:
    read = {index for operator in operators for index in operator.reads if index != ABSENT}
    read.difference_update(*(operator.outputs for operator in operators))
    return [index for index in sorted(read) if scope.subgraph.tensors[index].raw is None]


class LiteRtCheck(contextlib.ExitStack):
    """Starts its worker at the first question, which most models never raise."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._scope = scope
        self._worker: Worker[Any] | None = None

    def runs_op(self, operator: Operator) -> bool:
        """Tries it after the earlier ops that touch the same state."""
        scope = self._scope
        earlier = sorted(i for i in self._state.sharing_with([operator.index]) if i < operator.index)
        operators = [*(scope.subgraph.operators[index] for index in earlier), operator]
        constants = folded_constants(scope, operators)
        inputs = [
            index
            for index in _read_from_outside(scope, operators)
            if index not in constants and not scope.subgraph.tensors[index].is_variable
        ]
        return self._runs([*earlier, operator.index], inputs, operator.outputs, constants)

    def runs_subgraph(self) -> bool:
        graph = self._scope.subgraph
        return self._runs(range(len(graph.operators)), graph.inputs, graph.outputs, {})

    @functools.cached_property
    def _state(self) -> SharedState:
        return SharedState(self._scope.model, self._scope.subgraph)

    @functools.cached_property
    def _graph(self) -> GraphEditor:
        return ModelEditor(self._scope.model).graphs[self._scope.subgraph.index]

    def _runs(
        self,
        operators: Sequence[int],
        inputs: Sequence[int],
        outputs: Sequence[int],
        constants: dict[int, NDArray],
    ) -> bool:
        try:
            content = expand_custom_ops(self._graph.cut(operators, inputs, outputs, constants)).standalone()
        except InterpreterError:  # A custom op that has no form in builtin ops.
            return False
        return self._ask(content, [self._scope.shape(index) for index in inputs])

    def _ask(self, content: bytes, shapes: list[Shape]) -> bool:
        self._worker = self._worker or self.enter_context(Worker(runs, _DEADLINE_SECONDS))
        try:
            return bool(self._worker.call(call, content, shapes))
        except StageError as error:
            self._worker = None
            self.close()
            # An op that is still at work at the deadline has passed LiteRT's checks. A crash is a refusal.
            return error.status == "timeout"
