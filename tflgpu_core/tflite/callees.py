"""Which subgraphs an op calls."""

from __future__ import annotations

from collections.abc import Iterable

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.tflite.checks import check_index
from tflgpu_core.tflite.model import Model, Operator, Subgraph
from tflgpu_core.tflite.references import Referent, references

BRANCHING = ("IF", "STABLEHLO_CASE")  # The first input chooses a subgraph, which gets the others.
COMBINING = ("STABLEHLO_REDUCE_WINDOW", "STABLEHLO_SCATTER")  # Their subgraph only names a function.
# What an op's subgraphs are to it, and the options that hold their indices.
_CALLEES = {
    "CALL_ONCE": {"initialiser": "initSubgraphIndex"},
    "IF": {"first branch": "thenSubgraphIndex", "second branch": "elseSubgraphIndex"},
    "STABLEHLO_COMPOSITE": {"decomposition": "decompositionSubgraphIndex"},
    "STABLEHLO_REDUCE_WINDOW": {"body": "bodySubgraphIndex"},
    "WHILE": {"condition": "condSubgraphIndex", "body": "bodySubgraphIndex"},
}


def callees(model: Model, operator: Operator) -> dict[str, Subgraph]:
    """By role, in the order of the table above. Any other op names its roles itself."""
    roles = {} if operator.is_custom else _CALLEES.get(operator.name, {})
    indices = {role: getattr(operator.options, field, None) for role, field in roles.items()} or {
        f"{field.partition('Subgraph')[0]} {position}": index
        for position, (field, index) in enumerate(references(operator.options, Referent.SUBGRAPH))
        if index or operator.name in BRANCHING  # A StableHLO op that has no body leaves the field at 0.
    }
    found = {}
    for role, index in indices.items():
        if index is None:
            raise InvalidModelError(f"it names no {role}")
        check_index(index, len(model.subgraphs), f"its {role}", "subgraph")
        found[role] = model.subgraphs[index]
    return found


def reachable(model: Model, operators: Iterable[Operator]) -> list[Subgraph]:
    """Every subgraph that these ops may come to run."""
    found: dict[Subgraph, None] = {}
    pending = list(operators)
    for operator in pending:
        for graph in callees(model, operator).values():
            if graph not in found:
                found[graph] = None
                pending += graph.operators
    return list(found)


def check_calls(model: Model, entry: Subgraph) -> None:
    """Calls from this subgraph name subgraphs that exist, never recur, and stay within the limits."""
    calls: dict[Subgraph, list[Subgraph]] = {}
    measured: dict[Subgraph, tuple[int, int]] = {}  # The depth of its calls, and its ops with theirs.
    pending = [entry]
    while pending:
        if (graph := pending[-1]) not in calls:
            calls[graph] = []
            for operator in graph.operators:
                try:
                    for role, body in callees(model, operator).items():
                        if body in calls and body not in measured:
                            raise InvalidModelError(
                                f"its {role} is recursive: subgraph {body.index} calls itself"
                            )
                        calls[graph].append(body)
                except InvalidModelError as error:
                    place = "" if graph is entry else f" of subgraph {graph.index}"
                    raise InvalidModelError(f"{operator}{place}: {error}") from error
            pending += calls[graph]
        elif pending.pop() not in measured:
            depth = max((measured[body][0] + 1 for body in calls[graph]), default=0)
            ops = len(graph.operators) + sum(measured[body][1] for body in calls[graph])
            model.limits.check("subgraph_depth", depth, f"nested calls from subgraph {graph.index}")
            model.limits.check("ops", ops, f"the ops of subgraph {graph.index}, with each call expanded")
            measured[graph] = depth, ops
