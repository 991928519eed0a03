"""A compiled model as its user has it."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from tflgpu_core.errors import UsageError
from tflgpu_core.limits import Limits
from tflgpu_core.options import PlanOptions, check_choice
from tflgpu_core.planning.plan import Plan, make_plan, options_for_signature
from tflgpu_core.targets.opencl.input_checker import Inputs
from tflgpu_core.targets.opencl.model_cache import load_cached
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.model import Content, Model, Subgraph, as_in_file
from tflgpu_core.tflite.reader import parse_model
from tflgpu_kernels.primitives.formula import NDArray, Shape

if TYPE_CHECKING:
    from tflgpu_core.targets.opencl.executable import Executable

_MOST_EXECUTABLES = 16  # Beside the first. Each holds its own activations.


class CompiledModel:
    """What `compile_model` returns. Calls from several threads take turns."""

    def __init__(
        self, target: OpenCl, content: Content, path: Path | None, limits: Limits, options: PlanOptions
    ) -> None:
        self._target, self._file, self._options = target, (content, path, limits), options
        self._path, self._status = path, _status_of(path)
        self._executable = load_cached(target, content, limits, options, lambda: self._plan)
        self._description = self._executable.generated.description
        self.coverage = self._description.coverage
        if "_plan" not in vars(self):
            self._options = copy.deepcopy(options)  # The caller's lists may change before they are needed.
        self._others: dict[tuple[Subgraph, tuple[Shape, ...]], Executable] = {}
        self._compiling = threading.Lock()

    @cached_property
    def _model(self) -> Model:
        """A model that came from the cache is read only for a signature's runner."""
        self._check_file()
        return parse_model(*self._file)

    def _check_file(self) -> None:
        """The mapping follows a write to the file. It outlasts one that is removed or replaced."""
        old, new = self._status, _status_of(self._path)
        if not (old and new and os.path.samestat(old, new)):
            return
        if (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns):
            raise UsageError(f"{self._path} has been overwritten since it was compiled; compile it again")

    @cached_property
    def _plan(self) -> Plan:
        return make_plan(self._model, self._options)

    def run(self, inputs: Inputs) -> list[NDArray]:
        """Takes arrays in the file's input order, or by name; gives new arrays in its output order."""
        outputs = self._executable.run(inputs)
        for position, tensor in self._description.bfloat16_outputs.items():
            outputs[position] = as_in_file(tensor, outputs[position])
        return outputs

    def reset(self) -> None:
        """Restores the state that the model had before its first run, for all its signatures."""
        self._executable.reset()

    def get_signature_runner(self, signature_key: str | None = None) -> Callable[..., dict[str, NDArray]]:
        """Gives a function from named arrays to named arrays. A file with one signature needs no key.

        All runners share the model's variables and weights. Each compiles when it meets new shapes.
        """
        model = self._model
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
        own, others, key = self._description, self._others, (graph, shapes)
        if graph.index == own.subgraph and shapes == tuple(tensor.shape for tensor in own.inputs):
            return self._executable
        with self._compiling:
            if key not in others:
                self._check_file()
                options = replace(options_for_signature(self._plan, signature), input_shapes=shapes)
                others[key] = self._target.load_beside(self._executable, make_plan(self._model, options))
            others[key] = found = others.pop(key)  # The one that has lain unused the longest is the first.
            if len(others) > _MOST_EXECUTABLES:
                del others[next(iter(others))]
            return found


def _status_of(path: Path | None) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return path.stat() if path else None
    return None
