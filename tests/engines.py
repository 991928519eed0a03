"""The ways in which a test runs a model that is wholly lowered: in NumPy, or on the device."""

import os
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

from tflgpu_core.graph.interpret import interpret
from tflgpu_core.graph.ir import Node, checked
from tflgpu_core.options import BuildOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.planning.transform import transform
from tflgpu_core.targets.base import Delegation, Target
from tflgpu_core.targets.opencl import executable
from tflgpu_core.targets.opencl.runtime import binaries, direct
from tflgpu_core.targets.opencl.runtime.program import traits_of
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.reader import read_model
from tflgpu_kernels.schedules.families import FAMILIES


def unoptimised_stand_in(schedule):
    """PoCL only stands in for a GPU, and builds that schedule three times faster without its optimiser.

    The cpu schedule, real models and a device that TFLGPU_TEST_DEVICE names are built as users build them.
    """
    usual = binaries.build_options

    def options(device):
        stands_in = device.platform.name == "Portable Computing Language" and schedule == "gpu"
        return usual(device) + ["-cl-opt-disable"] * (stands_in and "TFLGPU_TEST_DEVICE" not in os.environ)

    return mock.patch.object(binaries, "build_options", options)


@dataclass(frozen=True)
class Engine:
    schedule: str | None = None  # None is the NumPy evaluator.
    precision: str = "fp32"
    lanes: int | None = None  # The CPU's vector width, if not its own. Any CPU runs any width.
    family: str | None = None  # To schedule as for one core of such a GPU.
    limit: int = 0  # With a family: the work-items to which the driver limits every kernel.

    def __str__(self):
        if self.family:
            return f"{self.family}-{self.limit}-{self.precision}"
        return f"{self.schedule}-{self.precision}" if self.schedule else "host"

    def load(self, transformed, device):
        if self.schedule is None:
            return HostModel(transformed)

        def describe(*arguments):
            target = traits_of(*arguments)
            if family := FAMILIES.get(self.family):
                on_card = family.has_fast_local_memory
                return replace(target, family=family, compute_units=1, has_own_memory=on_card)
            return replace(target, vector_width=self.lanes or target.vector_width)

        limit = (lambda *_: self.limit) if self.limit else direct.work_group_limit
        with (
            mock.patch.object(executable, "traits_of", describe),
            mock.patch.object(direct, "work_group_limit", limit),
            unoptimised_stand_in(self.schedule),
        ):
            return OpenCl(device, BuildOptions(self.precision, self.schedule)).build(transformed)


HOST = Engine()
FP32 = [Engine("cpu"), Engine("gpu")]
FP16 = [Engine("cpu", "fp16", lanes=16), Engine("gpu", "fp16")]
AS_FAMILIES = [
    Engine("gpu", family=name, limit=limit) for limit in (32, 64) for name in FAMILIES if name != "generic"
]


def transform_wholly(content, disabled_passes=()):
    plan = make_plan(read_model(content))
    assert [(op.op, op.reasons) for op in plan.ops if not op.on_gpu] == []
    return transform(plan, disabled_passes)


def to_half(array):
    """The nearest values that a half holds, for a float32 array."""
    with np.errstate(over="ignore"):
        return array.astype(np.float16).astype(np.float32) if array.dtype == np.float32 else array


def stored_inside(transformed, tensors):
    """Copies these inputs and outputs, so that in fp16 a lone op loads and stores halves, as in a model."""
    (graph,), (segment,) = transformed.graphs, transformed.plan.segments

    def copies(indices, values):
        pairs = zip(indices, values, strict=False)
        chosen = (v for index, v in pairs if index in tensors and v.size and v.data is None)
        return {value: Node.copy_of(value, (value.size,), frozenset([0])) for value in chosen}

    first, last = copies(segment.inputs, graph.inputs), copies(segment.outputs, graph.outputs)
    inner = {value: copy.output for value, copy in first.items()}
    nodes = (*first.values(), *(node.reading(inner) for node in graph.nodes), *last.values())
    count = len(segment.outputs)
    outputs = (*(last[v].output if v in last else v for v in graph.outputs[:count]), *graph.outputs[count:])
    return replace(transformed, graphs=[replace(graph, nodes=nodes, outputs=outputs)])


class HostModel:
    """Runs a model of one partition as a compiled one runs, by the IR's NumPy semantics."""

    def __init__(self, transformed):
        self._transformed, self._state = transformed, {}

    def run(self, inputs):
        plan, (graph,) = self._transformed.plan, self._transformed.graphs
        (segment,), scope, state = plan.segments, plan.scope, self._state
        given = dict(zip(plan.subgraph.inputs, inputs, strict=True))
        variables = [state.get(variable.name, variable.initial).copy() for variable in graph.variables]
        results = interpret(graph, [*(given[index] for index in segment.inputs), *variables])
        count = len(results) - len(variables)
        state.update(zip((variable.name for variable in graph.variables), results[count:], strict=True))
        given.update(zip(segment.outputs, checked(results[:count], graph.checks), strict=True))
        return [
            given[index].reshape(scope.shape(index))
            if index in given
            else scope.builder.static_data(scope.stored(index))
            for index in plan.subgraph.outputs
        ]

    def reset(self):
        self._state.clear()


class Evaluator(Target):
    """The NumPy evaluator as another's runtime, in which faults can be planted."""

    name, precision, delegation = "evaluator", "fp32", Delegation(whole=True)

    def prepare(self, plan):
        model = HostModel(transform(plan))
        model.delegation = self.delegation
        return lambda: model
