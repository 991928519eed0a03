"""Tells the approximations of LiteRT's integer kernels from results that contradict an op's definition.

The definition is LiteRT's float kernel between dequantise and quantise steps. It shares no code with the
compiler, so a wrong lowering cannot vouch for itself. A dispute is only a hazard if it is within the absolute
tolerance and LiteRT's outputs are the same either way.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tflgpu_core.inputs.steps import Steps
from tflgpu_core.rewrites.float_form import has_dynamic_range_weights, has_float_form
from tflgpu_core.tflite.dataflow import is_quantized
from tflgpu_core.tflite.model import NARROW_FLOATS, Operator, Subgraph
from tflgpu_core.validation.compare import Comparison, disagreement_of, norm
from tflgpu_core.validation.reference import edit_for_reference, run_on_cpu
from tflgpu_core.validation.tolerances import Tolerance
from tflgpu_core.validation.trace import Trace
from tflgpu_kernels.primitives.formula import NDArray

# Their integer kernels interpolate in tables, iterate in fixed point, or round before they have finished.
_APPROXIMATING = """
    DIV ELU EXP GELU HARD_SWISH L2_NORMALIZATION LOG LOG_SOFTMAX LOGISTIC MEAN REDUCE_PROD RESIZE_BILINEAR
    RSQRT SOFTMAX SQRT SQUARED_DIFFERENCE SUM TANH
"""
# Shares of the type's range. The other kernels round once, after a multiplier of as few as 15 bits.
_APPROXIMATION, _ROUNDING = 2**-6, 2**-14


def is_approximation(
    subgraph: Subgraph, operator: Operator, index: int, ran: NDArray, defined: NDArray
) -> bool:
    """Whether narrow arithmetic explains that LiteRT's kernel gave `ran` for this output, not `defined`."""
    if not has_float_form(subgraph, operator) or ran.shape != defined.shape:
        return False
    if ran.dtype.kind == "f":
        is_close = disagreement_of([ran, defined]) <= _APPROXIMATION * norm(defined)
        return has_dynamic_range_weights(subgraph, operator) or (
            subgraph.tensors[index].type in NARROW_FLOATS and is_close
        )
    if not is_quantized(subgraph.tensors[index]):  # A comparison or a choice, which a near tie may flip.
        return bool(np.mean(ran != defined) <= _APPROXIMATION)
    share = _APPROXIMATION if operator.name in _APPROXIMATING.split() else _ROUNDING
    steps = np.abs(ran.astype(np.int64) - defined).max(initial=0)
    return bool(steps <= max(1, share * 256**ran.dtype.itemsize))


def is_immaterial(trace: Trace, steps: Steps, disputed: Sequence[Comparison], tolerance: Tolerance) -> bool:
    """Whether the results differ by next to nothing in real terms, and LiteRT's outputs not at all.

    Converters give a tensor that was always zero a scale like 1e-35, on which LiteRT's kernels overflow.
    """
    plan, chosen = trace.plan, set()
    for row in disputed:
        assert row.place.subgraph is not None and row.place.op_index is not None
        subgraph = plan.model.subgraphs[row.place.subgraph]
        chosen.add(operator := subgraph.operators[row.place.op_index])
        grids = (subgraph.tensors[index].quantization for index in operator.outputs)
        if any(row.max_abs_error * (grid.scale.max() if grid else 1) > tolerance.absolute for grid in grids):
            return False
    as_defined = edit_for_reference(
        plan, lambda graph, op: op in chosen or has_dynamic_range_weights(graph, op)
    )
    forms = edit_for_reference(plan), as_defined
    runs = (run_on_cpu(graph.standalone(), steps, trace.kernel_set) for graph in forms)
    return all(all(map(np.array_equal, *outputs)) for outputs in zip(*runs, strict=True))
