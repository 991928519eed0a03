"""Who reads a tensor, and where its values go unchanged, across the subgraphs that a plan reaches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.callees import BRANCHING, COMBINING, callees, reachable
from tflgpu_core.tflite.constants import constant_data
from tflgpu_core.tflite.detection import is_detector
from tflgpu_core.tflite.model import ABSENT, DTYPES, Operator, Subgraph
from tflgpu_kernels.primitives.formula import NDArray

# The operands whose values an op hands on as they are.
_HANDED_ON = {
    name: positions
    for names, positions in (
        ("RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE CAST QUANTIZE DEQUANTIZE ABS FLOOR CEIL ROUND", slice(1)),
        ("SLICE STRIDED_SLICE UNPACK SPLIT_V GATHER GATHER_ND TILE BROADCAST_TO PAD PADV2", slice(1)),
        ("MIRROR_PAD REVERSE_V2 REVERSE_SEQUENCE REDUCE_MAX REDUCE_MIN FLOOR_MOD", slice(1)),
        ("STABLEHLO_GATHER STABLEHLO_PAD", slice(1)),
        ("SPLIT FILL EMBEDDING_LOOKUP SELECT SELECT_V2", slice(1, None)),
        ("CONCATENATION PACK MINIMUM MAXIMUM", slice(None)),
    )
    for name in names.split()
}


@dataclass(frozen=True)
class Affine:
    """A tensor whose elements are `factor * input + offset`, for offsets from `least` to `most`."""

    graph: Subgraph
    index: int
    factor: float = 1
    least: float = 0
    most: float = 0

    @property
    def is_exact(self) -> bool:
        return (self.factor, self.least, self.most) == (1, 0, 0)


class Readers:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._readers: dict[tuple[int, int], list[tuple[Operator, int]]] = {}
        self._results: dict[tuple[int, int], list[tuple[Subgraph, int]]] = {}  # Where a callee's outputs go.
        for graph in (plan.subgraph, *reachable(plan.model, plan.subgraph.operators)):
            for op in graph.operators:
                minds_values = not op.is_custom or op.name == "Mfcc" or is_detector(op)
                for position, index in enumerate(op.inputs if minds_values else ()):
                    self._readers.setdefault((graph.index, index), []).append((op, position))
                for callee in self.callees(op)[op.name == "WHILE" :]:
                    for inner, outer in zip(callee.outputs, op.outputs, strict=False):
                        self._results.setdefault((callee.index, inner), []).append((graph, outer))

    def of(self, graph: Subgraph, index: int) -> list[tuple[Operator, int]]:
        """The known ops that read the tensor, and as which operand."""
        return self._readers.get((graph.index, index), [])

    def copies(self, graph: Subgraph, index: int, *, selected: bool = True) -> Iterator[tuple[Subgraph, int]]:
        """The tensors that get its values next; unless `selected`, not by way of a select."""
        yield from self._results.get((graph.index, index), ())
        for op, position in self.of(graph, index):
            operand = position - (op.name in BRANCHING)
            yield from (
                (each, each.inputs[operand]) for each in self.callees(op) if 0 <= operand < len(each.inputs)
            )
            if op.name == "WHILE":
                yield from ((graph, result) for result in op.outputs[position : position + 1])
            elif position in range(len(op.inputs))[_HANDED_ON.get(op.name, slice(0))] and (
                selected or not op.name.startswith("SELECT")
            ):
                yield from ((graph, result) for result in op.outputs)

    def callees(self, op: Operator) -> list[Subgraph]:
        """The subgraphs to which the op passes its operands."""
        return [] if op.name in COMBINING else list(callees(self._plan.model, op).values())

    def through_arithmetic(self, x: Affine, op: Operator, position: int) -> list[Affine]:
        """The op's result, if it adds, subtracts or scales by known values."""
        if op.name not in ("ADD", "SUB", "MUL") or len(op.inputs) != 2:
            return []
        if (other := self.values(x.graph, op.inputs[1 - position])) is None:
            return []
        low, high = float(other.min()), float(other.max())
        if op.name == "MUL":
            line = x.factor * high, *sorted((x.least * high, x.most * high))
        elif op.name == "ADD":
            line = x.factor, x.least + low, x.most + high
        elif position:
            line = -x.factor, low - x.most, high - x.least
        else:
            line = x.factor, x.least - high, x.most - low
        return [Affine(x.graph, index, *line) for index in op.outputs if op.name != "MUL" or low == high]

    def values(self, graph: Subgraph, index: int) -> NDArray | None:
        """Those of a plain tensor that is known before a run, if it has some, and only finite ones."""
        if index == ABSENT:
            return None
        tensor, scope = graph.tensors[index], self._plan.scope
        if tensor.quantization or tensor.sparsity or tensor.type not in DTYPES or "COMPLEX" in tensor.type:
            return None
        if tensor.raw is not None:
            values = constant_data(tensor).astype(np.float64)
        elif graph is self._plan.subgraph and index not in scope.handles and scope.is_static(index):
            values = scope.builder.static_data(scope.stored(index)).astype(np.float64)
        else:
            return None
        return values if values.size and np.isfinite(values).all() else None
