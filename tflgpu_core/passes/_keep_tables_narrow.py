"""gather(widen(table), i) = widen(gather(table, i)), so that a table stays as small as the file has it"""

from __future__ import annotations

import numpy as np

from tflgpu_core.graph.evaluate import evaluate
from tflgpu_core.graph.ir import Node
from tflgpu_core.passes.rewrite import Context
from tflgpu_kernels.primitives.formula import Map, Step, View
from tflgpu_kernels.primitives.kinds import Fused, Gather


def keep_tables_narrow(node: Node, context: Context) -> Node | None:
    """The widening must take only the table and scalars, and leave the zero of a bad index as it is."""
    gather = node.primitive
    widen = context.producer(node.inputs[0]) if isinstance(gather, Gather) else None
    if not (
        isinstance(gather, Gather) and widen and isinstance(formula := widen.primitive, Map) and widen.inputs
    ):
        return None
    table, *scalars = widen.inputs
    data = [value.data for value in widen.inputs if value.data is not None]
    if len(data) < len(widen.inputs) or any(value.size > 1 for value in scalars):
        return None
    if table.size != widen.output.size or table.dtype.itemsize >= widen.output.dtype.itemsize:
        return None
    steps = []
    for step in formula.steps:
        if step.view is None and not step.reads_operand:
            steps.append(step)
        elif (
            step.op != "load"
            or step.view is None
            or step.view.box
            or not (step.slot or step.view.is_contiguous(formula.shape))
        ):
            return None
        elif step.slot:
            steps.append(step._replace(slot=step.slot + 1, view=View(0, (0,) * len(gather.shape))))
        else:
            steps.append(Step("head", step.dtype))
    fused = Fused(gather, Map(gather.shape, tuple(steps)))
    probe = Fused(Gather(1, 1, 1, 1, 1), Map((1, 1, 1, 1), tuple(steps)))
    if evaluate(probe, [np.zeros(1, table.dtype), np.zeros(1, np.int32), *data[1:]], formula.dtype).any():
        return None
    return Node(fused, (table, node.inputs[1], *scalars), node.output, node.sources)
