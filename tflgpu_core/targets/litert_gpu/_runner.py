"""A model that is loaded in the accelerator. Loading and running can crash, so do both in a worker."""

from __future__ import annotations

import contextlib
import copy
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

from tflgpu_core.errors import InterpreterError, UsageError
from tflgpu_core.planning.plan import Plan
from tflgpu_core.targets.base import Delegation
from tflgpu_core.targets.litert_gpu._log import Log, captured_log
from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.model import DTYPES, Subgraph, Tensor, as_held, as_in_file, file_dtype
from tflgpu_kernels.primitives.formula import NDArray

TENSOR_NAME = re.compile(r'(?:[Tt]ensor )?"?\btflgpu_(\d+)\b"?')


def standalone(graph: GraphEditor) -> bytes:
    """Signatures stay behind: they reorder the buffers, and each would count towards the coverage."""
    for index, tensor in enumerate(graph.table.tensors):
        tensor.name = f"tflgpu_{index}"  # Buffers are found by name, and a file's may be empty or repeat.
    return graph.standalone()


def with_own_names(text: str, subgraph: Subgraph) -> str:
    return TENSOR_NAME.sub(lambda match: str(subgraph.tensors[int(match[1])]), text)


def compile_content(content: bytes, precision: str, *, gpu_only: bool) -> Any:
    allowed = HardwareAccelerator.GPU if gpu_only else HardwareAccelerator.GPU | HardwareAccelerator.CPU
    options = Options(hardware_accelerators=allowed, gpu_options=GpuOptions(enforce_f32=precision == "fp32"))
    return CompiledModel.from_buffer(content, options=options)


class Runner:
    def __init__(self, content: bytes, plan: Plan, precision: str, signature: int = 0) -> None:
        self._content, self._precision = content, precision  # LiteRT reads it for as long as it runs.
        self._choose(plan, signature)
        log = self._load(gpu_only=False)
        if (adapter := log.adapter) is None:
            raise InterpreterError(f"LiteRT's GPU accelerator did not start: {log.cause()}")
        self.adapter, total = adapter, len(plan.ops)
        if refusals := log.refusals:  # One for each subgraph, in their order.
            own = next((each for each in refusals if sum(each.counts) == total), refusals[0])
            reasons = dict.fromkeys(reason for each in (own, *refusals) for reason in each.reasons)
            self.delegation = Delegation(False, tuple(reasons), own.counts)
        else:
            # `is_fully_accelerated` also counts XNNPACK's ops. In doubt, the model must load without them.
            if total and not (log.has_gpu_kernel and self._compiled.is_fully_accelerated()):
                self._load(gpu_only=True)
            self.delegation = Delegation(True, (), (total, 0))

    def sibling(self, plan: Plan, signature: int) -> Runner:
        """Runs another signature of the loaded model, and so on the same variables, until either is reset."""
        other = copy.copy(self)
        other._choose(plan, signature)
        with other._explaining("load"):
            other._create_buffers()
        return other

    def _choose(self, plan: Plan, signature: int) -> None:
        self._signature, self._subgraph, self._shapes = signature, plan.subgraph, plan.input_shapes
        self._inputs = [plan.subgraph.tensors[index] for index in plan.subgraph.inputs]
        self._outputs = [plan.subgraph.tensors[index] for index in plan.subgraph.outputs]

    def reset(self) -> None:
        self._load(gpu_only=self.delegation.whole)

    def _load(self, gpu_only: bool) -> Log:
        with self._explaining("load") as read_log:
            self._compiled = compile_content(self._content, self._precision, gpu_only=gpu_only)
            self._create_buffers()
            return read_log()

    def _create_buffers(self) -> None:
        self._input_buffers = self._compiled.create_input_buffers(self._signature)
        self._output_buffers = self._compiled.create_output_buffers(self._signature)

    def run(self, inputs: Sequence[NDArray]) -> list[NDArray]:
        if len(inputs) != len(self._inputs):
            raise UsageError(f"the model takes {len(self._inputs)} inputs, not {len(inputs)}")
        for tensor, shape, array in zip(self._inputs, self._shapes, inputs, strict=True):
            if (array.shape, array.dtype) != (shape, DTYPES.get(tensor.type)):
                raise UsageError(
                    f"{tensor} takes {tensor.type}{list(shape)}, not {array.dtype}{list(array.shape)}"
                )
        with self._explaining("run"):
            # Values travel as bytes, since LiteRT's Python buffers know only some of the dtypes.
            for buffer, tensor, array in zip(self._input_buffers, self._inputs, inputs, strict=True):
                buffer.write(np.ravel(as_in_file(tensor, array)).view(np.uint8))
            self._compiled.run_by_index(self._signature, self._input_buffers, self._output_buffers)
            return [_read(*pair) for pair in zip(self._output_buffers, self._outputs, strict=True)]

    @contextlib.contextmanager
    def _explaining(self, action: str) -> Iterator[Callable[[], Log]]:
        """Captures the log, which has the cause of a failure."""
        with captured_log() as read_log:
            try:
                yield read_log
            except (RuntimeError, ValueError) as error:
                cause = with_own_names(read_log().cause(str(error)), self._subgraph)
                raise InterpreterError(
                    f"LiteRT's GPU accelerator cannot {action} the model: {cause}"
                ) from error


def _read(buffer: Any, tensor: Tensor) -> NDArray:
    if tensor.type not in DTYPES:
        raise ValueError(f"{tensor} is {tensor.type}, which is no array")
    shape, dtype = buffer.get_tensor_details()["shape"], file_dtype(tensor.type)
    raw: NDArray = buffer.read(math.prod(shape) * dtype.itemsize, np.uint8)
    return as_held(raw.view(dtype).reshape(shape))
