"""Holds outputs to the default kernel set's, where every op in front of them equals its own."""

from __future__ import annotations

import contextlib

import numpy as np

from tflgpu_core.errors import InterpreterError
from tflgpu_core.targets.base import Compiler
from tflgpu_core.tflite.dataflow import downstream, is_quantized
from tflgpu_core.tflite.model import Operator
from tflgpu_core.validation._other_runs import run_with_nudged_results
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.compare import Comparison, disagreement_of, failed
from tflgpu_core.validation.exactness import DEFAULT_SET, default_reference, is_exact
from tflgpu_core.validation.op_by_op import compare_ops
from tflgpu_core.validation.outputs import CHAOS_MARGIN, OutputJudge
from tflgpu_core.validation.reference import Reference
from tflgpu_core.validation.trace import trace_cpu


def compare_behind_exact_ops(case: Case, target: Compiler, judge: OutputJudge) -> list[Comparison] | None:
    """Equality for the outputs of exact ops, and the float tolerance behind those.

    None if a quantised tensor may differ from LiteRT's, since one step there changes many after it, or if
    the float ops magnify rounding errors.
    """
    plan, reference = case.plan, default_reference(case.references)
    on_device = set(plan.device_ops)
    loose = {op for op in plan.subgraph.operators if op not in on_device or not is_exact(plan, op)}
    loose -= {op for op in loose if op.outputs and all(map(plan.scope.is_static, op.outputs))}
    unsure = downstream(plan.subgraph, loose)
    tensors = plan.subgraph.tensors
    is_lost = any(is_quantized(tensors[index]) or tensors[index].type == "RESOURCE" for index in unsure)
    if reference is None or not plan.scope.exact or is_lost:
        return None
    exact = {position for position, index in enumerate(plan.subgraph.outputs) if index not in unsure}
    equal = [row for row in judge.exactly(reference) if row.place.output_index in exact]
    floats = [row for row in judge.closely(reference, case.steps) if row.place.output_index not in exact]
    if failed(floats) and target.precision == "fp16":  # Error that built up may explain it, as in any model.
        return None
    rows = equal + judge.allowing_near_ties(floats)
    if not failed(rows):
        return rows
    if not failed(equal) and _magnifies_rounding(case, reference, loose & on_device, failed(rows)):
        return None
    return rows if _each_op_is_equal(case, target, reference, loose) else None


def _magnifies_rounding(
    case: Case, reference: Reference, ops: set[Operator], faults: list[Comparison]
) -> bool:
    """Whether rounding errors in these ops take LiteRT's own outputs beyond each broken bound."""

    def is_explained(row: Comparison, other: Reference) -> bool:
        step, position = row.place.step, row.place.output_index or 0
        spread = disagreement_of([each.outputs[step][position] for each in (reference, other)])
        return CHAOS_MARGIN * spread > row.allowed_l2

    others = run_with_nudged_results(case.plan, case.steps, DEFAULT_SET, ops)
    return any(all(is_explained(row, other) for row in faults) for other in others)


def _each_op_is_equal(case: Case, target: Compiler, reference: Reference, loose: set[Operator]) -> bool:
    """In the reference's own run. XNNPACK may take an op alone that it leaves in the model, or rewrite it."""
    subgraph = case.plan.subgraph
    with contextlib.suppress(InterpreterError):
        trace = trace_cpu(case.plan, case.steps, DEFAULT_SET)
        is_that_run = all(
            np.array_equal(sample.values[index], expected)
            for sample, outputs in zip(trace.frames[0].samples, reference.outputs, strict=True)
            for index, expected in zip(subgraph.outputs, outputs, strict=True)
            if index in sample.values and expected.dtype.kind != "f"
        )
        exact = {op.index for op in subgraph.operators if op not in loose}
        return is_that_run and not any(
            row.error_l2
            for row in compare_ops(trace, target, case.tolerances(target.precision).inner)
            if row.place.subgraph == subgraph.index and row.place.op_index in exact
        )
    return False
