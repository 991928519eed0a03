"""A verdict, and the line that it says of failed comparisons."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.model import shortened
from tflgpu_core.validation.compare import Comparison, Place

Status = Literal["passed", "disputed", "mismatch", "inconclusive"]


@dataclass(frozen=True)
class Verdict:
    status: Status
    message: str
    reference: str  # A kernel set, then what was changed for it, then `+exact` and `+op_by_op` if they apply.
    comparisons: list[Comparison]
    hazards: list[str] = field(default_factory=list)  # What did no harm here, but may on other inputs.


def describe_faults(plan: Plan, failed: Sequence[Comparison], precision: str) -> str:
    first = failed[0]
    place, name = first.place, shortened(first.place.tensor)
    claim = {
        "output": f"output {place.output_index} ({name!r}) disagrees with the CPU",
        "kernel": f"{place.tensor}, which ends in {_op(plan, place)}, disagrees with the unfused graph",
        "repeat": f"{name!r} is not what the same kernels give when every result is kept",
        "overflow": f"overflow: {name!r}, of {_op(plan, place)}, is beyond fp16's range",
        "disputed": f"{_op(plan, place)} follows the op's definition on the device, but not in LiteRT",
    }.get(place.role, f"the result of {_op(plan, place)} disagrees with the CPU")
    special = first.nan_count + first.inf_count > first.reference_nan_count + first.reference_inf_count
    if precision == "fp16" and special and place.role not in ("overflow", "disputed"):
        claim = f"overflow: {claim}"
    where = f" in indices {place.part}" if place.part else ""
    when = " after a reset" if place.after_reset else f" at step {place.step}" if place.step else ""
    when += "" if place.iteration is None else f" in iteration {place.iteration}"
    tensors = {(row.place.subgraph, row.place.op_index, row.place.tensor) for row in failed}
    others = f" ({len(tensors)} tensors in all)" if len(tensors) > 1 else ""
    return f"{claim}{where}{when}: {first.fault}{others}"


def _op(plan: Plan, place: Place) -> str:
    if place.subgraph is None or place.op_index is None:
        return "no op"
    where = "" if place.subgraph == plan.subgraph.index else f" in subgraph {place.subgraph}"
    return f"{plan.model.subgraphs[place.subgraph].operators[place.op_index]}{where}"
