"""A compiled model as its user has it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from tflgpu_core.errors import UsageError
from tflgpu_core.options import check_choice
from tflgpu_core.planning.plan import Plan, make_plan, options_for_signature
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.model import Subgraph, as_in_file
from tflgpu_kernels.primitives.formula import NDArray, Shape

if TYPE_CHECKING:
    from tflgpu_core.targets.opencl.executable import Executable, Inputs

_MOST_EXECUTABLES = 16  # Beside the first. Each holds its own activations.


class CompiledModel:
    """What `compile_model` returns. Calls from several threads take turns."""

    def __init__(self, target: OpenCl, plan: Plan) -> None:
        self._target, self._plan = target, plan
        self._executable, self.coverage = target.load(plan), plan.coverage
        self._others: dict[tuple[Subgraph, tuple[Shape, ...]], Executable] = {}
        self._compiling = threading.Lock()

    def run(self, inputs: Inputs) -> list[NDArray]:
        """Takes arrays in the file's input order, or by name; gives new arrays in its output order."""
        graph = self._plan.subgraph
        outputs = self._executable.run(inputs)
        return [
            as_in_file(graph.tensors[index], array)
            for index, array in zip(graph.outputs, outputs, strict=True)
        ]

    def reset(self) -> None:
        """Restores the state that the model had before its first run, for all its signatures."""
        self._executable.reset()

    def get_signature_runner(self, signature_key: str | None = None) -> Callable[..., dict[str, NDArray]]:
        """Gives a function from named arrays to named arrays. A file with one signature needs no key.

        All runners share the model's variables and weights. Each compiles when it meets new shapes.
        """
        model = self._plan.model
        if signature_key is None and len(model.signatures) != 1:
            known = ", ".join(map(repr, model.signatures)) or "none"
            raise UsageError(f"say which signature is meant; the model has {known}")
        key = next(iter(model.signatures)) if signature_key is None else signature_key
        graph, signature = model.entry(key), model.signatures[key]
        if strangers := set(signature.outputs.values()) - set(graph.outputs):
            raise UsageError(f"signature {key!r} gives tensor {min(strangers)}, which is not an output")

        def run(**inputs: npt.ArrayLike) -> dict[str, NDArray]:
            for name in inputs:
                check_choice("input", name, signature.inputs)
            given = {signature.inputs[name]: np.asarray(array) for name, array in inputs.items()}
            if missing := [name for name, index in signature.inputs.items() if index not in given]:
                raise UsageError(f"signature {key!r} also needs {', '.join(map(repr, missing))}")
            if unnamed := [index for index in graph.inputs if index not in given]:
                raise UsageError(f"signature {key!r} has no name for its input {graph.tensors[unnamed[0]]}")
            arrays = [given[index] for index in graph.inputs]
            results = self._executable_for(key, graph, tuple(array.shape for array in arrays)).run(arrays)
            outputs = dict(zip(graph.outputs, results, strict=True))
            return {
                name: as_in_file(graph.tensors[index], outputs[index])
                for name, index in signature.outputs.items()
            }

        return run

    def _executable_for(self, signature: str, graph: Subgraph, shapes: tuple[Shape, ...]) -> Executable:
        plan, others, key = self._plan, self._others, (graph, shapes)
        if key == (plan.subgraph, tuple(plan.input_shapes)):
            return self._executable
        with self._compiling:
            if key not in others:
                options = replace(options_for_signature(plan, signature), input_shapes=shapes)
                others[key] = self._target.load_beside(self._executable, make_plan(plan.model, options))
            others[key] = found = others.pop(key)  # The one that has lain unused the longest is the first.
            if len(others) > _MOST_EXECUTABLES:
                del others[next(iter(others))]
            return found
