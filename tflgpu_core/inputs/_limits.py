"""Finds the values that an input may take, by following it to the ops that are particular about them.

An input is followed through reshapes, casts, slices, joins and clamps, through sums and products with
constants, and into loops, branches and composites.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.inputs._detection import DETECTION_RANGES
from tflgpu_core.inputs._masks import find_mask
from tflgpu_core.inputs._readers import Affine, Readers
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import declared_segments, listed
from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.custom_options import OptionMap
from tflgpu_core.tflite.model import ABSENT, Operator, Subgraph
from tflgpu_kernels.primitives.formula import NDArray, Shape

_POSITIVE = {
    ("DIV", 1),
    ("FLOOR_DIV", 1),
    ("FLOOR_MOD", 1),
    ("EMBEDDING_LOOKUP_SPARSE", 3),
    ("POW", 0),
    ("LOG", 0),
    ("SQRT", 0),
    ("RSQRT", 0),
    ("Mfcc", 0),
}
_COMPARISONS = ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_INDEXED_AXES = {"STABLEHLO_GATHER": "startIndexMap", "STABLEHLO_SCATTER": "scatterDimsToOperandDims"}
_TAKING_AN_AXIS = ("MEAN", "SUM", "ARG_MAX", "ARG_MIN", "CUMSUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")


@dataclass(frozen=True)
class Limits:
    low: float = -math.inf
    high: float = math.inf
    above: float = -math.inf  # Unlike `low`, not itself allowed: a divisor's zero.
    whole: bool = False
    ascending: bool = False
    padding: float | None = None  # The value that marks the unused end of a sequence.
    covered: bool = False  # Whether each whole number from `low` to `high` must occur.
    favoured: tuple[float, ...] = ()  # Values that matter, and that an even draw may well miss.

    def narrowed(self, other: Limits) -> Limits:
        """Both limits, or only these if no value meets both."""
        both = Limits(
            max(self.low, other.low),
            min(self.high, other.high),
            max(self.above, other.above),
            self.whole or other.whole,
            self.ascending or other.ascending,
            covered=self.covered or other.covered,
            favoured=self.favoured or other.favoured,
        )
        return both if both.low <= both.high and both.above < both.high else self

    def traced_back(self, copy: Affine) -> Limits:
        """What these limits on a tensor mean for the input."""
        low, above = ((value - copy.least) / copy.factor for value in (self.low, self.above))
        favoured = tuple((value - copy.least) / copy.factor for value in self.favoured)
        return replace(
            self, low=low, above=above, high=(self.high - copy.most) / copy.factor, favoured=favoured
        )


class LimitFinder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._readers = Readers(plan)

    def limits(self, index: int) -> Limits:
        """Of an input of the plan's subgraph. Where its readers disagree, the nearest have their way."""
        found = self._trace(Affine(self._plan.subgraph, index), into_counters=True)
        mask = find_mask(self._readers, self._plan.subgraph, index)
        if (
            mask is None
            or found.ascending
            or not (found.low <= mask.padding <= found.high and found.above < mask.padding)
        ):
            return found
        if mask.is_binary and found.high == math.inf:
            return Limits(0, 1, whole=True, padding=mask.padding)
        return replace(found, padding=mask.padding)

    def _trace(self, start: Affine, into_counters: bool) -> Limits:
        found, hints = Limits(), list[Limits]()
        queue, seen = deque([start]), set[tuple[int, int]]()
        while queue:
            copy = queue.popleft()
            if (key := (copy.graph.index, copy.index)) in seen:
                continue
            seen.add(key)
            # `select(i < 0, i + n, i)` wraps negative indices; its first branch says nothing of the others.
            places = self._readers.copies(copy.graph, copy.index, selected=copy.is_exact)
            queue += (replace(copy, graph=graph, index=index) for graph, index in places)
            for op, position in self._readers.of(copy.graph, copy.index):
                found = found.narrowed(self._demand(copy, op, position).traced_back(copy))
                if op.name == "WHILE" and into_counters:
                    found = found.narrowed(self._trip_count(op, position).traced_back(copy))
                if hint := self._hint(copy.graph, op, position):
                    hints.append(hint.traced_back(copy))
                moved = self._readers.through_arithmetic(copy, op, position)
                queue += (each for each in moved if 1e-30 < each.factor < 1e30)
        return found.narrowed(hints[0]) if hints and found.high == math.inf else found

    def _demand(self, copy: Affine, op: Operator, position: int) -> Limits:
        """What the op needs of this operand."""
        graph = copy.graph
        if (op.name, position) in _POSITIVE:
            exponent = self._readers.values(graph, op.inputs[-1]) if op.name == "POW" else None
            is_a_product = exponent is not None and not (exponent % 1).any() and exponent.min() >= 0
            return Limits() if is_a_product else Limits(above=0)
        if (op.name, position) in DETECTION_RANGES:
            return Limits(*DETECTION_RANGES[op.name, position])
        if op.name == "CAST":  # A fraction would always become zero.
            to_integer = any("INT" in graph.tensors[index].type for index in op.outputs)
            return Limits(whole=to_integer and copy.is_exact)
        if (op.name, position) == ("Mfcc", 1):
            return _sample_rates(op)
        if (op.name, position) == ("SEGMENT_SUM", 1):
            if graph is self._plan.subgraph and (count := declared_segments(Op(op, self._plan.scope))):
                return Limits(0, count - 1, whole=True, ascending=True, covered=True)
            return Limits(0, max(math.prod(self._shape(graph, op, 1)) // 2, 1), whole=True, ascending=True)
        counts = self._choices(graph, op, position)
        if not counts:
            return Limits()
        first = int(op.name in ("REVERSE_SEQUENCE", "TOPK_V2"))  # These take a length, not a position.
        ascending = (op.name, position) == ("EMBEDDING_LOOKUP_SPARSE", 1)
        return Limits(first, first + min(counts) - 1, whole=True, ascending=ascending)

    def _choices(self, graph: Subgraph, op: Operator, position: int) -> Shape:
        """How many values are valid, for each axis that the operand addresses."""
        data, second = self._shape(graph, op, 0), self._shape(graph, op, 1)
        match op.name, position:
            case "GATHER", 1:
                return data[getattr(op.options, "axis", 0) :][:1] or (1,)
            case "GATHER_ND", 1:
                return data[: (1, *second)[-1]] or (1,)
            case "EMBEDDING_LOOKUP", 0:
                return second[:1]
            case "EMBEDDING_LOOKUP_SPARSE", 0:
                return self._shape(graph, op, 4)[:1]
            case "EMBEDDING_LOOKUP_SPARSE", 1:
                return self._sizes(graph, op, 2)[:-1]
            case "REVERSE_SEQUENCE", 1:
                return data[getattr(op.options, "seqDim", 0) :][:1]
            case "TOPK_V2", 1:
                return data[-1:]
            case ("ONE_HOT" | "SPARSE_TO_DENSE", 0):
                return self._sizes(graph, op, 1)
            case "SCATTER_ND", 0:
                return self._sizes(graph, op, 2)[: (1, *data)[-1]]
            case name, 1 if name.startswith("UNSORTED_SEGMENT_"):
                return self._sizes(graph, op, 2)
            case name, 1 if name in _TAKING_AN_AXIS:
                return (max(len(data), 1),)
            case "SLICE", 1:
                return tuple(
                    n - max(size, 1) + 1 for n, size in zip(data, self._sizes(graph, op, 2), strict=False)
                )
            case ("RIGHT_SHIFT" | "STABLEHLO_SHIFT_LEFT", 1):
                return (8,)
        return ()

    def _hint(self, graph: Subgraph, op: Operator, position: int) -> Limits | None:
        """The values that make a difference to an op that takes any."""
        if (op.name, position) == ("DYNAMIC_UPDATE_SLICE", 2):
            pairs = zip(self._shape(graph, op, 0), self._shape(graph, op, 1), strict=False)
            return Limits(0, max((whole - part for whole, part in pairs), default=0), whole=True)
        if position == 1 and op.name in _INDEXED_AXES:
            axes = listed(getattr(op.options, _INDEXED_AXES[op.name], None))
            extents = (extent for axis, extent in enumerate(self._shape(graph, op, 0)) if axis in axes)
            return Limits(0, max(min(extents, default=0) - 1, 0), whole=True)
        if (op.name, position) == ("STABLEHLO_CASE", 0):
            return Limits(0, max(len(self._readers.callees(op)) - 1, 0), whole=True)
        if (op.name, position) == ("HASHTABLE_LOOKUP", 0) and (keys := self._sizes(graph, op, 1)):
            return Limits(min(keys), max(keys), whole=True, favoured=keys)
        if op.name == "BUCKETIZE":
            return _around(getattr(op.options, "boundaries", None))
        if op.name in _COMPARISONS and len(op.inputs) == 2:  # With 0, 1, 2, … it masks a sequence's end.
            ramp = self._readers.values(graph, op.inputs[1 - position])
            if ramp is not None and (steps := np.unique(ramp)).size > 2:
                is_ramp = steps[0] in (0, 1) and (np.diff(steps) == 1).all()
                return Limits(1, steps.size, whole=True) if is_ramp else None
        return None

    def _trip_count(self, loop: Operator, position: int) -> Limits:
        """In `while counter < operand`, the operand may go as far as the body lets the counter."""
        if len(called := self._readers.callees(loop)) != 2:
            return Limits()
        condition, body = called
        counters = dict(zip(condition.inputs, body.inputs, strict=False))
        for op in condition.operators:
            pair = {"LESS": op.inputs, "GREATER": op.inputs[::-1]}.get(op.name, ())
            if (
                len(pair) == 2
                and pair[0] in counters
                and pair[1:] == condition.inputs[position : position + 1]
            ):
                last = self._trace(Affine(body, counters[pair[0]]), into_counters=False).high
                if last < math.inf:
                    return Limits(1, last + 1, whole=True)
        return Limits()

    def _sizes(self, graph: Subgraph, op: Operator, position: int) -> Shape:
        values = self._readers.values(graph, _operand(op, position))
        return () if values is None else tuple(map(int, values.ravel()))

    def _shape(self, graph: Subgraph, op: Operator, position: int) -> Shape:
        if (index := _operand(op, position)) == ABSENT:
            return ()
        return self._plan.scope.shape(index) if graph is self._plan.subgraph else graph.tensors[index].shape


def _sample_rates(mfcc: Operator) -> Limits:
    """Below twice its upper frequency limit, the op gives only zeros."""
    low = 16_000
    with contextlib.suppress(InvalidModelError):
        low = max(low, 2 * OptionMap(mfcc.custom_options).integer("upper_frequency_limit"))
    return Limits(low, 3 * low, whole=True)


def _around(boundaries: NDArray | None) -> Limits | None:
    """Reaches the narrow buckets too, and those at both ends."""
    if boundaries is None or not (finite := boundaries[np.isfinite(boundaries)]).size:
        return None
    low, high = float(finite.min()), float(finite.max())
    margin = (high - low) / finite.size or max(abs(low), 1)
    edges = np.array([low - margin, *np.unique(finite), high + margin])
    return Limits(low - margin, high + margin, favoured=tuple((edges[:-1] + edges[1:]) / 2))


def _operand(op: Operator, position: int) -> int:
    return op.inputs[position] if position < len(op.inputs) else ABSENT
