"""Finds which ops the accelerator refuses. Its log names only their kinds, so others of a kind are probed.

The result is checked against the counts in the log. If they differ, the log's are reported, and a hazard says
so.
"""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from tflgpu_core.errors import StageError
from tflgpu_core.planning.plan import Plan
from tflgpu_core.targets.litert_gpu._log import captured_log
from tflgpu_core.targets.litert_gpu._runner import TENSOR_NAME, compile_content, standalone, with_own_names
from tflgpu_core.targets.litert_gpu.adapter import Adapter
from tflgpu_core.tflite.dataflow import tensors_of, with_callees
from tflgpu_core.tflite.model import ABSENT, Operator
from tflgpu_core.workers.worker import Worker

_PROBE_SECONDS = 60
_SMALL_BYTES = 64  # A constant as small may be an axis or a shape, which a rule may look at.
_REASON = re.compile(r"(?:CUSTOM )?(.+?): (.*)")
_OF_ANY_FORM = re.compile("Not supported op|Operation is not supported")


class Attribution(contextlib.ExitStack):
    """Starts a worker at the first probe, since an op that the model left to the CPU may crash alone."""

    def __init__(self, plan: Plan, adapter: Adapter, refusals: Sequence[str]) -> None:
        super().__init__()
        self._plan, self._adapter, self._said = plan, adapter, _by_kind(refusals)
        self._graph = plan.edit()
        self._worker: Worker[Adapter] | None = None

    def refusals(self) -> list[list[str]]:
        """For each op, the accelerator's own words."""
        plan, kinds = self._plan, defaultdict[str, list[Operator]](list)
        found: list[list[str]] = [[] for _ in plan.ops]
        for op in plan.subgraph.operators:
            kinds[op.name].append(op)
        for name, ops in kinds.items():
            if not (said := self._said.get(name, [])):
                continue
            for op in ops:
                own = {*op.inputs, *op.outputs}
                found[op.index] = [
                    why for why in said if own.intersection(map(int, TENSOR_NAME.findall(why)))
                ][:1]
            if general := [why for why in said if not TENSOR_NAME.search(why)]:
                forms = defaultdict[Hashable, list[Operator]](list)
                for op in ops:
                    if not found[op.index]:
                        forms[self._form(op)].append(op)
                is_plain = len(forms) == 1 or any(map(_OF_ANY_FORM.match, general))
                probed = [[] if is_plain else self._probe(alike[0], general) for alike in forms.values()]
                for alike, reasons in zip(forms.values(), probed, strict=True):
                    for op in alike:
                        found[op.index] = reasons if any(probed) else general
        for op in plan.subgraph.operators:  # LiteRT puts a composite's ops in its place.
            if op.name == "STABLEHLO_COMPOSITE" and not found[op.index]:
                inner = dict.fromkeys(each.name for _, each in with_callees(plan.model, plan.subgraph, [op]))
                found[op.index] = [f"its {name}: {why}" for name in inner for why in self._said.get(name, ())]
        return [[with_own_names(why, plan.subgraph) for why in reasons] for reasons in found]

    def _form(self, op: Operator) -> Hashable:
        """All that a rule of the accelerator can see of an op."""
        scope = self._plan.scope
        operands = tuple(
            (
                tensor.type,
                scope.shape(tensor.index),
                tensor.quantization
                and (tensor.quantization.scale.size, tensor.quantization.zero_point.any()),
                tensor.raw is not None and (tensor.raw.size > _SMALL_BYTES or tensor.raw.tobytes()),
                tuple(each.name for each in self._weights_of([tensor.index])),
            )
            for tensor in tensors_of(self._plan.subgraph, op)
        )
        return op.version, repr(op.options and vars(op.options)), bytes(op.custom_options), operands

    def _weights_of(self, indices: Sequence[int]) -> list[Operator]:
        """The ops that decode constants, which the accelerator looks through."""
        scope, found = self._plan.scope, []
        for writer in filter(None, map(scope.writers.get, dict.fromkeys(indices))):
            if writer.name in ("DEQUANTIZE", "DENSIFY") and all(map(scope.is_static, writer.outputs)):
                found += [*self._weights_of(writer.inputs), writer]
        return found

    def _probe(self, op: Operator, said: list[str]) -> list[str]:
        """Which of these reasons it gives for the op alone."""
        plan, ops = self._plan, [*self._weights_of(op.inputs), op]
        written = {index for each in ops for index in each.outputs}
        read = dict.fromkeys(
            index for each in ops for index in each.inputs if index not in (ABSENT, *written)
        )
        inputs = [index for index in read if plan.subgraph.tensors[index].raw is None]
        part = self._graph.cut([each.index for each in ops], inputs, op.outputs)
        for index, new in zip(inputs, part.table.inputs, strict=True):
            part.table.tensors[new].shape = list(plan.scope.shape(index))
        self._worker = self._worker or self.enter_context(Worker(self._adapter, _PROBE_SECONDS))
        try:
            alone = _by_kind(self._worker.call(_refusals_of, standalone(part))).get(op.name, [])
        except StageError:  # It was accepted, and failed as it was built.
            self._worker = None
            self.close()
            return []
        return [why for why in alone if why in said] or (said if alone else [])


def _refusals_of(adapter: Adapter, content: bytes) -> list[str]:
    adapter.activate()
    with captured_log() as read_log:
        with contextlib.suppress(RuntimeError, ValueError):
            compile_content(content, "fp32", gpu_only=True)
        return [reason for refusal in read_log().refusals for reason in refusal.reasons]


def _by_kind(refusals: Sequence[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for match in filter(None, map(_REASON.fullmatch, refusals)):
        found[match[1]].append(match[2] or "it gave no reason")
    return found
