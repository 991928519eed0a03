"""Finds what corresponds in two files of one model: the signature, the inputs and the outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tflgpu_core.errors import UsageError
from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.model import Model, Signature, Subgraph


def same_signature(plan: Plan, baseline: Model) -> str | None:
    """The baseline's signature of the same name. Where neither file has a choice, names do not matter."""
    own = [name for name, each in plan.model.signatures.items() if each.subgraph == plan.subgraph.index]
    names = [plan.options.signature] if plan.options.signature else own
    if shared := [name for name in names if name in baseline.signatures]:
        return shared[0]
    if names and max(len(plan.model.signatures), len(baseline.signatures)) > 1:
        known = ", ".join(map(repr, baseline.signatures)) or "none"
        raise UsageError(f"the baseline has no signature {names[0]!r}; it has {known}")
    return None


@dataclass(frozen=True)
class Names:
    """Of an input or an output."""

    in_signatures: set[str]
    of_tensor: str

    @property
    def all(self) -> set[str]:
        return {*self.in_signatures, self.of_tensor} - {""}


def input_names(model: Model, graph: Subgraph) -> list[Names]:
    return list(_names(model, graph, graph.inputs, lambda signature: signature.inputs))


def output_names(model: Model, graph: Subgraph) -> list[Names]:
    return list(_names(model, graph, graph.outputs, lambda signature: signature.outputs))


def _names(
    model: Model, graph: Subgraph, indices: Sequence[int], side: Callable[[Signature], dict[str, int]]
) -> Iterator[Names]:
    tables = [side(each) for each in model.signatures.values() if each.subgraph == graph.index]
    for index in indices:
        given = {name for table in tables for name, named in table.items() if named == index}
        yield Names(given, graph.tensors[index].name)


def pair(first: Sequence[Names], second: Sequence[Names]) -> list[tuple[int, int]]:
    """Positions in both, in the order of the first.

    Signatures go first, since converters number tensors such as `StatefulPartitionedCall:1` anew each time.
    """
    rules: list[Callable[[Names, Names], bool]] = [
        lambda one, other: bool(one.in_signatures & other.in_signatures),
        lambda one, other: bool(one.all & other.all),
        lambda one, other: len(first) == len(second),
    ]
    pairs: dict[int, int] = {}
    free = dict(enumerate(second))
    for rule in rules:
        for position, one in enumerate(first):
            partner = next((at for at, other in free.items() if rule(one, other)), None)
            if position not in pairs and partner is not None:
                pairs[position] = partner
                del free[partner]
    return sorted(pairs.items())
