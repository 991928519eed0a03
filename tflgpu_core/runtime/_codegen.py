"""Chooses how each value is stored, and schedules each node as a kernel."""

from __future__ import annotations

from dataclasses import dataclass

from tflgpu_core.graph._ir import Graph, Node, Value
from tflgpu_kernels._formula import FLOAT16, FLOAT32, DType, NDArray
from tflgpu_kernels._kernel import Kernel, Operand, Target
from tflgpu_kernels._schedule import schedule

_WEIGHTED = ("conv", "depthwise", "matmul")


@dataclass(frozen=True)
class Call:
    node: Node
    kernel: Kernel
    arguments: list[Value | NDArray]  # The result comes last. An array is a constant.


@dataclass(frozen=True)
class Code:
    graph: Graph
    calls: list[Call]
    storage: dict[Value, DType]  # Of every value that is not a constant.

    def bytes_of(self, argument: Value | NDArray) -> int:
        return (
            argument.size * self.storage[argument].itemsize
            if isinstance(argument, Value)
            else argument.nbytes
        )


def generate(graph: Graph, target: Target, precision: str) -> Code:
    """In fp16, weights and inner activations are stored as halves; all arithmetic is in float."""
    half = precision == "fp16"
    storage = {value: value.dtype for value in (*graph.inputs, *graph.outputs) if value.data is None}
    calls = []
    for node in graph.nodes:
        storage.setdefault(
            node.output, FLOAT16 if half and node.output.dtype == FLOAT32 else node.output.dtype
        )
        operands = []
        for slot, value in enumerate(node.inputs):
            if value.data is None:
                operands.append(Operand(storage[value]))
            elif half and slot == 1 and node.kind in _WEIGHTED:
                operands.append(Operand(FLOAT16, value.data.astype(FLOAT16)))
            else:
                operands.append(Operand(value.dtype, value.data))
        kernel = schedule(node.primitive, operands, storage[node.output], target)
        sources = [
            value if item.data is None else item.data
            for value, item in zip(node.inputs, operands, strict=True)
        ]
        arguments = [
            sources[argument] if isinstance(argument, int) else argument for argument in kernel.arguments
        ]
        calls.append(Call(node, kernel, [*arguments, node.output]))
    return Code(graph, calls, storage)
