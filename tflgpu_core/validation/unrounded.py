"""A runtime may keep in float32 what a file declares as a narrow float. Both readings are right."""

from __future__ import annotations

import contextlib

from ai_edge_litert import schema_py_generated as schema

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import Steps
from tflgpu_core.planning.plan import Plan
from tflgpu_core.rewrites.float_form import has_float_form
from tflgpu_core.tflite.dataflow import static_tensors, tensors_of
from tflgpu_core.tflite.model import NARROW_FLOATS, Operator, Subgraph
from tflgpu_core.validation.reference import Reference, edit_for_reference, run_on_cpu


def unrounded_references(plan: Plan, steps: Steps, kernel_set: str) -> list[Reference]:
    """One, in which no inner tensor is rounded to a narrow float; or none, if there is no such tensor."""
    subgraph = plan.subgraph
    fixed = static_tensors(subgraph).union(subgraph.inputs, subgraph.outputs)
    inner = [
        each.index for each in subgraph.tensors if each.type in NARROW_FLOATS and each.index not in fixed
    ]
    if not inner:
        return []
    graph = edit_for_reference(plan, _has_narrow_floats, subgraph.operators)
    codes = graph.file.tables.operatorCodes
    for index in inner:
        ops = filter(None, (graph.producer(index), *graph.consumers(index)))
        if all(codes[op.opcodeIndex].deprecatedBuiltinCode == schema.BuiltinOperator.CAST for op in ops):
            graph.table.tensors[index].type = schema.TensorType.FLOAT32
    with contextlib.suppress(InterpreterError):
        return [Reference(kernel_set, run_on_cpu(graph.standalone(), steps, kernel_set))]
    return []


def _has_narrow_floats(subgraph: Subgraph, operator: Operator) -> bool:
    is_narrow = any(tensor.type in NARROW_FLOATS for tensor in tensors_of(subgraph, operator))
    return is_narrow and has_float_form(subgraph, operator)
