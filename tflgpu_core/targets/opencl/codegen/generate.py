"""Walks a graph and its loops, and turns them into the instructions of a run."""

from __future__ import annotations

from dataclasses import replace

from tflgpu_core.graph.ir import Graph, Loop, Node
from tflgpu_core.targets.opencl.codegen._buffer_assignment import BufferAssignment
from tflgpu_core.targets.opencl.codegen._one_kernel import in_one_kernel
from tflgpu_core.targets.opencl.codegen._repeats import repeat
from tflgpu_core.targets.opencl.codegen._state import with_state
from tflgpu_core.targets.opencl.codegen.calls import Chooser, Scheduler
from tflgpu_core.targets.opencl.codegen.code import Code, Instruction, Repeat
from tflgpu_core.targets.opencl.codegen.locality import Links, dissolve_concats, find_chains, updated_in_place
from tflgpu_kernels.schedules.kernel import DeviceTraits, Kernel
from tflgpu_kernels.schedules.limits import WorkGroupLimits, fit
from tflgpu_kernels.schedules.loop import runs_best_in_one_kernel
from tflgpu_kernels.schedules.problem import Problem


def generate(
    graph: Graph,
    traits: DeviceTraits,
    precision: str,
    in_float: frozenset[int] = frozenset(),
    choose: Chooser = Problem.kernel,
    limits: WorkGroupLimits | None = None,
) -> Code:
    """In fp16, weights and inner activations are stored as halves, but not those of the ops `in_float`.

    What crosses the edge of a graph or a loop, and so all state, keeps its own type.
    """
    buffers = BufferAssignment(graph, precision == "fp16", in_float)
    return with_state(graph, buffers, lambda: _Generator(buffers, choose, limits or {}).run(graph, 0, traits))


class _Generator:
    def __init__(self, buffers: BufferAssignment, choose: Chooser, limits: WorkGroupLimits) -> None:
        def choose_within_limits(problem: Problem) -> Kernel:
            return fit(lambda traits: choose(replace(problem, traits=traits)), problem.traits, limits)

        self._buffers, self._limits = buffers, limits
        self._scheduler = Scheduler(buffers, choose_within_limits if limits else choose)

    def run(self, graph: Graph, depth: int, traits: DeviceTraits) -> list[Instruction]:
        nodes, placements = dissolve_concats(graph)
        self._scheduler.placements |= placements
        if not depth:  # A loop's values must last for its next step.
            self._scheduler.in_place = updated_in_place(graph, nodes) - placements.keys()
        instructions: list[Instruction] = []
        for each in nodes if traits.staged else find_chains(graph, nodes, traits):
            if isinstance(each, Links):
                instructions.append(self._scheduler.chain(*each))
            elif isinstance(each, Loop):
                instructions.append(self._loop(each, depth, traits))
            else:
                instructions.append(self._scheduler.call(each, traits))
        return instructions

    def _loop(self, loop: Loop, depth: int, traits: DeviceTraits) -> Repeat:
        body = [node.primitive for node in loop.body.nodes if isinstance(node, Node)]
        if loop.steps and len(body) == len(loop.body.nodes) and runs_best_in_one_kernel(body, traits):
            edge = (*loop.inputs, *loop.outputs)
            outer = {self._buffers[value].block for value in edge if value.data is None}
            with self._buffers.on_trial():
                staged = self._repeat(loop, depth, replace(traits, staged=True))
            if launches := in_one_kernel(staged, depth, outer, traits, self._limits):
                return launches
        return self._repeat(loop, depth, traits)

    def _repeat(self, loop: Loop, depth: int, traits: DeviceTraits) -> Repeat:
        return repeat(loop, depth, self._buffers, lambda: self.run(loop.body, depth + 1, traits))
