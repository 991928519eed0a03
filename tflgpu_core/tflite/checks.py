"""What must hold of any model, whichever device runs it. Each op checks its own shapes as it is lowered."""

from __future__ import annotations

from collections.abc import Iterable

from tflgpu_core.errors import InvalidModelError, UsageError
from tflgpu_core.limits import Limits
from tflgpu_core.tflite.model import ABSENT, DTYPES, PACKED_BITS, Model, Subgraph, Tensor, file_dtype
from tflgpu_core.tflite.references import Referent, references
from tflgpu_kernels.primitives.formula import Shape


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
        _check_indices(subgraph)
        _check_order(subgraph)


def refuse_external_data(subgraphs: Iterable[Subgraph]) -> None:
    """LiteRT's interpreter, which is the reference, would compute on uninitialised memory in its place."""
    for tensor in (tensor for subgraph in subgraphs for tensor in subgraph.tensors):
        if tensor.external_file is not None:
            raise UsageError(
                f"{tensor} keeps its data in an external_buffer, in the file {tensor.external_file[:200]!r}; "
                "tflgpu reads no external buffers, so export the model with its weights inside"
            )


def scale_tensors(tensor: Tensor) -> list[int]:
    """The tensors that hold its scales and zero points, if its quantisation details name any."""
    return [index for _, index in references(tensor.details, Referent.TENSOR) if index != ABSENT]


def _check_tensor(tensor: Tensor) -> None:
    if min(tensor.shape, default=0) < 0:
        raise InvalidModelError(f"{tensor} has a negative dimension: {list(tensor.shape)}")
    if tensor.raw is not None and tensor.type in DTYPES and tensor.sparsity is None:
        bits = PACKED_BITS.get(tensor.type, 8 * file_dtype(tensor.type).itemsize)
        needed = -(-tensor.size * bits // 8)
        if tensor.raw.size < needed:
            raise InvalidModelError(
                f"{tensor} is {tensor.type}{list(tensor.shape)} and needs {needed:,} bytes, "
                f"but its buffer has {tensor.raw.size:,}"
            )
    if (quantization := tensor.quantization) is None:
        return
    count = quantization.scale.size
    if quantization.zero_point.size not in (1, count):
        raise InvalidModelError(f"{tensor} has {count} scales but {quantization.zero_point.size} zero points")
    # Old converters give a bias the axis of its weights; a vector has only one that can be meant.
    axis = 0 if len(tensor.shape) == 1 else quantization.axis
    if count > 1 and (axis < 0 or (tensor.shape and tensor.shape[axis : axis + 1] != (count,))):
        raise InvalidModelError(f"{tensor} has {count} scales along axis {axis} of {list(tensor.shape)}")


def _check_indices(subgraph: Subgraph) -> None:
    tensors = subgraph.tensors
    for index in (*subgraph.inputs, *subgraph.outputs):
        check_index(index, len(tensors), f"subgraph {subgraph.index}", "tensor")
    for tensor in tensors:
        for index in scale_tensors(tensor) if tensor.details else ():
            check_index(index, len(tensors), f"the quantisation of {tensor}", "tensor")
            if scale_tensors(tensors[index]):
                raise InvalidModelError(f"{tensors[index]} holds scales, but has tensors of scales itself")
    for operator in subgraph.operators:
        for index in (
            *(index for index in operator.inputs if index != ABSENT),
            *operator.outputs,
            *operator.intermediates,
        ):
            if not 0 <= index < len(tensors):
                check_index(index, len(tensors), str(operator), "tensor")
        for index in operator.outputs:
            if tensors[index].raw is not None:
                raise InvalidModelError(f"{operator} writes {tensors[index]}, which already has a value")


def _check_order(subgraph: Subgraph) -> None:
    """LiteRT would run ops that are out of order, but on uninitialised memory."""
    first = {index: operator for operator in reversed(subgraph.operators) for index in operator.outputs}
    for index in subgraph.inputs:
        first.pop(index, None)
    for operator in subgraph.operators:
        for index in filter(first.__contains__, operator.reads):
            if first[index].index >= operator.index and not (tensor := subgraph.tensors[index]).is_variable:
                raise InvalidModelError(f"{operator} reads {tensor} before {first[index]} writes it")


def data_flow_fault(subgraph: Subgraph) -> str | None:
    """How the subgraph breaks the rule that each tensor is written once, before it is read."""
    tensors, writers = subgraph.tensors, {}
    for operator in subgraph.operators:
        for index in operator.outputs:
            if index in writers:
                return f"{operator} writes {tensors[index]}, which already has a value"
            writers[index] = operator
    for index in subgraph.inputs:
        if index in writers:
            return f"{writers[index]} writes {tensors[index]}, which is an input"
    for operator in subgraph.operators:
        for index in operator.reads:
            if index in writers and writers[index].index >= operator.index:
                return f"{operator} reads {tensors[index]} before {writers[index]} writes it"
    return None
