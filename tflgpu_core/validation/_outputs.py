"""Judges a model's outputs: strictly or, where rounding errors grow, by how far the CPU's own runs part."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tflgpu_core._errors import InterpreterError
from tflgpu_core.planning._plan import Plan
from tflgpu_core.validation._compare import Comparison, Place, Subject, disagreement_of, is_mostly_flat
from tflgpu_core.validation._dataflow import (
    after_decisions,
    after_rounding,
    device_ops,
    downstream,
    is_quantized,
    name_of,
    with_callees,
)
from tflgpu_core.validation._float_form import has_float_form
from tflgpu_core.validation._reference import Reference, Run, Steps, reference_variant, run_on_cpu
from tflgpu_core.validation._tolerances import Tolerance
from tflgpu_core.validation._variant import Variant
from tflgpu_kernels._formula import NDArray

# A few runs show only roughly how far apart correct runs can end.
_CHAOS_MARGIN = 3.0
# An error is suspect only if it is this far above the CPU's own.
_SUSPECT_FACTOR = 10.0
# The size of the rounding errors of a few float32 operations.
_NUDGE = 1e-6


@dataclass(frozen=True)
class OutputJudge:
    plan: Plan
    runs: Sequence[Run]
    tolerances: Sequence[Tolerance]

    def strictly(self, references: Sequence[Reference]) -> tuple[Reference, list[Comparison]]:
        """The kernel sets are equally right, so the one that fits best decides, for all outputs at once."""
        return self._best(references, references, coarse=False)

    def coarsely(self, references: Sequence[Reference], steps: Steps, kernel_set: str) -> list[Comparison]:
        in_float = _run_in_float(self.plan, steps, kernel_set)
        peers = [*in_float, *references, *_run_nudged(self.plan, steps, kernel_set)]
        return self._best([*in_float, *references], peers, coarse=True)[1]

    def is_convincing(self, reference: Reference, rows: Sequence[Comparison]) -> bool:
        """Whether all outputs agree well, and each that the device bears on would have shown a fault."""
        subgraph, telling = self.plan.subgraph, []
        affected = downstream(subgraph, device_ops(self.plan))
        for position, row in self._by_position(rows):
            index, expected = subgraph.outputs[position], reference.outputs[row.place.step][position]
            usual = max(
                self.tolerances[position].suspect * row.reference_l2,
                _SUSPECT_FACTOR * row.cpu_disagreement_l2,
            )
            if not row.passed or row.error_l2 > usual:
                return False
            if index in affected and not self.plan.scope.is_static(index):
                telling.append(
                    not (self._is_label(position) or row.nearly_constant or is_mostly_flat(expected))
                )
        return bool(telling) and all(telling)

    def allowing_near_ties(self, rows: Sequence[Comparison]) -> list[Comparison]:
        """Behind a decision no bound holds, but shapes and NaNs must still agree."""
        jumpy = after_decisions(self.plan)
        return [
            replace(row, allowed_l2=math.inf, passed=True, fault="")
            if not row.passed
            and math.isfinite(row.error_l2)
            and self.plan.subgraph.outputs[position] in jumpy
            and not self.tolerances[position].binding
            else row
            for position, row in self._by_position(rows)
        ]

    def _by_position(self, rows: Sequence[Comparison]) -> Iterator[tuple[int, Comparison]]:
        return zip(itertools.cycle(range(len(self.tolerances))), rows)

    def _best(
        self, candidates: Sequence[Reference], peers: Sequence[Reference], coarse: bool
    ) -> tuple[Reference, list[Comparison]]:
        spreads = [self._spread(peers, position) for position in range(len(self.tolerances))]
        tried = []
        for reference in candidates:
            rows = [
                self._compare(
                    run,
                    position,
                    expected,
                    max(spreads[position]) if coarse else spreads[position][run.step],
                    coarse,
                )
                for run in self.runs
                for position, expected in enumerate(reference.outputs[run.step])
            ]
            tried.append((reference, rows))
            if all(row.passed for row in rows):
                break
        return min(tried, key=lambda pair: sum(not row.passed for row in pair[1]))

    def _spread(self, peers: Sequence[Reference], position: int) -> list[float]:
        by_step = zip(*(peer.outputs for peer in peers), strict=True)
        return [
            disagreement_of([run[position] for run in runs], self._is_label(position)) for runs in by_step
        ]

    def _is_label(self, position: int) -> bool:
        tensor = self.plan.subgraph.tensors[self.plan.subgraph.outputs[position]]
        return not (is_quantized(tensor) or "FLOAT" in tensor.type or "COMPLEX" in tensor.type)

    def _compare(self, run: Run, position: int, expected: NDArray, spread: float, coarse: bool) -> Comparison:
        subgraph, tolerance = self.plan.subgraph, self.tolerances[position]
        index = subgraph.outputs[position]
        place = Place(
            "output",
            name_of(subgraph.tensors[index]),
            position,
            subgraph.index,
            None,
            run.step,
            run.after_reset,
        )
        subject = Subject(place, run.outputs[position], _quantum(self.plan, index))
        if self._is_label(position):
            # Rounding may flip a few near ties, but no integer sum.
            return subject.against_labels(expected, tolerance.relative * (index in self._inexact), spread)
        if coarse and not tolerance.binding:
            return subject.against_spread(expected, tolerance, spread, _CHAOS_MARGIN)
        return subject.against_floats(expected, tolerance, spread)

    @cached_property
    def _inexact(self) -> set[int]:
        return after_rounding(self.plan.subgraph)


def _quantum(plan: Plan, index: int) -> float:
    """The size of one quantisation step in an output, which may have been dequantised."""
    subgraph = plan.subgraph
    if is_quantized(subgraph.tensors[index]):
        return 1.0
    writer = plan.scope.writers.get(index)
    quantization = (
        subgraph.tensors[writer.inputs[0]].quantization if writer and writer.name == "DEQUANTIZE" else None
    )
    return float(quantization.scale.max()) if quantization else 0.0


def _run_in_float(plan: Plan, steps: Steps, kernel_set: str) -> list[Reference]:
    """With the device's quantised ops in float, if there are any and LiteRT has the kernels."""
    if any(has_float_form(*pair) for pair in with_callees(plan.model, plan.subgraph, device_ops(plan))):
        variant = Variant(plan)
        variant.expand_grus()
        variant.compute_in_float(device_ops(plan))
        with contextlib.suppress(InterpreterError):
            return [Reference(kernel_set, run_on_cpu(variant.content(), steps, kernel_set))]
    return []


def _run_nudged(plan: Plan, steps: Steps, kernel_set: str) -> list[Reference]:
    """On inputs that differ by a rounding error, which shows whether the model amplifies those."""
    rng = np.random.default_rng(0)

    def nudge(array: NDArray) -> NDArray:
        if array.dtype != np.float32:
            return array
        moved = array * (1 + rng.uniform(-_NUDGE, _NUDGE, array.shape))
        return np.where(array == np.trunc(array), array, moved).astype(np.float32)  # It may be an index.

    if any(array.dtype == np.float32 for array in steps[0]):
        nudged = [list(map(nudge, inputs)) for inputs in steps]
        with contextlib.suppress(InterpreterError):
            return [Reference(kernel_set, run_on_cpu(reference_variant(plan).content(), nudged, kernel_set))]
    return []
