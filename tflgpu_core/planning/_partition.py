"""Groups ops into segments that alternate between the device and the CPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tflgpu_core.tflite._model import ABSENT, Model, Operator, Subgraph

_CALLERS = ("CALL_ONCE", "WHILE", "IF")


@dataclass(frozen=True)
class Segment:
    on_gpu: bool
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]  # Tensors that come from the caller or an earlier segment.
    outputs: tuple[int, ...]


def shared_state_span(model: Model, subgraph: Subgraph) -> range:
    """The ops from the first to the last that may touch state that lives inside one interpreter."""
    opaque = ("RESOURCE", "VARIANT")
    if not any(tensor.type in opaque for graph in model.subgraphs for tensor in graph.tensors):
        return range(0)
    touching = [
        operator.index
        for operator in subgraph.operators
        if operator.name in _CALLERS
        or any(
            subgraph.tensors[i].type in opaque for i in (*operator.inputs, *operator.outputs) if i != ABSENT
        )
    ]
    return range(touching[0], touching[-1] + 1) if touching else range(0)


def partition(
    subgraph: Subgraph,
    operators: Sequence[Operator],
    on_gpu: Collection[int],
    together: range,
    start_on_gpu: bool | None = None,
) -> list[Segment]:
    """Puts each op in the earliest segment of its side that its inputs allow. `together` shares one segment.

    Unless told, it starts on the side that gives the fewest partitions.
    """
    groups = [[operator] for operator in operators if operator.index not in together]
    if joined := [operator for operator in operators if operator.index in together]:
        groups = sorted([*groups, joined], key=lambda group: group[0].index)
    parities = (0, 1) if start_on_gpu is None else (int(not start_on_gpu),)
    candidates = [_stages(groups, on_gpu, gpu_parity) for gpu_parity in parities]
    stages = min(
        candidates, key=lambda stages: (sum(stage[0].index in on_gpu for stage in stages), len(stages))
    )

    writer = dict.fromkeys(subgraph.inputs, -1)
    writer |= {index: n for n, stage in enumerate(stages) for operator in stage for index in operator.outputs}
    inputs = [
        tuple(dict.fromkeys(i for operator in stage for i in operator.inputs if writer.get(i, n) != n))
        for n, stage in enumerate(stages)
    ]
    wanted = set(subgraph.outputs).union(*inputs)
    return [
        Segment(
            stage[0].index in on_gpu,
            tuple(stage),
            needed,
            tuple(index for operator in stage for index in operator.outputs if index in wanted),
        )
        for stage, needed in zip(stages, inputs, strict=True)
    ]


def _stages(
    groups: Sequence[Sequence[Operator]], on_gpu: Collection[int], gpu_parity: int
) -> list[list[Operator]]:
    ready: dict[int, int] = {}
    stages = defaultdict[int, list[Operator]](list)
    for group in groups:
        stage = max((ready.get(index, 0) for operator in group for index in operator.inputs), default=0)
        stage += (stage % 2 == gpu_parity) != (group[0].index in on_gpu)
        stages[stage] += group
        ready |= {index: stage for operator in group for index in operator.outputs}
    return [stages[stage] for stage in sorted(stages)]
