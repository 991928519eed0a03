"""The IR: a list of primitives and loops in execution order, over values that are each assigned once.

A kernel cannot raise. Where LiteRT would, the lowering adds a check: a boolean that is computed like any
other value. All of a partition's checks are one more output, and a run raises the first that is set. A check
inside a branch is masked by the branch's condition, and one inside a loop ends the loop.

Variables are extra inputs and outputs of a graph. Complex values are only moved; arithmetic is on their
parts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tflgpu_core.errors import OperandError
from tflgpu_kernels.primitives.formula import DType, Map, NDArray, Shape, Step, View, ceil_div
from tflgpu_kernels.primitives.kinds import Fused, Primitive

# In elements: the widest vector that a kernel loads as aligned.
ROW_ALIGNMENT = 16


@dataclass(eq=False, slots=True)
class Value:
    """A row-major buffer. Readers may see it under any shape of the same size. `data` makes it a constant."""

    shape: Shape
    dtype: DType
    data: NDArray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    primitive: Primitive
    inputs: tuple[Value, ...]
    output: Value
    sources: frozenset[int]  # The indices of the file's ops whose work this node does.

    @classmethod
    def copy_of(cls, value: Value, shape: Shape, sources: frozenset[int]) -> Node:
        formula = Map(shape, (Step("load", value.dtype, slot=0, view=View.contiguous(shape)),))
        return cls(formula, (value,), Value(shape, value.dtype), sources)

    @property
    def head(self) -> Primitive:
        return self.primitive.head if isinstance(self.primitive, Fused) else self.primitive

    @property
    def kind(self) -> str:
        return type(self.head).__name__.lower()

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (self.output,)

    def reading(self, substitutes: Mapping[Value, Value]) -> Node:
        return replace(self, inputs=_substituted(self.inputs, substitutes))


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` `steps` times or, if that is None, for as long as the first carried value is true.

    The body takes the carried values and then one row of each sequence. It gives the next carried values
    and then one row of each stack, and it may read any value from before the loop. A row of a sequence or
    a stack is padded at its end to a multiple of `ROW_ALIGNMENT`. A stack may have a spare row in front,
    which lets a value that is both carried and stacked be stored once.
    """

    body: Graph
    steps: int | None
    initial: tuple[Value, ...]
    sequences: tuple[Value, ...]
    finals: tuple[Value, ...]
    stacks: tuple[Value, ...]
    sources: frozenset[int]
    kind = "loop"

    @functools.cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys((*self.initial, *self.sequences, *self.body.captured)))

    @property
    def outputs(self) -> tuple[Value, ...]:
        return *self.finals, *self.stacks

    def reading(self, substitutes: Mapping[Value, Value]) -> Loop:
        nodes = tuple(node.reading(substitutes) for node in self.body.nodes)
        return replace(
            self,
            body=Graph(self.body.inputs, nodes, _substituted(self.body.outputs, substitutes)),
            initial=_substituted(self.initial, substitutes),
            sequences=_substituted(self.sequences, substitutes),
        )


@dataclass(frozen=True, eq=False)
class Variable:
    """State that lasts from one run to the next. The graphs of one model share it by name."""

    name: str
    initial: NDArray


@dataclass(frozen=True)
class Graph:
    """The last inputs are the variables as a run finds them, and the last outputs as it leaves them.

    If there are `checks`, the output before those has a boolean for each: whether to raise with its message.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node | Loop, ...]
    outputs: tuple[Value, ...]
    variables: tuple[Variable, ...] = ()
    checks: tuple[str, ...] = ()

    @property
    def captured(self) -> list[Value]:
        """What the graph reads but neither takes nor computes."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        read = (*(value for node in self.nodes for value in node.inputs), *self.outputs)
        return [value for value in dict.fromkeys(read) if value not in own]

    def count_nodes(self) -> int:
        return sum(node.body.count_nodes() if isinstance(node, Loop) else 1 for node in self.nodes)


def checked(results: list[NDArray], checks: Sequence[str]) -> list[NDArray]:
    """Raises the first check that a run failed. Takes and gives results without the variables."""
    if not checks:
        return results
    *outputs, failed = results
    if failed.any():
        raise OperandError(checks[int(failed.argmax())])
    return outputs


def row_pitch(size: int) -> int:
    return ceil_div(size, ROW_ALIGNMENT) * ROW_ALIGNMENT


def _substituted(values: tuple[Value, ...], substitutes: Mapping[Value, Value]) -> tuple[Value, ...]:
    return tuple(substitutes.get(value, value) for value in values)
