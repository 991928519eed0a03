"""Says which ops stay on the CPU, why, and what the user could do at export time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tflgpu_core.conversion.result import Remainder
from tflgpu_core.conversion.rewriting.draft import Draft
from tflgpu_core.conversion.rewriting.entries import Entry
from tflgpu_core.conversion.rewriting.rounds import reason_to_stay
from tflgpu_core.planning.placement import HALF_WEIGHTS
from tflgpu_core.planning.plan import OpPlacement
from tflgpu_core.tflite.dataflow import tensors_of
from tflgpu_core.tflite.model import Operator, Subgraph


def remainders(draft: Draft, entry: Entry, placements: Sequence[OpPlacement]) -> Iterator[Remainder]:
    """Those with a fault of their own come first."""
    signature = entry.signature if len(draft.entries) > 1 else None
    for op in sorted(placements, key=lambda op: op.index not in entry.faults):
        if op.on_gpu or HALF_WEIGHTS in op.reasons[:1]:
            continue
        if op.index in entry.faults:
            yield remainder(draft, entry, op.index)
        else:
            yield Remainder(signature, op.index, op.op, op.reasons[0], "it follows once the others are cured")


def remainder(draft: Draft, entry: Entry, index: int) -> Remainder:
    operator, signature = (
        entry.plan.subgraph.operators[index],
        entry.signature if len(draft.entries) > 1 else None,
    )
    fault, obstacle = entry.faults[index][0].sentence, reason_to_stay(draft, entry, operator)
    reason = f"{fault}, and {obstacle}" if obstacle else fault
    return Remainder(signature, index, operator.name, reason, _advice(entry, operator, reason))


def _advice(entry: Entry, operator: Operator, reason: str) -> str:
    scope = entry.plan.scope
    used = [tensor for tensor in tensors_of(entry.plan.subgraph, operator) if tensor.raw is None]
    if operator.name == "TFLite_Detection_PostProcess":
        return "export the detector without its post-processing, and decode the boxes in the app"
    if "--max-ops" in reason:
        return "export it for fewer steps, and carry the state from one call to the next"
    if operator.name == "WHILE":
        return "export the loop with a fixed number of steps, or export one step and loop in the app"
    if not all(scope.knows(each.index) for each in used) or "known only at run time" in reason:
        return "export the model so that no shape depends on the data"
    if operator.name == "CAST" and [each.type for each in used] in (
        ["FLOAT32", "INT64"],
        ["INT64", "FLOAT32"],
    ):
        return "export the model with int32 for its indices"
    if any(each.type == "COMPLEX64" for each in used) and _has_complex_port(entry.plan.subgraph):
        return "export the model with real inputs and outputs, such as the two parts of each complex one"
    if any(each.type == "INT64" for each in used):
        return "export the model with int32 inputs and outputs, or pass --adapt-io"
    if any(len(scope.shape(each.index)) > 4 for each in used):
        return "export the model with inputs and outputs of rank 4 or less, or pass --adapt-io"
    return "export the model without this op, and do its work in the app"


def _has_complex_port(graph: Subgraph) -> bool:
    return any(graph.tensors[index].type == "COMPLEX64" for index in (*graph.inputs, *graph.outputs))
