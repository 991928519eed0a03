"""What must hold of any model, whichever device runs it. Each op checks its own shapes as it is lowered."""

from __future__ import annotations

import numpy as np

from tflgpu_core._errors import InvalidModelError
from tflgpu_core._limits import Limits
from tflgpu_core.tflite._model import ABSENT, DTYPES, PACKED_BITS, Model, Subgraph, Tensor
from tflgpu_kernels._formula import Shape


def check_index(index: int, count: int, owner: str, kind: str) -> None:
    if not 0 <= index < count:
        raise InvalidModelError(f"{owner} refers to {kind} {index}, but there are only {count}")


def check_size(tensor: Tensor, shape: Shape, limits: Limits) -> None:
    """For a shape that the file declares, that the user binds or that an op computes."""
    if len(shape) > limits.rank:
        limits.check("rank", len(shape), f"the rank of {tensor}")
    if (size := tensor.bytes_as(shape)) > limits.tensor_bytes:
        limits.check("tensor_bytes", size, f"the bytes of {tensor}, {tensor.type}{list(shape)}")


def check_model(model: Model) -> None:
    if not model.subgraphs:
        raise InvalidModelError("the model has no subgraph")
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors:
            check_size(tensor, tensor.shape, model.limits)
            _check_tensor(tensor)
        _check_data_flow(subgraph)
    inputs = [set(subgraph.inputs) for subgraph in model.subgraphs]
    for name, signature in model.signatures.items():
        check_index(signature.subgraph, len(model.subgraphs), f"signature {name!r}", "subgraph")
        for index in signature.inputs.values():
            if index not in inputs[signature.subgraph]:
                raise InvalidModelError(f"signature {name!r} takes tensor {index}, which is not an input")


def _check_tensor(tensor: Tensor) -> None:
    if min(tensor.shape, default=0) < 0:
        raise InvalidModelError(f"{tensor} has a negative dimension: {list(tensor.shape)}")
    if tensor.raw is not None and tensor.type in DTYPES and tensor.sparsity is None:
        bits = PACKED_BITS.get(tensor.type, 8 * DTYPES[tensor.type].itemsize)
        needed = -(-tensor.size * bits // 8)
        if tensor.raw.size < needed or (tensor.raw.size > needed and tensor.type not in PACKED_BITS):
            raise InvalidModelError(
                f"{tensor} is {tensor.type}{list(tensor.shape)} and needs {needed:,} bytes, "
                f"but its buffer has {tensor.raw.size:,}"
            )
    if (quantization := tensor.quantization) is None:
        return
    count = quantization.scale.size
    if not np.isfinite(quantization.scale).all():
        raise InvalidModelError(f"{tensor} has a quantisation scale that is not finite")
    if quantization.zero_point.size not in (1, count):
        raise InvalidModelError(f"{tensor} has {count} scales but {quantization.zero_point.size} zero points")
    # Old converters give a bias the axis of its weights; a vector has only one that can be meant.
    axis = 0 if len(tensor.shape) == 1 else quantization.axis
    if count > 1 and (axis < 0 or tensor.shape[axis : axis + 1] != (count,)):
        raise InvalidModelError(f"{tensor} has {count} scales along axis {axis} of {list(tensor.shape)}")


def _check_data_flow(subgraph: Subgraph) -> None:
    """Every index is in range, and each tensor is written once, before it is read."""
    tensors = subgraph.tensors
    for index in (*subgraph.inputs, *subgraph.outputs):
        check_index(index, len(tensors), f"subgraph {subgraph.index}", "tensor")
    writers = {}
    for operator in subgraph.operators:
        for index in (
            *(index for index in operator.inputs if index != ABSENT),
            *operator.outputs,
            *operator.intermediates,
        ):
            if not 0 <= index < len(tensors):
                check_index(index, len(tensors), str(operator), "tensor")
        for index in operator.outputs:
            if index in writers or tensors[index].raw is not None:
                raise InvalidModelError(f"{operator} writes {tensors[index]}, which already has a value")
            writers[index] = operator
    for index in subgraph.inputs:
        if index in writers:
            raise InvalidModelError(f"{writers[index]} writes {tensors[index]}, which is an input")
    for operator in subgraph.operators:
        for index in operator.inputs:
            if index in writers and writers[index].index >= operator.index:
                raise InvalidModelError(
                    f"{operator} reads {tensors[index]} before {writers[index]} writes it"
                )
