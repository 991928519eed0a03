"""Rewrites a model and proves the result."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from tflgpu_core.conversion._remainders import remainder, remainders
from tflgpu_core.conversion._repair import Repairs
from tflgpu_core.conversion.proof.prover import CpuProof, Prover, Trial
from tflgpu_core.conversion.proof.setting import ProofSetting
from tflgpu_core.conversion.result import Conversion, Figures, Status
from tflgpu_core.conversion.rewriting.draft import Draft, Finished, Record
from tflgpu_core.conversion.rewriting.entries import Key
from tflgpu_core.conversion.rewriting.rescaling import overflowing, rescale
from tflgpu_core.conversion.rewriting.rounds import cure_all
from tflgpu_core.errors import StageError
from tflgpu_core.inputs.steps import make_inputs
from tflgpu_core.options import LITERT_PROFILE, ConvertOptions
from tflgpu_core.planning.placement import HALF_WEIGHTS
from tflgpu_core.targets.litert_cpu import file_of
from tflgpu_core.tflite.dataflow import with_callees
from tflgpu_core.tflite.detection import is_detector
from tflgpu_core.tflite.foreign import advice_on
from tflgpu_core.tflite.model import Model
from tflgpu_core.validation.case import Case
from tflgpu_core.workers.worker import Worker, preload

# If one kernel set crashes on the original, the others are tried alone.
_KERNEL_SETS = (("xnnpack", "builtin"), ("xnnpack",), ("builtin",), ("builtin_ref",))


def convert(model: Model, options: ConvertOptions, setting: ProofSetting) -> Conversion:
    """Native code runs in workers. Raises only for a model or an option that cannot be used."""
    original = Draft(model, options)
    plan = next(
        each.plan for each in original.entries if each.plan.subgraph is model.entry(options.signature)
    )
    Case(plan, [], [], setting.tolerances).tolerances(options.precision)
    if setting.inputs:
        make_inputs(plan, setting.seed, setting.inputs)
    preload(Prover.__module__)
    setting = setting if options.profile == LITERT_PROFILE else replace(setting, adapter=None)
    result = _attempt(original, setting)
    if result.content or not result.steps or not (detectors := _detectors(original)):
        return result
    # LiteRT takes boxes of equal score in an order of its own, which no other form of the op can follow.
    stays = dict.fromkeys(detectors, "a file with another form of it could not be proved")
    second = _attempt(Draft(model, options, Record(incurable=stays)), setting)
    return second if second.content else result


def _detectors(draft: Draft) -> list[Key]:
    """The ops that choose among boxes, or call one that does."""
    return [
        entry.key(operator)
        for entry in draft.entries
        for operator in entry.plan.subgraph.operators
        if any(is_detector(op) for _, op in with_callees(draft.model, entry.plan.subgraph, [operator]))
    ]


def _attempt(original: Draft, setting: ProofSetting) -> Conversion:
    with _Converter(original, setting) as converter:
        try:
            return converter.convert()
        except StageError as error:
            return replace(converter.result, message=f"no file could be proved equal: {error}")


class _Converter(ExitStack):
    def __init__(self, original: Draft, setting: ProofSetting) -> None:
        super().__init__()
        self._original, self._setting, self._options = original, setting, original.options
        self.result = Conversion("failed", "", _figures(original, len(original.model.content)))

    def convert(self) -> Conversion:
        self._run_original()
        draft = cure_all(self._original)
        if self._options.precision == "fp16":
            self._take_up(draft)
            if (rescaled := rescale(draft, self._worker.call(Prover.peaks))) is not draft:
                draft = cure_all(rescaled)
        overflow = self._overflow(draft)
        trials = self._try_original(is_final=draft.is_original)
        repairs, first = Repairs(self._setting.timeout_seconds), None
        while True:
            file = self._take_up(draft)
            proof = CpuProof("", 0.0) if draft.is_original else self._worker.call(Prover.prove_on_cpu)
            obstacle = _obstacle(draft) or overflow
            if not draft.is_original:
                is_worth_trying = self._setting.adapter and not proof.fault and not obstacle
                trials = self._worker.call(Prover.try_on_accelerator) if is_worth_trying else []
            result = self._conclude(draft, file, proof, trials, obstacle)
            # A form that only moves an op to the GPU must not cost a file that was right.
            first = result if not first or (result.content and not first.content) else first
            entry, index, why = self._blame(draft, trials)
            if result.content and index is None:
                return result
            if not (following := repairs.next_draft(draft, draft.entries[entry], index, why)):
                return first
            draft = following

    def _overflow(self, draft: Draft) -> str:
        """Where no accelerator can show whether it matters, a value that is too large rules a file out."""
        if self._options.precision != "fp16" or self._setting.adapter:
            return ""
        self._take_up(draft)
        for entry, peaks in zip(draft.entries, self._worker.call(Prover.peaks), strict=True):
            for op in overflowing(entry, peaks):
                return f"{op} reaches {peaks[op.index]:.3g}, which is infinite in fp16; convert it for fp32"
        return ""

    def _run_original(self) -> None:
        failures = []
        for kernel_sets in _KERNEL_SETS:
            self.close()
            prover = Prover(file_of(self._original.model), self._options, self._setting)
            self._worker = self.enter_context(Worker(prover, self._setting.timeout_seconds))
            try:
                self.result = replace(self.result, steps=self._worker.call(Prover.run_original, kernel_sets))
                return
            except StageError as error:
                if error.status not in ("crashed", "no_reference"):
                    raise
                failures.append(error.message)
        names = [
            op.name for graph in self._original.model.subgraphs for op in graph.operators if op.is_custom
        ]
        raise StageError(
            "no_reference", f"LiteRT's CPU does not run the original{advice_on(names)}: {failures[0]}"
        )

    def _try_original(self, is_final: bool) -> list[Trial]:
        if not self._setting.adapter:
            return []
        suspects = [] if is_final else [list(entry.faults) for entry in self._original.entries]
        self._worker.call(Prover.take_up, None)
        trials = self._worker.call(Prover.try_on_accelerator, suspects)
        before = _figures(self._original, len(self._original.model.content), trials)
        self.result = replace(self.result, before=before, adapter=str(self._setting.adapter))
        return trials

    def _take_up(self, draft: Draft) -> Finished:
        file = draft.finish(self._original)
        self._worker.call(Prover.take_up, None if draft.is_original else file)
        return file

    def _blame(self, draft: Draft, trials: Sequence[Trial]) -> tuple[int, int | None, str]:
        """The entry and the op that did what the profile did not foresee, and what that was."""
        for at, (entry, trial) in enumerate(zip(draft.entries, trials, strict=False)):
            if trial.outcome != "right":
                why = "got it wrong" if trial.outcome == "wrong" else "failed on it"
                return at, self._worker.call(Prover.culprit, at), f"the accelerator {why}"
            for op, foreseen in zip(trial.placements, entry.placements, strict=True):
                if (
                    foreseen.on_gpu
                    and not op.on_gpu
                    and "partition" not in op.reasons[0]
                    and op.reasons[0] != HALF_WEIGHTS
                ):
                    return at, op.index, "the accelerator refused it"
        return 0, None, ""

    def _conclude(
        self, draft: Draft, file: Finished, proof: CpuProof, trials: Sequence[Trial], obstacle: str
    ) -> Conversion:
        after = _figures(draft, len(file.content), trials)
        placements = [trial.placements for trial in trials] or [entry.placements for entry in draft.entries]
        left = [
            each for pair in zip(draft.entries, placements, strict=True) for each in remainders(draft, *pair)
        ]
        notes = list(draft.record.notes)
        if names := list(file.state):
            listed = names[0] + f" to {names[-1]}" * (len(names) > 1)
            notes.append(f"the app carries the state, from each output next_NAME to the input NAME: {listed}")
        if self._options.profile == LITERT_PROFILE and self._options.precision == "fp32":
            notes.append(
                "it is proved for fp32, so the app must set enforce_f32; for the default, convert for fp16"
            )
        result = replace(
            self.result,
            after=after,
            changes=draft.changes,
            remaining=tuple(left) if after.outcome != "will not load" else (),
            notes=tuple(notes),
            cpu_error=proof.error,
        )
        if proof.fault:
            return replace(
                result, message=f"the new file was not proved equal on LiteRT's CPU: {proof.fault}"
            )
        if obstacle:
            return replace(result, message=obstacle)
        if fault := next((trial.message for trial in trials if trial.outcome != "right"), None):
            return replace(result, message=f"no form was found that the accelerator runs correctly: {fault}")
        status: Status = "partial" if after.gpu_ops < after.total_ops else "converted"
        status = "unchanged" if draft.is_original and status == "converted" else status
        caveats = dict.fromkeys(trial.message for trial in trials if trial.message)
        message = "; ".join([self._proved(draft, after), *caveats])
        return replace(result, status=status, message=message, content=file.content, state=file.state)

    def _proved(self, draft: Draft, after: Figures) -> str:
        steps, on_cpu = self.result.steps, after.total_ops - after.gpu_ops
        where = f"{after.gpu_ops} of {after.total_ops} ops on the GPU" if on_cpu else "wholly on the GPU"
        equal = (
            "nothing was changed"
            if draft.is_original
            else f"equal to the original on LiteRT's CPU over {steps} steps"
        )
        if after.measured:
            return f"{equal}; right on the accelerator, {where}"
        if self._options.profile == LITERT_PROFILE:
            return (
                f"{equal}; with no adapter only the CPU proof was done, and the profile predicts it {where}"
            )
        return f"{equal}; the classic delegate did not run the result, and the profile predicts it {where}"


def _obstacle(draft: Draft) -> str:
    """A fault without a cure that rules a file out. Some hazards need inputs that no proof may draw."""
    for kind, harm in (
        ("failure", "would keep the file from loading"),
        ("hazard", "may be computed wrongly"),
    ):
        for entry in draft.entries:
            for index, faults in entry.faults.items():
                # An op that stays on the CPU anyway is never built, but every op is loaded.
                is_reached = entry.placements[index].on_gpu or (kind == "failure" and entry.fails_to_load)
                if is_reached and any(fault.kind == kind for fault in faults):
                    return f"an op without a cure {harm}: {remainder(draft, entry, index)}"
    return ""


def _figures(draft: Draft, size: int, trials: Sequence[Trial] = ()) -> Figures:
    total = sum(len(entry.plan.ops) for entry in draft.entries)
    if not trials:
        on_gpu = sum(op.on_gpu for entry in draft.entries for op in entry.placements)
        fails = any(entry.fails_to_load for entry in draft.entries)
        return Figures(size, total, 0 if fails else on_gpu, False, "will not load" if fails else "not run")
    outcome = min((trial.outcome for trial in trials), key=("will not load", "wrong", "right").index)
    error = max((trial.error for trial in trials if trial.error is not None), default=None)
    return Figures(
        size, total, sum(op.on_gpu for trial in trials for op in trial.placements), True, outcome, error
    )
