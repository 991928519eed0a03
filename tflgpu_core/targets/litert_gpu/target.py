"""The accelerator as a target, and the search for an adapter that it runs on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata

import numpy as np

from tflgpu_core.errors import DeviceError, InterpreterError, StageError
from tflgpu_core.options import LITERT_GPU
from tflgpu_core.planning.delegation import delegate
from tflgpu_core.planning.plan import OpPlacement, Plan, bound_together, make_plan
from tflgpu_core.targets.base import Delegation, Target
from tflgpu_core.targets.litert_gpu._coverage import Attribution
from tflgpu_core.targets.litert_gpu._runner import Runner, standalone
from tflgpu_core.targets.litert_gpu.adapter import INSTALL_COMMAND, Adapter, installed_software_adapter
from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.workers.worker import Worker

_PROBE_SECONDS = 60


@dataclass(frozen=True)
class LiteRtGpu(Target):
    """Ops that the accelerator refuses run on LiteRT's CPU. It can crash, so load models in a worker."""

    precision: str = "fp32"
    device: Adapter = field(default_factory=Adapter)
    # Whether to load the very bytes of a file whose shapes are fixed, with all its signatures. The
    # accelerator's messages then no longer say which op they mean.
    as_saved: bool = False
    name = LITERT_GPU

    def prepare(self, plan: Plan) -> Callable[[], Runner]:
        self.device.activate()
        if self.as_saved and plan.subgraph.index in (entries := _entries(plan)):
            return partial(
                Runner, bytes(plan.model.content), plan, self.precision, entries.index(plan.subgraph.index)
            )
        # The accelerator compiles as it loads, before an input can be resized, so the file gets the shapes.
        return partial(Runner, standalone(plan.edit()), plan, self.precision)

    def load_together(self, plans: Sequence[Plan]) -> list[Runner]:
        self.device.activate()
        entries = _entries(plans[0])
        if any(plan.subgraph.index not in entries for plan in plans):
            raise InterpreterError("LiteRT's GPU accelerator runs only the subgraphs that a signature names")
        numbers = [entries.index(plan.subgraph.index) for plan in plans]
        first = Runner(bound_together(plans).save(), plans[0], self.precision, numbers[0])
        return [first, *map(first.sibling, plans[1:], numbers[1:])]

    def placements(self, plan: Plan, delegation: Delegation) -> list[OpPlacement]:
        if delegation.whole:
            return delegate(plan, [()] * len(plan.ops))
        with Attribution(plan, self.device, delegation.refusals) as attribution:
            refusals = attribution.refusals()
        if not any(refusals) or (delegation.counts and not delegation.counts[0]):
            refusals = [own or ["the accelerator does not say that it runs this op"] for own in refusals]
        return delegate(plan, refusals)


def _entries(plan: Plan) -> list[int]:
    """The subgraphs, in the order in which the accelerator numbers signatures."""
    return [each.subgraph for each in plan.model.signatures.values()] or [0]


def find_adapter() -> Adapter:
    """The machine's own or else the installed one, once it has computed a sum. Raises `DeviceError`."""
    faults = []
    for candidate in filter(None, (Adapter(), installed_software_adapter())):
        try:
            return try_adapter(candidate)
        except DeviceError as error:
            faults.append(f"the software adapter: {error}" if candidate.folder else str(error))
    advice = f"install your GPU's Vulkan driver, or get a software adapter with `{INSTALL_COMMAND}`"
    raise DeviceError(f"LiteRT's GPU accelerator has no working adapter ({'; '.join(faults)}); {advice}")


def try_adapter(candidate: Adapter) -> Adapter:
    """Gives it with its name."""
    try:
        with Worker(LiteRtGpu(device=candidate), _PROBE_SECONDS) as worker:
            return worker.call(_try_a_sum)
    except StageError as error:
        raise DeviceError(error.message) from error


def _try_a_sum(target: LiteRtGpu) -> Adapter:
    graph, values = GraphEditor(), np.arange(16, dtype=np.float32).reshape(1, 2, 2, 4)
    x = graph.input(values.shape)
    try:
        runner = target.prepare(make_plan(read_model(graph.build(graph.op("ADD", x, x, shape=x.shape)))))()
        (doubled,) = runner.run([values])
    except InterpreterError as error:
        raise DeviceError("; ".join(str(error).partition(": ")[2].split("; ")[:2])) from error
    if not runner.delegation.whole:
        raise DeviceError("it left a test model to the CPU")
    if not np.array_equal(doubled, 2 * values):
        raise DeviceError("it computed a test model wrongly")
    driver = f"LiteRT {metadata.version('ai-edge-litert')} on {runner.adapter.driver}"
    return replace(runner.adapter, driver=driver, folder=target.device.folder)
