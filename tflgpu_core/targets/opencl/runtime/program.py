"""Builds one OpenCL program for all of a model's partitions."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import pyopencl as cl

from tflgpu_core.errors import DeviceError
from tflgpu_core.graph.ir import Graph, Value
from tflgpu_core.targets.opencl.codegen.calls import Chooser
from tflgpu_core.targets.opencl.codegen.code import Call, Code, Instruction, Repeat
from tflgpu_core.targets.opencl.codegen.generate import generate
from tflgpu_core.targets.opencl.runtime.binaries import TemplateCache, built
from tflgpu_core.targets.opencl.runtime.byte_dots import byte_dot_of
from tflgpu_core.targets.opencl.runtime.direct import DirectLauncher, WorkGroupError, check_work_groups
from tflgpu_core.targets.opencl.runtime.dispatcher import Dispatcher
from tflgpu_core.targets.opencl.runtime.executor import Activations, Executor
from tflgpu_core.targets.opencl.runtime.launcher import Launcher
from tflgpu_core.targets.opencl.runtime.processor import has_avx512, vnni_form
from tflgpu_core.targets.opencl.runtime.residents import Residents
from tflgpu_core.targets.opencl.runtime.storage import Place, Storage
from tflgpu_kernels.schedules.dispatch import link_dispatched
from tflgpu_kernels.schedules.families import GENERIC, family_of
from tflgpu_kernels.schedules.kernel import DeviceTraits, Schedule
from tflgpu_kernels.schedules.limits import WorkGroupLimits
from tflgpu_kernels.schedules.problem import Problem
from tflgpu_kernels.schedules.render import TEMPLATES, link

TEMPLATES.bytecode_cache = TemplateCache()
_SAFE_WORK_GROUP = 64


@contextlib.contextmanager
def device_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise driver_failure(doing, error) from error


def driver_failure(doing: str, error: cl.Error) -> DeviceError:
    return DeviceError(f"the OpenCL driver failed while {doing}: {error}")


def traits_of(device: cl.Device, schedule: str | None) -> DeviceTraits:
    kind = int(device.type)
    is_cpu = bool(kind & cl.device_type.CPU) and not kind & cl.device_type.GPU
    chosen = cast(Schedule, schedule or ("cpu" if is_cpu else "gpu"))
    on_x86 = (
        is_cpu and device.platform.name == "Portable Computing Language" and platform.machine() == "x86_64"
    )
    return DeviceTraits(
        chosen,
        is_cpu,
        device.max_compute_units,
        device.native_vector_width_float,
        min(device.max_work_group_size, device.max_work_item_sizes[0]),
        device.local_mem_size,
        "cl_khr_fp16" in device.extensions.split(),
        dispatched=chosen == "cpu" and on_x86,
        has_pair_dot=on_x86 and device.native_vector_width_float >= 8,
        byte_dot=vnni_form() if on_x86 else byte_dot_of(device),
        has_avx512=on_x86 and has_avx512(),
        family=GENERIC if is_cpu else family_of(device.vendor, device.name),
        has_own_memory=not is_cpu and not device.host_unified_memory,
    )


@dataclass(frozen=True)
class Assembly:
    """A program as plain data: all that can be worked out before the driver sees it."""

    codes: Sequence[Code]
    traits: DeviceTraits
    source: str
    names: Sequence[str]  # Of each call's kernel in the source.
    activations: Sequence[Activations]

    @classmethod
    def of(cls, codes: Sequence[Code], traits: DeviceTraits, storage: Storage) -> Assembly:
        kernels = [call.kernel for code in codes for call in code.calls]
        source, names = (link_dispatched if traits.dispatched else link)(kernels, traits)
        return cls(codes, traits, source, names, [Activations.of(code, storage) for code in codes])


class Linked:
    """One OpenCL program for all the codes of an assembly, and an executor for each."""

    def __init__(self, assembly: Assembly, residents: Residents, *, cached: bool = True) -> None:
        self.assembly, self.source, self._residents = assembly, assembly.source, residents
        codes, traits, linked = assembly.codes, assembly.traits, assembly.names
        calls, storage = [call for code in codes for call in code.calls], residents.storage
        self.arithmetic = "fp16" if any(call.kernel.computes_in_half for call in calls) else "fp32"
        self._initial = {each.name: each.initial for code in codes for each in code.variables.values()}
        names = dict(zip(calls, linked, strict=True))
        numbers = {name: number for number, name in enumerate(dict.fromkeys(linked))}

        def launcher(own: Mapping[Call, str], buffers: Iterable[cl.Buffer]) -> Launcher:
            if traits.dispatched:
                functions = {call: numbers[name] for call, name in own.items()}
                return Dispatcher(
                    program, functions, buffers, traits, len(codes) == 1 and not traits.shares_weights
                )
            return DirectLauncher(program, own, traits)

        def places(code: Code) -> dict[Value, Place]:
            held = {block: cast(Place, self._constants[block].place) for block in code.constants}
            return held | {block: self.variables[each.name].place for block, each in code.variables.items()}

        with device_errors("compiling"), built(storage.queue.context, self.source, cached=cached) as program:
            if not traits.dispatched:
                check_work_groups(program, names, storage.queue.device)
            self.variables = residents.variables(each for code in codes for each in code.variables.values())
            self._constants, self.constant_bytes = residents.constants(
                block for code in codes for block in code.constants
            )
            self.executors = [
                Executor(code, activations, names, launcher, storage, places(code))
                for code, activations in zip(codes, assembly.activations, strict=True)
            ]
        self.reset()

    def reset(self) -> None:
        with device_errors("resetting the state"):
            for name, initial in self._initial.items():
                self.variables[name].write(initial)


class Program(Linked):
    """The kernels of some graphs. Without `residents`, it shares nothing with another program.

    Those whose work-groups the driver refuses are scheduled anew with smaller ones.
    """

    def __init__(
        self,
        graphs: Sequence[Graph],
        device: cl.Device,
        traits: DeviceTraits,
        precision: str,
        residents: Residents | None = None,
        in_float: frozenset[int] = frozenset(),
        choose: Chooser = Problem.kernel,
    ) -> None:
        with device_errors("compiling"):
            residents = residents or Residents(device, traits)
        limits: dict[str, int] = {}
        while True:
            codes = [generate(graph, traits, precision, in_float, choose, limits) for graph in graphs]
            try:
                super().__init__(Assembly.of(codes, traits, residents.storage), residents)
            except DeviceError as error:
                if not (refused := _refused(error, codes, traits)):
                    raise
                limits |= refused
                self._constants = {}  # The next attempt stores and counts those that it needs.
            else:
                return

    def time_calls(self) -> dict[Call, float]:
        """Estimates the seconds that a run spends in each call, and resets the state.

        Loops do not run, since one that depends on data might never end without real inputs.
        """
        with device_errors("timing kernels"):
            once = {
                call: seconds for each in self.executors for call, seconds in each.time_each_once().items()
            }
        self.reset()
        counts = (pair for executor in self.executors for pair in _counts(executor.code.instructions, 1))
        return {call: count * once[call] for call, count in counts}


def _refused(error: DeviceError, codes: Sequence[Code], traits: DeviceTraits) -> WorkGroupLimits:
    """A GPU's driver may instead fail the whole build, and not say for which kernel."""
    if isinstance(error, WorkGroupError):
        return error.limits
    if traits.is_cpu or not isinstance(error.__cause__, cl.Error):
        return {}
    kernels = (call.kernel for code in codes for call in code.calls)
    return {each.source: _SAFE_WORK_GROUP for each in kernels if each.local_size[0] > _SAFE_WORK_GROUP}


def _counts(instructions: Sequence[Instruction], count: int) -> Iterator[tuple[Call, int]]:
    for each in instructions:
        if isinstance(each, Call):
            yield each, count
        elif isinstance(each, Repeat):
            yield from _counts(each.body, count * (each.until if isinstance(each.until, int) else 1))
