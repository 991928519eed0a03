"""Judges signatures that share variables. They take turns on one state, as prefill and decode do.

Alone, `decode` would only ever read a cache that it wrote itself. A wrong output of another signature is a
mismatch for this one too, unless that one is wrong by itself. If they cannot run together, or differ only
behind a decision, the verdict is inconclusive.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tflgpu_core.errors import InterpreterError, InvalidModelError, OperandError, UsageError, one_line
from tflgpu_core.inputs.steps import Steps, make_steps, ordinary
from tflgpu_core.planning.plan import Plan, bound_together, make_plan, options_for_signature
from tflgpu_core.rewrites.float_form import compute_in_float, has_dynamic_range_weights, has_plainer_form
from tflgpu_core.targets.base import Compiler, Runner, Target
from tflgpu_core.tflite.dataflow import with_callees
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.model import Operator, Subgraph
from tflgpu_core.tflite.resources import sharing_signatures
from tflgpu_core.validation._other_runs import nudged
from tflgpu_core.validation.case import Case
from tflgpu_core.validation.compare import Comparison, failed
from tflgpu_core.validation.messages import Verdict, describe_faults
from tflgpu_core.validation.outputs import OutputJudge
from tflgpu_core.validation.reference import Reference, Run


def judge_in_turns(case: Case, target: Target, alone: Verdict) -> Verdict:
    """Adds to the verdict on the signature alone. A fault that another one has by itself is that one's."""
    plan = _by_name(case.plan)
    if not (names := sharing_signatures(plan.model, plan.subgraph)):
        return alone
    in_turns = f"in turns with {', '.join(map(repr, names))}"
    try:
        steps = ordinary(case.steps)
        others = [make_plan(plan.model, options_for_signature(plan, name)) for name in names]
        turns = [Case(each, make_steps(each, seed, len(steps)), []) for seed, each in enumerate(others, 1)]
        turns.append(replace(case, plan=plan, steps=steps))
        judge = _Turns(turns, target, case.kernel_sets, case.plainest.kernel_set)
        *of_others, (own, near_ties) = judge.compare()
        faults = [(plan, own)] + [
            (turn.plan, rows)
            for turn, (rows, _) in zip(turns, of_others, strict=False)
            if failed(rows) and not failed(judge.of([turn]).compare()[0].rows)
        ]
    except OperandError as error:
        return replace(
            alone, status="mismatch", message=f"{in_turns}, the device stops where the CPU goes on: {error}"
        )
    except (InterpreterError, InvalidModelError, UsageError) as error:
        doubt = f"it agrees alone, but shares variables and cannot be run {in_turns}: {one_line(error)}"
        return replace(alone, status="inconclusive", message=doubt) if alone.status == "passed" else alone
    comparisons = alone.comparisons + [replace(row, place=replace(row.place, role="in_turns")) for row in own]
    for judged, rows in faults:
        if failed(rows):
            whose = "" if judged is plan else f"for {judged.options.signature!r} "
            message = f"{in_turns}, {whose}{describe_faults(judged, failed(rows), target.precision)}"
            return replace(alone, status="mismatch", message=message, comparisons=comparisons)
    if near_ties:
        doubt = f"{in_turns}, {describe_faults(plan, near_ties, target.precision)}; it may be a near tie"
        status = "inconclusive" if alone.status == "passed" else alone.status
        return replace(alone, status=status, message=f"{alone.message}; {doubt}", comparisons=comparisons)
    return replace(alone, message=f"{alone.message}; it agrees {in_turns} too", comparisons=comparisons)


def _by_name(plan: Plan) -> Plan:
    """LiteRT refuses to invoke subgraph 0 by default while the runner of a signature exists."""
    names = (name for name, each in plan.model.signatures.items() if each.subgraph == plan.subgraph.index)
    return replace(plan, options=replace(plan.options, signature=plan.options.signature or next(names, None)))


class _Judged(NamedTuple):
    rows: list[Comparison]
    near_ties: list[Comparison]  # As they failed before `rows` excused them. Lost state looks the same.


class _Turns:
    def __init__(
        self, cases: Sequence[Case], target: Target, kernel_sets: Sequence[str], plainest: str
    ) -> None:
        self._cases, self._plans = cases, [case.plan for case in cases]
        self._target, self._kernel_sets, self._plainest = target, kernel_sets, plainest

    def of(self, cases: Sequence[Case]) -> _Turns:
        return _Turns(cases, self._target, self._kernel_sets, self._plainest)

    def compare(self) -> list[_Judged]:
        """The rows of each signature's outputs."""
        inputs, references = [case.steps for case in self._cases], []
        readings: list[Callable[[Subgraph, Operator], bool]] = [has_dynamic_range_weights]
        if not isinstance(self._target, Compiler):  # It may round those ops' inputs, as the CPU does.
            readings.append(lambda *_: False)
        for kernel_set, in_float in itertools.product(self._kernel_sets, readings):
            with contextlib.suppress(InterpreterError):
                references.append(self._on_cpu(inputs, kernel_set, in_float))
        if not references:
            raise InterpreterError("no CPU interpreter runs them so")
        ours, found = _take_turns(self._target.load_together(self._plans), inputs), []
        peers = functools.cache(lambda: self._peers(inputs))
        for at, case in enumerate(self._cases):
            runs = [Run(step, False, list(outputs)) for step, outputs in enumerate(ours[at])]
            judge = OutputJudge(case.plan, runs, case.tolerances(self._target.precision).outputs)
            own = [each[at] for each in references]
            if failed(rows := judge.strictly(own)[1]):
                _, rows = judge.within_spread(own, [each[at] for each in peers()], case.steps)
            excused = judge.allowing_near_ties(rows)
            ties = [row for row, after in zip(rows, excused, strict=True) if after.passed and not row.passed]
            found.append(_Judged(excused, ties))
        return found

    def _peers(self, inputs: Sequence[Steps]) -> list[list[Reference]]:
        """Runs that show how far apart correct ones end."""
        peers = []
        for given, in_float in (
            (inputs, has_plainer_form),
            (list(map(nudged, inputs)), has_dynamic_range_weights),
        ):
            with contextlib.suppress(InterpreterError):
                peers.append(self._on_cpu(given, self._plainest, in_float))
        return peers

    def _on_cpu(
        self, inputs: Sequence[Steps], kernel_set: str, in_float: Callable[[Subgraph, Operator], bool]
    ) -> list[Reference]:
        file = bound_together(self._plans)
        on_device = (
            pair for plan in self._plans for pair in with_callees(plan.model, plan.subgraph, plan.device_ops)
        )
        compute_in_float(file, [pair for pair in dict.fromkeys(on_device) if in_float(*pair)])
        first = CpuRunner(file.save(), kernel_set, 1)
        runs = _take_turns([first.sibling(plan.options.signature) for plan in self._plans], inputs)
        return [Reference(kernel_set, list(map(list, outputs))) for outputs in runs]


def _take_turns(runners: Sequence[Runner | CpuRunner], inputs: Sequence[Steps]) -> list[Steps]:
    """Gives each runner's outputs at each step."""
    by_step = [
        [runner.run(arrays) for runner, arrays in zip(runners, turn, strict=True)]
        for turn in zip(*inputs, strict=True)
    ]
    return list(zip(*by_step, strict=True))
