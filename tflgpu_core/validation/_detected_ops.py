"""Judges what one detection op gives on known operands: by itself, or inside the fused program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tflgpu_core.graph.interpret import interpret
from tflgpu_core.graph.ir import Graph, Loop, Value
from tflgpu_core.ops.op import Scope
from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.model import Operator, Subgraph
from tflgpu_core.validation._candidates import exact_reader
from tflgpu_core.validation._detections import compare_as_sets, compare_in_order, find_fault
from tflgpu_core.validation._detectors import results_of
from tflgpu_core.validation.compare import Comparison, Subject, failed
from tflgpu_core.validation.tolerances import Tolerance
from tflgpu_kernels.primitives.formula import NDArray


def compare_detection_op(
    plan: Plan,
    subgraph: Subgraph,
    operator: Operator,
    results: Mapping[int, Subject],
    values: Mapping[int, NDArray],
    tolerance: Tolerance,
) -> tuple[list[Comparison], bool]:
    """`results` and the CPU's `values` go by tensor. Also says whether the lists differ from the CPU's."""
    detector = results_of(subgraph, operator, list(results))
    actual = detector.without_unwritten(dict(enumerate(each.actual for each in results.values())))
    expected = detector.without_unwritten(dict(enumerate(values[index] for index in results)))
    subjects = {at: Subject(each.place, actual[at]) for at, each in enumerate(results.values())}
    rows = [
        compare_in_order(field, subjects[at], expected[at], tolerance)
        for at, field in detector.fields.items()
    ]
    if not failed(rows):
        return rows, False
    as_sets = compare_as_sets(detector, subjects, expected, exact_reader(plan, subgraph, values))
    return list(as_sets.values()) if as_sets else rows, True


def choosing_kernels(graph: Graph, operator: Operator, kept: Mapping[Value, NDArray]) -> set[Value]:
    """Those of the kept results that follow from the op's loop, with no other in between."""
    found, open_ended = set[Value](), set[Value]()
    for node in graph.nodes:
        if node.sources == {operator.index} and (
            isinstance(node, Loop) or open_ended.intersection(node.inputs)
        ):
            found.update(value for value in node.outputs if value in kept)
            open_ended.update(value for value in node.outputs if value not in kept)
    return found


def fault_in_program(
    plan: Plan, scope: Scope, graph: Graph, operator: Operator, known: Mapping[Value, NDArray]
) -> str | None:
    """Replays the op's results on its operands, both as they follow from the program's `known` values."""
    computed = {value for node in graph.nodes for value in node.outputs}
    arrays = {index: scope.real(index) for index in operator.inputs if not scope.is_static(index)}
    results = [index for index in operator.outputs if scope.stored(index).value in computed]
    arrays |= {index: scope.stored(index) for index in results}
    if not all(array.value in computed or array.value in known for array in arrays.values()):
        return None
    data = _following(graph, known, [array.value for array in arrays.values()])
    values = {
        index: each.reshape(array.shape) for (index, array), each in zip(arrays.items(), data, strict=True)
    }
    lists = {at: values[index] for at, index in enumerate(results)}
    return find_fault(
        results_of(plan.subgraph, operator, results), lists, exact_reader(plan, plan.subgraph, values)
    )


def _following(graph: Graph, known: Mapping[Value, NDArray], wanted: Sequence[Value]) -> list[NDArray]:
    needed, nodes = {value for value in wanted if value not in known}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(value for value in node.inputs if value not in known)
    return interpret(Graph((), tuple(reversed(nodes)), tuple(wanted)), [], known)
