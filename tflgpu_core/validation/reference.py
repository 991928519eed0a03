"""Gets the right outputs from LiteRT, and runs anything else through the same steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import Steps, ordinary
from tflgpu_core.planning.plan import Plan
from tflgpu_core.rewrites.expansions import expand_custom_ops, expanded_families, is_expanded
from tflgpu_core.rewrites.float_form import compute_in_float, has_dynamic_range_weights
from tflgpu_core.targets.base import Runner
from tflgpu_core.targets.litert_cpu import file_of
from tflgpu_core.tflite.dataflow import with_callees
from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.model import Operator, Subgraph
from tflgpu_kernels.primitives.formula import NDArray


@dataclass(frozen=True)
class Reference:
    """What one kernel set computed at each step."""

    kernel_set: str
    outputs: list[list[NDArray]]


def run_reference(plan: Plan, steps: Steps, kernel_set: str) -> Reference:
    names = {
        operator.name for _, operator in with_callees(plan.model, plan.subgraph, plan.subgraph.operators)
    }
    if kernel_set.endswith("builtin_ref") and "LOCAL_RESPONSE_NORMALIZATION" in names:
        raise InterpreterError("the kernel set builtin_ref computes LOCAL_RESPONSE_NORMALIZATION wrongly")
    if reference_edits(plan):
        runner = CpuRunner(edit_for_reference(plan).standalone(), kernel_set, 1)
    else:
        runner = CpuRunner(file_of(plan.model), kernel_set, 1, plan.options.signature)
    outputs = [runner.run(inputs) for inputs in ordinary(steps)]
    with contextlib.suppress(InterpreterError):
        outputs += [runner.run(inputs) for inputs in steps[len(outputs) :]]
    return Reference(kernel_set, outputs)


def reference_edits(plan: Plan) -> str:
    """How the model that LiteRT runs differs from the file, as it is written after a kernel set's name."""
    on_device = with_callees(plan.model, plan.subgraph, plan.device_ops)
    dequantized = any(has_dynamic_range_weights(*pair) for pair in on_device)
    expanded = "".join(f"+{family}_in_builtins" for family in expanded_families(plan.model))
    return expanded + "+dequantized_weights" * dequantized


def edit_for_reference(
    plan: Plan,
    in_float: Callable[[Subgraph, Operator], bool] = has_dynamic_range_weights,
    operators: Sequence[Operator] | None = None,
) -> GraphEditor:
    """The subgraph in ops that LiteRT has. Of these, by default the device's, the chosen compute in float."""
    graph = plan.edit()
    candidates = with_callees(plan.model, plan.subgraph, plan.device_ops if operators is None else operators)
    compute_in_float(
        graph.file, [pair for pair in candidates if in_float(*pair) and not is_expanded(pair[1])]
    )
    return expand_custom_ops(graph, plan.scope.shape)


def run_on_cpu(content: bytes, steps: Steps, kernel_set: str) -> list[list[NDArray]]:
    """In a fresh interpreter, since only that has fresh resource variables."""
    runner = CpuRunner(content, kernel_set, 1)
    return [runner.run(inputs) for inputs in steps]


@dataclass(frozen=True)
class Run:
    step: int
    after_reset: bool
    outputs: list[NDArray]


def run_steps(runner: Runner, steps: Steps, stateful: bool) -> list[Run]:
    """Every step in a row and, if there is state, the first once more after a reset. Leaves it reset."""
    runs = [Run(step, False, runner.run(inputs)) for step, inputs in enumerate(steps)]
    if stateful:
        runner.reset()
        runs.append(Run(0, True, runner.run(steps[0])))
        runner.reset()
    return runs
