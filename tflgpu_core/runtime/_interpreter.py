"""Runs a model in LiteRT's CPU interpreter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tflgpu_core._errors import InterpreterError, UsageError
from tflgpu_core.tflite._reader import read_model
from tflgpu_kernels._formula import NDArray

_RESOLVERS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "builtin_ref": OpResolverType.BUILTIN_REF,
}
KERNEL_SETS = tuple(_RESOLVERS)


class CpuRunner:
    """Takes and gives arrays in the file's order, as a compiled model does."""

    def __init__(self, content: bytes, kernel_set: str, threads: int, signature: str | None = None) -> None:
        if kernel_set not in _RESOLVERS:
            raise UsageError(f"there is no kernel set {kernel_set!r}; choose from {', '.join(KERNEL_SETS)}")
        self._kernel_set, content = kernel_set, bytes(content)
        model = read_model(content)
        self._subgraph = model.entry(signature)
        self._shapes: list[tuple[int, ...]] | None = None
        self._signature: Any = None
        with self._translating_errors():
            self._interpreter = Interpreter(
                model_content=content,
                num_threads=threads,
                experimental_op_resolver_type=_RESOLVERS[kernel_set],
            )
            if signature is not None and self._subgraph.index:
                self._signature = self._interpreter.get_signature_runner(signature)
                positions = model.signatures[signature].inputs.items()
                self._positions = {name: self._subgraph.inputs.index(index) for name, index in positions}

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        subgraph = self._subgraph
        if len(inputs) != len(subgraph.inputs):
            raise UsageError(f"the model takes {len(subgraph.inputs)} inputs, not {len(inputs)}")
        with self._translating_errors():
            if self._signature is None:
                self._invoke(inputs)
            else:
                self._signature(**{name: inputs[position] for name, position in self._positions.items()})
            return [self._interpreter.get_tensor(index, subgraph.index) for index in subgraph.outputs]

    def _invoke(self, inputs: Sequence[NDArray]) -> None:
        interpreter, indices = self._interpreter, self._subgraph.inputs
        if (shapes := [array.shape for array in inputs]) != self._shapes:
            self._shapes = None
            for index, shape in zip(indices, shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for index, array in zip(indices, inputs, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split()).split(" See instructions")[0][:300] or "it gave no reason"
            raise InterpreterError(f"LiteRT ({self._kernel_set}) cannot run the model: {cause}") from error
