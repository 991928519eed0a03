"""What the ways of validating share: the program on trial, and the verdict on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tflgpu_core.planning._plan import Plan
from tflgpu_core.runtime._compiled import CompiledModel
from tflgpu_core.validation._compare import Comparison, Subject, Tolerance
from tflgpu_core.validation._dataflow import after_rounding
from tflgpu_core.validation._reference import Reference
from tflgpu_kernels._formula import NDArray

Status = Literal["passed", "mismatch", "inconclusive"]


@dataclass(frozen=True)
class Verdict:
    status: Status
    message: str
    reference: str  # A kernel set, then `+dequantized_weights` or `+op_by_op` where that applies.
    comparisons: list[Comparison]


@dataclass(frozen=True)
class Trial:
    plan: Plan
    inputs: Sequence[NDArray]
    outputs: Sequence[NDArray]  # From the program that is benchmarked.
    references: Sequence[Reference]
    tolerance: Tolerance
    recompile: Callable[[Plan], CompiledModel]

    def name(self, index: int) -> str:
        return self.plan.subgraph.tensors[index].name or f"tensor {index}"

    def output_subjects(self) -> list[Subject]:
        pairs = enumerate(zip(self.plan.subgraph.outputs, self.outputs, strict=True))
        return [Subject(position, self.name(index), "output", array) for position, (index, array) in pairs]

    def compare(
        self, subject: Subject, index: int, expected: NDArray, peers: Sequence[NDArray]
    ) -> Comparison:
        """Judges a tensor that is not quantised. Rounding may flip a few near ties, but no integer sum."""
        if expected.dtype.kind in "fc":
            return subject.against_floats(expected, peers, self.tolerance)
        return subject.against_integers(expected, peers, self.tolerance.relative * (index in self._inexact))

    def describe(self, failed: Sequence[Comparison]) -> str:
        first = failed[0]
        if first.role in ("op", "op_in_float"):
            subject = f"the result of {self.plan.subgraph.operators[first.output]}"
        elif first.role == "pre_activation":
            subject = f"{first.tensor!r}, before the final activation of output {first.output},"
        else:
            subject = f"output {first.output} ({first.tensor!r})"
        others = f" ({len(failed)} tensors disagree in all)" if len(failed) > 1 else ""
        return f"{subject} disagrees with the CPU: {first.fault}{others}"

    @cached_property
    def _inexact(self) -> set[int]:
        return after_rounding(self.plan.subgraph)
