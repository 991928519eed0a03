"""Validates a model whose activations are floats, by its outputs."""

from __future__ import annotations

import math

from tflgpu_core.tflite._reader import read_model
from tflgpu_core.validation._compare import Comparison, Subject
from tflgpu_core.validation._dataflow import before_final_activation, device_ops, downstream
from tflgpu_core.validation._reference import Reference
from tflgpu_core.validation._trial import Status, Trial, Verdict
from tflgpu_core.validation._variant import Variant
from tflgpu_kernels._formula import NDArray

_STATUSES: tuple[Status, ...] = ("passed", "inconclusive", "mismatch")


def validate_end_to_end(trial: Trial) -> Verdict:
    """The kernel sets are equally right, so the one that fits best decides, for all outputs at once."""
    inner = _run_exposed(trial)
    verdicts = [_verdict(trial, reference, inner) for reference in trial.references]
    return min(verdicts, key=lambda verdict: _STATUSES.index(verdict.status))


def _run_exposed(trial: Trial) -> dict[int, NDArray]:
    """The tensors in front of final activations, from a second program that has them as outputs."""
    wanted = sorted({index for reference in trial.references for index in reference.tensors})
    if not wanted:
        return {}
    variant = Variant(trial.plan)
    indices = variant.expose(wanted)
    program = trial.recompile(trial.plan.replan(read_model(variant.content())))
    return dict(zip(indices, program.run(list(trial.inputs)), strict=True))


def _verdict(trial: Trial, reference: Reference, inner: dict[int, NDArray]) -> Verdict:
    subgraph = trial.plan.subgraph
    compared: list[tuple[int, Comparison]] = []
    for subject, index in zip(trial.output_subjects(), subgraph.outputs, strict=True):
        peers = [other.outputs[subject.output] for other in trial.references]
        compared.append((index, trial.compare(subject, index, reference.outputs[subject.output], peers)))
        before = before_final_activation(subgraph, index)
        if before is not None and before in reference.tensors:
            peers = [other.tensors[before] for other in trial.references if before in other.tensors]
            earlier = Subject(subject.output, trial.name(before), "pre_activation", inner[before])
            compared.append((before, trial.compare(earlier, before, reference.tensors[before], peers)))
    name = reference.kernel_set + "+dequantized_weights" * reference.dequantized_weights
    return Verdict(*_conclude(trial, compared), name, [comparison for _, comparison in compared])


def _conclude(trial: Trial, compared: list[tuple[int, Comparison]]) -> tuple[Status, str]:
    failed = [comparison for _, comparison in compared if not comparison.passed]
    if wrong := [item for item in failed if not item.error_l2 <= item.cpu_disagreement_l2 < math.inf]:
        return "mismatch", trial.describe(wrong)
    if failed:
        spread = failed[0].cpu_disagreement_l2
        return (
            "inconclusive",
            f"{trial.describe(failed)}, but the CPU's own kernel sets differ by {spread:.3g}",
        )
    affected = downstream(trial.plan.subgraph, device_ops(trial.plan))
    relevant = [comparison for index, comparison in compared if index in affected]
    if not relevant:
        return "inconclusive", "no output depends on an op that ran on the device"
    telling = [comparison for comparison in relevant if not comparison.nearly_constant]
    if not telling:
        return (
            "inconclusive",
            "every output is nearly constant on these inputs, so a fault would not have shown",
        )
    return "passed", f"the largest relative L2 error is {max(item.relative_l2 for item in telling):.1e}"
