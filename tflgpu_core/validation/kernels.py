"""Checks the program that is benchmarked, kernel by kernel, against the graph from before the passes.

A twin of the program keeps every kernel's result. NumPy then computes each of them, unfused, from the
results before it, so that no difference is carried on. The twin has the same kernels, which the driver has
cached, and must give the program's outputs to the bit; that covers the memory plan.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflgpu_core.graph.interpret import interpret
from tflgpu_core.graph.ir import Graph, Loop, Node, Value
from tflgpu_core.ops.op import Scope
from tflgpu_core.passes.fold_constants import fold_constants
from tflgpu_core.passes.pipeline import PASS_NAMES, run_passes
from tflgpu_core.passes.rewrite import apply_rewrite
from tflgpu_core.planning.plan import Plan
from tflgpu_core.planning.transform import Transformed, transform
from tflgpu_core.targets.base import Compiled, Compiler
from tflgpu_core.targets.opencl.codegen.calls import WEIGHTED
from tflgpu_core.targets.opencl.codegen.locality import dissolve_concats
from tflgpu_core.targets.opencl.precision import ops_in_float
from tflgpu_core.tflite.dataflow import name_of
from tflgpu_core.tflite.detection import is_detector
from tflgpu_core.tflite.model import Operator
from tflgpu_core.validation._detected_ops import choosing_kernels, fault_in_program
from tflgpu_core.validation._inner import compare_inner
from tflgpu_core.validation.compare import Comparison, Place, Subject, norm
from tflgpu_core.validation.op_by_op import PARTED_ROUNDINGS
from tflgpu_core.validation.tolerances import Tolerance
from tflgpu_core.validation.trace import Trace
from tflgpu_kernels.primitives.formula import COMPLEX64, FLOAT16, FLOAT32, NDArray

# Where two near ties meet in one kernel, nudging all values one way may miss the result.
_STRAY_SHARE = 1e-3


@dataclass(frozen=True)
class _Partition:
    lowered: Graph
    twin: Graph
    watched: list[Value]  # Of `lowered`: what the twin's outputs stand for.


def compare_kernels(
    trace: Trace, target: Compiler, compiled: Compiled, tolerance: Tolerance, ops: Sequence[Comparison] = ()
) -> list[Comparison]:
    """Each partition gets the CPU's inputs. `ops` are from `compare_ops`, and say which round inside."""
    plan, samples = trace.plan, trace.frames[0].samples
    unfused = transform(plan, PASS_NAMES)
    partitions = [_watch(graph, target) for graph in unfused.graphs]
    twin = target.build(Transformed(plan, [partition.twin for partition in partitions], []))
    segments = [segment for segment in plan.segments if segment.on_gpu]
    initial = {each.name: each.initial for part in partitions for each in part.lowered.variables}
    halved = {op.index for op in plan.subgraph.operators if target.precision == "fp16"} - ops_in_float(plan)
    rows: list[Comparison] = []
    for after_reset, chosen in ((False, samples), (True, samples[:1] if initial else [])):
        state = dict(initial)
        for sample in chosen:
            when = Place("kernel", "", None, plan.subgraph.index, None, sample.step, after_reset)
            slack = _slack(trace, ops, sample.step)
            for number, (segment, partition) in enumerate(zip(segments, partitions, strict=True)):
                inputs = [
                    np.ascontiguousarray(sample.values.get(index, np.zeros(value.shape, value.dtype)))
                    for index, value in zip(segment.inputs, partition.lowered.inputs, strict=False)
                ]
                outputs, kept = (model.run_partition(number, inputs) for model in (compiled, twin))
                results = dict(zip(partition.watched, kept, strict=True))
                inputs += [state[each.name] for each in partition.lowered.variables]
                place = replace(when, tensor=f"partition {number}")
                found = _compare_results(
                    partition.lowered,
                    inputs,
                    results,
                    place,
                    tolerance,
                    slack,
                    plan.subgraph.operators,
                    halved,
                )
                known = dict(zip(partition.lowered.inputs, inputs, strict=True)) | results
                for operator in filter(is_detector, segment.operators):
                    found |= _as_sets(plan, unfused.scopes[number], partition.lowered, operator, known, found)
                rows += found.values()
                for index, actual, expected in zip(segment.outputs, outputs, kept, strict=False):
                    place = replace(when, role="repeat", tensor=name_of(plan.subgraph.tensors[index]))
                    rows.append(Subject(place, actual.ravel()).within(expected.ravel(), 0.0))
                following = partition.lowered.outputs[len(outputs) :]
                for variable, value in zip(partition.lowered.variables, following, strict=True):
                    state[variable.name] = results[value]
        compiled.reset()
        twin.reset()
    return rows


def _as_sets(
    plan: Plan,
    scope: Scope,
    graph: Graph,
    operator: Operator,
    known: Mapping[Value, NDArray],
    rows: Mapping[Value, Comparison],
) -> dict[Value, Comparison]:
    """Judges anew the kernels in which a detection op chose otherwise than in NumPy."""
    doubted = [value for value in choosing_kernels(graph, operator, known) if not rows[value].passed]
    if not doubted or (fault := fault_in_program(plan, scope, graph, operator, known)) is None:
        return {}
    if fault:
        return {value: replace(rows[value], fault=fault) for value in doubted}
    return {value: replace(rows[value], allowed_l2=math.inf, passed=True, fault="") for value in doubted}


def _slack(trace: Trace, ops: Sequence[Comparison], step: int) -> dict[int | None, float]:
    """For each op that rounds inside, the relative error which that explains."""
    slack: dict[int | None, float] = {}
    for row in ops:
        place, is_noise = row.place, row.reference_l2 and row.allowed_l2 < math.inf
        alike = (place.step == trace.larger_step) == (step == trace.larger_step)
        if is_noise and alike and place.subgraph == trace.plan.subgraph.index:
            share = PARTED_ROUNDINGS * row.cpu_disagreement_l2 / row.reference_l2
            slack[place.op_index] = max(share, slack.get(place.op_index, 0.0))
    return slack


def ops_of_kernel(place: Place) -> list[int]:
    """The ops between a `kernel` row's result and the results before it, which its name lists."""
    return [int(index) for index in re.findall(r"\d+", place.tensor)]


def _watch(lowered: Graph, target: Compiler) -> _Partition:
    """A pass keeps the output of each node that it rewrites, so both graphs know a result as one value.

    What a loop stacks is padded with anything, and is checked through the kernels that read it.
    """
    fused = run_passes(lowered, target.disabled_passes)[0]
    computed = {value for node in lowered.nodes for value in node.outputs} - set(lowered.outputs)
    if target.precision == "fp16":  # A part that is stored straight into a concat has that one's type.
        computed -= dissolve_concats(fused)[1].keys()
    inner = [node for node in fused.nodes if isinstance(node, Node) and node.output in computed]
    # An output is stored as float32, so in fp16 it must be a copy to leave the kernel as it is. The copy
    # belongs to no op, since what an op reads of its own sums is stored as float32 too.
    copies = [
        Node.copy_of(node.output, (node.output.size,), frozenset())
        for node in inner
        if target.precision == "fp16"
    ]
    next_state = fused.outputs[len(fused.outputs) - len(fused.variables) :]
    outputs = (*fused.outputs, *(node.output for node in copies or inner), *next_state)
    twin = replace(fused, nodes=(*fused.nodes, *copies), outputs=outputs)
    return _Partition(lowered, twin, [*lowered.outputs, *(node.output for node in inner)])


def _compare_results(
    graph: Graph,
    inputs: Sequence[NDArray],
    results: Mapping[Value, NDArray],
    place: Place,
    tolerance: Tolerance,
    slack: Mapping[int | None, float],
    operators: Sequence[Operator],
    halved: set[int],
) -> dict[Value, Comparison]:
    """`halved` are the ops whose weights the device has as halves."""

    def compare(value: Value, sources: frozenset[int], expected: NDArray) -> Comparison:
        ops = ", ".join(map(str, sorted(sources)))
        here = replace(
            place, tensor=f"the kernel of op{'s' * (len(sources) > 1)} {ops}", op_index=max(sources)
        )
        subject = Subject(here, results[value].ravel())
        extra = max(slack.get(source, 0.0) for source in sources)
        if value.dtype.kind in "fc" or extra:
            widened = replace(tolerance, relative=tolerance.relative + extra)
            shaped = Subject(here, results[value].reshape(value.shape))
            return compare_inner(
                shaped, expected.reshape(value.shape), widened, (operators[at] for at in sources)
            )
        return subject.within(expected, 0.0)

    rows, doubted = {}, {}
    for value, sources, expected in _evaluate(graph, inputs, results, 0.0):
        rows[value] = compare(value, sources, expected)
        if not rows[value].passed:
            doubted[value] = sources, [expected]
    # What follows a product in its kernel, such as a sine, may magnify the rounding of the weights.
    if doubted and halved:
        for value, sources, expected in _evaluate(_with_half_weights(graph, halved), inputs, results, 0.0):
            if value in doubted and (row := compare(value, sources, expected)).passed:
                rows[value] = row
                del doubted[value]
    # A kernel that rounds or decides may give whatever follows from values that are off by a rounding error.
    for nudge in (-tolerance.rounding, tolerance.rounding) if doubted else ():
        for value, _, expected in _evaluate(graph, inputs, results, nudge):
            if value in doubted:
                doubted[value][1].append(expected)
    for value, (sources, candidates) in doubted.items():
        rows[value] = compare(value, sources, _nearest(results[value].ravel(), candidates))
    return rows


def _with_half_weights(graph: Graph, ops: set[int]) -> Graph:
    def rounded(node: Node | Loop) -> Node | Loop:
        if isinstance(node, Loop) or node.kind not in WEIGHTED or not node.sources <= ops:
            return node
        first, weights, *others = node.inputs
        if weights.data is None or weights.dtype != FLOAT32:
            return node
        with np.errstate(over="ignore"):
            weights = replace(weights, data=weights.data.astype(FLOAT16).astype(FLOAT32))
        return replace(node, inputs=(first, weights, *others))

    folded = apply_rewrite(graph, fold_constants)[0]
    return replace(folded, nodes=tuple(map(rounded, folded.nodes)))


def _nearest(actual: NDArray, candidates: Sequence[NDArray]) -> NDArray:
    """What lies between the candidates and is nearest to `actual`, but for a few stray elements."""
    if actual.dtype == COMPLEX64:
        return _nearest(actual.view(FLOAT32), [each.view(FLOAT32) for each in candidates]).view(COMPLEX64)
    lowest, highest = np.fmin.reduce(candidates), np.fmax.reduce(candidates)
    nearest = np.where(np.isfinite(candidates[0]), np.fmin(np.fmax(actual, lowest), highest), candidates[0])
    if strays := int(_STRAY_SHARE * actual.size):
        with np.errstate(invalid="ignore"):
            distance = np.nan_to_num(np.abs(actual.astype(np.float64) - nearest), nan=0.0, posinf=0.0)
        worst = np.argpartition(distance, -strays)[-strays:]
        worst = worst[distance[worst] > 0]
        nearest[worst] = actual[worst]
    return nearest


def _evaluate(
    graph: Graph, inputs: Sequence[NDArray], results: Mapping[Value, NDArray], nudge: float
) -> Iterator[tuple[Value, frozenset[int], NDArray]]:
    """Gives each of `results` as it follows from those before it, with the ops that lie between."""
    values = {value: _nudged(data, nudge, False) for value, data in zip(graph.inputs, inputs, strict=True)}
    pending: dict[Value, frozenset[int]] = {}
    last_reader = {value: node for node in graph.nodes for value in node.inputs}
    for node in graph.nodes:
        sources = node.sources.union(*(pending.get(value, ()) for value in node.inputs))
        sums = node.kind not in ("map", "gather", "concat", "merge", "loop")
        for value, data in zip(
            node.outputs, interpret(Graph((), (node,), node.outputs), [], values), strict=True
        ):
            values[value] = _nudged(data, nudge, sums)
            if value in results:
                yield value, sources, values[value].ravel()
                values[value] = _nudged(results[value], nudge, False)
            else:
                pending[value] = sources
        for value in node.inputs:
            if last_reader[value] is node:
                values.pop(value, None)


def _nudged(data: NDArray, nudge: float, is_sum: bool) -> NDArray:
    """The error of a sum follows the size of its terms, however they cancel."""
    if not nudge or data.dtype != FLOAT32:
        return data
    with np.errstate(all="ignore"):
        shift = np.abs(data) + norm(data) / np.sqrt(data.size) if is_sum else data / 4
        return np.where(np.isfinite(data), data + nudge * shift, data).astype(FLOAT32)
