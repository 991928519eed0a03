"""Our own engine as a target."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tflgpu_core.options import BuildOptions
from tflgpu_core.planning.plan import Plan
from tflgpu_core.planning.transform import Transformed, transform
from tflgpu_core.targets.base import Compiler
from tflgpu_core.targets.opencl.runtime.devices import Device

if TYPE_CHECKING:
    from tflgpu_core.targets.opencl.executable import Executable, Generated


@dataclass(frozen=True)
class OpenCl(Compiler):
    device: Device
    options: BuildOptions = field(default_factory=BuildOptions)
    disabled_passes: Collection[str] = ()
    name = "opencl"

    @property
    def precision(self) -> str:
        return self.options.precision

    @property
    def schedule(self) -> str:
        return self.options.schedule or ("cpu" if self.device.kind == "cpu" else "gpu")

    def prepare(self, plan: Plan) -> Callable[[], Executable]:
        return partial(self.build, transform(plan, self.disabled_passes))

    def load(self, plan: Plan) -> Executable:
        return self.prepare(plan)()

    def load_together(self, plans: Sequence[Plan]) -> list[Executable]:
        first = self.load(plans[0])
        return [first, *(self.load_beside(first, plan) for plan in plans[1:])]

    def load_beside(self, sibling: Executable, plan: Plan) -> Executable:
        return self.build(transform(plan, self.disabled_passes), sibling)

    def build(self, transformed: Transformed, sibling: Executable | None = None) -> Executable:
        from tflgpu_core.targets.opencl.executable import build  # Planning alone needs no PyOpenCL.

        return build(transformed, self.device, self.options, sibling)

    def restore(self, generated: Generated) -> Executable | None:
        from tflgpu_core.targets.opencl.executable import restore

        return restore(generated, self.device, self.options)

    def without(self, passes: Collection[str]) -> OpenCl:
        return replace(self, disabled_passes=passes)

    def tuned(self, seconds: float | None, folder: Path | None = None) -> OpenCl:
        return replace(self, options=replace(self.options, tune_seconds=seconds, tuning_folder=folder))
