"""The proofs of a conversion, as they run in a worker: interpreters and drivers crash on real models."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tflgpu_core.conversion.proof._accelerator import AcceleratorProof
from tflgpu_core.conversion.proof._accelerator import Trial as Trial
from tflgpu_core.conversion.proof._comparing import compare_in_turns, compare_inner, compare_outputs, peaks_of
from tflgpu_core.conversion.proof._judging import references_of
from tflgpu_core.conversion.proof.setting import ProofSetting
from tflgpu_core.conversion.rewriting.draft import Finished
from tflgpu_core.conversion.rewriting.entries import entries_of
from tflgpu_core.errors import InterpreterError, StageError, one_line
from tflgpu_core.inputs.steps import ordinary, validation_steps
from tflgpu_core.limits import NO_LIMITS
from tflgpu_core.options import ConvertOptions
from tflgpu_core.planning.plan import Plan
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.targets.litert_gpu.target import LiteRtGpu
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.case import Case
from tflgpu_kernels.primitives.formula import NDArray

STATEFUL_STEPS = 100  # An integer cell may drift for dozens of steps before an output shows it.
_STATELESS_STEPS = 3


@dataclass(frozen=True)
class CpuProof:
    fault: str  # Empty if the files are equal.
    error: float | None = None


class Prover:
    """Holds the original's results, and the file that was last taken up."""

    def __init__(self, original: bytes | Path, options: ConvertOptions, setting: ProofSetting) -> None:
        self._original, self._options, self._setting = original, options, setting

    def run_original(self, kernel_sets: Sequence[str]) -> int:
        """Gives the most steps that an entry is run for."""
        model, setting = read_model(self._original, NO_LIMITS), self._setting
        self._cases: list[Case] = []
        for plan in (entry.plan for entry in entries_of(model, self._options, bind=True)):
            is_chosen = plan.subgraph is model.entry(self._options.signature)
            count = STATEFUL_STEPS if plan.is_stateful else _STATELESS_STEPS
            steps = validation_steps(plan, setting.seed, setting.inputs if is_chosen else (), count)
            try:
                references = references_of(plan, steps, kernel_sets)
            except InterpreterError as error:
                raise StageError("no_reference", one_line(error)) from error
            self._cases.append(
                Case(plan, steps, references, setting.tolerances if is_chosen else ()).usable()
            )
        return max(len(ordinary(case.steps)) for case in self._cases)

    def take_up(self, file: Finished | None) -> None:
        """Makes it the one that is judged. None is the original."""
        self._file, self._plans = file or Finished(b"", {}, []), [case.plan for case in self._cases]
        if file:
            self._plans = [
                entry.plan for entry in entries_of(read_model(file.content, NO_LIMITS), self._options)
            ]

    def peaks(self) -> list[dict[int, float]]:
        return [peaks_of(case, plan, self._state) for case, plan in self._pairs]

    def prove_on_cpu(self) -> CpuProof:
        errors, adapted = [], self._options.adapt_io
        try:
            for (case, plan), witnesses in zip(self._pairs, self._file.witnesses, strict=True):
                outputs = inner = compare_outputs(case, plan, self._state, adapted)
                errors.append(outputs.error or 0.0)
                if not outputs.fault and not outputs.is_convincing:
                    inner = compare_inner(
                        case, plan, self._state, witnesses, LiteRtCpu(case.plainest.kernel_set)
                    )
                if fault := inner.fault:
                    return CpuProof(_in_signature(plan) + fault, outputs.error)
                is_known = all(map(case.plan.scope.is_static, case.plan.subgraph.outputs))
                if not (outputs.is_telling or inner.is_telling or is_known):
                    doubt = (
                        "its outputs and inner tensors are nearly constant, so a fault would not have shown"
                    )
                    return CpuProof(f"{_in_signature(plan)}{doubt}; give it inputs that it responds to")
            stateful = [pair for pair in self._pairs if pair[0].plan.is_stateful]
            if len(stateful) > 1:
                cases, plans = zip(*stateful, strict=True)
                return CpuProof(compare_in_turns(cases, plans, self._state, adapted), max(errors))
        except InterpreterError as error:
            return CpuProof(one_line(error))
        return CpuProof("", max(errors))

    def try_on_accelerator(self, suspects: Sequence[Collection[int]] = ()) -> list[Trial]:
        """With `suspects` for each entry, no other op is judged by itself."""
        entries = range(len(self._cases))
        return [self._on_accelerator(at).run(suspects[at] if suspects else None) for at in entries]

    def culprit(self, entry: int) -> int | None:
        return self._on_accelerator(entry).culprit()

    def _on_accelerator(self, entry: int) -> AcceleratorProof:
        assert self._setting.adapter
        target, seconds = (
            LiteRtGpu(self._options.precision, self._setting.adapter),
            self._setting.timeout_seconds / 2,
        )
        witnesses = self._file.witnesses[entry] if self._file.witnesses else {}
        return AcceleratorProof(
            *self._pairs[entry], self._state, witnesses, self._options.adapt_io, target, seconds
        )

    @property
    def _pairs(self) -> list[tuple[Case, Plan]]:
        return list(zip(self._cases, self._plans, strict=True))

    @property
    def _state(self) -> list[NDArray]:
        return list(self._file.state.values())


def _in_signature(plan: Plan) -> str:
    return f"in signature {plan.options.signature!r}, " if len(plan.model.signatures) > 1 else ""
