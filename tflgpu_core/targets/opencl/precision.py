"""The ops that fp16 leaves as they are in fp32."""

from __future__ import annotations

from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.dataflow import with_callees
from tflgpu_core.tflite.detection import is_detector
from tflgpu_core.tflite.model import ABSENT, Operator, Subgraph


def ops_in_float(plan: Plan) -> frozenset[int]:
    """Those that the user keeps, that choose among boxes, or that halves would put off by steps of a grid."""

    def needs_float(operator: Operator) -> bool:
        pairs = with_callees(plan.model, plan.subgraph, [operator])
        return any(_rounds_to_grid(graph, op) or is_detector(op) for graph, op in pairs)

    return frozenset(op.index for op in plan.subgraph.operators if plan.keeps_fp32(op) or needs_float(op))


def _rounds_to_grid(subgraph: Subgraph, operator: Operator) -> bool:
    """A cell with state and quantised weights rounds its float activations as it goes."""
    operands = [subgraph.tensors[index] for index in operator.inputs if index != ABSENT]
    tensors = [subgraph.tensors[index] for index in operator.outputs if index != ABSENT]
    tensors += operands if any(tensor.is_variable for tensor in operands) else ()
    return any(tensor.quantization and "INT" in tensor.type for tensor in tensors)
