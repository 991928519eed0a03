"""A model with its inputs and the CPU's outputs: all that a verdict is reached from."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import Steps, ordinary
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import Plan, make_plan
from tflgpu_core.validation.reference import Reference, run_reference
from tflgpu_core.validation.tolerances import ToleranceOverride, Tolerances, resolve_tolerances
from tflgpu_core.validation.trace import Trace, trace_cpu

# The plainest kernels first: they round each op's result exactly once.
_PLAINEST = ("builtin", "builtin_ref", "xnnpack")


@dataclass(frozen=True)
class Case:
    plan: Plan
    steps: Steps
    references: Sequence[Reference]
    overrides: Sequence[ToleranceOverride] = ()

    @property
    def kernel_sets(self) -> list[str]:
        return list(dict.fromkeys(reference.kernel_set for reference in self.references))

    @property
    def plainest(self) -> Reference:
        """The reference whose kernel set is the one to trace with."""
        return min(self.references, key=lambda each: _PLAINEST.index(each.kernel_set.rpartition(":")[2]))

    @cached_property
    def trace(self) -> Trace:
        usable = self.usable()
        return trace_cpu(self.plan, usable.steps, self.plainest.kernel_set, usable.references)

    def tolerances(self, precision: str) -> Tolerances:
        graph = self.plan.subgraph
        found = resolve_tolerances(precision, self.overrides, self.plan.model.output_names(graph))
        pairs = zip(found.outputs, graph.outputs, strict=True)
        return replace(found, outputs=[each.for_type(graph.tensors[index].type) for each, index in pairs])

    def usable(self) -> Case:
        """Leaves out a larger draw for which LiteRT raises, or only for which it gives NaN or infinity."""
        count = len(ordinary(self.steps))
        for outputs in (reference.outputs for reference in self.references):
            if len(outputs) < len(self.steps) or _not_finite(outputs[count:]) > _not_finite(outputs[:count]):
                return self.without_larger_draw()
        return self

    def without_larger_draw(self) -> Case:
        steps = ordinary(self.steps)
        references = [replace(each, outputs=each.outputs[: len(steps)]) for each in self.references]
        return replace(self, steps=steps, references=references)

    def keeping(self, *, on_cpu: Collection[int] = (), fp32: Collection[int] = ()) -> Case:
        """With these ops kept so, besides those that the user keeps."""
        plan = make_plan(self.plan.model, self.plan.options | PlanOptions(keep_on_cpu=on_cpu, keep_fp32=fp32))
        # What is right depends on where an op with dynamic-range weights runs.
        return self.moved_to(plan, self.steps) if on_cpu else replace(self, plan=plan)

    def moved_to(self, plan: Plan, steps: Steps) -> Case:
        """With new references from the same kernel sets."""
        references = []
        for known in self.references:
            with contextlib.suppress(InterpreterError):
                references.append(run_reference(plan, steps, known.kernel_set))
        if not references:
            raise InterpreterError("no CPU interpreter can run this part of the model")
        return replace(self, plan=plan, steps=steps, references=references)


def _not_finite(runs: Steps) -> int:
    """How many of the outputs have such a value at some step."""
    by_output = zip(*runs, strict=True)
    return sum(
        any(each.dtype.kind in "fc" and not np.isfinite(each).all() for each in arrays)
        for arrays in by_output
    )
