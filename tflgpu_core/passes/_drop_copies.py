"""copy(x) = x, for index maps that cancelled out"""

from __future__ import annotations

from tflgpu_core.graph._ir import Node, Value
from tflgpu_core.passes._rewrite import Context
from tflgpu_kernels._formula import Map


def drop_copies(node: Node, context: Context) -> Value | None:
    formula = node.primitive
    if not isinstance(formula, Map) or len(formula.steps) > 1:
        return None
    (step,) = formula.steps
    if step.op != "load" or step.view is None or not step.view.is_contiguous(formula.shape):
        return None
    source = node.inputs[step.slot]
    return source if source.size == node.output.size else None
