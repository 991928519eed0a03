"""What validation needs to know of a model's structure."""

from __future__ import annotations

from collections.abc import Collection

from tflgpu_core.planning._plan import Plan
from tflgpu_core.tflite._model import ABSENT, DTYPES, PACKED_BITS, Operator, Subgraph, Tensor


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


REARRANGING = _ops("RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE CAST")
CONVERTING = _ops("QUANTIZE DEQUANTIZE CAST DENSIFY")
_TRANSPARENT = REARRANGING | CONVERTING | _ops("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE STRIDED_SLICE")
_ACTIVATIONS = _ops("LOGISTIC TANH SOFTMAX RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH ARG_MAX ARG_MIN")
_DECISIONS = _ops(
    "ARG_MAX ARG_MIN TOPK_V2 NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 FLOOR CEIL ROUND SIGN FLOOR_DIV "
    "FLOOR_MOD EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL TFLite_Detection_PostProcess"
)


def device_ops(plan: Plan) -> list[Operator]:
    return [plan.subgraph.operators[placement.index] for placement in plan.ops if placement.on_gpu]


def is_quantized(tensor: Tensor) -> bool:
    quantization = tensor.quantization
    return quantization is not None and "INT" in tensor.type and bool(quantization.scale.any())


def has_quantized_activations(subgraph: Subgraph) -> bool:
    static = static_tensors(subgraph)
    written = (index for operator in subgraph.operators for index in operator.outputs)
    return any(is_quantized(subgraph.tensors[index]) for index in written if index not in static)


def static_tensors(subgraph: Subgraph) -> set[int]:
    """The tensors that follow from constants and shapes alone."""
    static = {ABSENT, *(tensor.index for tensor in subgraph.tensors if tensor.raw is not None)}
    for operator in subgraph.operators:
        if operator.name in ("SHAPE", "RANK") or (operator.inputs and static.issuperset(operator.inputs)):
            static.update(operator.outputs)
    return static


def downstream(subgraph: Subgraph, operators: Collection[Operator]) -> set[int]:
    """The tensors that these ops write or have a bearing on."""
    sources = set(operators)
    reached: set[int] = set()
    for operator in subgraph.operators:
        if operator in sources or not reached.isdisjoint(operator.inputs):
            reached.update(operator.inputs[:1] if operator.name == "ASSIGN_VARIABLE" else operator.outputs)
    return reached


def after_rounding(subgraph: Subgraph) -> set[int]:
    """The tensors that a rounding error can reach."""
    static = static_tensors(subgraph)
    inexact = {
        tensor.index
        for tensor in subgraph.tensors
        if ("FLOAT" in tensor.type or is_quantized(tensor)) and tensor.index not in static
    }
    return downstream(subgraph, [op for op in subgraph.operators if not inexact.isdisjoint(op.outputs)])


def after_decisions(subgraph: Subgraph) -> set[int]:
    """The tensors in which the smallest change upstream can cause a jump of any size."""
    static = static_tensors(subgraph)
    deciding = [
        op for op in subgraph.operators if op.name in _DECISIONS and not static.issuperset(op.outputs)
    ]
    return downstream(subgraph, deciding)


def before_final_activation(subgraph: Subgraph, output: int) -> int | None:
    """The tensor that an output's last activation reads, if only rearrangements lie between."""
    writers = {index: operator for operator in subgraph.operators for index in operator.outputs}
    operator = writers.get(output)
    while operator is not None and operator.name in _TRANSPARENT:
        operator = writers.get(operator.inputs[0])
    if operator is None or operator.name not in _ACTIVATIONS or operator.inputs[0] not in writers:
        return None
    return operator.inputs[0]


def separable_ops(plan: Plan) -> list[Operator]:
    """The device's ops that compute something at run time, from arrays and to arrays."""
    tensors, static = plan.subgraph.tensors, static_tensors(plan.subgraph)
    arrays = DTYPES.keys() - PACKED_BITS.keys()
    return [
        operator
        for operator in device_ops(plan)
        if not static.issuperset(operator.outputs)
        and all(
            index in static or tensors[index].type in arrays for index in operator.inputs + operator.outputs
        )
    ]
