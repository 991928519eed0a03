"""Where, and as which type, each value of a graph is stored."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tflgpu_core.graph.ir import Graph, Loop, Node, Value
from tflgpu_core.targets.opencl.codegen.code import Ref
from tflgpu_kernels.primitives.formula import FLOAT16, FLOAT32
from tflgpu_kernels.primitives.kinds import Attention

_SUMMING = {"reduce", "pool", "rowmap"}


class BufferAssignment:
    """A value that was given no buffer is a block itself."""

    def __init__(self, graph: Graph, half: bool, in_float: frozenset[int]) -> None:
        self._half, self._in_float = half, in_float
        self._unrounded = set(_unrounded(graph, in_float) if half else ())
        self._refs: dict[Value, Ref] = {}

    def __getitem__(self, value: Value) -> Ref:
        return self._refs.get(value) or Ref(value)

    def __setitem__(self, value: Value, buffer: Ref) -> None:
        self._refs[value] = buffer

    def offer(self, value: Value, buffer: Ref) -> None:
        """The first offer holds."""
        self._refs.setdefault(value, buffer)

    def is_half(self, node: Node) -> bool:
        return self._half and self._in_float.isdisjoint(node.sources)

    def settle(self, value: Value, writer: Node) -> Ref:
        """The first node that writes a value decides its type."""
        self.offer(value, Ref(Value(value.shape, FLOAT16) if self._rounds(value, writer) else value))
        return self[value]

    def inherit(self, node: Node, in_place: bool) -> None:
        """An update is stored as what it updates is, unless that is narrower than it may be."""
        base, output = self[node.inputs[0]], node.output
        if base.block.dtype == output.dtype or self._rounds(output, node):
            own = output if base.block.dtype == output.dtype else Value(output.shape, FLOAT16)
            self.offer(output, base if in_place else Ref(own))

    def _rounds(self, value: Value, writer: Node) -> bool:
        return self.is_half(writer) and value.dtype == FLOAT32 and value not in self._unrounded

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """Forgets the buffers that the block gives."""
        before = dict(self._refs)
        yield
        self._refs = before


def _unrounded(graph: Graph, in_float: frozenset[int]) -> Iterator[Value]:
    """The values that stay float in fp16."""
    yield from graph.outputs
    writers = {value: node for node in graph.nodes for value in node.outputs}
    for node in graph.nodes:
        if isinstance(node, Loop):
            yield from (*node.initial, *node.sequences, *_unrounded(node.body, in_float))
        elif node.kind == "concat" and node.sources & in_float:  # Other nodes may write its parts.
            yield node.output
        elif node.kind == "softmax":  # It minds the absolute error of logits, and masks make them large.
            yield node.inputs[0]
        elif isinstance(node.head, Attention):  # Its masks and biases are terms of logits.
            yield from node.inputs[len(node.head.views) : len(node.head.operand_sizes)]
        # The terms and sums inside one op, such as the squares of a norm, range wider than its tensors.
        for value in node.inputs:
            writer = writers.get(value)
            if writer and writer.sources & node.sources and {writer.kind, node.kind} & _SUMMING:
                yield value
