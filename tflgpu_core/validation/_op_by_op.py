"""Validates a model whose activations are quantised.

One rounding that goes the other way changes many after it, so that correct runs end far apart. Each op is
therefore judged alone, on the CPU's own inputs; the model's outputs are held only to a coarse bound.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from tflgpu_core._errors import InterpreterError
from tflgpu_core.planning._plan import make_plan
from tflgpu_core.runtime._interpreter import CpuRunner
from tflgpu_core.tflite._model import Operator, Subgraph
from tflgpu_core.tflite._reader import read_model
from tflgpu_core.validation._compare import Comparison, Subject
from tflgpu_core.validation._dataflow import after_decisions, device_ops, is_quantized, separable_ops
from tflgpu_core.validation._trial import Status, Trial, Verdict
from tflgpu_core.validation._variant import Variant, has_float_form
from tflgpu_kernels._formula import NDArray

# The plainest kernels first: they round each op's result exactly once.
_PREFERENCE = ("builtin", "builtin_ref", "xnnpack")


def validate_op_by_op(trial: Trial) -> Verdict:
    reference = min(trial.references, key=lambda reference: _PREFERENCE.index(reference.kernel_set))
    values = dict(zip(trial.plan.subgraph.inputs, trial.inputs, strict=True)) | reference.tensors
    ops, outputs = (
        _compare_ops(trial, values, reference.kernel_set),
        _compare_outputs(trial, reference.kernel_set),
    )
    return Verdict(*_conclude(trial, ops, outputs), f"{reference.kernel_set}+op_by_op", outputs + ops)


def _compare_ops(trial: Trial, values: dict[int, NDArray], kernel_set: str) -> list[Comparison]:
    """One model holds every op with inputs and outputs of its own, so that there is one build."""
    tensors = trial.plan.subgraph.tensors
    if not (operators := separable_ops(trial.plan)):
        return []

    def run_apart(chosen: Sequence[Operator], in_float: bool) -> dict[int, NDArray]:
        variant = Variant(trial.plan)
        inputs = [values[index] for index in variant.separate(chosen, values)]
        run: Callable[[list[NDArray]], list[NDArray]]
        if in_float:
            variant.compute_in_float(chosen)
            run = CpuRunner(variant.content(), kernel_set, 1).run
        else:
            # Profiles choose ops, not kernels, and these ops have been chosen already.
            run = trial.recompile(make_plan(read_model(variant.content()), profile="full")).run
        return dict(
            zip((index for operator in chosen for index in operator.outputs), run(inputs), strict=True)
        )

    def compare(subject: Subject, index: int, expected: NDArray) -> Comparison:
        if is_quantized(tensors[index]):
            return subject.against_steps(expected, trial.tolerance)
        return trial.compare(subject, index, expected, [])

    actual = run_apart(operators, in_float=False)
    subjects = {
        index: Subject(operator.index, trial.name(index), "op", actual[index])
        for operator in operators
        for index in operator.outputs
    }
    results = {index: compare(subject, index, values[index]) for index, subject in subjects.items()}
    # LiteRT's integer kernels approximate, so its float kernels get the last word.
    doubted = [
        operator
        for operator in operators
        if has_float_form(operator, tensors) and not all(results[index].passed for index in operator.outputs)
    ]
    try:
        exact = run_apart(doubted, in_float=True) if doubted else {}
    except InterpreterError:  # There is no float kernel, and the first result stands.
        exact = {}
    for index, expected in exact.items():
        results[index] = compare(replace(subjects[index], role="op_in_float"), index, expected)
    return list(results.values())


def _compare_outputs(trial: Trial, kernel_set: str) -> list[Comparison]:
    """Catches what only the whole program can get wrong, such as fusion and the memory plan."""
    subgraph, runs = trial.plan.subgraph, [reference.outputs for reference in trial.references]
    variant = Variant(trial.plan)
    variant.compute_in_float(device_ops(trial.plan))
    with suppress(InterpreterError):  # Without float kernels, the integer runs must do.
        runs.insert(0, CpuRunner(variant.content(), kernel_set, 1).run(trial.inputs))
    comparisons = []
    for subject, index in zip(trial.output_subjects(), subgraph.outputs, strict=True):
        peers = [outputs[subject.output] for outputs in runs]
        comparisons.append(subject.against_chaos(peers[0], peers, _step(subgraph, index), trial.tolerance))
    return comparisons


def _step(subgraph: Subgraph, index: int) -> float:
    """The size of one quantisation step in an output, which may have been dequantised."""
    if is_quantized(subgraph.tensors[index]):
        return 1.0
    for operator in subgraph.operators:
        if operator.name == "DEQUANTIZE" and index in operator.outputs:
            quantization = subgraph.tensors[operator.inputs[0]].quantization
            return float(quantization.scale.max()) if quantization else 0.0
    return 0.0


def _conclude(trial: Trial, ops: list[Comparison], outputs: list[Comparison]) -> tuple[Status, str]:
    subgraph = trial.plan.subgraph
    failed = [comparison for comparison in ops + outputs if not comparison.passed]
    jumpy = after_decisions(subgraph)
    excused = [
        item for item in outputs if subgraph.outputs[item.output] in jumpy and math.isfinite(item.error_l2)
    ]
    if wrong := [comparison for comparison in failed if comparison not in excused]:
        return "mismatch", trial.describe(wrong)
    if failed:
        return (
            "inconclusive",
            f"{trial.describe(failed)}, but every op agrees, and a near tie can explain that",
        )
    if all(comparison.nearly_constant for comparison in ops):
        return "inconclusive", "no op on the device gives a varying result on these inputs"
    return "passed", f"all {len({comparison.output for comparison in ops})} ops agree on the CPU's own inputs"
