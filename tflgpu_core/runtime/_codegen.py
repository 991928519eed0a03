"""Walks a graph and its loops, and turns them into the instructions of a run."""

from __future__ import annotations

from dataclasses import replace

from tflgpu_core.graph._ir import Graph, Loop, Node
from tflgpu_core.runtime._calls import Chooser, Scheduler
from tflgpu_core.runtime._code import Code, Instruction, Repeat
from tflgpu_core.runtime._homes import Homes
from tflgpu_core.runtime._locality import Links, dissolve_concats, find_chains
from tflgpu_core.runtime._one_kernel import in_one_kernel
from tflgpu_core.runtime._repeats import repeat
from tflgpu_core.runtime._state import with_state
from tflgpu_kernels._kernel import Target
from tflgpu_kernels._loop import runs_best_in_one_kernel
from tflgpu_kernels._schedule import Problem


def generate(
    graph: Graph,
    target: Target,
    precision: str,
    in_float: frozenset[int] = frozenset(),
    choose: Chooser = Problem.kernel,
) -> Code:
    """In fp16, weights and inner activations are stored as halves, but not those of the ops `in_float`.

    What crosses the edge of a graph or a loop, and so all state, keeps its own type.
    """
    homes = Homes(graph, precision == "fp16", in_float)
    return with_state(graph, homes, lambda: _Generator(homes, choose).run(graph, 0, target))


class _Generator:
    def __init__(self, homes: Homes, choose: Chooser) -> None:
        self._homes, self._scheduler = homes, Scheduler(homes, choose)

    def run(self, graph: Graph, depth: int, target: Target) -> list[Instruction]:
        nodes, placements = dissolve_concats(graph)
        self._scheduler.placements |= placements
        instructions: list[Instruction] = []
        for each in nodes if target.staged else find_chains(graph, nodes, target):
            if isinstance(each, Links):
                instructions.append(self._scheduler.chain(*each))
            elif isinstance(each, Loop):
                instructions.append(self._loop(each, depth, target))
            else:
                instructions.append(self._scheduler.call(each, target))
        return instructions

    def _loop(self, loop: Loop, depth: int, target: Target) -> Instruction:
        body = [node.primitive for node in loop.body.nodes if isinstance(node, Node)]
        if loop.steps and len(body) == len(loop.body.nodes) and runs_best_in_one_kernel(body, target):
            edge = (*loop.inputs, *loop.outputs)
            outer = {self._homes[value].block for value in edge if value.data is None}
            with self._homes.on_trial():
                staged = self._repeat(loop, depth, replace(target, staged=True))
            if call := in_one_kernel(staged, depth, outer, target):
                return call
        return self._repeat(loop, depth, target)

    def _repeat(self, loop: Loop, depth: int, target: Target) -> Repeat:
        return repeat(loop, depth, self._homes, lambda: self.run(loop.body, depth + 1, target))
