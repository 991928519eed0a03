"""Schedules a node, or a chain of nodes, as one kernel with its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tflgpu_core.graph.ir import Node, Value
from tflgpu_core.targets.opencl.codegen._buffer_assignment import BufferAssignment
from tflgpu_core.targets.opencl.codegen.code import Call, Ref, block_bytes
from tflgpu_core.targets.opencl.codegen.locality import Placement
from tflgpu_kernels.primitives.formula import FLOAT16, FLOAT32, DType, NDArray, Shape
from tflgpu_kernels.primitives.kinds import Scatter
from tflgpu_kernels.schedules.chain import Chain, ring_lines, schedule_chain
from tflgpu_kernels.schedules.kernel import DeviceTraits, Kernel, Operand
from tflgpu_kernels.schedules.problem import Problem

WEIGHTED = ("conv", "depthwise", "matmul")

# Picks one of the kernels that solve a problem.
Chooser = Callable[[Problem], Kernel]


_SAMPLES = 256


def fingerprint(array: NDArray) -> tuple[Shape, DType, bytes]:
    """From a sample, so that weights which occur once are not read through."""
    return array.shape, array.dtype, array.flat[:: array.size // _SAMPLES | 1].tobytes()


def same_bytes(first: NDArray, second: NDArray) -> bool:
    return first.tobytes() == second.tobytes()


class ConstantPool:
    """Keeps one copy of the weights that several kernels pack alike, as the steps of an unrolled loop do."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[Shape, DType, bytes], Value] = {}

    def block(self, array: NDArray) -> Value:
        known = self._blocks.setdefault(fingerprint(array), new := Value(array.shape, array.dtype, array))
        return known if known is new or same_bytes(np.asarray(known.data), array) else new


class Scheduler:
    def __init__(self, buffers: BufferAssignment, choose: Chooser) -> None:
        self._buffers, self._choose = buffers, choose
        self._constants = ConstantPool()
        self.placements: dict[Value, Placement] = {}
        self.in_place: set[Value] = set()

    def call(self, node: Node, traits: DeviceTraits, by_line: bool = False, ring: int = 0) -> Call:
        buffers, output = self._buffers, node.output
        whole, store = self.placements.get(output, (output, None))
        refs = [buffers[value] for value in node.inputs]
        if isinstance(node.primitive, Scatter) and whole is output:
            buffers.inherit(node, in_place=output in self.in_place)
        result = buffers.settle(whole, node)
        in_place = output in self.in_place and result == refs[0]
        if buffers.is_half(node) and node.kind in WEIGHTED:
            weights = node.inputs[1]
            if weights.data is not None and weights.dtype == FLOAT32:
                with np.errstate(over="ignore"):  # Validation reports what overflows.
                    refs[1] = Ref(self._constants.block(weights.data.astype(FLOAT16)))
        operands = tuple(
            Operand(ref.block.dtype, value.size, None if ref.walks else ref.block.data)
            for value, ref in zip(node.inputs, refs, strict=True)
        )
        kernel = self._choose(
            Problem(node.primitive, operands, result.block.dtype, traits, store, by_line, ring, in_place)
        )
        arguments, moved = [], output.size * result.block.dtype.itemsize
        for item in kernel.arguments:
            if isinstance(item, int):
                arguments.append(refs[item])
                moved += node.inputs[item].size * refs[item].block.dtype.itemsize
            else:
                arguments.append(Ref(self._constants.block(item)))
                moved += block_bytes(arguments[-1].block)
        if in_place:
            moved = 2 * node.inputs[2].size * result.block.dtype.itemsize
        kernel = replace(kernel, arguments=tuple(range(len(arguments))))  # Lets go of repeated weights.
        return Call(kernel, (*arguments, result), node.sources, node.primitive.flops, moved)

    def chain(self, chain: Chain, nodes: Sequence[Node]) -> Call:
        buffers = self._buffers
        for stage, node in enumerate(nodes[:-1]):
            dtype = buffers.settle(node.output, node).block.dtype
            buffers[node.output] = Ref(Value(chain.ring_shape(stage), dtype))
        staged = replace(chain.traits, staged=True)
        calls = [
            self.call(node, staged, by_line=True, ring=ring_lines(chain.op) * (chain.fed and stage == 1))
            for stage, node in enumerate(nodes)
        ]
        refs = tuple(ref for call in calls for ref in call.refs)
        spared = sum(2 * node.output.size * buffers[node.output].block.dtype.itemsize for node in nodes[:-1])
        return Call(
            schedule_chain(chain, [call.kernel for call in calls], [ref.block.dtype for ref in refs]),
            refs,
            frozenset().union(*(node.sources for node in nodes)),
            sum(call.flops for call in calls),
            sum(call.bytes_moved for call in calls) - spared,
        )
