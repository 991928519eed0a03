"""Joins formulas, for the passes that fuse them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tflgpu_core.graph.ir import Value
from tflgpu_kernels.primitives.formula import Map, Step, StepList
from tflgpu_kernels.primitives.kinds import MAX_OPERANDS

# Bounds the size of a kernel, and keeps fusion linear in the size of the graph.
MAX_STEPS = 96


def loads_of(formula: Map, operands: Sequence[Value], value: Value) -> list[int]:
    """The positions of the steps that load a value."""
    return [i for i, step in enumerate(formula.steps) if step.op == "load" and operands[step.slot] is value]


def splice(
    outer: Map,
    outer_operands: Sequence[Value],
    replacements: Mapping[int, Sequence[Step]],
    inner_operands: Sequence[Value],
    leading: Sequence[Value] = (),
) -> tuple[Map, tuple[Value, ...]] | None:
    """Replaces steps of `outer` by whole formulas. The new operands start with `leading`.

    Gives None if the result would be too large for one kernel.
    """
    operands = list(leading)

    def renumbered(step: Step, old: Sequence[Value]) -> Step:
        if not step.reads_operand:
            return step
        if old[step.slot] not in operands:
            operands.append(old[step.slot])
        return step._replace(slot=operands.index(old[step.slot]))

    steps = StepList()
    replaced = {
        position: steps.extend(renumbered(step, inner_operands) for step in formula)
        for position, formula in replacements.items()
    }
    rest = (step if i in replaced else renumbered(step, outer_operands) for i, step in enumerate(outer.steps))
    formula = steps.formula(steps.extend(rest, replaced))
    if len(formula) > MAX_STEPS or len(operands) > MAX_OPERANDS:
        return None
    return Map(outer.shape, formula), tuple(operands)
