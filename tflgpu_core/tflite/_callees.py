"""Which subgraphs an op calls."""

from __future__ import annotations

from tflgpu_core._errors import InvalidModelError
from tflgpu_core.tflite._checks import check_index
from tflgpu_core.tflite._model import Model, Operator, Subgraph

# For each op, what its subgraphs are to it, and the options that hold their indices.
_CALLEES = {
    "CALL_ONCE": {"initialiser": "initSubgraphIndex"},
    "IF": {"first branch": "thenSubgraphIndex", "second branch": "elseSubgraphIndex"},
    "STABLEHLO_COMPOSITE": {"decomposition": "decompositionSubgraphIndex"},
    "WHILE": {"condition": "condSubgraphIndex", "body": "bodySubgraphIndex"},
}


def callees(model: Model, operator: Operator) -> dict[str, Subgraph]:
    """By role, in the order of the table above."""
    found = {}
    for role, field in ({} if operator.is_custom else _CALLEES.get(operator.name, {})).items():
        index = getattr(operator.options, field, None)
        if index is None:
            raise InvalidModelError(f"it names no {role}")
        check_index(index, len(model.subgraphs), f"its {role}", "subgraph")
        found[role] = model.subgraphs[index]
    return found


def reachable(model: Model, operator: Operator) -> list[Subgraph]:
    """Every subgraph that the op may come to run."""
    found = list(dict.fromkeys(callees(model, operator).values()))
    seen = set(found)
    for subgraph in found:
        for inner in subgraph.operators:
            new = dict.fromkeys(graph for graph in callees(model, inner).values() if graph not in seen)
            found += new
            seen.update(new)
    return found
