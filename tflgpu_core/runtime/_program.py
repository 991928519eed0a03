"""Builds one OpenCL program for all of a model's partitions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import pyopencl as cl

from tflgpu_core._errors import DeviceError
from tflgpu_core.graph._ir import Graph
from tflgpu_core.runtime._binaries import built
from tflgpu_core.runtime._code import Call, Code, Instruction, Repeat
from tflgpu_core.runtime._codegen import Chooser, generate
from tflgpu_core.runtime._executor import Executor
from tflgpu_kernels._kernel import Schedule, Target
from tflgpu_kernels._render import link
from tflgpu_kernels._schedule import Problem

_TIMED_ROUNDS = 3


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


def load(
    codes: Sequence[Code],
    target: Target,
    queue: cl.CommandQueue,
    variables: Mapping[str, cl.Buffer],
    share_memory: bool = True,
    *,
    cached: bool = True,
) -> tuple[str, list[Executor]]:
    """Gives the source of one program for all the codes, and an executor for each."""
    source, names = link([call.kernel for code in codes for call in code.calls], target)
    remaining = iter(names)
    with (
        device_errors("compiling"),
        built(queue.context, source, cached=cached) if names else contextlib.nullcontext() as program,
    ):
        return source, [
            Executor(
                code,
                [cl.Kernel(program, next(remaining)) for _ in code.calls if program],
                queue,
                variables,
                share_memory,
            )
            for code in codes
        ]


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
        choose: Chooser = Problem.kernel,
    ) -> None:
        self.target = target
        codes = [generate(graph, target, precision, in_float, choose) for graph in graphs]
        in_half = any(call.kernel.computes_in_half for code in codes for call in code.calls)
        self.arithmetic = "fp16" if in_half else "fp32"
        with device_errors("compiling"):
            context = self._context = cl.Context([device])
            self._queue = cl.CommandQueue(context)
            self._initial = {each.name: each.initial for graph in graphs for each in graph.variables}
            self._variables = {
                name: cl.Buffer(context, cl.mem_flags.READ_WRITE, max(initial.nbytes, 1))
                for name, initial in self._initial.items()
            }
        self.source, self.executors = load(codes, target, self._queue, self._variables, share_memory)
        self.reset()

    def reset(self) -> None:
        with device_errors("resetting the state"):
            for name, initial in self._initial.items():
                if initial.size:
                    cl.enqueue_copy(self._queue, self._variables[name], np.ascontiguousarray(initial))

    def time_calls(self) -> dict[Call, float]:
        """Estimates the seconds that a run spends in each call, and resets the state.

        Loops do not run, since one that depends on data might never end without real inputs.
        """
        launches = [
            (call, count, executor.kernels[call])
            for executor in self.executors
            for call, count in _counts(executor.code.instructions, 1)
        ]
        seconds: dict[Call, float] = {}
        with device_errors("timing kernels"):
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            queue = cl.CommandQueue(self._context, properties=profiling)
            for _round in range(_TIMED_ROUNDS):
                events = [
                    cl.enqueue_nd_range_kernel(queue, kernel, call.kernel.global_size, call.kernel.local_size)
                    for call, _, kernel in launches
                ]
                queue.finish()
                for (call, count, _), event in zip(launches, events, strict=True):
                    spent = count * (event.profile.end - event.profile.start) * 1e-9
                    seconds[call] = min(spent, seconds.get(call, spent))
        self.reset()
        return seconds


def _counts(instructions: Sequence[Instruction], count: int) -> Iterator[tuple[Call, int]]:
    for each in instructions:
        if isinstance(each, Call):
            yield each, count
        elif isinstance(each, Repeat):
            yield from _counts(each.body, count * (each.until if isinstance(each.until, int) else 1))
