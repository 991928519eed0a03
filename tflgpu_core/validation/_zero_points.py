"""LiteRT's CPU ignores the zero points of blocks that a file gives by their size alone."""

from __future__ import annotations

import contextlib

import numpy as np

from tflgpu_core.errors import InterpreterError
from tflgpu_core.tflite.blockwise import blocks_of, has_shape
from tflgpu_core.tflite.dataflow import tensors_of, with_callees
from tflgpu_core.tflite.model import ABSENT
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.reference import run_on_cpu


def ignored_zero_points(case: Case) -> str | None:
    """Says so if every kernel set that runs the file gives the same without them. The references use them."""
    plan = case.plan
    found = [
        (graph, operator, tensor)
        for graph, operator in with_callees(plan.model, plan.subgraph, plan.device_ops)
        for tensor in tensors_of(graph, operator)
        if not has_shape(tensor) and (blocks := blocks_of(graph, tensor)) and blocks.zero_points.any()
    ]
    if not found:
        return None
    edited = plan.edit()
    contents = [edited.standalone()]
    for graph, _, tensor in found:
        edited.file.graphs[graph.index].table.tensors[tensor.index].quantization.details.zeroPoints = ABSENT
    contents.append(edited.standalone())
    alike = []
    for kernel_set in case.kernel_sets:
        with contextlib.suppress(InterpreterError):
            given, without = (run_on_cpu(content, case.steps[:1], kernel_set)[0] for content in contents)
            alike.append(all(map(np.array_equal, given, without)))
    if not (alike and all(alike)):
        return None
    _, operator, tensor = found[0]
    return f"{operator} follows its definition on the device, but LiteRT ignores the zero points of {tensor}"
