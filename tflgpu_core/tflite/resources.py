"""Resource variables, which all subgraphs of a file share by name."""

from __future__ import annotations

from collections.abc import Iterable

from tflgpu_core.tflite.callees import callees
from tflgpu_core.tflite.dataflow import with_callees
from tflgpu_core.tflite.model import Model, Operator, Subgraph


def variable_name(handle: Operator) -> str:
    """For a VAR_HANDLE."""
    name, container = (
        (getattr(handle.options, field, None) or b"").decode(errors="replace")
        for field in ("sharedName", "container")
    )
    return f"the variable {name!r}" + (f" in {container!r}" if container else "")


def variables_of(model: Model, subgraph: Subgraph, operators: Iterable[Operator]) -> dict[str, Operator]:
    """A VAR_HANDLE for each variable that these ops use. To be initialised by them is no use."""
    running = with_callees(model, subgraph, (op for op in operators if op.name != "CALL_ONCE"))
    return {variable_name(op): op for _, op in running if op.name == "VAR_HANDLE"}


def initialised_by(model: Model, operators: Iterable[Operator]) -> dict[int, list[str]]:
    """The variables of each subgraph that a CALL_ONCE among these ops runs."""
    graphs = (graph for op in operators if op.name == "CALL_ONCE" for graph in callees(model, op).values())
    return {graph.index: list(variables_of(model, graph, graph.operators)) for graph in graphs}


def variable_type(model: Model, name: str) -> str | None:
    for graph in model.subgraphs:
        handles = {
            op.outputs for op in graph.operators if op.name == "VAR_HANDLE" and variable_name(op) == name
        }
        for op in graph.operators:
            if op.name in ("READ_VARIABLE", "ASSIGN_VARIABLE") and op.inputs[:1] in handles:
                return graph.tensors[(op.inputs + op.outputs)[-1]].type
    return None


def sharing_signatures(model: Model, subgraph: Subgraph) -> list[str]:
    """A signature for each other subgraph that uses one of this one's variables."""
    own = variables_of(model, subgraph, subgraph.operators)
    names = {each.subgraph: name for name, each in reversed(model.signatures.items())} if own else {}
    others = (graph for graph in model.subgraphs if graph.index in names and graph is not subgraph)
    return [
        names[graph.index] for graph in others if own.keys() & variables_of(model, graph, graph.operators)
    ]
