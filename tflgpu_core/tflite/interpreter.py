"""Runs a model in a CPU interpreter: LiteRT's, or that of its predecessor, the `tflite-runtime` package."""

from __future__ import annotations

import copy
import ctypes
import errno
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import interpreter as litert

from tflgpu_core.errors import InterpreterError, OutOfMemoryError, UsageError
from tflgpu_core.extras import install_advice
from tflgpu_core.limits import NO_LIMITS
from tflgpu_core.options import check_choice
from tflgpu_core.tflite.model import as_held, as_in_file
from tflgpu_core.tflite.reader import read_model
from tflgpu_kernels.primitives.formula import NDArray, Shape

_RESOLVERS = {"xnnpack": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "builtin_ref": "BUILTIN_REF"}
KERNEL_SETS = tuple(_RESOLVERS)
# The kernel sets of each package, the fastest first.
REFERENCES = {
    "litert": KERNEL_SETS,
    "tflite-runtime": tuple(f"tflite-runtime:{name}" for name in KERNEL_SETS),
}
_NO_ELEMENTS = "Invalid tensor size."  # Both packages refuse so to read an empty tensor, and only that.
_errno_location = ctypes.CDLL(None)["__error" if sys.platform == "darwin" else "__errno_location"]
_errno_location.restype = ctypes.POINTER(ctypes.c_int)


def kernel_sets_of(reference: str) -> tuple[str, ...]:
    """Checks that the package can be used, without loading its native code."""
    check_choice("reference", reference, REFERENCES)
    if reference == "tflite-runtime":
        install = f"on Linux with Python 3.11, {install_advice(reference)}"
        if importlib.util.find_spec("tflite_runtime") is None:
            raise UsageError(f"the package tflite-runtime is not installed; {install}")
        if not np.__version__.startswith("1."):
            raise UsageError(f"tflite-runtime needs NumPy 1, not {np.__version__}; {install}")
    return REFERENCES[reference]


def runs(content: bytes, shapes: Sequence[Shape]) -> bool:
    """Whether LiteRT runs the model at all. It may crash or hang instead."""
    # A divisor or a size must not be 0, and an index may have to be.
    for kernels, fill in itertools.product(("builtin", "xnnpack"), (1, 0)):
        with suppress(RuntimeError, ValueError):
            resolver = litert.OpResolverType[_RESOLVERS[kernels]]
            interpreter = litert.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
            inputs = list(zip(interpreter.get_input_details(), shapes, strict=True))
            for tensor, shape in inputs:
                interpreter.resize_tensor_input(tensor["index"], shape)
            interpreter.allocate_tensors()
            for tensor, shape in inputs:
                interpreter.set_tensor(tensor["index"], np.full(shape, fill, tensor["dtype"]))
            interpreter.invoke()
            return True
    return False


class CpuRunner:
    """Takes and gives arrays in the file's order, as a compiled model does."""

    def __init__(
        self, content: bytes | Path, kernel_set: str, threads: int, signature: str | None = None
    ) -> None:
        reference = next((name for name, sets in REFERENCES.items() if kernel_set in sets), None)
        if reference is None:
            raise UsageError(f"there is no kernel set {kernel_set!r}; choose from {', '.join(KERNEL_SETS)}")
        kernel_sets_of(reference)
        kernels = kernel_set.rpartition(":")[2]
        source = (
            {"model_path": str(content)} if isinstance(content, Path) else {"model_content": bytes(content)}
        )
        api = litert if reference == "litert" else importlib.import_module("tflite_runtime.interpreter")
        self._name = f"{'LiteRT' if api is litert else reference} ({kernels})"
        self._model = read_model(content, NO_LIMITS)
        with self._translating_errors():
            self._interpreter = api.Interpreter(
                **source,
                num_threads=threads,
                experimental_op_resolver_type=api.OpResolverType[_RESOLVERS[kernels]],
            )
        self._choose(signature if self._model.entry(signature).index else None)

    def sibling(self, signature: str | None) -> CpuRunner:
        """Runs another signature in the same interpreter, and so on the same variables."""
        other = copy.copy(self)
        other._choose(signature)
        return other

    def _choose(self, signature: str | None) -> None:
        self._subgraph = self._model.entry(signature)
        self._shapes: list[tuple[int, ...]] | None = None
        self._signature: Any = None
        if signature is not None:
            with self._translating_errors():
                self._signature = self._interpreter.get_signature_runner(signature)
            positions = self._model.signatures[signature].inputs.items()
            self._positions = {name: self._subgraph.inputs.index(index) for name, index in positions}

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        subgraph = self._subgraph
        if len(inputs) != len(subgraph.inputs):
            raise UsageError(f"the model takes {len(subgraph.inputs)} inputs, not {len(inputs)}")
        inputs = [
            as_in_file(subgraph.tensors[i], array) for i, array in zip(subgraph.inputs, inputs, strict=True)
        ]
        with self._translating_errors():
            if self._signature is None:
                self._invoke(inputs)
            else:
                self._invoke_signature(inputs)
            return [as_held(self._read(index)) for index in subgraph.outputs]

    def delegated_outputs(self) -> set[int]:
        """The tensors that a delegate computes for the first subgraph. For after a run."""
        nodes = self._interpreter._get_ops_details()
        return {int(index) for node in nodes if node["op_name"] == "DELEGATE" for index in node["outputs"]}

    def _read(self, index: int) -> NDArray:
        try:
            array: NDArray = self._interpreter.get_tensor(index, self._subgraph.index)
        except ValueError as error:
            if str(error) != _NO_ELEMENTS:
                raise
            details = self._interpreter._get_tensor_details(index, self._subgraph.index)
            return np.empty(details["shape"], details["dtype"])
        return array

    def _invoke_signature(self, inputs: Sequence[NDArray]) -> None:
        try:
            self._signature(**{name: inputs[position] for name, position in self._positions.items()})
        except ValueError as error:
            if str(error) != _NO_ELEMENTS:  # It reads the outputs too, once it has run.
                raise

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
        last_errno = _errno_location()  # When an allocation fails, LiteRT gives no reason, or another one.
        last_errno[0] = 0
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if last_errno[0] == errno.ENOMEM:
                raise OutOfMemoryError(f"{self._name} could not allocate the memory that it needs") from error
            cause = " ".join(str(error).split()).split(" See instructions")[0][:300] or "it gave no reason"
            raise InterpreterError(f"{self._name} cannot run the model: {cause}") from error
