"""Decides whether a compiled model agrees with the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ai_edge_litert import schema_py_generated as schema

from tflgpu_core._errors import UsageError
from tflgpu_core.planning._plan import Plan
from tflgpu_core.planning._transform import Transformed, transform
from tflgpu_core.runtime._compiled import CompiledModel
from tflgpu_core.validation._compare import Comparison, is_mostly_flat
from tflgpu_core.validation._dataflow import (
    after_decisions,
    device_ops,
    downstream,
    has_quantized_activations,
)
from tflgpu_core.validation._kernels import compare_kernels
from tflgpu_core.validation._messages import describe_faults
from tflgpu_core.validation._op_by_op import compare_ops
from tflgpu_core.validation._outputs import OutputJudge, without_bound
from tflgpu_core.validation._overflow import find_overflows
from tflgpu_core.validation._reference import Reference, Steps, is_stateful, reference_edits, run_steps
from tflgpu_core.validation._tolerances import ToleranceOverride, Tolerances, resolve_tolerances
from tflgpu_core.validation._trace import trace_cpu

Status = Literal["passed", "mismatch", "inconclusive"]

# The plainest kernels first: they round each op's result exactly once.
_PLAINEST = ("builtin", "builtin_ref", "xnnpack")
# In fp32, an error this far above the CPU's own may be a fault that faded on its way to the output.
_SUSPECT_RELATIVE, _SUSPECT_FACTOR = 2e-5, 10.0


@dataclass(frozen=True)
class Verdict:
    status: Status
    message: str
    reference: str  # A kernel set, then what was changed for it, then `+op_by_op` where that applies.
    comparisons: list[Comparison]


def tolerances_for(plan: Plan, precision: str, overrides: Sequence[ToleranceOverride] = ()) -> Tolerances:
    return resolve_tolerances(precision, overrides, _output_names(plan))


def plainest_kernel_set(references: Sequence[Reference]) -> str:
    """The one to trace with."""
    names = (reference.kernel_set for reference in references)
    return min(names, key=lambda name: _PLAINEST.index(name.rpartition(":")[2]))


def validate(
    compiled: CompiledModel,
    plan: Plan,
    steps: Steps,
    references: Sequence[Reference],
    *,
    precision: str,
    build: Callable[[Transformed], CompiledModel],
    overrides: Sequence[ToleranceOverride] = (),
    op_by_op: bool = False,
) -> Verdict:
    """`compiled` must be fresh or reset, and is left so. `build` makes another program as that was made.

    `op_by_op` judges each op and kernel even where the outputs would do.
    """
    if not references:
        raise UsageError("validation needs at least one CPU reference")
    tolerances, kernel_set = tolerances_for(plan, precision, overrides), plainest_kernel_set(references)
    judge = OutputJudge(plan, run_steps(compiled, steps, is_stateful(plan)), tolerances.outputs)
    best, outputs = judge.strictly(references)
    name = best.kernel_set + reference_edits(plan)
    trace = trace_cpu(plan, steps, kernel_set) if precision == "fp16" else None
    if trace and (overflows := find_overflows(trace)):
        return Verdict("mismatch", describe_faults(plan, overflows, precision), name, outputs + overflows)
    if not op_by_op and _outputs_suffice(plan, best, outputs, precision):
        worst = max(row.relative_l2 for row in outputs if not row.nearly_constant)
        return Verdict("passed", f"the largest relative L2 error is {worst:.1e}{_over(steps)}", name, outputs)

    trace = trace or trace_cpu(plan, steps, kernel_set)
    inner = compare_ops(trace, lambda apart: build(transform(apart)), tolerances.inner)
    if all(row.passed for row in inner):
        inner += compare_kernels(compiled, trace, build, precision, tolerances.inner, inner)
    if not all(row.passed for row in outputs):
        outputs = judge.coarsely(references, steps, kernel_set)
    jumpy = after_decisions(plan)
    unbound = [
        without_bound(row)
        if plan.subgraph.outputs[at] in jumpy and not tolerances.outputs[at].binding
        else row
        for row in outputs
        if (at := row.place.output_index) is not None
    ]
    name = f"{kernel_set}{reference_edits(plan)}+op_by_op"
    if failed := [row for row in inner + unbound if not row.passed]:
        return Verdict("mismatch", describe_faults(plan, failed, precision), name, outputs + inner)
    if precision == "fp16" and (failed := [row for row in outputs if not row.passed]):
        doubt = "; every op agrees, so the cause may be a near tie as well as error that built up"
        return Verdict(
            "inconclusive", describe_faults(plan, failed, precision) + doubt, name, outputs + inner
        )
    return Verdict(*_weigh_evidence(plan, inner, steps), name, unbound + inner)


def _outputs_suffice(plan: Plan, reference: Reference, rows: list[Comparison], precision: str) -> bool:
    """Whether all outputs agree, and each that the device has a bearing on would have shown a fault."""
    if has_quantized_activations(plan) or not all(row.passed for row in rows):
        return False
    affected = downstream(plan.subgraph, device_ops(plan))
    positions = [
        at
        for at, index in enumerate(plan.subgraph.outputs)
        if index in affected and not plan.scope.is_static(index)
    ]

    def tells(row: Comparison, position: int) -> bool:
        expected = reference.outputs[row.place.step][position]
        return expected.dtype.kind in "fc" and not row.nearly_constant and not is_mostly_flat(expected)

    def is_suspect(row: Comparison) -> bool:
        return row.error_l2 > max(
            _SUSPECT_RELATIVE * row.reference_l2, _SUSPECT_FACTOR * row.cpu_disagreement_l2
        )

    return (
        bool(positions)
        and all(tells(row, at) for at in positions for row in rows if row.place.output_index == at)
        and not (precision == "fp32" and any(map(is_suspect, rows)))
    )


def _weigh_evidence(plan: Plan, rows: list[Comparison], steps: Steps) -> tuple[Status, str]:
    """Of comparisons that all held."""
    if downstream(plan.subgraph, device_ops(plan)).isdisjoint(plan.subgraph.outputs):
        return "inconclusive", "no output depends on an op that ran on the device"
    ops = [row for row in rows if row.place.role in ("op", "op_in_float")]
    if all(row.nearly_constant for row in ops):
        return "inconclusive", "no op on the device gives a varying result, so a fault would not have shown"
    count = len({(row.place.subgraph, row.place.op_index) for row in ops})
    return (
        "passed",
        f"{count} ops agree on the CPU's own inputs, and the fused kernels with them{_over(steps)}",
    )


def _over(steps: Steps) -> str:
    return f", over {len(steps)} steps" if len(steps) > 1 else ""


def _output_names(plan: Plan) -> list[list[str]]:
    """Each output's names, in the file and in signatures."""
    root = schema.Model.GetRootAs(plan.model.content, 0)
    signatures = [
        schema.SignatureDefT.InitFromObj(root.SignatureDefs(i)) for i in range(root.SignatureDefsLength())
    ]
    aliases = [
        item
        for signature in signatures
        if signature.subgraphIndex == plan.subgraph.index
        for item in signature.outputs or []
    ]
    return [
        [
            plan.subgraph.tensors[index].name,
            *((item.name or b"").decode(errors="replace") for item in aliases if item.tensorIndex == index),
        ]
        for index in plan.subgraph.outputs
    ]
