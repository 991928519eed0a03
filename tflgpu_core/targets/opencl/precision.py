"""The ops that fp16 leaves as they are in fp32."""

from __future__ import annotations

from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.dataflow import with_callees
from tflgpu_core.tflite.model import ABSENT, Operator, Subgraph


def ops_in_float(plan: Plan) -> frozenset[int]:
    """Those that the user keeps, and those that round to a grid, which halves would put off by steps."""

    def is_quantized(operator: Operator) -> bool:
        return any(_rounds_to_grid(*pair) for pair in with_callees(plan.model, plan.subgraph, [operator]))

    return frozenset(op.index for op in plan.subgraph.operators if plan.keeps_fp32(op) or is_quantized(op))


def _rounds_to_grid(subgraph: Subgraph, operator: Operator) -> bool:
    """A cell with state and quantised weights rounds its float activations as it goes."""
    operands = [subgraph.tensors[index] for index in operator.inputs if index != ABSENT]
    tensors = [subgraph.tensors[index] for index in operator.outputs if index != ABSENT]
    if any(tensor.type == "BFLOAT16" for tensor in tensors):  # It has the range of a float.
        return True
    tensors += operands if any(tensor.is_variable for tensor in operands) else ()
    return any(tensor.quantization and "INT" in tensor.type for tensor in tensors)
