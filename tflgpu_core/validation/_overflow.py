"""Finds the tensors that do not fit in fp16, and whether their overflowing changes the model's outputs.

Other runtimes store what this engine keeps in registers, so the question is put to the CPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tflgpu_core.errors import InterpreterError
from tflgpu_core.inputs.steps import Steps
from tflgpu_core.targets.opencl.precision import ops_in_float
from tflgpu_core.tflite.constants import constant_data
from tflgpu_core.tflite.dataflow import downstream, name_of
from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.model import Operator, Subgraph, Tensor
from tflgpu_core.validation.compare import Comparison, Place, Subject
from tflgpu_core.validation.outputs import OutputJudge
from tflgpu_core.validation.reference import Reference, Run, edit_for_reference, run_on_cpu
from tflgpu_core.validation.tolerances import Tolerance
from tflgpu_core.validation.trace import Frame, Sample, Trace
from tflgpu_kernels.primitives.formula import NDArray

_MOST_TRIALS = 16  # Each is a run on the CPU. The first settles the verdict, and the others who is to blame.
_LARGEST = float(np.finfo(np.float16).max)
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED", "BATCH_MATMUL")


class _Overflow(NamedTuple):
    subgraph: Subgraph
    operator: Operator
    tensor: int
    row: Comparison


def judge_overflows(
    trace: Trace, steps: Steps, reference: Reference, tolerances: Sequence[Tolerance]
) -> list[Comparison]:
    """One row for each such tensor, at its first sample that overflows. It passes if that does no harm."""
    found, trials = _find(trace), 0

    def harmless(overflows: list[_Overflow]) -> bool:
        graph = edit_for_reference(trace.plan)
        for subgraph, _, index, _ in overflows:
            _make_overflow(graph.file.graphs[subgraph.index], subgraph.tensors[index])
        try:
            outputs = run_on_cpu(graph.standalone(), steps, reference.kernel_set)
        except InterpreterError:
            return False
        runs = [Run(step, False, arrays) for step, arrays in enumerate(outputs)]
        return all(row.passed for row in OutputJudge(trace.plan, runs, tolerances).strictly([reference])[1])

    # A mask that does no harm must not take the blame for a sum that does.
    accepted, pending = list[_Overflow](), [found] if found else []
    while pending and trials < _MOST_TRIALS:
        some, trials = pending.pop(), trials + 1
        if harmless(accepted + some):
            accepted += some
        elif len(some) > 1:
            pending += some[len(some) // 2 :], some[: len(some) // 2]
    return [
        replace(each.row, passed=True, allowed_l2=math.inf) if each in accepted else each.row
        for each in found
    ]


def _find(trace: Trace) -> list[_Overflow]:
    found: dict[tuple[int, int], _Overflow] = {}
    in_float = ops_in_float(trace.plan)
    for frame in trace.frames:
        subgraph, infinite = frame.subgraph, _after_infinities(trace, frame)
        for operator in subgraph.operators if frame.caller else trace.plan.device_ops:
            if (frame.caller or operator).index in in_float:
                continue
            for sample, index, values in _stored_by(frame, operator):
                # Some of LiteRT's kernels clamp an infinity to the largest float.
                sizes, end = np.abs(values), np.finfo(np.float32).max if index in infinite else np.inf
                largest = float(sizes.max(initial=0, where=sizes < end))
                if largest > _LARGEST and (subgraph.index, index) not in found:
                    name, when = name_of(subgraph.tensors[index]), (sample.step, False, sample.iteration)
                    place = Place("overflow", name, None, subgraph.index, operator.index, *when)
                    with np.errstate(over="ignore"):
                        row = Subject(place, values.astype(np.float16).astype(np.float32)).within(values, 0.0)
                    fault = f"it reaches {largest:.6g} on the CPU, and fp16 ends at {_LARGEST:.0f}"
                    found[subgraph.index, index] = _Overflow(
                        subgraph, operator, index, replace(row, passed=False, fault=fault)
                    )
    return list(found.values())


def _after_infinities(trace: Trace, frame: Frame) -> set[int]:
    """The tensors that one with an infinity has a bearing on."""
    subgraph, scope = frame.subgraph, trace.plan.scope

    def is_infinite(tensor: Tensor) -> bool:
        if tensor.type != "FLOAT32":
            return False
        if tensor.raw is not None:
            return bool(np.isinf(constant_data(tensor)).any())
        if not frame.caller and scope.is_static(tensor.index):
            return bool(np.isinf(scope.builder.static_data(scope.stored(tensor.index))).any())
        return any(np.isinf(sample.values.get(tensor.index, 0)).any() for sample in frame.samples)

    infinite = {tensor.index for tensor in subgraph.tensors if is_infinite(tensor)}
    return downstream(subgraph, [op for op in subgraph.operators if not infinite.isdisjoint(op.inputs)])


def _make_overflow(graph: GraphEditor, tensor: Tensor) -> None:
    """Turns what is beyond the range into an infinity, in this result or these weights."""
    if tensor.raw is not None:
        values = constant_data(tensor)
        graph.fill(tensor.index, np.where(np.abs(values) > _LARGEST, np.copysign(np.inf, values), values))
        return
    value = graph.like(tensor.index)
    with graph.replacing(graph.producer(tensor.index)) as node:
        node.outputs = [value.index if index == tensor.index else index for index in node.outputs]
        graph.place(node)
        for name, sign, result in (
            ("GREATER", 1, graph.like(tensor.index)),
            ("LESS", -1, graph[tensor.index]),
        ):
            beyond = graph.op(name, value, sign * _LARGEST, into=graph.like(tensor.index, "bool"))
            value = graph.op("SELECT_V2", beyond, sign * np.inf, value, into=result)


def _stored_by(frame: Frame, operator: Operator) -> Iterator[tuple[Sample, int, NDArray]]:
    """The op's float weights and results. Other constants, such as the limits of a clamp, may be huge."""
    tensors = frame.subgraph.tensors
    for index in operator.inputs[1:2] if operator.name in _WEIGHTED else ():
        if tensors[index].raw is not None and tensors[index].type == "FLOAT32":
            yield frame.samples[0], index, constant_data(tensors[index])
    for sample in frame.samples:
        for index in operator.outputs:
            if index in sample.values and tensors[index].type == "FLOAT32":
                yield sample, index, sample.values[index]
