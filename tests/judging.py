"""Validates a model as a flow does, and plants faults for it to find."""

import pickle
from contextlib import suppress
from dataclasses import replace

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import validation_steps
from tflgpu_core.ops.registry import DEFINITIONS
from tflgpu_core.options import BuildOptions, PlanOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.interpreter import KERNEL_SETS
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.reference import run_reference
from tflgpu_core.validation.verdict import validate


def verdicts(
    source,
    device,
    seeds,
    *,
    precision="fp32",
    schedule=None,
    program=None,
    edit=list,
    plan=None,
    overrides=(),
    **keywords,
):
    """One per seed, all on one build.

    `plan` has the fields of `PlanOptions`. `program(plan, target)` makes the benchmarked program in another
    way, and `edit` changes the list of references.
    """
    target = OpenCl(device, BuildOptions(precision, schedule))
    plan, found = make_plan(read_model(source), PlanOptions(**plan or {})), []
    compiled = program(plan, target) if program else target.load(plan)
    for seed in seeds:
        steps, references = _steps_and_references(plan, seed)
        found.append(validate(Case(plan, steps, edit(references), overrides), target, compiled, **keywords))
    return found


def _steps_and_references(plan, seed):
    steps, references = validation_steps(plan, seed), []
    for kernel_set in KERNEL_SETS:
        with suppress(InterpreterError):
            references.append(pickle.loads(pickle.dumps(run_reference(plan, steps, kernel_set))))
    return steps, references


def case_of(source, *, seed=0, overrides=(), **plan_options):
    """What a diagnosis starts from."""
    plan = make_plan(read_model(source), PlanOptions(**plan_options))
    return Case(plan, *_steps_and_references(plan, seed), overrides)


def judge(source, device, **keywords):
    return verdicts(source, device, [0], **keywords)[0]


def failures(verdict, *roles):
    """The places of the comparisons that failed, in these roles or in any. Each comes once, for the
    first step at which it failed."""
    places = {}
    for row in verdict.comparisons:
        if not row.passed and (not roles or row.place.role in roles):
            places.setdefault(replace(row.place, step=0), row.place)
    return list(places.values())


def plant_in_lowering(monkeypatch, name, change):
    """`change` is applied to the result of every op of that name."""
    replace_lowering(monkeypatch, name, lambda right, op: change(right(op)))


def replace_lowering(monkeypatch, name, wrong):
    """`wrong` takes the right lowering and the op. A quantised op is then imitated in float."""
    key = next(key for key in DEFINITIONS if key[1] == name)
    right = DEFINITIONS[key]
    monkeypatch.setitem(
        DEFINITIONS, key, replace(right, lowering=lambda op: wrong(right.lowering, op), exactly=None)
    )
