"""For each rule of the profile, a tiny model that breaks it and a near miss that the accelerator gets right.

A row is a function of a builder and `bad`, which says which of the two to build.
"""

import functools

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from front_ends import mapped_back
from litert.sweep import attention, composite, declare_shapes
from loops import assign, handle, read
from models import ModelBuilder

INT8 = {"dtype": "int8", "quant": (1 / 64, -3)}
UINT8 = {"dtype": "uint8", "quant": (1 / 64, 125)}
INT32, FLOAT = {"dtype": "int32"}, {"dtype": "float32"}
BORDER = [[0, 0], [1, 1], [1, 1], [0, 0]]


class Tiny(ModelBuilder):
    def __call__(self, name, *inputs, **keywords):
        """Adds an op, and declares the shapes of its results."""
        result = self.op(name, *inputs, **keywords)
        results = result if isinstance(result, list) else [result]
        if "shape" not in keywords:
            declare_shapes(self, *results)
        results = [type(y)(y.index, self[y.index].shape, y.dtype, y.quant) for y in results]
        return results if isinstance(result, list) else results[0]

    def x(self, *shape, **keywords):
        return self.input(shape, **keywords)

    def c(self, *shape, **keywords):
        return self.random(shape, **keywords)

    def operand(self, is_constant, *shape, **keywords):
        return (self.c if is_constant else self.x)(*shape, **keywords)

    def weights(self, *shape, scales=1):
        return self.random(shape, "int8", quant=(np.linspace(0.01, 0.02, scales), 0, 0))

    def sparse_half(self, *shape):
        levels = [schema.DimensionMetadataT(denseSize=size) for size in shape]
        sparsity = schema.SparsityParametersT(list(range(len(shape))), dimMetadata=levels)
        stored = self.random(shape, "float16", sparsity=sparsity)
        return self.op("DEQUANTIZE", self.op("DENSIFY", stored, shape=shape), shape=shape, dtype="float32")

    def half(self, *shape):
        return self("DEQUANTIZE", self.random(shape, "float16"), **FLOAT)

    def in_blocks(self, rows, block):
        steps, scales = (
            self.rng.integers(-7, 8, (rows, 32)),
            self.random((rows, 1), "float16", low=0.01, high=0.1),
        )
        return self.blockwise(steps, "int4", block, scales)

    def arg_max(self, x, axis):
        return self("ARG_MAX", x, axis, output_type="int32", **INT32)

    def top_k(self, x, count):
        return self("TOPK_V2", x, count, outputs=[self.tensor(), self.tensor(None, "int32")])

    def lookup(self, table, **keywords):
        return self("EMBEDDING_LOOKUP", self.x(3, **INT32), table, **FLOAT, **keywords)

    def one_hot(self, *shape, axis=-1):
        return self("ONE_HOT", self.x(*shape, **INT32), 5, 1.0, 0.0, axis=axis, **FLOAT)

    def select(self, condition, first, second):
        return self("SELECT_V2", self.x(*condition, dtype="bool"), first, second, **FLOAT)

    def update(self, whole, part):
        return self("DYNAMIC_UPDATE_SLICE", whole, part, self.x(len(whole.shape), **INT32))

    def depthwise(self, weights):
        count = weights.shape[3]
        return self(
            "DEPTHWISE_CONV_2D", self.x(1, 4, 4, 4), weights, self.c(count), depth_multiplier=count // 4
        )


def build(row, bad):
    outputs = row(m := Tiny(), bad)
    return m.build(*(outputs if isinstance(outputs, list) else [outputs]))


def _rnn(m, bad):
    operands = [m.x(1, 4), m.c(3, 4), m.c(3, 3), m.c(3)]
    if not bad:
        return m("FULLY_CONNECTED", *operands[:2], operands[3])
    return m("RNN", *operands, m.variable((1, 3)), fused_activation_function="TANH")


def _basic_lstm(m, bad):
    x, previous, weights, bias = m.x(2, 3), m.x(2, 5), m.c(20, 8), m.c(20)
    if not bad:
        return m("TANH", m("FULLY_CONNECTED", m("CONCATENATION", x, previous, axis=1), weights, bias))
    options = {"kernel_type": "BASIC", "fused_activation_function": "TANH"}
    return m("LSTM", x, previous, weights, bias, m.x(2, 5), outputs=4, **options)


def _sized_at_run_time(m, bad):
    ones = m("MINIMUM", m("MAXIMUM", m.x(2, **INT32), 1), 1) if bad else [1, 2]
    return m("TILE", m.x(1, 4), ones, shape=(1, 4 if bad else 8))


def _with_variable(m, bad):
    x = m.x(1, 4)
    if bad:
        assign(m, state := handle(m, "state"), x)
    return m("ADD", x, read(m, state, x) if bad else m.x(1, 4), shape=x.shape)


def _branch(m, bad):
    x = m.x(1, 4)
    if not bad:
        return m("NEG", x)
    body = m.subgraph()
    index = body.finish(body.op("NEG", body.input(x.shape), shape=x.shape))
    branches = {"then_subgraph_index": index, "else_subgraph_index": index}
    return m("IF", m.x(1, dtype="bool"), x, shape=x.shape, **FLOAT, **branches)


def _negation(m, bad):
    def negate(graph, x):
        return graph.op("NEG", x, shape=x.shape)

    return composite(m, "example.negate", [m.x(1, 4)], {}, negate) if bad else negate(m, m.x(1, 4))


def _transposed_convolution(m, bad):
    size = 3 if bad else 4
    operands = [[1, 2 * size, 2 * size, 4], m.c(4, 3, 3, 4), m.x(1, size, size, 4)]
    return m("TRANSPOSE_CONV", *operands, stride_h=2, stride_w=2, **FLOAT)


def _sum_and_its_terms(m, bad):
    terms = m("ADD", m.x(1, 4, 8), m.x(1, 4, 8))
    return [m("SUM", terms, [2]), terms if bad else m("RESHAPE", terms, [1, 4, 8])]


def _read_and_given(m, bad):
    y = m("NEG", x := m.x(1, 8))
    return [y, x if bad else m("RESHAPE", x, [1, 8])]


def _given_twice(m, bad):
    y = m("NEG", m.x(1, 8))
    return [m("RESHAPE", y, [1, 8]), m("RESHAPE", y, [1, 8])] if not bad else [y, y]


def _padded_maximum(m, bad):
    padded = m("PAD", m.x(1, 4, 4, 4), BORDER)
    padded = padded if bad else m("MAXIMUM", padded, -3e38)
    return m("MAX_POOL_2D", padded, filter_height=2, filter_width=2, padding="VALID")


def _float_indices(m, bad):
    indices = m.x(64, **INT32)
    return m("GATHER", m.c(4096, 4), m("CAST", m("CAST", indices, **FLOAT), **INT32) if bad else indices)


def _masked(m, bad):
    scores = m.x(1, 8)
    mask = m("MUL", m("CAST", m.x(1, 8, dtype="bool"), **FLOAT), -1e9 if bad else -1e4)
    return m("SOFTMAX", m("ADD", scores, mask), beta=1.0)


def _or_reshape(name, shape, *operands):
    def row(m, bad):
        x = m.x(1, 2, 4)
        return m(name, x, *operands) if bad else m("RESHAPE", x, shape)

    return row


def _or(bad_row, good_row):
    return lambda m, bad: (bad_row if bad else good_row)(m)


FAILURES = {
    "variable_tensor": _rnn,
    "unregistered_op": _or(
        lambda m: mapped_back(m, m.x(1, 5, 2), m.x(1, 4, 4)), lambda m: m("ABS", m.x(1, 1, 5, 2))
    ),
    "dynamic_tensor": _sized_at_run_time,
    "concatenation_activation": lambda m, bad: m(
        "CONCATENATION", m.x(1, 4), m.x(1, 4), axis=1, fused_activation_function="RELU" if bad else "NONE"
    ),
    "xnnpack_only_weights": lambda m, bad: m(
        "CONV_2D", m.x(1, 4, 4, 8), m.weights(8, 3, 3, 4, scales=1 if bad else 8), m.c(8)
    ),
    "blockwise_table": lambda m, bad: m.lookup(m.in_blocks(4, 32) if bad else m.c(4, 32), shape=(3, 32)),
    "composite_crash": _or(
        lambda m: attention(m, *(m.x(1, 4, 2, 8) for _ in range(3))),
        lambda m: m("SOFTMAX", m("BATCH_MATMUL", m.x(1, 2, 4, 8), m.x(1, 2, 4, 8), adj_y=True), beta=1.0),
    ),
    "unread_quantized_result": lambda m, bad: m(
        "SPLIT", 1, m.x(1, 8, **INT8), num_splits=2, outputs=2, **INT8
    )[bad:],
    "dequantized_matrix": lambda m, bad: m(
        "FULLY_CONNECTED", m.x(2, 8), m("DEQUANTIZE", m.weights(4, 8), **FLOAT) if bad else m.half(4, 8), None
    ),
    "constant_type": lambda m, bad: m(
        "MAXIMUM", m.x(1, 8, dtype="int16"), m.operand(bad, 1, 8, dtype="int16")
    ),
    "integer_pad_value": lambda m, bad: m(
        "PADV2", m.x(1, 2, 2, 4, **INT32 if bad else FLOAT), BORDER, 3 if bad else 3.0
    ),
    "runtime_bias": lambda m, bad: m("FULLY_CONNECTED", m.x(2, 8), m.c(4, 8), m.operand(not bad, 4)),
    "runtime_multiplier": lambda m, bad: m.depthwise(m.operand(not bad, 1, 3, 3, 8)),
    "select_of_itself": lambda m, bad: m.select((2, 4), x := m.x(2, 4), x if bad else m.x(2, 4)),
    "matmul_with_itself": lambda m, bad: m("BATCH_MATMUL", x := m.x(1, 4, 4), x if bad else m("MUL", x, 1.0)),
    "constant_update": lambda m, bad: m.update(m.x(1, 4, 2, 4), m.operand(bad, 1, 2, 2, 4)),
    "table_rank": lambda m, bad: m.lookup(m.c(5, 2, 4) if bad else m.c(5, 8)),
    "short_top_k": lambda m, bad: m.top_k(m.x(2, 3 if bad else 4), 2),
    "negative_cumsum_axis": lambda m, bad: m("CUMSUM", m.x(2, 3, 4, 8), -1 if bad else 3),
    "prelu_batch": lambda m, bad: m("PRELU", m.x(1 + bad, 2, 3, 4), m.c(2, 3, 4)),
    "condition_batch": lambda m, bad: m.select((3, 4) if bad else (1, 3, 4), m.x(1, 3, 4), m.x(1, 3, 4)),
    "quantized_dense_batch": lambda m, bad: m(
        "FULLY_CONNECTED", m.x(1, 9, 8), m.weights(4, 8), None, keep_num_dims=not bad
    ),
    "negative_permutation": lambda m, bad: m("TRANSPOSE", m.x(2, 3, 4), [0, -1 if bad else 2, 1]),
    "runtime_one_hot_values": lambda m, bad: m(
        "ONE_HOT", m.x(3, **INT32), 5, m.operand(not bad), 0.0, axis=-1, **FLOAT
    ),
    "byte_bitcast": _or(
        lambda m: m("BITCAST", m.x(2, 8, dtype="uint8"), dtype="int8"),
        lambda m: m("BITCAST", m.x(2, 8), **INT32),
    ),
    "empty_tensor": lambda m, bad: m("NEG", m.x(0 if bad else 1, 4)),
}

REFUSALS = {
    "malformed": lambda m, bad: m("SUM", m.x() if bad else m.x(4), [0], shape=()),
    "no_kernel": lambda m, bad: m("L2_NORMALIZATION" if bad else "ABS", m.x(2, 8)),
    "no_squeeze": _or_reshape("SQUEEZE", [2, 4]),
    "no_shape_ops": lambda m, bad: m("ZEROS_LIKE" if bad else "ABS", m.x(2, 8)),
    "no_gather_nd": lambda m, bad: (
        m("GATHER_ND", m.x(3, 4), [[2], [0]]) if bad else m("GATHER", m.x(3, 4), [2, 0])
    ),
    "no_broadcast_to": lambda m, bad: (
        m("BROADCAST_TO", m.x(1, 4), [3, 4]) if bad else m("TILE", m.x(1, 4), [3, 1])
    ),
    "no_relu_0_to_1": _or(
        lambda m: m("RELU_0_TO_1", m.x(2, 8)), lambda m: m("MINIMUM", m("MAXIMUM", m.x(2, 8), 0.0), 1.0)
    ),
    "no_resources": _with_variable,
    "no_control_flow": _branch,
    "rank_above_4": lambda m, bad: m("NEG", m.x(*[2] * (4 + bad))),
    "tensor_type": lambda m, bad: m("NEG", m.x(2, 8, dtype="int64" if bad else "int32")),
    "op_version": lambda m, bad: m("SUB", m.x(2, 8), m.x(2, 8), version=2 + bad),
    "constants_only": lambda m, bad: m("ADD", m.x(1, 8), m("EXP", m.operand(bad, 1, 8))),
    "runtime_parameter": lambda m, bad: m("PRELU", m.x(1, 2, 2, 4), m.operand(not bad, 4)),
    "constant_first_input": lambda m, bad: m("BATCH_MATMUL", m.operand(bad, 3, 4), m.x(4, 5)),
    "runtime_weights_and_bias": lambda m, bad: m(
        "CONV_2D", m.x(1, 4, 4, 4), m.x(4, 3, 3, 4), m.operand(not bad, 4)
    ),
    "shaped_blocks_bias": lambda m, bad: m(
        "FULLY_CONNECTED", m.x(2, 32), m.in_blocks(4, (1, 32)), m.c(4) if bad else None
    ),
    "shaped_blocks_table": lambda m, bad: m.lookup(
        m.in_blocks(4, (1, 32)) if bad else m.c(4, 32), shape=(3, 32)
    ),
    "transposed_runtime_bias": lambda m, bad: m(
        "TRANSPOSE_CONV", [1, 2, 2, 4], m.c(4, 1, 1, 4), m.x(1, 2, 2, 4), m.operand(not bad, 4), **FLOAT
    ),
    "same_operand_twice": lambda m, bad: m("MAXIMUM", x := m.x(2, 8), x if bad else m("RESHAPE", x, [2, 8])),
    "runtime_scalar": lambda m, bad: m("MUL", m.x(2, 8), m.x() if bad else m.x(1)),
    "scalar_type": lambda m, bad: m(
        "MAXIMUM", m.x(2, 8, dtype=(dtype := "int16" if bad else "float32")), m.constant(0, dtype)
    ),
    "no_composite": _negation,
    "sign_bit": lambda m, bad: m(
        "CONV_2D",
        m.x(1, 2, 2, 4),
        m.c(4, 1, 1, 4),
        m.c(4),
        fused_activation_function="SIGN_BIT" if bad else "RELU",
    ),
    "matmul_broadcast": lambda m, bad: m("BATCH_MATMUL", m.x(2, 3, 4), m.x(1 if bad else 2, 4, 5)),
    "uint8_dense": lambda m, bad: m(
        "FULLY_CONNECTED",
        m.x(2, 8, **UINT8 if bad else INT8),
        m.c(4, 8, **UINT8) if bad else m.weights(4, 8),
        None,
    ),
    "quantized_table_rank": lambda m, bad: m.lookup(m.weights(*(5, 2, 4) if bad else (5, 8), scales=5)),
    "half_operand": lambda m, bad: m("GATHER", (m.half if bad else m.c)(5, 4), m.x(3, **INT32)),
    "pad_value_type": lambda m, bad: m(
        "PADV2", m.x(1, 2, 2, 4, dtype=(dtype := "bool" if bad else "float32")), BORDER, m.constant(1, dtype)
    ),
    "add_n_count": lambda m, bad: m("ADD_N", *(m.x(2, 8) for _ in range(2 + bad))),
    "block_size_1": lambda m, bad: m("SPACE_TO_DEPTH", m.x(1, 4, 4, 4), block_size=1 if bad else 2),
    "dequantized_vector": lambda m, bad: m(
        "ADD", m.x(1, 8), m("DEQUANTIZE", m.weights(*(8,) if bad else (1, 8)), **FLOAT)
    ),
    "per_channel_activation": lambda m, bad: m(
        "DEQUANTIZE", m.x(2, 4, dtype="int8", quant=([0.1, 0.2][: 1 + bad], 0, 0)), **FLOAT
    ),
    "dequantize_without_scale": lambda m, bad: m(
        "DEQUANTIZE", m.x(2, 8, **{"dtype": "float16"} if bad else INT8), shape=(2, 8), **FLOAT
    ),
    "constant_update_start": _or(
        lambda m: m("DYNAMIC_UPDATE_SLICE", m.x(1, 4, 2, 4), m.x(1, 2, 2, 4), [0, 1, 0, 0]),
        lambda m: m.update(m.x(1, 4, 2, 4), m.x(1, 2, 2, 4)),
    ),
    "gather_indices": lambda m, bad: m("GATHER", m.x(3, 4), [[2, 0]] if bad else [2, 0]),
    "one_hot_axis": lambda m, bad: m.one_hot(3, axis=0 if bad else -1),
    "pad_rank": lambda m, bad: m("PAD", m.x(2, 4), BORDER[:2]) if bad else m("PAD", m.x(1, 2, 4), BORDER[:3]),
    "symmetric_pad": lambda m, bad: m(
        "MIRROR_PAD", m.x(1, 3, 3, 4), BORDER, mode="SYMMETRIC" if bad else "REFLECT"
    ),
    "prelu_slope": lambda m, bad: m("PRELU", m.x(1, 2, 3, 4), m.c(3, 1) if bad else m.c(4)),
    "select_broadcast": lambda m, bad: m.select((3, 4), m.x(3, 4), m.x(1 if bad else 3, 4)),
    "softmax_beta": lambda m, bad: m("SOFTMAX", m.x(2, 8), beta=0.5 if bad else 1.0),
    "slice_masks": lambda m, bad: m(
        "STRIDED_SLICE", m.x(3, 4), [1, 0], [2, 4], [1, 1], shrink_axis_mask=int(bad)
    ),
    "slice_backwards": _or(
        lambda m: m("STRIDED_SLICE", m.x(3, 4), [0, 3], [3, 0], [1, -1]),
        lambda m: m("REVERSE_V2", m.x(3, 4), [1]),
    ),
    "slice_bounds": lambda m, bad: m("STRIDED_SLICE", m.x(3, 4), [0, 1], [3, 99 if bad else 4], [1, 1]),
    "transpose_rank": lambda m, bad: (
        m("TRANSPOSE", m.x(4), [0]) if bad else m("TRANSPOSE", m.x(2, 4), [1, 0])
    ),
}

HAZARDS = {
    "input_as_output": _read_and_given,
    "output_listed_twice": _given_twice,
    "merged_output": _sum_and_its_terms,
    "lone_input": lambda m, bad: m("CONCATENATION", m.x(1, 4) if bad else m("NEG", m.x(1, 4)), axis=1),
    "dropped_identity": lambda m, bad: [
        y := m("NEG", m.x(2, 4)),
        m("SLICE", y, [0, 0], [2, 4]) if bad else m("RESHAPE", y, [2, 4]),
    ],
    "merged_padding": _padded_maximum,
    "constant_broadcast_axes": lambda m, bad: m("MUL", m.x(5, 8) if bad else m.x(1, 5, 8), m.c(1, 1, 8)),
    "constant_broadcast_batch": lambda m, bad: m("ADD", m.x(1 if bad else 2, 2, 3, 4), m.c(2, 2, 3, 4)),
    "integer_constant_first": lambda m, bad: m("SUB", m.operand(bad, 1, 8, **INT32), m.x(1, 8, **INT32)),
    "quantized_rank_broadcast": lambda m, bad: m(
        "ADD", m.x(1, 2, 4, **INT8), m.x(*(4,) if bad else (1, 1, 4), **INT8)
    ),
    "integer_activation": lambda m, bad: m(
        "ADD", m.x(2, 8, **INT32), m.x(2, 8, **INT32), fused_activation_function="RELU6" if bad else "NONE"
    ),
    "quantized_int16": lambda m, bad: m(
        "ADD" if bad else "MAXIMUM",
        *(m.x(2, 8, dtype="int16", quant=(scale, 0)) for scale in (1e-4, 3e-5 if bad else 1e-4)),
    ),
    "narrow_integers": lambda m, bad: m(
        "MUL", *(m.x(2, 8, dtype="int16" if bad else "int32") for _ in range(2))
    ),
    "negative_base": lambda m, bad: m("POW", m.x(2, 8), 4.0 if bad else 3.0),
    "basic_lstm": _basic_lstm,
    "arg_max_of_booleans": lambda m, bad: m.arg_max(m.x(3, 32, dtype="bool" if bad else "int8"), 0),
    "leaky_relu_slope": lambda m, bad: m("LEAKY_RELU", m.x(2, 8), alpha=1.5 if bad else 1.0),
    "quantized_cast": lambda m, bad: m("CAST", m.x(2, 8, **INT8 if bad else {"dtype": "int8"}), **FLOAT),
    "narrowing_cast": lambda m, bad: m("CAST", m.x(2, 8, dtype="uint8"), dtype="int8" if bad else "int16"),
    "narrow_bitcast": lambda m, bad: m("BITCAST", m.x(2, 8), dtype="int8" if bad else "int32"),
    "condition_axes": lambda m, bad: m.select((4,) if bad else (1, 4), m.x(6, 4), m.x(6, 4)),
    "half_constant": lambda m, bad: m.select((3, 4), m.x(3, 4), (m.half if bad else m.c)(3, 4)),
    "spare_lanes": lambda m, bad: m(
        "CONV_2D", m("DIV" if bad else "MUL", m.x(1, 4, 4, 3), [0.2, 0.3, 0.4]), m.c(4, 3, 3, 3), m.c(4)
    ),
    "sparse_half_weights": lambda m, bad: m(
        "CONV_2D", m.x(1, 4, 4, 8), (m.sparse_half if bad else m.half)(4, 1, 1, 8), m.c(4)
    ),
    "strided_pointwise": lambda m, bad: m(
        "CONV_2D", m.x(1, 4, 4, 8), (m.weights if bad else m.c)(4, 1, 1, 8), m.c(4), stride_h=2, stride_w=2
    ),
    "grouped_runtime_weights": lambda m, bad: m(
        "CONV_2D", m.x(1, 4, 4, 8), m.operand(not bad, 8, 3, 3, 4), m.c(8)
    ),
    "grouped_pointwise": lambda m, bad: m(
        "CONV_2D", m.x(1, 2, 2, 8), m.weights(8, 1 if bad else 3, 1, 4, scales=8), m.c(8)
    ),
    "pointwise_multiplier": lambda m, bad: m.depthwise(m.c(1, 1, 1, 8) if bad else m.c(1, 3, 3, 8)),
    "dense_flattens": lambda m, bad: m(
        "FULLY_CONNECTED", m.x(1, 2, 3, 4) if bad else m.x(1, 24), m.c(4, 24), None
    ),
    "quantized_dense_rows": lambda m, bad: m(
        "FULLY_CONNECTED", m.x(2, 3, 8), m.weights(4, 8), None, keep_num_dims=not bad
    ),
    "dense_runtime_weights_bias": lambda m, bad: m(
        "FULLY_CONNECTED", m.x(2, 8), m.x(4, 8), m.c(4) if bad else None
    ),
    "lookup_single_scale": lambda m, bad: m.lookup(m.weights(5, 8, scales=1 if bad else 5)),
    "transposed_padding": _transposed_convolution,
    "arg_max_padding": lambda m, bad: m.arg_max(m("NEG", m("ABS", m.x(4, 7 if bad else 8))), 1),
    "arg_max_ties": lambda m, bad: m.arg_max(m.x(16, 1000 if bad else 256, **INT8), 1),
    "top_k_channels": lambda m, bad: m.top_k(m.x(8, 7 if bad else 8), 3),
    "reverse_channels": lambda m, bad: m("REVERSE_V2", m.x(2, 6 if bad else 8), [1]),
    "softmax_rank_1": lambda m, bad: m("SOFTMAX", m.x(8) if bad else m.x(1, 8), beta=1.0),
    "cumsum_batch": lambda m, bad: m("CUMSUM", m.x(1 if bad else 2, 2, 3, 4), 0),
    "cumsum_options": lambda m, bad: m("CUMSUM", m.x(2, 8), 1, reverse=bad),
    "cumsum_axis": lambda m, bad: m("CUMSUM", m.x(2, 8), -1 if bad else 1),
    "pad_rank_3": lambda m, bad: m("PAD", m.x(2 if bad else 1, 3, 4), BORDER[:3]),
    "pad_batch": lambda m, bad: m("PAD", m.x(1 if bad else 2, 2, 3, 4), [[1, 1], [0, 0], [0, 0], [0, 0]]),
    "pad_integers": lambda m, bad: m("PAD", m.x(1, 2, 2, 4, **INT32 if bad else INT8), BORDER),
    "gather_batch_dims": lambda m, bad: m("GATHER", m.x(2, 5, 4), [1, 0], axis=1, batch_dims=int(bad)),
    "one_hot_shape": lambda m, bad: m.one_hot(2, 3 if bad else 1, 4),
    "long_chain": lambda m, bad: functools.reduce(
        lambda x, _: m("MAXIMUM", x, m.x(2, 3), shape=(2, 3)), range(70 if bad else 40), m.x(2, 3)
    ),
    "large_integer_constant": lambda m, bad: m("ADD", m.x(2, 5, **INT32), 2**28 + 3 * bad),
    "update_first_axis": lambda m, bad: m.update(m.x(9, 6), m.x(2 if bad else 9, 3)),
}

FP16_HAZARDS = {
    "float_indices": _float_indices,
    "huge_factor": _masked,
    "long_sum": lambda m, bad: m("SUM" if bad else "MEAN", m("ADD", m.x(2, 10_000), 8.0), [1]),
    "long_running_sum": lambda m, bad: m("CUMSUM", m("ABS", m.x(1, 10_000 if bad else 100)), 1),
}
