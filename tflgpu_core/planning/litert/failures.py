"""What keeps a whole file from loading or running."""

from __future__ import annotations

from tflgpu_core.planning.litert.fusions import runs_as_integer_dense
from tflgpu_core.planning.litert.kernels import BINARY, CONVOLUTIONS, PADS, REDUCTIONS, RESIZES
from tflgpu_core.planning.litert.node import Node
from tflgpu_core.planning.litert.rule import ANY_OP, FOLD, RANK_4, Table
from tflgpu_core.rewrites.expansions import EXPANDED_OPS
from tflgpu_core.tflite.blockwise import has_shape

LOAD_FAILURES = Table()  # Wherever the op would run.
BUILD_FAILURES = Table()  # Only if the op is handed to the accelerator.
rule = BUILD_FAILURES.rule
_FEW_ROWS = 8  # Up to here another kernel is chosen, which builds and is wrong.

# The inputs whose values decide the shape of an op's result.
_SIZING_INPUTS = {
    name: positions
    for positions, names in (
        ((0,), "FILL SPLIT TRANSPOSE_CONV UNIQUE WHERE"),
        ((1,), f"{REDUCTIONS} {PADS} {RESIZES} ARG_MAX ARG_MIN BROADCAST_TO EXPAND_DIMS ONE_HOT RESHAPE"),
        ((1,), "RFFT2D SPARSE_TO_DENSE TILE TOPK_V2 TRANSPOSE"),
        ((2,), "SCATTER_ND"),
        ((1, 2), "BATCH_TO_SPACE_ND SLICE SPACE_TO_BATCH_ND SPLIT_V"),
        ((0, 1, 2), "RANGE"),
        ((1, 2, 3), "STRIDED_SLICE"),
    )
    for name in names.split()
}


@LOAD_FAILURES.rule(ANY_OP, "LiteRT cannot load a variable tensor", "pass the state as inputs and outputs")
def variable_tensor(node: Node) -> bool:
    return any(each.tensor.is_variable for each in node.operands)


@LOAD_FAILURES.rule(
    " ".join(sorted(EXPANDED_OPS)), "LiteRT does not register this custom op", "compose it of builtin ops"
)
def unregistered_op(node: Node) -> bool:
    return node.operator.is_custom


@LOAD_FAILURES.rule(
    " ".join(sorted(_SIZING_INPUTS)),
    "the shape of its result is known only at run time",
    "export with fixed shapes, so that sizes are constants",
)
def dynamic_tensor(node: Node) -> bool:
    inputs = node.operator.inputs
    return any(node.has(at) and inputs[at] not in node.graph.prepared for at in _SIZING_INPUTS[node.name])


@LOAD_FAILURES.rule(
    "CONCATENATION", "LiteRT's own kernel rejects its fused activation", "apply the activation as an op"
)
def concatenation_activation(node: Node) -> bool:
    return bool(node.activation)


@LOAD_FAILURES.rule(
    f"{CONVOLUTIONS} FULLY_CONNECTED",
    "only XNNPACK takes these weights, and LiteRT's own kernel checks them first",
    "quantise them to symmetric int8, with a scale for each output channel",
)
def xnnpack_only_weights(node: Node) -> bool:
    weights = node[1]
    if node.name == "TRANSPOSE_CONV":
        return weights.type == "INT4" and node[2].type == "FLOAT32"
    if node[0].type != "FLOAT32" or not (grid := weights.tensor.quantization):
        return False
    if node.name == "FULLY_CONNECTED":
        return weights.type == "INT8" and bool(grid.zero_point.any())
    is_grouped = node.name == "DEPTHWISE_CONV_2D" or weights.shape[-1] != node[0].shape[-1]
    return is_grouped and weights.scales != weights.shape[grid.axis]


@rule("STABLEHLO_COMPOSITE", "the accelerator crashes on this composite", "inline its decomposition")
def composite_crash(node: Node) -> bool:
    return True


@rule(
    ANY_OP,
    "the accelerator crashes on a quantised result that nothing reads",
    "remove it, or make it an output",
)
def unread_quantized_result(node: Node) -> bool:
    graph = node.graph
    indices = (each.tensor.index for each in node.outputs if each.is_quantized_8)
    return any(index not in graph.outputs and index not in graph.scope.readers for index in indices)


@rule("DEQUANTIZE", "it decodes a constant of rank 2 or 3 into the wrong shape", FOLD)
def dequantized_matrix(node: Node) -> bool:
    source = node[0]
    return (
        source.is_constant and not node.output.is_constant and source.rank in (2, 3) and source.shape[0] > 1
    )


@rule(
    f"{BINARY} CONCATENATION GATHER PACK SELECT SELECT_V2",
    "the accelerator crashes on a constant of int16, or of int8 without a scale",
    "compute in float32 or int32",
)
def constant_type(node: Node) -> bool:
    return any(not each.is_real and each.type not in ("BOOL", "INT32", "INT4") for each in node.constants)


@rule("PADV2", "the accelerator crashes on an integer value without a scale", "use CONCATENATION")
def integer_pad_value(node: Node) -> bool:
    return not node[2].is_real


@rule(
    "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED",
    "the accelerator aborts on a bias that arrives at run time",
    "add the bias with an ADD",
)
def runtime_bias(node: Node) -> bool:
    return node.has(2) and not node[2].is_constant


@rule(
    "DEPTHWISE_CONV_2D",
    "the accelerator crashes on run-time weights with a depth multiplier above 1",
    "store the weights as a float constant",
)
def runtime_multiplier(node: Node) -> bool:
    return not node[1].is_constant and node[1].shape[3] != node[0].shape[3]


@rule("BATCH_MATMUL", "the accelerator aborts on a tensor times itself", "multiply one side by 1 first")
def matmul_with_itself(node: Node) -> bool:
    return node[0].tensor is node[1].tensor and node[0].shape[0] == 1


@rule("SELECT SELECT_V2", "the accelerator aborts if both values are the same tensor", "remove the op")
def select_of_itself(node: Node) -> bool:
    return node[1].tensor is node[2].tensor and not node[1].is_constant


@rule("DYNAMIC_UPDATE_SLICE", "the accelerator aborts on a constant operand or update", "make it an input")
def constant_update(node: Node) -> bool:
    return node[0].is_constant or node[1].is_constant


@rule(
    "EMBEDDING_LOOKUP",
    "the accelerator aborts unless its table has rank 2",
    "flatten its rows, and RESHAPE the result",
)
def table_rank(node: Node) -> bool:
    return node[1].rank != 2


@LOAD_FAILURES.rule(
    "EMBEDDING_LOOKUP",
    "the accelerator crashes on a table that is quantised by blocks of a given size",
    "give each row one scale",
)
def blockwise_table(node: Node) -> bool:
    return node[1].tensor.details is not None and not has_shape(node[1].tensor)


@rule("TOPK_V2", "the accelerator crashes on fewer than 4 values", "PADV2 the axis with the lowest float")
def short_top_k(node: Node) -> bool:
    return node[0].shape[-1] < 4


@rule("CUMSUM", "the accelerator crashes on a negative axis", "count the axis from 0")
def negative_cumsum_axis(node: Node) -> bool:
    return node[1].values[0] + 4 < node[0].rank


@rule("PRELU", "no kernel builds for a slope per element and a batch above 1", "use MAXIMUM, MINIMUM and MUL")
def prelu_batch(node: Node) -> bool:
    return node[0].bhwc[0] > 1 and node[1].size != node[1].shape[-1]


@rule("SELECT_V2", "no kernel builds if only the condition seems to have a batch", RANK_4)
def condition_batch(node: Node) -> bool:
    return node[0].bhwc[0] > 1 == node.output.bhwc[0]


@rule(
    "FULLY_CONNECTED",
    "with quantised weights no kernel builds if many rows of one batch become the result's first axis",
    "RESHAPE the input to rows first",
)
def quantized_dense_batch(node: Node) -> bool:
    return runs_as_integer_dense(node) and node[0].bhwc[0] == 1 and node.output.bhwc[0] > _FEW_ROWS


@rule(ANY_OP, "the accelerator crashes on a tensor without elements", "remove the op or the operand")
def empty_tensor(node: Node) -> bool:
    return any(each.size == 0 for each in (*node.runtime_inputs, *node.outputs))


@rule("TRANSPOSE", "the accelerator crashes on a negative axis", "count the axes from 0")
def negative_permutation(node: Node) -> bool:
    return min(node[1].values, default=0) < 0


@rule("ONE_HOT", "the accelerator crashes on values that arrive at run time", "use 1 and 0, then MUL and ADD")
def runtime_one_hot_values(node: Node) -> bool:
    return not (node[2].is_constant and node[3].is_constant)


@rule("BITCAST", "no kernel builds between two types of one byte", "use CAST")
def byte_bitcast(node: Node) -> bool:
    return {node[0].type, node.output.type} <= {"INT8", "UINT8"}
