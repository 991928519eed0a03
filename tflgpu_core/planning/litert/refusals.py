"""What the accelerator leaves to the CPU."""

from __future__ import annotations

import math

from ai_edge_litert.schema_py_generated import ActivationFunctionType

from tflgpu_core.planning.litert import kernels
from tflgpu_core.planning.litert.kernels import (
    BINARY,
    PADS,
    POOLS,
    REDUCTIONS,
    RELUS,
    RESIZES,
    SELECTS,
    UNARY,
)
from tflgpu_core.planning.litert.node import Node
from tflgpu_core.planning.litert.rule import ANY_OP, FOLD, RANK_4, Table
from tflgpu_core.tflite.blockwise import has_shape

REFUSALS = Table()
rule = REFUSALS.rule
_NEW_SHAPE, _SHAPE_ONLY, _INDEXED = (
    "EXPAND_DIMS SQUEEZE",
    "FILL RANK SHAPE ZEROS_LIKE",
    "GATHER_ND SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND",
)
_STATE = "ASSIGN_VARIABLE CALL_ONCE READ_VARIABLE VAR_HANDLE"
_WITH_OWN_CURE = {
    *f"{_NEW_SHAPE} {_SHAPE_ONLY} {_INDEXED} {_STATE} BROADCAST_TO RELU_0_TO_1 IF WHILE".split()
}
_NO_KERNEL = "the accelerator has no kernel for this op"


@rule(ANY_OP, "it lacks an operand, or an axis, that its kernel needs", "export the model again")
def malformed(node: Node) -> bool:
    """The profile also reports this when another rule looks for what is not there."""
    if node.name in REDUCTIONS.split():
        return any(not -node[0].rank <= axis < node[0].rank for axis in node[1].values)
    return node.name in kernels.MAX_VERSIONS and not (node.inputs and node.outputs)


@rule(ANY_OP, _NO_KERNEL, "compose it of ops that it has, or run it outside the model")
def no_kernel(node: Node) -> bool:
    if node.operator.is_custom and node.name.isupper():  # It may borrow a builtin's name.
        return True
    return node.name not in kernels.MAX_VERSIONS and node.name not in _WITH_OWN_CURE


@rule(_NEW_SHAPE, _NO_KERNEL, "use RESHAPE")
def no_squeeze(node: Node) -> bool:
    return True


@rule(_SHAPE_ONLY, _NO_KERNEL, "export with fixed input shapes, so that it is folded")
def no_shape_ops(node: Node) -> bool:
    return True


@rule(_INDEXED, _NO_KERNEL, "use a GATHER with flat indices")
def no_gather_nd(node: Node) -> bool:
    return True


@rule("BROADCAST_TO", _NO_KERNEL, "use TILE")
def no_broadcast_to(node: Node) -> bool:
    return True


@rule("RELU_0_TO_1", _NO_KERNEL, "use MAXIMUM and MINIMUM")
def no_relu_0_to_1(node: Node) -> bool:
    return True


@rule(_STATE, "the accelerator has no resource variables", "pass the state as inputs and outputs")
def no_resources(node: Node) -> bool:
    return True


@rule("IF WHILE", "the accelerator has no control flow", "unroll loops, and SELECT between branches")
def no_control_flow(node: Node) -> bool:
    return True


@rule(ANY_OP, "a tensor has a rank above 4", "merge neighbouring axes")
def rank_above_4(node: Node) -> bool:
    return any(each.rank > 4 for each in node.operands)


@rule(ANY_OP, "the kernel does not take these types", "compute in float32, with int32 for indices")
def tensor_type(node: Node) -> bool:
    return node.name in kernels.MAX_VERSIONS and not kernels.takes_types(node)


@rule(ANY_OP, "the op's version is newer than the kernel's", "compute in float32, at rank 4 or less")
def op_version(node: Node) -> bool:
    return node.operator.version > kernels.MAX_VERSIONS.get(node.name, node.operator.version)


@rule(
    f"{UNARY} {BINARY} {RELUS} {REDUCTIONS} {PADS} {POOLS} {RESIZES} ARG_MAX CAST DEPTH_TO_SPACE GATHER "
    "HARD_SWISH QUANTIZE RESHAPE REVERSE_V2 SLICE SOFTMAX SPACE_TO_DEPTH SPLIT_V TILE TOPK_V2 TRANSPOSE",
    "all of its inputs are constants",
    FOLD,
)
def constants_only(node: Node) -> bool:
    return not node.runtime_inputs


@rule(
    f"{REDUCTIONS} {PADS} {RESIZES} ARG_MAX CUMSUM PRELU RESHAPE REVERSE_V2 SLICE SPLIT_V STRIDED_SLICE "
    "TILE TOPK_V2 TRANSPOSE",
    "an input after the first is not a constant",
    "store it as a constant",
)
def runtime_parameter(node: Node) -> bool:
    return not all(each.is_constant for each in node.inputs[1:])


@rule(
    "BATCH_MATMUL CONV_2D FULLY_CONNECTED",
    "its first input is a constant",
    "swap the operands and transpose, or make the constant an input",
)
def constant_first_input(node: Node) -> bool:
    return node[0].is_constant


@rule(
    f"{kernels.CONVOLUTIONS} FULLY_CONNECTED",
    "both its weights and its bias arrive at run time",
    "add the bias with an ADD",
)
def runtime_weights_and_bias(node: Node) -> bool:
    return len(node.runtime_inputs) > 2


@rule("TRANSPOSE_CONV", "its bias arrives at run time", "add the bias with an ADD")
def transposed_runtime_bias(node: Node) -> bool:
    return node.has(3) and not node[3].is_constant


@rule(BINARY, "both of its inputs are the same tensor", "RESHAPE one of them into a copy")
def same_operand_twice(node: Node) -> bool:
    return node.name not in ("ADD", "ADD_N", "MUL") and node[0].tensor is node[1].tensor


@rule(BINARY, "a run-time operand of rank 0 is broadcast", "RESHAPE it to rank 1")
def runtime_scalar(node: Node) -> bool:
    return not node.constants and (node[0].rank == 0) != (node[1].rank == 0)


@rule(BINARY, "its single constant is neither real nor int32", "compute in float32 or int32")
def scalar_type(node: Node) -> bool:
    return any(each.size == 1 and not each.is_real and each.type != "INT32" for each in node.constants)


@rule("STABLEHLO_COMPOSITE", "the accelerator has no kernel for this composite", "inline its decomposition")
def no_composite(node: Node) -> bool:
    return node.composite not in kernels.NATIVE_COMPOSITES or node[0].rank < 2


@rule(ANY_OP, "its fused activation is SIGN_BIT", "use a comparison")
def sign_bit(node: Node) -> bool:
    return bool(node.activation == ActivationFunctionType.SIGN_BIT)


@rule("BATCH_MATMUL", "it broadcasts a batch axis", "TILE the smaller operand")
def matmul_broadcast(node: Node) -> bool:
    if node[1].is_constant and node[1].rank == 2:
        return False
    return len({math.prod(each.shape[:-2]) for each in node.operands}) > 1


@rule("FULLY_CONNECTED", "its weights are uint8", "requantise them to int8")
def uint8_dense(node: Node) -> bool:
    return node[1].type == "UINT8"


@rule("FULLY_CONNECTED", "it has a bias, and weights in blocks of a given shape", "add the bias with an ADD")
def shaped_blocks_bias(node: Node) -> bool:
    return node.has(2) and has_shape(node[1].tensor)


@rule("EMBEDDING_LOOKUP", "its table is quantised by blocks of a given shape", "give each row one scale")
def shaped_blocks_table(node: Node) -> bool:
    return has_shape(node[1].tensor)


@rule("EMBEDDING_LOOKUP", "its quantised table has rank 3", "flatten its rows, and RESHAPE the result")
def quantized_table_rank(node: Node) -> bool:
    return node[1].is_quantized and node[1].rank == 3


@rule(
    "DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER",
    "a constant operand is stored as float16",
    "store it as float32",
)
def half_operand(node: Node) -> bool:
    is_half_table = node.name == "EMBEDDING_LOOKUP" and node[1].type == "FLOAT16"
    return is_half_table or any(each.is_half_constant for each in node.inputs)


@rule("PADV2", "its value is a boolean or an int16", "use CONCATENATION")
def pad_value_type(node: Node) -> bool:
    return node.has(2) and node[2].type in ("BOOL", "INT16")


@rule("ADD_N", "it does not have exactly two inputs", "use a chain of ADD")
def add_n_count(node: Node) -> bool:
    return len(node.inputs) != 2


@rule("DEPTH_TO_SPACE SPACE_TO_DEPTH", "its block size is 1", "remove the op")
def block_size_1(node: Node) -> bool:
    return bool(node.option("blockSize") == 1)


@rule("DEQUANTIZE", "it decodes a constant of rank 0 or 1", FOLD)
def dequantized_vector(node: Node) -> bool:
    return node[0].is_constant and node[0].rank < 2 and not node.output.is_constant


@rule(ANY_OP, "a run-time tensor has a scale for each channel", "quantise activations with one scale")
def per_channel_activation(node: Node) -> bool:
    return any(each.scales > 1 for each in (*node.runtime_inputs, *node.outputs))


@rule("DEQUANTIZE", "its run-time input has no scale", "use CAST")
def dequantize_without_scale(node: Node) -> bool:
    return not node[0].is_constant and not node[0].is_quantized


@rule("DYNAMIC_UPDATE_SLICE", "its start indices are constant", "use SLICE and CONCATENATION")
def constant_update_start(node: Node) -> bool:
    return node[2].is_constant


@rule("GATHER", "its indices are not int32 of rank 1", "flatten them, and RESHAPE the result")
def gather_indices(node: Node) -> bool:
    return node[1].rank != 1 or node[1].type != "INT32"


@rule("ONE_HOT", "its new axis is not the last", "add the axis last, and TRANSPOSE")
def one_hot_axis(node: Node) -> bool:
    return node.option("axis") != -1 or (node[0].rank == 4 and node[0].shape[3] != 1)


@rule(PADS, "its input has a rank below 3", RANK_4)
def pad_rank(node: Node) -> bool:
    return node[0].rank < 3


@rule("MIRROR_PAD", "its mode is SYMMETRIC", "use a GATHER with constant indices")
def symmetric_pad(node: Node) -> bool:
    return bool(node.option("mode"))


@rule("PRELU", "its slope is neither one per channel nor one per element", "use MAXIMUM, MINIMUM and MUL")
def prelu_slope(node: Node) -> bool:
    source, slope = node[0].bhwc, node[1].shape
    if slope and math.prod(slope[:-1]) == 1:
        return slope[-1] != source[3]
    return len(slope) < 3 or math.prod(slope[:-3]) != 1 or slope[-3:] != source[1:]


@rule(SELECTS, "one of its values is broadcast, and is no scalar", "TILE it to the result's shape")
def select_broadcast(node: Node) -> bool:
    return any(each.shape not in ((), (1,), node.output.shape) for each in (node[1], node[2]))


@rule("SOFTMAX", "its beta is not 1", "multiply the input by beta")
def softmax_beta(node: Node) -> bool:
    return bool(node.option("beta") != 1)


@rule("STRIDED_SLICE", "it drops or adds an axis, or has an ellipsis", "use SLICE and RESHAPE")
def slice_masks(node: Node) -> bool:
    return any(node.option(mask) for mask in ("shrinkAxisMask", "newAxisMask", "ellipsisMask"))


@rule("STRIDED_SLICE", "a stride is negative", "use REVERSE_V2")
def slice_backwards(node: Node) -> bool:
    return min(node[3].values, default=1) < 0


@rule("STRIDED_SLICE", "a bound lies outside the tensor", "clamp the bounds")
def slice_bounds(node: Node) -> bool:
    bounds = zip(
        node[0].shape, node[1].values, node[2].values, node[3].values, node.output.shape, strict=False
    )
    for axis, (size, begin, end, stride, expected) in enumerate(bounds):
        first = 0 if node.option("beginMask") >> axis & 1 else begin + size * (begin < 0)
        stop = size if node.option("endMask") >> axis & 1 else end + size * (end < 0)
        if stride > 0 and -((first - stop) // stride) != expected:
            return not slice_masks.applies(node)
    return False


@rule("TRANSPOSE", "its input has a rank below 2", "remove the op")
def transpose_rank(node: Node) -> bool:
    return node[0].rank < 2
