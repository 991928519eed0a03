"""Runs a model in LiteRT, which decides what the right values are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tflgpu_core._errors import InterpreterError, UsageError
from tflgpu_core.planning._plan import Plan
from tflgpu_core.tflite._reader import read_model
from tflgpu_core.validation._compare import is_mostly_flat
from tflgpu_core.validation._dataflow import (
    before_final_activation,
    device_ops,
    has_quantized_activations,
    separable_ops,
    static_tensors,
)
from tflgpu_core.validation._variant import Variant, has_float_form
from tflgpu_kernels._formula import NDArray

_RESOLVERS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "builtin_ref": OpResolverType.BUILTIN_REF,
}
KERNEL_SETS = tuple(_RESOLVERS)


@dataclass(frozen=True)
class Reference:
    """What one kernel set computed.

    `tensors` holds, by index, the inner tensors that validation will ask for: those in front of the
    final activation of nearly constant outputs or, if activations are quantised, all that ops exchange.
    """

    kernel_set: str
    outputs: list[NDArray]
    tensors: dict[int, NDArray] = field(default_factory=dict)
    dequantized_weights: bool = False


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


def run_reference(plan: Plan, inputs: Sequence[NDArray], kernel_set: str) -> Reference:
    """Each run is a fresh interpreter's first, so state starts from the file's."""
    subgraph, on_device = plan.subgraph, device_ops(plan)
    op_by_op = has_quantized_activations(subgraph)
    # Where weights are quantised, LiteRT rounds activations to 8 bits on the fly; the device does not.
    dequantize = not op_by_op and any(has_float_form(operator, subgraph.tensors) for operator in on_device)

    def run_exposing(wanted: Sequence[int]) -> dict[int, NDArray]:
        variant = Variant(plan)
        if dequantize:
            variant.compute_in_float(on_device)
        indices = variant.expose(wanted)
        return dict(zip(indices, CpuRunner(variant.content(), kernel_set, 1).run(inputs), strict=True))

    if dequantize:
        outputs = list(map(run_exposing([]).__getitem__, subgraph.outputs))
    else:
        outputs = CpuRunner(bytes(plan.model.content), kernel_set, 1, plan.signature).run(inputs)
    wanted = _exchanged_tensors(plan) if op_by_op else _pre_activations(plan, outputs)
    values = run_exposing(wanted) if wanted else {}
    return Reference(kernel_set, outputs, {index: values[index] for index in wanted}, dequantize)


def _pre_activations(plan: Plan, outputs: Sequence[NDArray]) -> list[int]:
    flat = (
        index for index, array in zip(plan.subgraph.outputs, outputs, strict=True) if is_mostly_flat(array)
    )
    found = (before_final_activation(plan.subgraph, index) for index in flat)
    return [index for index in found if index is not None]


def _exchanged_tensors(plan: Plan) -> list[int]:
    subgraph, static = plan.subgraph, static_tensors(plan.subgraph)
    measured = [op for op in subgraph.operators if op.name in ("SHAPE", "RANK")]
    used = {index for op in (*separable_ops(plan), *measured) for index in op.inputs + op.outputs}
    return sorted(
        index for index in used - static - set(subgraph.inputs) if not subgraph.tensors[index].is_variable
    )
