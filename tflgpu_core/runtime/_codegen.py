"""Chooses where and as what each value is stored, and schedules each node as a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tflgpu_core.graph._ir import Graph, Loop, Node, Value, row_pitch
from tflgpu_core.runtime._code import Call, Code, Instruction, Move, Ref, Repeat, block_bytes
from tflgpu_core.runtime._constant_pool import ConstantPool
from tflgpu_core.runtime._locality import Links, Placement, dissolve_concats, find_chains
from tflgpu_core.runtime._one_kernel import in_one_kernel
from tflgpu_kernels._chain import Chain, ring_lines, schedule_chain
from tflgpu_kernels._formula import FLOAT16, FLOAT32
from tflgpu_kernels._kernel import Kernel, Operand, Target
from tflgpu_kernels._loop import Walk, runs_best_in_one_kernel
from tflgpu_kernels._schedule import Problem

_WEIGHTED = ("conv", "depthwise", "matmul")
# These may store their results while the nodes before them still run; see `_locality.py`.
_EARLY_WRITERS = ("concat", "conv", "depthwise")

# Picks one of the kernels that solve a problem.
Chooser = Callable[[Problem], Kernel]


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
    return _Generator(graph, precision == "fp16", in_float, choose).code(target)


class _Generator:
    def __init__(self, graph: Graph, half: bool, in_float: frozenset[int], choose: Chooser) -> None:
        self._choose = choose
        self._graph, self._half, self._in_float = graph, half, in_float
        self._homes: dict[Value, Ref] = {}  # For the values that are not blocks themselves.
        self._placements: dict[Value, Placement] = {}
        self._constants = ConstantPool()
        self._at_an_edge = set(_edges(graph))

    def code(self, target: Target) -> Code:
        graph, count = self._graph, len(self._graph.variables)
        inputs, old = _split(graph.inputs, len(graph.inputs) - count)
        outputs, new = _split(graph.outputs, len(graph.outputs) - count)
        changes = {
            before: after
            for before, after in zip(old, new, strict=True)
            if before is not after and before.size
        }
        # A variable whose old value is still wanted at the end is set aside before any is overwritten.
        saved = {
            value: Value(value.shape, value.dtype)
            for value in (*outputs, *changes.values())
            if value in changes
        }
        self._write_in_place({before: after for before, after in changes.items() if before not in saved})
        instructions = self._run(graph, 0, target)
        instructions += (Move(Ref(value), Ref(copy), value.size) for value, copy in saved.items())
        for before, after in changes.items():
            if (source := self._ref(saved.get(after, after))).block is not before:
                instructions.append(Move(source, Ref(before), before.size))
        results = [self._ref(saved.get(value, value)).block for value in outputs]
        return Code(list(inputs), instructions, results, dict(zip(old, graph.variables, strict=True)))

    def _write_in_place(self, changes: dict[Value, Value]) -> None:
        """Lets a node store a variable's next value directly, if nothing reads the old one from then on."""
        last_read: dict[Value, int] = {}
        written: dict[Value, int] = {}
        for position, node in enumerate(self._graph.nodes):
            last_read |= dict.fromkeys(node.inputs, position)
            if isinstance(node, Node) and node.kind in _EARLY_WRITERS:
                continue
            # A loop stores its final values when it has done all its reading.
            written |= (
                dict.fromkeys(node.finals, position + 1)
                if isinstance(node, Loop)
                else {node.output: position}
            )
        for before, after in changes.items():
            if written.get(after, -1) > last_read.get(before, -1):
                self._homes.setdefault(after, Ref(before))

    def _ref(self, value: Value) -> Ref:
        return self._homes.get(value) or Ref(value)

    def _run(self, graph: Graph, depth: int, target: Target) -> list[Instruction]:
        nodes, placements = dissolve_concats(graph)
        self._placements |= placements
        instructions: list[Instruction] = []
        for each in nodes if target.staged else find_chains(graph, nodes, target):
            if isinstance(each, Links):
                instructions.append(self._chain(*each))
            else:
                instructions.append(
                    self._loop(each, depth, target) if isinstance(each, Loop) else self._call(each, target)
                )
        return instructions

    def _is_half(self, node: Node) -> bool:
        return self._half and self._in_float.isdisjoint(node.sources)

    def _home(self, value: Value, writer: Node) -> Ref:
        """The first node that writes a value decides its type."""
        if value not in self._homes:
            half = self._is_half(writer) and value.dtype == FLOAT32 and value not in self._at_an_edge
            self._homes[value] = Ref(Value(value.shape, FLOAT16) if half else value)
        return self._homes[value]

    def _chain(self, chain: Chain, nodes: Sequence[Node]) -> Call:
        for stage, node in enumerate(nodes[:-1]):
            dtype = self._home(node.output, node).block.dtype
            self._homes[node.output] = Ref(Value(chain.ring_shape(stage), dtype))
        staged = replace(chain.target, staged=True)
        calls = [
            self._call(node, staged, by_line=True, ring=ring_lines(chain.op) * (chain.fed and stage == 1))
            for stage, node in enumerate(nodes)
        ]
        refs = tuple(ref for call in calls for ref in call.refs)
        spared = sum(
            2 * node.output.size * self._ref(node.output).block.dtype.itemsize for node in nodes[:-1]
        )
        return Call(
            schedule_chain(chain, [call.kernel for call in calls], [ref.block.dtype for ref in refs]),
            refs,
            frozenset().union(*(node.sources for node in nodes)),
            sum(call.flops for call in calls),
            sum(call.bytes_moved for call in calls) - spared,
        )

    def _call(self, node: Node, target: Target, by_line: bool = False, ring: int = 0) -> Call:
        output = node.output
        whole, store = self._placements.get(output, (output, None))
        refs, result = list(map(self._ref, node.inputs)), self._home(whole, node)
        if self._is_half(node) and node.kind in _WEIGHTED:
            weights = node.inputs[1]
            if weights.data is not None and weights.dtype == FLOAT32:
                refs[1] = Ref(self._constants.block(weights.data.astype(FLOAT16)))
        operands = tuple(
            Operand(ref.block.dtype, value.size, None if ref.walks else ref.block.data)
            for value, ref in zip(node.inputs, refs, strict=True)
        )
        kernel = self._choose(
            Problem(node.primitive, operands, result.block.dtype, target, store, by_line, ring)
        )
        arguments, moved = [], output.size * result.block.dtype.itemsize
        for item in kernel.arguments:
            if isinstance(item, int):
                arguments.append(refs[item])
                moved += node.inputs[item].size * refs[item].block.dtype.itemsize
            else:
                arguments.append(Ref(self._constants.block(item)))
                moved += block_bytes(arguments[-1].block)
        kernel = replace(kernel, arguments=tuple(range(len(arguments))))  # Lets go of repeated weights.
        return Call(kernel, (*arguments, result), node.sources, node.primitive.flops, moved)

    def _loop(self, loop: Loop, depth: int, target: Target) -> Instruction:
        body = [node.primitive for node in loop.body.nodes if isinstance(node, Node)]
        if loop.steps and len(body) == len(loop.body.nodes) and runs_best_in_one_kernel(body, target):
            outer = {self._ref(value).block for value in (*loop.inputs, *loop.outputs) if value.data is None}
            homes = dict(self._homes)
            staged = self._repeat(loop, depth, replace(target, staged=True))
            self._homes = homes
            if call := in_one_kernel(staged, depth, outer, target):
                return call
        return self._repeat(loop, depth, target)

    def _repeat(self, loop: Loop, depth: int, target: Target) -> Repeat:
        """No step copies its inputs or its results: the arguments of its kernels move instead."""
        count, steps = len(loop.initial), loop.steps or 0
        (carried, rows), (following, stacked) = (
            _split(loop.body.inputs, count),
            _split(loop.body.outputs, count),
        )

        def row_of(whole: Value, row: Value, lead: int) -> Ref:
            pitch = max(row_pitch(row.size), 1)
            return self._ref(whole).walking(depth, Walk(lead, whole.size // pitch, pitch))

        for row, sequence in zip(rows, loop.sequences, strict=True):
            self._homes[row] = row_of(sequence, row, 0)
        results = {
            row_of(stack, row, stack.shape[0] - steps): row
            for row, stack in zip(stacked, loop.stacks, strict=True)
        }
        histories = {
            row: stack for row, stack in zip(stacked, loop.stacks, strict=True) if stack.shape[0] > steps
        }
        for current, after in zip(carried, following, strict=True):
            # Two rows that take turns, unless every step's value is kept anyway.
            whole = histories.pop(after, None) or Value((2, row_pitch(current.size)), current.dtype)
            self._homes[current] = row_of(whole, current, 0)
            results[row_of(whole, current, 1)] = after
        computed = {value for node in loop.body.nodes for value in node.outputs}
        for home, value in results.items():
            if value in computed:
                self._homes.setdefault(value, home)
        body = self._run(loop.body, depth + 1, target)
        body += (
            Move(self._ref(value), home, value.size)
            for home, value in results.items()
            if self._ref(value) != home
        )
        return Repeat(
            self._moves(loop.initial, carried),
            body,
            self._moves(carried, loop.finals),
            self._ref(carried[0]) if loop.steps is None else loop.steps,
        )

    def _moves(self, sources: Sequence[Value], targets: Sequence[Value]) -> list[Move]:
        pairs = zip(sources, targets, strict=True)
        return [Move(self._ref(source), self._ref(target), source.size) for source, target in pairs]


def _split(values: tuple[Value, ...], count: int) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    return values[:count], values[count:]


def _edges(graph: Graph) -> Iterator[Value]:
    yield from graph.outputs
    for node in graph.nodes:
        if isinstance(node, Loop):
            yield from (*node.initial, *node.sequences, *_edges(node.body))
