"""Judges each op alone, on the CPU's own inputs, so that no error can build up or fade away."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tflgpu_core._errors import InterpreterError
from tflgpu_core.planning._plan import Plan
from tflgpu_core.validation._apart import Apart, Site, device_sites, take_apart
from tflgpu_core.validation._compare import Comparison, Place, Subject, disagreement_of
from tflgpu_core.validation._dataflow import (
    RECURRENT,
    is_basic_lstm,
    is_hybrid_recurrent,
    is_quantized,
    name_of,
    tensors_of,
    with_callees,
)
from tflgpu_core.validation._float_form import has_dynamic_range_weights, has_float_form
from tflgpu_core.validation._reference import Runner, is_stateful, run_on_cpu, run_steps
from tflgpu_core.validation._tolerances import Tolerance
from tflgpu_core.validation._trace import CALLERS, Sample, Trace
from tflgpu_core.validation._variant import Variant
from tflgpu_kernels._formula import NDArray

# Two runs whose roundings have parted are each as far from the unrounded result as LiteRT's is.
PARTED_ROUNDINGS = 2.0


@dataclass(frozen=True)
class _Result:
    site: Site
    index: int
    sample: Sample
    subject: Subject


def compare_ops(
    trace: Trace,
    load: Callable[[Plan], Runner],
    tolerance: Tolerance,
    sites: Sequence[Site] | None = None,
    *,
    ours: bool = True,
) -> list[Comparison]:
    """In the order of execution, so a loop comes after the ops inside it.

    `load` makes the runner, and unless it is `ours`, uses only the plan's `model.content`.
    """
    apart = take_apart(trace, device_sites(trace) if sites is None else sites)
    refused = {
        site for site, placement in zip(apart.sites, apart.plan.ops, strict=True) if not placement.on_gpu
    }
    if ours and any(
        site in refused for site, _ in apart.results
    ):  # These can be lowered only in their context.
        apart = take_apart(trace, [site for site, _ in apart.results if site not in refused])
    if not apart.results:
        return []
    results = sorted(_run(apart, load(apart.plan)), key=_moment)
    comparisons = [_compare(result, result.sample.values[result.index], tolerance) for result in results]
    doubted = {result.site for result, item in zip(results, comparisons, strict=True) if not item.passed}
    doubted |= {site for site, _ in apart.results if _rounds_inside(trace, site)}
    return _ask_float_kernels(trace, doubted, results, comparisons, tolerance)


def _run(apart: Apart, runner: Runner) -> list[_Result]:
    results = []
    for run in run_steps(runner, apart.rounds, is_stateful(apart.plan)):
        for (site, index), actual in zip(apart.results, run.outputs, strict=True):
            if run.step < len(apart.samples[site.frame]):
                sample, subgraph = apart.samples[site.frame][run.step], site.frame.subgraph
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
        if operator.name in RECURRENT and not is_basic_lstm(operator) and len(operator.intermediates) <= 5:
            return subject.within(expected, 0.0, most_steps=0)  # LiteRT's kernel is integers throughout.
        return subject.against_steps(expected, tolerance)
    if expected.dtype.kind in "fc":
        return subject.against_floats(expected, tolerance)
    # Rounding may flip a few near ties, but no integer sum.
    inexact = any("FLOAT" in item.type or is_quantized(item) for item in tensors_of(frame.subgraph, operator))
    return subject.against_labels(expected, tolerance.relative * inexact)


def _ask_float_kernels(
    trace: Trace,
    doubted: set[Site],
    results: list[_Result],
    comparisons: list[Comparison],
    tolerance: Tolerance,
) -> list[Comparison]:
    """LiteRT's integer kernels approximate, so its float kernels get the last word.

    Where an op rounds again and again inside, they only show how much that rounding matters.
    """
    exact = _run_in_float(trace, doubted)
    noise = defaultdict[tuple[Site, int], float](float)
    for result in results:
        if (key := _key(result)) in exact:
            distance = disagreement_of([exact[key], result.sample.values[result.index]])
            noise[key[:2]] = max(noise[key[:2]], distance)
    revised = []
    for result, comparison in zip(results, comparisons, strict=True):
        if (key := _key(result)) not in exact:
            revised.append(comparison)
        elif _rounds_inside(trace, result.site):
            expected = result.sample.values[result.index]
            revised.append(
                result.subject.against_spread(expected, tolerance, noise[key[:2]], PARTED_ROUNDINGS)
            )
        elif comparison.passed:
            revised.append(comparison)
        else:
            subject = replace(result.subject, place=replace(comparison.place, role="op_in_float"))
            revised.append(_compare(replace(result, subject=subject), exact[key], tolerance))
    return revised


def _rounds_inside(trace: Trace, site: Site) -> bool:
    """Whether it is a hybrid recurrent op, or calls a subgraph with one or with quantised activations."""
    own, *inner = with_callees(trace.plan.model, site.frame.subgraph, [site.operator])
    return is_hybrid_recurrent(*own) or any(
        has_float_form(*pair) and not has_dynamic_range_weights(*pair) for pair in inner
    )


def _key(result: _Result) -> tuple[Site, int, int]:
    return result.site, result.index, id(result.sample)


def _run_in_float(trace: Trace, sites: set[Site]) -> dict[tuple[Site, int, int], NDArray]:
    chosen = [
        site
        for site in sites
        if has_float_form(site.frame.subgraph, site.operator) or _rounds_inside(trace, site)
    ]
    if not chosen:
        return {}
    apart = take_apart(trace, chosen)
    variant = Variant(apart.plan)
    variant.expand_grus()
    variant.compute_in_float(apart.plan.subgraph.operators)
    with contextlib.suppress(InterpreterError):
        return {
            (site, index, id(apart.samples[site.frame][number])): array
            for number, outputs in enumerate(run_on_cpu(variant.content(), apart.rounds, trace.kernel_set))
            for (site, index), array in zip(apart.results, outputs, strict=True)
            if number < len(apart.samples[site.frame])
        }
    # One op that has no float kernel must not speak for the others.
    return (
        {} if len(chosen) == 1 else {k: v for site in chosen for k, v in _run_in_float(trace, {site}).items()}
    )
