"""Builds one OpenCL program for all of a model's partitions."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import pyopencl as cl

from tflgpu_core.errors import DeviceError
from tflgpu_core.graph.ir import Graph, Value
from tflgpu_core.targets.opencl.codegen.calls import Chooser
from tflgpu_core.targets.opencl.codegen.code import Call, Code, Instruction, Repeat
from tflgpu_core.targets.opencl.codegen.generate import generate
from tflgpu_core.targets.opencl.runtime.binaries import TemplateCache, built
from tflgpu_core.targets.opencl.runtime.byte_dots import byte_dot_of, vnni_of_host
from tflgpu_core.targets.opencl.runtime.executor import Executor
from tflgpu_core.targets.opencl.runtime.launchers import DirectLauncher, Dispatcher, Launcher
from tflgpu_core.targets.opencl.runtime.residents import Residents
from tflgpu_core.targets.opencl.runtime.storage import Place
from tflgpu_kernels.schedules.dispatch import link_dispatched
from tflgpu_kernels.schedules.kernel import DeviceTraits, Schedule
from tflgpu_kernels.schedules.problem import Problem
from tflgpu_kernels.schedules.render import TEMPLATES, link

TEMPLATES.bytecode_cache = TemplateCache()


@contextlib.contextmanager
def device_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"the OpenCL driver failed while {doing}: {error}") from error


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
        byte_dot=vnni_of_host() if on_x86 else byte_dot_of(device),
    )


class Linked:
    """One OpenCL program for all the codes, and an executor for each."""

    def __init__(
        self, codes: Sequence[Code], traits: DeviceTraits, residents: Residents, *, cached: bool = True
    ) -> None:
        calls, storage = [call for code in codes for call in code.calls], residents.storage
        self.source, linked = (link_dispatched if traits.dispatched else link)(
            [call.kernel for call in calls], traits
        )
        names = dict(zip(calls, linked, strict=True))
        numbers = {name: number for number, name in enumerate(dict.fromkeys(linked))}

        def launcher(own: Mapping[Call, str], buffers: Iterable[cl.Buffer]) -> Launcher:
            if traits.dispatched:
                return Dispatcher(
                    program, {call: numbers[name] for call, name in own.items()}, buffers, traits
                )
            return DirectLauncher(program, own)

        def places(code: Code) -> dict[Value, Place]:
            held = {block: cast(Place, self._constants[block].place) for block in code.constants}
            return held | {block: self.variables[each.name].place for block, each in code.variables.items()}

        with device_errors("compiling"), built(storage.queue.context, self.source, cached=cached) as program:
            self.variables = residents.variables(each for code in codes for each in code.variables.values())
            self._constants, self.constant_bytes = residents.constants(
                block for code in codes for block in code.constants
            )
            self.executors = [Executor(code, names, launcher, storage, places(code)) for code in codes]


class Program(Linked):
    """The kernels of some graphs. Without `residents`, it shares nothing with another program."""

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
        self.traits = traits
        codes = [generate(graph, traits, precision, in_float, choose) for graph in graphs]
        in_half = any(call.kernel.computes_in_half for code in codes for call in code.calls)
        self.arithmetic = "fp16" if in_half else "fp32"
        with device_errors("compiling"):
            self._residents = residents or Residents(device, traits)
        self._initial = {each.name: each.initial for graph in graphs for each in graph.variables}
        super().__init__(codes, traits, self._residents)
        self.reset()

    def reset(self) -> None:
        with device_errors("resetting the state"):
            for name, initial in self._initial.items():
                self.variables[name].write(initial)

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


def _counts(instructions: Sequence[Instruction], count: int) -> Iterator[tuple[Call, int]]:
    for each in instructions:
        if isinstance(each, Call):
            yield each, count
        elif isinstance(each, Repeat):
            yield from _counts(each.body, count * (each.until if isinstance(each.until, int) else 1))
