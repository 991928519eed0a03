"""A compiled model: its partitions on the device, and LiteRT between them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import numpy.typing as npt

from tflgpu_core.errors import InterpreterError, UsageError
from tflgpu_core.graph.ir import Graph, checked
from tflgpu_core.options import BuildOptions, check_choice
from tflgpu_core.planning.plan import Plan
from tflgpu_core.planning.transform import Transformed
from tflgpu_core.targets.base import Delegation
from tflgpu_core.targets.opencl.fallback import Fallback
from tflgpu_core.targets.opencl.precision import ops_in_float
from tflgpu_core.targets.opencl.runtime.cache import default_tuning_folder
from tflgpu_core.targets.opencl.runtime.devices import Device, open_device
from tflgpu_core.targets.opencl.runtime.executor import Executor
from tflgpu_core.targets.opencl.runtime.program import Program, device_errors, traits_of
from tflgpu_core.targets.opencl.sharing import Initial, Sharing, Source, Use
from tflgpu_core.targets.opencl.tuning.tuner import Tuner
from tflgpu_core.tflite.model import DTYPES, as_held, as_in_file
from tflgpu_core.tflite.resources import initialised_by
from tflgpu_kernels.primitives.formula import NDArray, Shape

Inputs = Sequence[npt.ArrayLike] | Mapping[str, npt.ArrayLike]


class Executable:
    """It shares variables and weights with a `sibling` of the same model. Calls on any of them take turns."""

    def __init__(
        self,
        transformed: Transformed,
        device: Device,
        options: BuildOptions,
        sibling: Executable | None = None,
    ) -> None:
        plan = self._plan = transformed.plan
        opened = open_device(device)
        traits = replace(traits_of(opened, options.schedule), shares_weights=len(plan.model.signatures) > 1)
        self._sharing: Sharing = sibling._sharing if sibling else Sharing(opened, traits)
        self._lock, residents = self._sharing.lock, self._sharing.residents
        in_float = ops_in_float(plan) if options.precision == "fp16" else frozenset()
        build = partial(Program, transformed.graphs, opened, traits, options.precision, residents, in_float)
        with self._lock, device_errors("compiling"), residents.keeping_state():
            if options.tune_seconds is None:
                self._program, self._tuned_kernels = build(), 0
            else:
                tuner = Tuner(opened, options.tuning_folder or default_tuning_folder())
                self._program = tuner.tune(lambda choose: build(choose=choose), options.tune_seconds)
                self._tuned_kernels = tuner.winners
        graphs = dict(zip(self._program.executors, transformed.graphs, strict=True))
        executors, editable = iter(graphs), functools.cache(plan.edit)
        self._checks = {executor: graph.checks for executor, graph in graphs.items()}
        self._runners: list[Executor | Fallback] = [
            next(executors) if segment.on_gpu else Fallback(plan, segment, editable())
            for segment in plan.segments
        ]
        self._uses = {
            runner: runner.uses if isinstance(runner, Fallback) else _uses(graphs[runner], self._program)
            for runner in self._runners
        }
        self._initialisers = _initialisers(plan, self._runners)
        self._family: weakref.WeakSet[Executable] = sibling._family if sibling else weakref.WeakSet()
        with self._lock:  # A reset may be going through the family.
            self._family.add(self)
        self._constant_outputs = {
            index: plan.scope.builder.static_data(plan.scope.stored(index))
            for index in plan.subgraph.outputs
            if plan.scope.is_static(index)
        }

    @property
    def delegation(self) -> Delegation:
        refusals = (f"{op.op}: {reason}" for op in self._plan.ops for reason in op.reasons)
        return Delegation(all(op.on_gpu for op in self._plan.ops), tuple(dict.fromkeys(refusals)))

    @property
    def source(self) -> str:
        return self._program.source

    def run(self, inputs: Inputs) -> list[NDArray]:
        return self._run(inputs, None)

    def reset(self) -> None:
        """Resets its siblings too."""
        with self._lock:
            self._sharing.forget()
            for member in self._family:
                member._program.reset()
                for runner in member._runners:
                    if isinstance(runner, Fallback):
                        runner.reset()

    def run_partition(self, number: int, inputs: Sequence[NDArray]) -> list[NDArray]:
        with device_errors("running"):
            return self._program.executors[number].run(inputs)

    @property
    def info(self) -> CompiledInfo:
        program = self._program
        names = [name for executor in program.executors for name in executor.names.values()]
        return CompiledInfo(
            program.traits.schedule,
            sum(executor.activation_bytes for executor in program.executors),
            program.constant_bytes,
            len(names),
            len(set(names)),
            program.arithmetic,
            self._tuned_kernels,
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

        self._run(inputs, observe)
        return profiles

    def _run(
        self, inputs: Inputs, observe: Callable[[Executor, list[NDArray]], None] | None
    ) -> list[NDArray]:
        plan = self._plan
        tensors = self._accept(inputs)
        passed_through = {index: tensors[index].copy() for index in plan.subgraph.outputs if index in tensors}
        with self._lock, device_errors("running"):
            self._sharing.initialise(self._initialisers)
            for segment, runner in zip(plan.segments, self._runners, strict=True):
                arguments = [tensors[index] for index in segment.inputs]
                self._sharing.hand_over(self._uses[runner])
                if isinstance(runner, Fallback):
                    tensors.update(zip(segment.outputs, runner.run(arguments), strict=True))
                    continue
                for index, array in zip(segment.inputs, arguments, strict=True):
                    tensor, shape = plan.subgraph.tensors[index], plan.scope.shape(index)
                    if array.shape != shape or array.dtype != DTYPES[tensor.type]:
                        raise InterpreterError(
                            f"LiteRT gave {tensor} as {array.dtype}{list(array.shape)}, "
                            f"but the file declares {DTYPES[tensor.type]}{list(shape)}"
                        )
                if observe:
                    observe(runner, arguments)
                results = checked(runner.run(arguments), self._checks[runner])
                for index, array in zip(segment.outputs, results, strict=True):
                    tensors[index] = array.reshape(plan.scope.shape(index))
        tensors |= passed_through | {index: data.copy() for index, data in self._constant_outputs.items()}
        return [tensors[index] for index in plan.subgraph.outputs]

    def _accept(self, inputs: Inputs) -> dict[int, NDArray]:
        plan, subgraph = self._plan, self._plan.subgraph
        if isinstance(inputs, Mapping):
            names = plan.model.input_names(subgraph)
            for name in inputs:
                check_choice("input", name, names)
            given = {names[name]: array for name, array in inputs.items()}
        elif not isinstance(inputs, Sequence):
            raise UsageError(f"inputs are a list of arrays or a dict by name, not {type(inputs).__name__}")
        elif len(inputs) == len(subgraph.inputs):
            given = dict(zip(subgraph.inputs, inputs, strict=True))
        else:
            raise UsageError(f"the model takes {len(subgraph.inputs)} inputs, not {len(inputs)}")
        accepted = {}
        for index, shape in zip(subgraph.inputs, plan.input_shapes, strict=True):
            tensor = subgraph.tensors[index]
            if index not in given:
                raise UsageError(f"the input {tensor} is missing")
            array = as_held(np.asarray(given[index]))
            dtype = DTYPES.get(tensor.type, array.dtype)
            if array.shape != shape:
                raise UsageError(
                    f"the input {tensor} must have the shape {list(shape)}, not {list(array.shape)}"
                )
            if array.dtype != dtype and not _converts(array, dtype):
                raise UsageError(f"the input {tensor} must be {dtype}, not {array.dtype}")
            accepted[index] = as_held(as_in_file(tensor, np.asarray(array, dtype, order="C")))
        return accepted


def _uses(graph: Graph, program: Program) -> dict[str, Use]:
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    pairs = zip(graph.variables[::-1], graph.inputs[::-1], strict=False)
    return {each.name: Use(program.variables[each.name], each.initial, old in read) for each, old in pairs}


def _initialisers(plan: Plan, runners: Sequence[Executor | Fallback]) -> dict[int, Mapping[str, Source]]:
    """Where the first values of variables are: in the plan, or in the interpreter that assigns them."""
    known = {each.name: Initial(each.initial) for each in plan.scope.variables.declared.values()}
    found: dict[int, Mapping[str, Source]] = {
        subgraph: {name: known[name] for name in names if name in known}
        for subgraph, names in initialised_by(plan.model, plan.subgraph.operators).items()
    }
    for runner in runners:
        if isinstance(runner, Fallback):
            found.update(runner.initialisers)
    return found


def _converts(array: NDArray, dtype: np.dtype[np.generic]) -> bool:
    """Floats may be rounded to the input's width, and integers narrowed if every value fits."""
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        return np.array_equal(array.astype(dtype), array)
    return array.dtype.kind == dtype.kind == "f"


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
