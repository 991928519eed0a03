"""Builds one OpenCL program for all of a model's partitions."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import pyopencl as cl

from tflgpu_core._errors import DeviceError
from tflgpu_core.graph._ir import Graph
from tflgpu_core.runtime._codegen import generate
from tflgpu_core.runtime._executor import Executor
from tflgpu_kernels._kernel import Schedule, Target
from tflgpu_kernels._render import link


@contextlib.contextmanager
def device_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"the OpenCL driver failed while {doing}: {error}") from error


def describe_target(device: cl.Device, schedule: str | None) -> Target:
    kind = int(device.type)
    is_cpu = bool(kind & cl.device_type.CPU) and not kind & cl.device_type.GPU
    return Target(
        cast(Schedule, schedule or ("cpu" if is_cpu else "gpu")),
        is_cpu,
        device.max_compute_units,
        device.native_vector_width_float,
        min(device.max_work_group_size, device.max_work_item_sizes[0]),
        device.local_mem_size,
        "cl_khr_fp16" in device.extensions.split(),
    )


class Program:
    """`share_memory=False` gives every value a buffer of its own, so that a checker can see overruns."""

    def __init__(
        self,
        graphs: Sequence[Graph],
        device: cl.Device,
        target: Target,
        precision: str,
        share_memory: bool = True,
        in_float: frozenset[int] = frozenset(),
    ) -> None:
        self.target = target
        codes = [generate(graph, target, precision, in_float) for graph in graphs]
        kernels = [call.kernel for code in codes for call in code.calls]
        self.arithmetic = "fp16" if any(kernel.computes_in_half for kernel in kernels) else "fp32"
        self.source, names = link(kernels, target)
        options = ["-cl-denorms-are-zero", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with (
            device_errors("compiling"),
            warnings.catch_warnings(action="ignore", category=cl.CompilerWarning),
        ):
            context = cl.Context([device])
            queue = self._queue = cl.CommandQueue(context)
            self._initial = {each.name: each.initial for graph in graphs for each in graph.variables}
            self._variables = {
                name: cl.Buffer(context, cl.mem_flags.READ_WRITE, max(initial.nbytes, 1))
                for name, initial in self._initial.items()
            }
            program = cl.Program(context, self.source).build(options) if names else None
            remaining = iter(names)
            self.executors = [
                Executor(
                    code,
                    [cl.Kernel(program, next(remaining)) for _ in code.calls if program],
                    queue,
                    self._variables,
                    share_memory,
                )
                for code in codes
            ]
        self.reset()

    def reset(self) -> None:
        with device_errors("resetting the state"):
            for name, initial in self._initial.items():
                if initial.size:
                    cl.enqueue_copy(self._queue, self._variables[name], np.ascontiguousarray(initial))
