"""Judges a model's outputs: strictly or, where rounding errors grow, by how far the CPU's own runs part.

The coarse bound is ‖error‖ ≤ 3·disagreement + relative·‖reference‖ + step·√n. There `disagreement` has no
cap. It spans the kernel sets, the float form and a run on nudged inputs, and is the largest over the steps.
Behind a decision such as ARG_MAX no bound holds. If all ops and kernels agree, a larger error there passes in
fp32, with an infinite `allowed_l2`, and is inconclusive in fp16.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tflgpu_core.inputs.steps import Steps, ordinary
from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.dataflow import (
    after_decisions,
    after_rounding,
    downstream,
    is_quantized,
    name_of,
)
from tflgpu_core.tflite.model import Operator
from tflgpu_core.validation._detected_outputs import SetJudge, largest_gap
from tflgpu_core.validation._detections import compare_in_order
from tflgpu_core.validation._detectors import (
    Detector,
    Field,
    after_unwritten_rows,
    detectors_of,
    without_unwritten,
)
from tflgpu_core.validation._other_runs import at_step, detector_inputs, run_in_float, run_nudged
from tflgpu_core.validation.compare import (
    Comparison,
    Place,
    Subject,
    disagreement_of,
    failed,
    is_mostly_flat,
    norm,
)
from tflgpu_core.validation.parts import small_parts
from tflgpu_core.validation.reference import Reference, Run
from tflgpu_core.validation.tolerances import Tolerance
from tflgpu_kernels.primitives.formula import NDArray

# A few runs show only roughly how far apart correct runs can end.
CHAOS_MARGIN = 3.0
# An error is suspect only if it is this far above the CPU's own.
_SUSPECT_FACTOR = 10.0


@dataclass(frozen=True)
class OutputJudge:
    plan: Plan
    runs: Sequence[Run]
    tolerances: Sequence[Tolerance]

    def strictly(self, references: Sequence[Reference]) -> tuple[Reference, list[Comparison]]:
        """The kernel sets are equally right, so the one that fits best decides, for all outputs at once."""
        references = list(map(self._written, references))
        return self._best(references, lambda step: [at_step(references, step)], coarse=False)

    def coarsely(self, references: Sequence[Reference], steps: Steps, kernel_set: str) -> list[Comparison]:
        others = [*run_in_float(self.plan, steps, kernel_set), *run_nudged(self.plan, steps, kernel_set)]
        best, rows = self.within_spread(references, others, steps)
        kernel_sets = list(dict.fromkeys([kernel_set, *(each.kernel_set for each in references)]))
        for detector in self._detectors:
            rows = self._as_sets(detector, rows, best, steps, kernel_sets)
        return rows

    def exactly(self, reference: Reference) -> list[Comparison]:
        expected = self._written(reference).outputs
        return [
            self._subject(run, position).against_bits(values)
            for run in self._written_runs
            for position, values in enumerate(expected[run.step])
        ]

    def closely(self, reference: Reference, steps: Steps) -> list[Comparison]:
        """For floats that follow from the reference's own integers, so that no spread excuses anything."""
        best, rows = self.strictly([reference])
        rows = [row for row in rows if row.passed or row.place.part is None]  # It may be small by chance.
        for detector in self._detectors:
            rows = self._as_sets(detector, rows, best, steps, [reference.kernel_set], is_exact=True)
        return rows

    def within_spread(
        self, references: Sequence[Reference], others: Sequence[Reference], steps: Steps
    ) -> tuple[Reference, list[Comparison]]:
        """The other runs only show how far apart correct ones end. Errors are always those from LiteRT."""
        references, others = (list(map(self._written, each)) for each in (references, others))
        runs, count = (
            [at_step([*references, *others], step) for step in range(len(steps))],
            len(ordinary(steps)),
        )
        return self._best(references, lambda step: runs[: max(count, step + 1)], coarse=True)

    def is_convincing(
        self, reference: Reference, rows: Sequence[Comparison], steps: Steps, on_gpu: Sequence[Operator]
    ) -> bool:
        """Whether all outputs agree well, and each that these ops bear on would have shown a fault."""
        subgraph, telling, count = self.plan.subgraph, [], len(ordinary(steps))
        affected = downstream(subgraph, on_gpu)
        for position, row in self._by_position(rows):
            index, expected = subgraph.outputs[position], reference.outputs[row.place.step][position]
            usual = max(
                self.tolerances[position].suspect * row.reference_l2,
                _SUSPECT_FACTOR * row.cpu_disagreement_l2,
            )
            if not row.passed or row.error_l2 > usual:
                return False
            # A larger draw is meant to saturate.
            if index in affected and not self.plan.scope.is_static(index) and row.place.step < count:
                telling.append(
                    not (self._is_label(position) or row.nearly_constant or is_mostly_flat(expected))
                )
        return bool(telling) and all(telling)

    def allowing_near_ties(self, rows: Sequence[Comparison]) -> list[Comparison]:
        """Behind a decision no bound holds, but shapes, NaNs and sets of detections must still agree."""
        subgraph = self.plan.subgraph
        jumpy, unwritten = after_decisions(self.plan.model, subgraph), after_unwritten_rows(subgraph)
        unwritten -= {subgraph.outputs[position] for position in self._fields}

        def is_comparable(position: int, row: Comparison) -> bool:
            is_litter = (
                subgraph.outputs[position] in unwritten and row.reference_nan_count + row.reference_inf_count
            )
            return bool(is_litter) or math.isfinite(row.error_l2)

        return [
            replace(row, allowed_l2=math.inf, passed=True, fault="")
            if not row.passed
            and is_comparable(position, row)
            and subgraph.outputs[position] in jumpy
            and not (self.tolerances[position].binding and row.place.part is None)
            else row
            for position, row in self._by_position(rows)
        ]

    def _by_position(self, rows: Sequence[Comparison]) -> Iterator[tuple[int, Comparison]]:
        return ((row.place.output_index or 0, row) for row in rows)

    def _best(
        self, candidates: Sequence[Reference], peers: Callable[[int], Sequence[Steps]], coarse: bool
    ) -> tuple[Reference, list[Comparison]]:
        """`peers` gives, for a step, the groups of the CPU's runs whose spread counts there."""
        tried = []
        for reference in candidates:
            rows = [
                row
                for run in self._written_runs
                for position, expected in enumerate(reference.outputs[run.step])
                for row in self._compare(
                    run,
                    position,
                    expected,
                    [[each[position] for each in group] for group in peers(run.step)],
                    coarse,
                )
            ]
            tried.append((reference, rows))
            if all(row.passed for row in rows):
                break
        return min(tried, key=lambda pair: sum(not row.passed for row in pair[1]))

    def _as_sets(
        self,
        detector: Detector,
        rows: list[Comparison],
        reference: Reference,
        steps: Steps,
        kernel_sets: Sequence[str],
        is_exact: bool = False,
    ) -> list[Comparison]:
        """Judges anew the runs in which the detections are not the CPU's, in the CPU's order."""
        places = [row.place for row in failed(rows) if row.place.output_index in detector.fields]
        doubted = {(place.step, place.after_reset) for place in places}
        if not (
            doubted
            and detector.tells_boxes
            and (runs := detector_inputs(self.plan, detector, steps, kernel_sets))
        ):
            return rows
        runs = [each[:1] for each in runs] if is_exact else runs
        revised: dict[Place, Comparison] = {}
        for run in (run for run in self._written_runs if (run.step, run.after_reset) in doubted):
            alike = runs[: max(len(ordinary(steps)), run.step + 1)]
            noise = {i: CHAOS_MARGIN * largest_gap(alike, i) + _quantum(self.plan, i) for i in runs[0][0]}
            noise = dict.fromkeys(noise, 0.0) if is_exact else noise
            found = SetJudge(self.plan, detector, self.tolerances, runs, noise).compare(
                run.step,
                steps[run.step],
                {position: self._subject(run, position) for position in detector.fields},
                dict(enumerate(reference.outputs[run.step])),
            )
            revised |= {row.place: row for row in (found or {}).values()}
        return [revised.get(row.place, row) for row in rows]

    @cached_property
    def _detectors(self) -> list[Detector]:
        return detectors_of(self.plan.model, self.plan.subgraph)

    @cached_property
    def _fields(self) -> dict[int, Field]:
        """The outputs that can be judged as sets, by position."""
        return {
            at: field for each in self._detectors if each.tells_boxes for at, field in each.fields.items()
        }

    @cached_property
    def _written_runs(self) -> list[Run]:
        return [replace(run, outputs=without_unwritten(self._detectors, run.outputs)) for run in self.runs]

    def _written(self, reference: Reference) -> Reference:
        return replace(
            reference, outputs=[without_unwritten(self._detectors, each) for each in reference.outputs]
        )

    def _is_label(self, position: int) -> bool:
        if position in self._fields and self._fields[position].is_label:
            return True
        tensor = self.plan.subgraph.tensors[self.plan.subgraph.outputs[position]]
        return not (is_quantized(tensor) or "FLOAT" in tensor.type or "COMPLEX" in tensor.type)

    def _subject(self, run: Run, position: int) -> Subject:
        subgraph = self.plan.subgraph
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
        return Subject(place, run.outputs[position], _quantum(self.plan, index))

    def _compare(
        self, run: Run, position: int, expected: NDArray, peers: Sequence[Sequence[NDArray]], coarse: bool
    ) -> list[Comparison]:
        """The whole output and, if that agrees, its small parts."""
        index, tolerance = self.plan.subgraph.outputs[position], self.tolerances[position]
        subject = self._subject(run, position)
        spread = max(self._disagreement(group, position) for group in peers)
        if position in self._fields:
            if any(position in each.fields and each.may_hold_litter for each in self._detectors):
                spread = 0.0
            return [compare_in_order(self._fields[position], subject, expected, tolerance, spread)]
        if self._is_label(position):
            # Rounding may flip a few near ties, but no integer sum.
            return [subject.against_labels(expected, tolerance.relative * (index in self._inexact), spread)]
        if coarse and not tolerance.binding:
            whole = subject.against_spread(expected, tolerance, spread, CHAOS_MARGIN)
        else:
            whole = subject.against_floats(expected, tolerance, spread)
        return [whole, *(_compare_parts(subject, expected, tolerance, peers, coarse) if whole.passed else ())]

    def _disagreement(self, group: Sequence[NDArray], position: int) -> float:
        """Each step of a long run asks for that of every step."""
        key = position, *map(id, group)
        if key not in self._disagreements:
            self._disagreements[key] = disagreement_of(group, self._is_label(position)), group
        return self._disagreements[key][0]

    @cached_property
    def _disagreements(self) -> dict[tuple[int, ...], tuple[float, Sequence[NDArray]]]:
        return {}

    @cached_property
    def _inexact(self) -> set[int]:
        return after_rounding(self.plan.subgraph)


def _compare_parts(
    whole: Subject, expected: NDArray, tolerance: Tolerance, peers: Sequence[Sequence[NDArray]], coarse: bool
) -> Iterator[Comparison]:
    """What may be small by chance is reason to judge the ops, but no more."""
    for part in small_parts(expected):
        subject, values = part.subject(whole), part.of(expected)
        spread = max(
            disagreement_of([part.of(each) for each in group if each.shape == expected.shape])
            for group in peers
        )
        if not coarse:
            yield subject.against_floats(values, tolerance, spread)
        elif part.is_field:
            spill = min(
                tolerance.rounding * part.share_of_norm(expected), tolerance.most_spill * norm(values)
            )
            yield subject.against_spread(values, tolerance, spread, CHAOS_MARGIN, spill)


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
