"""Gets the right values from LiteRT: the outputs, and the inner tensors that validation asks for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tflgpu_core.planning._plan import Plan
from tflgpu_core.runtime._interpreter import CpuRunner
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
