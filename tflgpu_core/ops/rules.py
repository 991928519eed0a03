"""Support rules. A rule's sentence is both the reason for a refusal and its line in the docs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tflgpu_core.ops.op import Op
from tflgpu_core.tflite.blockwise import blocks_of
from tflgpu_core.tflite.model import NARROW_FLOATS, PACKED_BITS, Tensor


@dataclass(frozen=True)
class Rule:
    sentence: str
    holds: Callable[[Op], bool]


def rule(sentence: str) -> Callable[[Callable[[Op], bool]], Rule]:
    return lambda holds: Rule(sentence, holds)


def known(position: int, role: str) -> Rule:
    """For an input that the lowering reads at compile time."""
    return Rule(
        f"the {role} must be known at compile time", lambda op: not op.has(position) or op.is_static(position)
    )


def is_float(tensor: Tensor) -> bool:
    return tensor.type == "FLOAT32" or tensor.type in NARROW_FLOATS


def is_real(tensor: Tensor) -> bool:
    return is_float(tensor) or tensor.quantization is not None or tensor.details is not None


@rule("the result must be a float or quantised")
def real_result(op: Op) -> bool:
    return is_real(op.output())


_DEVICE_TYPES = {"BOOL", "INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32", "INT64"}
_ON_COMPLEX = """
    RFFT2D REAL IMAG COMPLEX_ABS MUL CAST SHAPE RANK WHILE IF STABLEHLO_COMPOSITE
    RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE REVERSE_V2 BROADCAST_TO TILE PAD PADV2
    SLICE STRIDED_SLICE GATHER GATHER_ND CONCATENATION PACK UNPACK SPLIT SPLIT_V
"""
# The other types, with the ops that take each.
_TAKEN_BY = {
    "RESOURCE": ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "WHILE", "IF"),
    "UINT64": ("BITCAST", "STABLEHLO_RNG_BIT_GENERATOR"),
    "COMPLEX64": _ON_COMPLEX.split(),
}


@rule(
    "tensors must be bool, floats of up to 32 bits or integers; "
    "integers of less than a byte only as constants; uint64 only as random bits or in a BITCAST; "
    "complex64 only where it is made, moved, multiplied, cast or taken apart"
)
def device_types(op: Op) -> bool:
    constant = all(map(op.is_static, op.positions))
    return all(
        (constant or tensor.raw is not None)
        if tensor.type in PACKED_BITS
        else is_float(tensor)
        or tensor.type in _DEVICE_TYPES
        or op.operator.name in _TAKEN_BY.get(tensor.type, ())
        for tensor in op.tensors
    )


def _with_intermediates(op: Op) -> list[Tensor]:
    return [*op.tensors, *(op.scope.subgraph.tensors[index] for index in op.operator.intermediates)]


# The input that may be quantised by blocks.
_BLOCKWISE_AT = {"FULLY_CONNECTED": 1, "BATCH_MATMUL": 1, "EMBEDDING_LOOKUP": 1, "DEQUANTIZE": 0}


@rule(
    "quantisation must be per tensor or per channel, not multi-axis or custom; per block only with constant "
    f"scales, for the constant weights of {', '.join(_BLOCKWISE_AT)}, and with no integer bias or sums"
)
def plain_quantization(op: Op) -> bool:
    specified = getattr(op.operator.options, "quantSpec", None)
    detailed = [tensor for tensor in _with_intermediates(op) if tensor.details]
    position = _BLOCKWISE_AT.get(op.operator.name)
    if position is not None and op.has(position) and detailed == [op.tensor(position)]:
        is_integer = any(tensor.type in ("INT32", "INT64") for tensor in op.tensors[position:])
        if blocks_of(op.scope.subgraph, op.tensor(position)) and not is_integer:
            detailed = []
    return not detailed and (specified is None or not len(specified))


@rule("scales must be finite, and only a tensor that declares its shape may have several")
def usable_scales(op: Op) -> bool:
    return all(tensor.has_usable_scales for tensor in _with_intermediates(op))


COMMON_RULES = (device_types, plain_quantization, usable_scales)
