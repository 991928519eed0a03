"""Judges a model's detections by the candidates that the CPU's runs have ahead of the op that chooses."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.dataflow import after_decisions, is_quantized
from tflgpu_core.validation._candidates import Reader, exact_reader
from tflgpu_core.validation._detections import PEAK, compare_as_sets
from tflgpu_core.validation._detectors import Detector
from tflgpu_core.validation._replay import Rough
from tflgpu_core.validation.compare import Comparison, Subject, failed
from tflgpu_core.validation.tolerances import Tolerance
from tflgpu_kernels.primitives.formula import NDArray

Values = Mapping[int, NDArray]  # By tensor.


@dataclass(frozen=True)
class SetJudge:
    plan: Plan
    detector: Detector
    tolerances: Sequence[Tolerance]  # Of the model's outputs.
    runs: Sequence[Sequence[Values]]  # For each step, the computed sources in each of the CPU's runs.
    noise: Mapping[int, float]  # For each of those, the error that the runs' spread and its grid explain.

    def compare(
        self, step: int, inputs: Sequence[NDArray], subjects: Mapping[int, Subject], expected: Values
    ) -> dict[int, Comparison] | None:
        """A list that no correct run gives has no finite error, so no near tie excuses it."""
        plan, detector = self.plan, self.detector
        given = dict(zip(plan.subgraph.inputs, inputs, strict=True))
        peers = [exact_reader(plan, plan.subgraph, {**given, **values}) for values in self.runs[step]]
        binding = {at: self.tolerances[at] for at in detector.fields if self.tolerances[at].binding}
        rows = compare_as_sets(detector, subjects, expected, self._roughly(peers[0]), peers, binding)
        if rows is None or not failed(rows.values()):
            return rows
        if not after_decisions(plan.model, plan.subgraph).isdisjoint(detector.operator.inputs):
            return None  # An earlier near tie may have changed the candidates.
        return {
            at: row if row.passed or at in binding else replace(row, error_l2=math.inf, relative_l2=math.inf)
            for at, row in rows.items()
        }

    def _roughly(self, read: Reader) -> Reader:
        own = [self.tolerances[at] for at in self.detector.fields]
        relative, absolute = max(each.relative for each in own), max(each.absolute for each in own)

        def read_roughly(index: int) -> Rough:
            value = read(index).value
            if value.dtype.kind != "f" or not value.size:
                is_on_grid = is_quantized(self.plan.subgraph.tensors[index])
                return Rough(value, np.full(value.shape, self.noise.get(index, 0.0) * is_on_grid))
            sizes = np.where(np.isfinite(value), np.abs(value), 0).astype(np.float64)
            if index not in self.noise:  # An input or a constant is rounded once.
                return Rough(value, own[0].rounding * sizes + absolute)
            typical = relative * np.maximum(sizes, np.median(sizes)) + absolute
            return Rough(value, PEAK * typical + self.noise[index])

        return read_roughly


def largest_gap(runs: Sequence[Sequence[Values]], index: int) -> float:
    """Between two runs' values for one element of a tensor, at any of these steps."""
    gaps = [0.0]
    for first, *others in runs:
        alike = [each[index] for each in (first, *others) if each[index].shape == first[index].shape]
        with np.errstate(invalid="ignore"):
            ranges = np.ptp(np.array(alike, np.float64), axis=0)
        gaps.append(float(np.max(ranges, where=np.isfinite(ranges), initial=0)))
    return max(gaps)
