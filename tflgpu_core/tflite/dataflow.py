"""What flows where in a model: constants, state, rounding errors and decisions."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from tflgpu_core.tflite.callees import reachable
from tflgpu_core.tflite.model import ABSENT, DTYPES, PACKED_BITS, Model, Operator, Subgraph, Tensor


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


CONVERTING = _ops("QUANTIZE DEQUANTIZE CAST DENSIFY")
RECURRENT = _ops(
    "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM SVDF "
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN"
)
_DECISIONS = _ops(
    "ARG_MAX ARG_MIN TOPK_V2 NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 FLOOR CEIL ROUND SIGN FLOOR_DIV "
    "FLOOR_MOD EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL TFLite_Detection_PostProcess "
    "MaxPoolingWithArgmax2D TransformTensorBilinear BUCKETIZE"
)


def is_quantized(tensor: Tensor) -> bool:
    quantization = tensor.quantization
    return quantization is not None and "INT" in tensor.type and bool(quantization.scale.any())


def _is_inexact(tensor: Tensor) -> bool:
    return "FLOAT" in tensor.type or "COMPLEX" in tensor.type or is_quantized(tensor)


def is_array(tensor: Tensor) -> bool:
    """Whether its values can be passed in and out of a model."""
    return tensor.type in DTYPES and tensor.type not in PACKED_BITS and not tensor.is_variable


def tensors_of(subgraph: Subgraph, operator: Operator) -> list[Tensor]:
    return [subgraph.tensors[index] for index in operator.inputs + operator.outputs if index != ABSENT]


def name_of(tensor: Tensor) -> str:
    return tensor.name or f"tensor {tensor.index}"


def with_callees(
    model: Model, subgraph: Subgraph, operators: Iterable[Operator]
) -> list[tuple[Subgraph, Operator]]:
    """These ops, and all those of the subgraphs that they call."""
    own = list(operators)
    inner = [(graph, operator) for graph in reachable(model, own) for operator in graph.operators]
    return [(subgraph, operator) for operator in own] + inner


def is_basic_lstm(operator: Operator) -> bool:
    return operator.name == "LSTM" and len(operator.inputs) == 5


def holds_state(model: Model, subgraph: Subgraph, operators: Iterable[Operator]) -> bool:
    """Whether these ops, or those that they call, read or write anything that outlasts a run."""
    return any(
        is_basic_lstm(operator)
        or any(tensor.is_variable or tensor.type == "RESOURCE" for tensor in tensors_of(graph, operator))
        for graph, operator in with_callees(model, subgraph, operators)
    )


def is_hybrid_recurrent(subgraph: Subgraph, operator: Operator) -> bool:
    """Such an op rounds its float activations to 8 bits as it goes, on the device as in LiteRT."""
    used = tensors_of(subgraph, operator)
    return operator.name in RECURRENT and any(map(is_quantized, used)) and used[0].type == "FLOAT32"


def has_quantized_activations(model: Model, entry: Subgraph) -> bool:
    for subgraph in (entry, *reachable(model, entry.operators)):
        written = {index for operator in subgraph.operators for index in operator.outputs}
        if any(is_quantized(subgraph.tensors[index]) for index in written - static_tensors(subgraph)):
            return True
    return False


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
        tensor.index for tensor in subgraph.tensors if _is_inexact(tensor) and tensor.index not in static
    }
    return downstream(subgraph, [op for op in subgraph.operators if not inexact.isdisjoint(op.outputs)])


def decides(graph: Subgraph, operator: Operator) -> bool:
    """Whether its result jumps when a real input moves by a rounding error."""
    real = [_is_inexact(tensor) for tensor in tensors_of(graph, operator)]
    return any(real) and (operator.name in _DECISIONS or (operator.name == "CAST" and not real[-1]))


def after_decisions(model: Model, subgraph: Subgraph) -> set[int]:
    """The tensors in which the smallest change upstream can cause a jump of any size."""
    inexact = after_rounding(subgraph)
    deciding = [
        operator
        for operator in subgraph.operators
        if not inexact.isdisjoint(operator.inputs + operator.outputs)
        and any(decides(*pair) for pair in with_callees(model, subgraph, [operator]))
    ]
    return downstream(subgraph, deciding)
