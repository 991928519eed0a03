"""Judges each op alone, on the CPU's own inputs, so that no error can build up or fade away.

A float result must be within the tolerance, an exact one equal, and another quantised one within a step. A
hybrid recurrent op rounds as it goes, and once one rounding has flipped, two correct runs round
independently. Its bound is 2·noise + relative·‖reference‖ + step·√n, where `noise` is the distance between
LiteRT's kernel and its float form. So a fault that is smaller than the op's own rounding noise passes.

A loop, a branch or a composite is judged as a whole, and so are the ops inside it. These are judged only as
part of the whole: a branch that the CPU did not take, a subgraph that touches state, and ops whose shapes
change with the iteration.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import Steps
from tflgpu_core.rewrites.float_form import has_dynamic_range_weights, has_float_form, has_plainer_form
from tflgpu_core.targets.base import Compiler, Runner, Target
from tflgpu_core.tflite.dataflow import (
    is_hybrid_recurrent,
    is_quantized,
    name_of,
    tensors_of,
    with_callees,
)
from tflgpu_core.tflite.detection import is_detector
from tflgpu_core.tflite.model import Operator
from tflgpu_core.validation._detected_ops import compare_detection_op
from tflgpu_core.validation._disputes import is_approximation
from tflgpu_core.validation._inner import compare_inner
from tflgpu_core.validation.compare import Comparison, Place, Subject, disagreement_of
from tflgpu_core.validation.exactness import DEFAULT_SET, is_delegated, is_exact_recurrence, is_imitated_here
from tflgpu_core.validation.isolation import IsolatedOps, Site, isolate, sites_of
from tflgpu_core.validation.reference import edit_for_reference, run_on_cpu, run_reference, run_steps
from tflgpu_core.validation.tolerances import TOLERANCES, Tolerance
from tflgpu_core.validation.trace import CALLERS, Sample, Trace
from tflgpu_kernels.primitives.formula import NDArray

# Two runs whose roundings have parted are each as far from the unrounded result as LiteRT's is.
PARTED_ROUNDINGS = 2.0


@dataclass(frozen=True, eq=False)
class _Result:
    site: Site
    index: int
    sample: Sample
    subject: Subject


def compare_ops(
    trace: Trace,
    target: Target,
    tolerance: Tolerance,
    sites: Sequence[Site] | None = None,
    *,
    joined: bool = False,
) -> list[Comparison]:
    """Judges these ops, or those on the device, in the order of execution: a loop comes after its body."""
    isolated = isolate(
        trace, sites_of(trace, trace.plan.device_ops) if sites is None else sites, joined=joined
    )
    refused = {site for site, op in zip(isolated.sites, isolated.plan.ops, strict=True) if not op.on_gpu}
    if isinstance(target, Compiler) and any(site in refused for site, _ in isolated.results):
        # These can be lowered only in their context.
        isolated = isolate(trace, [site for site, _ in isolated.results if site not in refused])
    if not isolated.results:
        return []
    results = sorted(_run(isolated, target.load(isolated.plan)), key=_moment)
    lists = [result for result in results if is_detector(result.site.operator)]
    rows = _compare_exact(trace, isolated, results) if isinstance(target, Compiler) else {}
    others = [result for result in results if not (is_detector(result.site.operator) or result in rows)]
    rows |= dict(zip(others, _compare_results(trace, others, tolerance), strict=True))
    # These ops compute in float at any precision.
    found, turned = _compare_lists(
        trace, lists, TOLERANCES["fp32"] if target.precision == "fp16" else tolerance
    )
    rows |= found
    return [_past_ties(row, result, turned) for result in results for row in rows[result]]


def _compare_exact(
    trace: Trace, isolated: IsolatedOps, results: list[_Result]
) -> dict[_Result, list[Comparison]]:
    """An exact op must equal some kernel set's. Leaves out one whose own kernel LiteRT has not run."""
    operators, known = isolated.plan.subgraph.operators, isolated.plan.scope.exact
    imitated = {site: known[op] for site, op in zip(isolated.sites, operators, strict=True) if op in known}
    rows, shown = dict[_Result, Comparison](), dict[_Result, Comparison]()
    unequal = [result for result in results if result.site in imitated]
    for kernel_set in (trace.kernel_set, *trace.other_kernel_sets):
        if kernel_set == trace.kernel_set:
            theirs = {_key(result): result.sample.values[result.index] for result in unequal}
        else:
            sites = {result.site for result in unequal}
            theirs = _run_again(trace, sites, partial(_run_as_it_is, kernel_set=kernel_set))
        for result in (result for result in unequal if _key(result) in theirs):
            row = result.subject.against_bits(theirs[_key(result)])
            if row.passed:
                rows[result] = row
            elif kernel_set == imitated[result.site]:
                shown[result] = row
        unequal = [result for result in unequal if result not in rows]
    doubted = {result.site for result in unequal if result in shown and is_imitated_here()}
    wrong = {site for site in doubted if imitated[site] != DEFAULT_SET or _is_delegated(trace, site)}
    rows |= {result: shown[result] for result in unequal if result in shown and result.site in wrong}
    return {result: [row] for result, row in rows.items()}


def _is_delegated(trace: Trace, site: Site) -> bool:
    alone = isolate(trace, [site])
    return is_delegated(alone.plan, alone.rounds[0])


def _compare_results(trace: Trace, results: list[_Result], tolerance: Tolerance) -> list[list[Comparison]]:
    comparisons = [_compare(result, result.sample.values[result.index], tolerance) for result in results]
    doubted = {result.site for result, item in zip(results, comparisons, strict=True) if not item.passed}
    doubted |= {site for site in {result.site for result in results} if _rounds_inside(trace, site)}
    revised = _ask_definitions(trace, doubted, results, comparisons, tolerance)
    return _ask_other_kernel_sets(trace, results, revised, tolerance)


def _compare_lists(
    trace: Trace, results: list[_Result], tolerance: Tolerance
) -> tuple[dict[_Result, list[Comparison]], set[tuple[Operator | None, int]]]:
    """Of detection ops. Also gives the callers and steps in which one's list is not LiteRT's."""
    runs = defaultdict[tuple[Site, int, bool], list[_Result]](list)
    for result in results:
        runs[result.site, id(result.sample), result.subject.place.after_reset].append(result)
    rows, turned = dict[_Result, list[Comparison]](), set[tuple[Operator | None, int]]()
    for ((frame, operator), _, _), own in runs.items():
        subjects, sample = {result.index: result.subject for result in own}, own[0].sample
        found, differs = compare_detection_op(
            trace.plan, frame.subgraph, operator, subjects, sample.values, tolerance
        )
        rows |= {result: [row] for result, row in zip(own, found, strict=True)}
        if differs:
            turned.add((frame.caller, sample.step))
    return rows, turned


def _past_ties(row: Comparison, result: _Result, turned: set[tuple[Operator | None, int]]) -> Comparison:
    """No bound holds for a loop or a branch in which a tie between boxes went the other way."""
    if (
        not row.passed
        and math.isfinite(row.error_l2)
        and (result.site.operator, result.sample.step) in turned
    ):
        return replace(row, allowed_l2=math.inf, passed=True, fault="")
    return row


def _run(isolated: IsolatedOps, runner: Runner) -> list[_Result]:
    results = []
    for run in run_steps(runner, isolated.rounds, isolated.plan.is_stateful):
        for (site, index), actual in zip(isolated.results, run.outputs, strict=True):
            if run.step < len(isolated.samples[site.frame]):
                sample, subgraph = isolated.samples[site.frame][run.step], site.frame.subgraph
                tensor = subgraph.tensors[index]
                place = Place(
                    "op",
                    name_of(tensor),
                    None,
                    subgraph.index,
                    site.operator.index,
                    sample.step,
                    run.after_reset,
                    sample.iteration,
                )
                results.append(
                    _Result(site, index, sample, Subject(place, actual, float(is_quantized(tensor))))
                )
    return results


def _moment(result: _Result) -> tuple[int, ...]:
    place, (frame, operator) = result.subject.place, result.site
    outermost, is_whole = frame.caller or operator, operator.name in CALLERS
    return place.after_reset, place.step, outermost.index, not frame.caller, is_whole, place.iteration or 0


def _compare(result: _Result, expected: NDArray, tolerance: Tolerance) -> Comparison:
    subject, (frame, operator) = result.subject, result.site
    if subject.quantum:
        if is_exact_recurrence(frame.subgraph, operator):
            return subject.within(expected, 0.0, most_steps=0)
        return subject.against_steps(expected, tolerance)
    if expected.dtype.kind in "fc":
        return compare_inner(
            subject, expected, tolerance.for_type(frame.subgraph.tensors[result.index].type), [operator]
        )
    # Rounding may flip a few near ties, but no integer sum.
    inexact = any("FLOAT" in item.type or is_quantized(item) for item in tensors_of(frame.subgraph, operator))
    return subject.against_labels(expected, tolerance.relative * inexact)


def _ask_definitions(
    trace: Trace,
    doubted: set[Site],
    results: list[_Result],
    comparisons: list[Comparison],
    tolerance: Tolerance,
) -> list[list[Comparison]]:
    """Gives each result's rows. LiteRT's plain float kernels show what an op is defined to compute.

    Where an op rounds again and again inside, they only show how much that rounding matters.
    """
    plainer = [site for site in doubted if has_plainer_form(site.frame.subgraph, site.operator)]
    chosen = {*plainer, *(site for site in doubted if _rounds_inside(trace, site))}
    exact = _run_again(trace, chosen, lambda isolated: _run_in_float(isolated, trace.kernel_set))
    noise = defaultdict[tuple[Site, int, bool], float](float)

    def series(result: _Result) -> tuple[Site, int, bool]:
        return result.site, result.index, result.sample.step == trace.larger_step

    for result in results:
        if (key := _key(result)) in exact:
            distance = disagreement_of([exact[key], result.sample.values[result.index]])
            noise[series(result)] = max(noise[series(result)], distance)
    revised = []
    for result, comparison in zip(results, comparisons, strict=True):
        if (key := _key(result)) in exact and _rounds_inside(trace, result.site):
            expected = result.sample.values[result.index]
            revised.append(
                [result.subject.against_spread(expected, tolerance, noise[series(result)], PARTED_ROUNDINGS)]
            )
        elif key in exact and not comparison.passed:
            revised.append(_against_definition(result, comparison, exact[key], tolerance))
        else:
            revised.append([comparison])
    return revised


def _against_definition(
    result: _Result, failed: Comparison, defined: NDArray, tolerance: Tolerance
) -> list[Comparison]:
    """If the definition bears the result out, the row with its distance from LiteRT's kernel is kept too."""
    subject = replace(result.subject, place=replace(result.subject.place, role="op_in_float"))
    row = _compare(replace(result, subject=subject), defined, tolerance)
    if not row.passed:
        return [row]
    (frame, operator), ran = result.site, result.sample.values[result.index]
    excused = replace(
        failed, allowed_l2=math.inf, cpu_disagreement_l2=disagreement_of([ran, defined]), passed=True
    )
    if is_approximation(frame.subgraph, operator, result.index, ran, defined):
        return [replace(excused, fault=""), row]
    return [
        replace(excused, place=replace(failed.place, role="disputed"), fault=_furthest(subject.actual, ran)),
        row,
    ]


def _furthest(actual: NDArray, ran: NDArray) -> str:
    if actual.shape != ran.shape:
        return f"LiteRT's kernel gives the shape {list(ran.shape)} where it is {list(actual.shape)}"
    with np.errstate(invalid="ignore"):
        at = np.argmax(np.where(actual == ran, 0, np.abs(actual.astype(np.float64) - ran)))
    return f"LiteRT's kernel gives {ran.flat[at]:.6g} where it is {actual.flat[at]:.6g}"


def _ask_other_kernel_sets(
    trace: Trace, results: list[_Result], rows: list[list[Comparison]], tolerance: Tolerance
) -> list[list[Comparison]]:
    """The kernel sets are equally right, so a result that agrees with any of them is."""
    for kernel_set in trace.other_kernel_sets:
        doubted = [at for at, (row, *_) in enumerate(rows) if not row.passed or row.place.role == "disputed"]
        theirs = _run_again(
            trace, {results[at].site for at in doubted}, partial(_run_as_it_is, kernel_set=kernel_set)
        )
        for at in doubted:
            if (key := _key(results[at])) in theirs and (
                row := _compare(results[at], theirs[key], tolerance)
            ).passed:
                rows[at] = [row]
    return rows


def _rounds_inside(trace: Trace, site: Site) -> bool:
    """Whether it is a hybrid recurrent op, or calls a subgraph with one or with quantised activations."""
    own, *inner = with_callees(trace.plan.model, site.frame.subgraph, [site.operator])
    return is_hybrid_recurrent(*own) or any(
        has_float_form(*pair) and not has_dynamic_range_weights(*pair) for pair in inner
    )


def _key(result: _Result) -> tuple[Site, int, int]:
    return result.site, result.index, id(result.sample)


def _run_again(
    trace: Trace, sites: set[Site], run: Callable[[IsolatedOps], Steps]
) -> dict[tuple[Site, int, int], NDArray]:
    """What `run` gives for these ops, as far as it can run them."""
    if not sites:
        return {}
    isolated = isolate(trace, list(sites))
    with contextlib.suppress(InterpreterError):
        return {
            (site, index, id(isolated.samples[site.frame][number])): array
            for number, outputs in enumerate(run(isolated))
            for (site, index), array in zip(isolated.results, outputs, strict=True)
            if number < len(isolated.samples[site.frame])
        }
    # One op that has no such kernel must not speak for the others.
    return (
        {} if len(sites) == 1 else {k: v for site in sites for k, v in _run_again(trace, {site}, run).items()}
    )


def _run_in_float(isolated: IsolatedOps, kernel_set: str) -> Steps:
    graph = edit_for_reference(isolated.plan, has_plainer_form, isolated.plan.subgraph.operators)
    return run_on_cpu(graph.standalone(), isolated.rounds, kernel_set)


def _run_as_it_is(isolated: IsolatedOps, kernel_set: str) -> Steps:
    return run_reference(isolated.plan, isolated.rounds, kernel_set).outputs
