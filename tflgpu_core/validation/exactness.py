"""Says which ops and outputs must equal LiteRT's to the bit, and whether equal outputs prove them right.

An op may be a step off after all if LiteRT did not run the kernel that it imitates: on another processor or
release, without the default kernel set among the references, or where XNNPACK turns out to refuse it.
"""

from __future__ import annotations

import platform
from collections.abc import Iterable, Sequence

import ai_edge_litert
import numpy as np

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import Steps, ordinary
from tflgpu_core.ops.registry import definition_of
from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.dataflow import RECURRENT, downstream, is_basic_lstm, is_quantized, tensors_of
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.model import Operator, Subgraph
from tflgpu_core.validation.reference import Reference
from tflgpu_core.validation.trace import CALLERS
from tflgpu_kernels.primitives.formula import NDArray

DEFAULT_SET = "xnnpack"
_IMITATED_RELEASE = "2.4."
_ROUND_NOTHING = ("ARG_MAX", "ARG_MIN", "ASSIGN_VARIABLE", "READ_VARIABLE", "SHAPE")
# So many of an output's values, and such a share, must be free to move for a fault to show there.
_FEWEST_FREE, _FREE_SHARE = 16, 0.1


def is_imitated_here() -> bool:
    """On another processor LiteRT's kernels round otherwise, and in another release they may."""
    is_x86_64 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86_64 and ai_edge_litert.__version__.startswith(_IMITATED_RELEASE)


def is_exact_recurrence(subgraph: Subgraph, operator: Operator) -> bool:
    """LiteRT's kernel is integers throughout, in every kernel set and on every processor."""
    return (
        operator.name in RECURRENT
        and not is_basic_lstm(operator)
        and len(operator.intermediates) <= 5
        and is_quantized(subgraph.tensors[operator.outputs[0]])
    )


def is_exact(plan: Plan, operator: Operator) -> bool:
    """Whether the device is meant to give LiteRT's very bits for this op of the plan's subgraph."""
    if operator in plan.scope.exact or is_exact_recurrence(plan.subgraph, operator):
        return True
    tensors = tensors_of(plan.subgraph, operator)
    if operator.name in CALLERS or any("FLOAT" in each.type or "COMPLEX" in each.type for each in tensors):
        return False
    return operator.name in _ROUND_NOTHING or not any(map(is_quantized, tensors))


def is_tail(operator: Operator) -> bool:
    """Whether the op at most turns exact integers into floats or moves those, which rounds alike anywhere."""
    definition = definition_of(operator)
    return operator.name == "DEQUANTIZE" or bool(definition and definition.moves_data)


def computes_in_integers(plan: Plan) -> bool:
    """Whether the device has 8-bit arithmetic, and no op that may round otherwise than LiteRT."""
    ops = plan.device_ops
    has_any = any(op in plan.scope.exact or is_exact_recurrence(plan.subgraph, op) for op in ops)
    return has_any and plan.scope.builder.in_integers and all(is_exact(plan, op) or is_tail(op) for op in ops)


def default_reference(references: Iterable[Reference]) -> Reference | None:
    return next((each for each in references if each.kernel_set == DEFAULT_SET), None)


def is_delegated(plan: Plan, inputs: Sequence[NDArray]) -> bool:
    """Whether XNNPACK really takes the last op of a model."""
    try:
        runner = CpuRunner(bytes(plan.model.content), DEFAULT_SET, 1)
        runner.run(inputs)
    except InterpreterError:
        return False
    return runner.delegated_outputs().issuperset(plan.subgraph.operators[-1].outputs)


def would_show_a_fault(plan: Plan, reference: Reference, steps: Steps) -> bool:
    """Whether a step's difference upstream would move each output that the device has a bearing on."""
    affected, runs = downstream(plan.subgraph, plan.device_ops), reference.outputs[: len(ordinary(steps))]
    telling = [
        _is_free_to_move(np.concatenate([outputs[position].ravel() for outputs in runs]))
        and (is_quantized(tensor := plan.subgraph.tensors[index]) or "FLOAT" in tensor.type)
        for position, index in enumerate(plan.subgraph.outputs)
        if index in affected and not plan.scope.is_static(index)
    ]
    return bool(telling) and all(telling)


def _is_free_to_move(values: NDArray) -> bool:
    """The lowest, the highest and the commonest value may each be where a clamp or saturation holds it."""
    counts = np.unique(values, return_counts=True)[1][1:-1]
    return bool(counts.sum() - counts.max(initial=0) >= max(_FEWEST_FREE, _FREE_SHARE * values.size))
