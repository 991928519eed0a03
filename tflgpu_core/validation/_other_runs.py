"""More runs on the CPU, which show how far apart correct ones can end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import Steps
from tflgpu_core.planning.plan import Plan
from tflgpu_core.rewrites.float_form import has_plainer_form
from tflgpu_core.tflite.dataflow import with_callees
from tflgpu_core.tflite.model import Operator
from tflgpu_core.validation._detected_outputs import Values
from tflgpu_core.validation._detectors import Detector
from tflgpu_core.validation.reference import Reference, edit_for_reference, reference_edits, run_on_cpu
from tflgpu_kernels.primitives.formula import NDArray

# The size of the rounding errors of a few float32 operations.
_NUDGE = 1e-6


def at_step(references: Sequence[Reference], step: int) -> Steps:
    return [reference.outputs[step] for reference in references]


def detector_inputs(
    plan: Plan, detector: Detector, steps: Steps, kernel_sets: Sequence[str]
) -> list[list[Values]]:
    """For each step, what each of the CPU's runs computes for a detector to choose from."""
    tensors = [
        i for i in dict.fromkeys(detector.sources) if i in plan.scope.writers and not plan.scope.is_static(i)
    ]
    if not tensors:
        return [[{}] for _ in steps]
    forms = [(edit_for_reference(plan), kernel_set) for kernel_set in kernel_sets]
    if "dequantized" in reference_edits(plan):  # Another's runtime may round activations, as the CPU does.
        forms.append((edit_for_reference(plan, operators=()), kernel_sets[0]))
    runs = []
    for graph, kernel_set in forms:
        with contextlib.suppress(InterpreterError):
            runs.append(Reference(kernel_set, run_on_cpu(graph.standalone(tensors), steps, kernel_set)))
    if not runs:
        return []
    runs += [each for run in (run_in_float, run_nudged) for each in run(plan, steps, kernel_sets[0], tensors)]
    return [
        [dict(zip(tensors, each, strict=True)) for each in at_step(runs, step)] for step in range(len(steps))
    ]


def run_in_float(
    plan: Plan, steps: Steps, kernel_set: str, tensors: Sequence[int] | None = None
) -> list[Reference]:
    """With the device's ops in their plainer forms, if they have any and LiteRT has the kernels."""
    if any(has_plainer_form(*pair) for pair in with_callees(plan.model, plan.subgraph, plan.device_ops)):
        graph = edit_for_reference(plan, has_plainer_form)
        with contextlib.suppress(InterpreterError):
            return [Reference(kernel_set, run_on_cpu(graph.standalone(tensors), steps, kernel_set))]
    return []


def run_nudged(
    plan: Plan, steps: Steps, kernel_set: str, tensors: Sequence[int] | None = None
) -> list[Reference]:
    if any(array.dtype == np.float32 for array in steps[0]):
        with contextlib.suppress(InterpreterError):
            content = edit_for_reference(plan).standalone(tensors)
            return [Reference(kernel_set, run_on_cpu(content, nudged(steps), kernel_set))]
    return []


def run_with_nudged_results(
    plan: Plan, steps: Steps, kernel_set: str, operators: Iterable[Operator]
) -> list[Reference]:
    """With a rounding error in the float results of these ops. One factor for all keeps ties as they are."""
    graph = edit_for_reference(plan)
    for index in sorted(index for op in operators for index in op.outputs):
        if plan.subgraph.tensors[index].type == "FLOAT32" and (producer := graph.producer(index)):
            plain = graph.like(index)
            with graph.replacing(producer):
                producer.outputs = [plain.index if each == index else each for each in producer.outputs]
                graph.place(producer)
                graph.op("MUL", plain, 1 + _NUDGE, into=graph[index])
    with contextlib.suppress(InterpreterError):
        return [Reference(kernel_set, run_on_cpu(graph.standalone(), steps, kernel_set))]
    return []


def nudged(steps: Steps) -> Steps:
    """Inputs that differ by a rounding error, which show whether a model amplifies those."""
    rng = np.random.default_rng(0)

    def nudge(array: NDArray) -> NDArray:
        if array.dtype != np.float32:
            return array
        moved = array * (1 + rng.uniform(-_NUDGE, _NUDGE, array.shape))
        return np.where(array == np.trunc(array), array, moved).astype(np.float32)  # It may be an index.

    return [list(map(nudge, inputs)) for inputs in steps]
