"""Finds the tensors that do not fit in fp16, whether or not this engine happens to store them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tflgpu_core.tflite._constants import constant_data
from tflgpu_core.tflite._model import Operator
from tflgpu_core.validation._compare import Comparison, Place, Subject
from tflgpu_core.validation._dataflow import device_ops, name_of
from tflgpu_core.validation._trace import Frame, Sample, Trace
from tflgpu_kernels._formula import NDArray

_LARGEST = float(np.finfo(np.float16).max)
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED", "BATCH_MATMUL")


def find_overflows(trace: Trace) -> list[Comparison]:
    """One row for each such tensor, at its first sample that overflows, against its own values as halves."""
    found: dict[tuple[int, int], Comparison] = {}
    for frame in trace.frames:
        subgraph = frame.subgraph
        for operator in subgraph.operators if frame.caller else device_ops(trace.plan):
            if trace.plan.options.keeps_fp32(frame.caller or operator):
                continue
            for sample, index, values in _stored_by(frame, operator):
                largest = float(np.abs(values).max(initial=0, where=np.isfinite(values)))
                if largest > _LARGEST and (subgraph.index, index) not in found:
                    name = name_of(subgraph.tensors[index])
                    place = Place(
                        "overflow",
                        name,
                        None,
                        subgraph.index,
                        operator.index,
                        sample.step,
                        False,
                        sample.iteration,
                    )
                    with np.errstate(over="ignore"):
                        row = Subject(place, values.astype(np.float16).astype(np.float32)).within(values, 0.0)
                    fault = f"it reaches {largest:.6g} on the CPU, and fp16 ends at {_LARGEST:.0f}"
                    found[subgraph.index, index] = replace(row, passed=False, fault=fault)
    return list(found.values())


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
