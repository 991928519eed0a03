"""A compiled model: its partitions on the device, and LiteRT between them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import pyopencl as cl

from tflgpu_core.errors import InterpreterError
from tflgpu_core.graph.ir import checked
from tflgpu_core.options import BuildOptions
from tflgpu_core.planning.transform import Transformed
from tflgpu_core.targets.base import Delegation
from tflgpu_core.targets.opencl.description import Description, Partition, describe
from tflgpu_core.targets.opencl.fallback import Fallback
from tflgpu_core.targets.opencl.input_checker import InputChecker, Inputs
from tflgpu_core.targets.opencl.precision import ops_in_float
from tflgpu_core.targets.opencl.runtime.binaries import identify
from tflgpu_core.targets.opencl.runtime.cache import default_tuning_folder
from tflgpu_core.targets.opencl.runtime.devices import Device, open_device
from tflgpu_core.targets.opencl.runtime.direct import WorkGroupError
from tflgpu_core.targets.opencl.runtime.executor import Executor
from tflgpu_core.targets.opencl.runtime.forks import claim_driver
from tflgpu_core.targets.opencl.runtime.program import (
    Assembly,
    Linked,
    Program,
    device_errors,
    driver_failure,
    traits_of,
)
from tflgpu_core.targets.opencl.sharing import Initial, Sharing, Source, Use
from tflgpu_core.targets.opencl.tuning.tuner import Tuner
from tflgpu_core.tflite.model import DTYPES, Tensor
from tflgpu_kernels.primitives.formula import NDArray, Shape


class Generated(NamedTuple):
    """What an executable can be made from again, without its model."""

    description: Description
    assembly: Assembly
    tuned_kernels: int
    device: str  # Its identity, with the driver's.


def build(
    transformed: Transformed, device: Device, options: BuildOptions, sibling: Executable | None = None
) -> Executable:
    """The result shares variables and weights with a `sibling` of the same model."""
    claim_driver()
    plan, opened = transformed.plan, open_device(device)
    traits = replace(traits_of(opened, options.schedule), shares_weights=len(plan.model.signatures) > 1)
    sharing = sibling._sharing if sibling else Sharing(opened, traits)
    in_float = ops_in_float(plan) if options.precision == "fp16" else frozenset()
    make = partial(
        Program, transformed.graphs, opened, traits, options.precision, sharing.residents, in_float
    )
    with sharing.lock, device_errors("compiling"), sharing.residents.keeping_state():
        if options.tune_seconds is None:
            program, winners = make(), 0
        else:
            tuner = Tuner(opened, options.tuning_folder or default_tuning_folder())
            program = tuner.tune(lambda choose: make(choose=choose), options.tune_seconds)
            winners = tuner.winners
    generated = Generated(describe(transformed), program.assembly, winners, identify(opened))
    return Executable(generated, program, sharing, sibling)


def restore(generated: Generated, device: Device, options: BuildOptions) -> Executable | None:
    """Gives None if the device is no longer as it was."""
    claim_driver()
    opened, traits = open_device(device), generated.assembly.traits
    now = replace(traits_of(opened, options.schedule), shares_weights=traits.shares_weights)
    if (identify(opened), now) != (generated.device, traits):
        return None
    sharing = Sharing(opened, traits)
    try:
        return Executable(generated, Linked(generated.assembly, sharing.residents), sharing)
    except WorkGroupError:  # A driver can change and keep its version.
        return None


class _Step(NamedTuple):
    """A segment. A run keeps a list of arrays: the model's inputs, then the results of each step."""

    runner: Executor | Fallback
    arguments: list[int]  # Positions in that list.
    uses: Mapping[str, Use]
    from_cpu: Sequence[tuple[int, Tensor]] = ()  # The arguments that LiteRT may give another shape or type.
    checks: Sequence[str] = ()
    reshapes: Sequence[tuple[int, Shape]] = ()  # The results whose blocks have another shape.


class Executable:
    """Calls on it and on its siblings take turns."""

    def __init__(
        self, generated: Generated, program: Linked, sharing: Sharing, sibling: Executable | None = None
    ) -> None:
        description = generated.description
        self.generated, self._program, self._sharing, self._lock = generated, program, sharing, sharing.lock
        self._checker = InputChecker(description.inputs, description.input_names)
        self._steps, self._outputs = _steps(description, program)
        self._fallbacks = [step.runner for step in self._steps if isinstance(step.runner, Fallback)]
        self._initialisers: dict[int, Mapping[str, Source]] = {
            callee: {name: Initial(values) for name, values in each.items()}
            for callee, each in description.initial_values.items()
        }
        for fallback in self._fallbacks:  # The interpreter that assigns a first value has it.
            self._initialisers.update(fallback.initialisers)
        self._family: weakref.WeakSet[Executable] = sibling._family if sibling else weakref.WeakSet()
        with self._lock:  # A reset may be going through the family.
            self._family.add(self)

    @property
    def delegation(self) -> Delegation:
        return self.generated.description.delegation

    @property
    def source(self) -> str:
        return self._program.source

    def run(
        self, inputs: Inputs, observe: Callable[[Executor, list[NDArray]], None] | None = None
    ) -> list[NDArray]:
        """`observe` is shown each partition and its arguments, before it runs."""
        claim_driver()
        arrays = self._checker.accept(inputs)
        with self._lock:
            try:
                if self._initialisers:
                    self._sharing.initialise(self._initialisers)
                for runner, positions, uses, from_cpu, checks, reshapes in self._steps:
                    arguments = [arrays[position] for position in positions]
                    if uses:
                        self._sharing.hand_over(uses)
                    for position, tensor in from_cpu:
                        _check_delivered(arrays[position], tensor)
                    if observe and isinstance(runner, Executor):
                        observe(runner, arguments)
                    results = checked(runner.run(arguments), checks)
                    for position, shape in reshapes:
                        results[position] = results[position].reshape(shape)
                    arrays += results
            except cl.Error as error:
                raise driver_failure("running", error) from error
        return [pick(arrays) for pick in self._outputs]

    def reset(self) -> None:
        """Resets its siblings too."""
        claim_driver()
        with self._lock:
            self._sharing.forget()
            for member in self._family:
                member._program.reset()
                for fallback in member._fallbacks:
                    fallback.reset()

    def run_partition(self, number: int, inputs: Sequence[NDArray]) -> list[NDArray]:
        with device_errors("running"):
            return self._program.executors[number].run(inputs)

    @property
    def info(self) -> CompiledInfo:
        program = self._program
        names = [name for executor in program.executors for name in executor.names.values()]
        return CompiledInfo(
            program.assembly.traits.schedule,
            sum(executor.activation_bytes for executor in program.executors),
            program.constant_bytes,
            len(names),
            len(set(names)),
            program.arithmetic,
            self.generated.tuned_kernels,
        )

    def profile_kernels(self, inputs: Inputs, repeats: int) -> list[KernelProfile]:
        profiles: list[KernelProfile] = []

        def observe(executor: Executor, arguments: list[NDArray]) -> None:
            partition = self._program.executors.index(executor)
            profiles.extend(
                KernelProfile(
                    partition,
                    index,
                    executor.names[call],
                    call.kernel.kind,
                    tuple(sorted(call.sources)),
                    call.kernel.global_size,
                    call.kernel.local_size,
                    call.flops * launches,
                    call.bytes_moved * launches,
                    seconds,
                )
                for index, (call, (launches, seconds)) in enumerate(
                    executor.time_kernels(arguments, repeats).items()
                )
            )

        self.run(inputs, observe)
        return profiles


def _steps(
    description: Description, program: Linked
) -> tuple[list[_Step], list[Callable[[list[NDArray]], NDArray]]]:
    """Also gives, for each output, a function that takes it from the arrays of a run."""
    given = {tensor.index: position for position, tensor in enumerate(description.inputs)}
    latest, count, executors = dict(given), len(description.inputs), iter(program.executors)
    steps, from_cpu = [], set[int]()
    for segment in description.segments:
        if isinstance(segment, Partition):
            executor, outputs = next(executors), [tensor.index for tensor in segment.outputs]
            arguments = [(latest[tensor.index], tensor) for tensor in segment.inputs]
            blocks = enumerate(zip(segment.outputs, executor.code.outputs, strict=False))
            step = _Step(
                executor,
                [position for position, _ in arguments],
                {name: Use(program.variables[name], *use) for name, use in segment.variables.items()},
                [(position, tensor) for position, tensor in arguments if position in from_cpu],
                segment.checks,
                [
                    (position, tensor.shape)
                    for position, (tensor, block) in blocks
                    if block.shape != tensor.shape or block.data is not None
                ],
            )
        else:
            fallback, outputs = Fallback(segment), list(segment.outputs)
            step = _Step(fallback, [latest[index] for index in segment.inputs], fallback.uses)
            from_cpu.update(range(count, count + len(outputs)))
        steps.append(step)
        latest |= {index: position for position, index in enumerate(outputs, count)}
        count += len(outputs)

    def picker(index: int) -> Callable[[list[NDArray]], NDArray]:
        if index in description.constant_outputs:
            return lambda _: description.constant_outputs[index].copy()
        if index in given:
            return lambda arrays: arrays[given[index]].copy()
        return itemgetter(latest[index])

    return steps, list(map(picker, description.outputs))


def _check_delivered(array: NDArray, tensor: Tensor) -> None:
    if array.shape != tensor.shape or array.dtype != DTYPES[tensor.type]:
        raise InterpreterError(
            f"LiteRT gave {tensor} as {array.dtype}{list(array.shape)}, "
            f"but the file declares {DTYPES[tensor.type]}{list(tensor.shape)}"
        )


@dataclass(frozen=True)
class CompiledInfo:
    schedule: str
    activation_bytes: int
    constant_bytes: int
    launches: int
    unique_kernels: int
    arithmetic: str
    tuned_kernels: int  # Distinct ones that took the place of a default.


@dataclass(frozen=True)
class KernelProfile:
    """A kernel in a loop has the figures of all its steps together."""

    partition: int
    index: int
    name: str
    kind: str
    source_ops: tuple[int, ...]
    global_size: Shape
    local_size: Shape
    flops: int
    bytes_moved: int  # Each operand read once, and the result written once.
    seconds: float
