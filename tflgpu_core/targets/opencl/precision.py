"""The ops that fp16 leaves as they are in fp32.

Otherwise weights and inner activations are stored as halves, except where `codegen/_buffer_assignment.py`
keeps a value float. Arithmetic is in float. Only with `cl_khr_fp16` does the gpu schedule multiply in half in
products, where it adds up to 16 terms in half before they join a float sum.
"""

from __future__ import annotations

from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.dataflow import tensors_of, with_callees
from tflgpu_core.tflite.detection import is_detector
from tflgpu_core.tflite.model import ABSENT, Operator, Subgraph

_ON_SPECTRA = ("AudioSpectrogram", "Mfcc")
_ON_POSITIONS = ("Landmarks2TransformMatrix", "TransformLandmarks", "TransformTensorBilinear")


def ops_in_float(plan: Plan) -> frozenset[int]:
    """Those that the user keeps, those that round to a grid, and those whose values halves cannot hold."""

    def needs_floats(operator: Operator) -> bool:
        inner = with_callees(plan.model, plan.subgraph, [operator])
        return any(_rounds_to_grid(*pair) or _is_too_wide(*pair) or _is_too_fine(pair[1]) for pair in inner)

    return frozenset(op.index for op in plan.subgraph.operators if plan.keeps_fp32(op) or needs_floats(op))


def _is_too_wide(subgraph: Subgraph, operator: Operator) -> bool:
    """A spectrum or a bfloat16 spans more orders of magnitude than halves do."""
    types = {tensor.type for tensor in tensors_of(subgraph, operator)}
    return operator.name in _ON_SPECTRA or not types.isdisjoint(("COMPLEX64", "BFLOAT16"))


def _is_too_fine(operator: Operator) -> bool:
    """A position needs fractions of a pixel, and a choice among boxes all the digits of their scores."""
    return operator.name in _ON_POSITIONS or is_detector(operator)


def _rounds_to_grid(subgraph: Subgraph, operator: Operator) -> bool:
    """A cell with state and quantised weights rounds its float activations as it goes."""
    operands = [subgraph.tensors[index] for index in operator.inputs if index != ABSENT]
    tensors = [subgraph.tensors[index] for index in operator.outputs if index != ABSENT]
    tensors += operands if any(tensor.is_variable for tensor in operands) else ()
    return any(tensor.quantization and "INT" in tensor.type for tensor in tensors)
