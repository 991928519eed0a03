"""Each rule of `classic`, on an op that it accepts and on one that it refuses."""

import functools
import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from models import ModelBuilder
from tflgpu_core.ops.classic import build_failures as needs
from tflgpu_core.ops.classic import checks, hazards
from tflgpu_core.ops.classic.table import BUILD_FAILURE, COMMON_CHECKS, COMMON_NEEDS, STOCK_OPS, UNKNOWN_OP
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.reader import OP_NAMES, read_model

PICTURE = (1, 4, 4, 2)
Q = (0.1, 0)


def op(name, *inputs, **options):
    """A tuple is a runtime input's shape, a function builds an input, and the rest are constants."""

    def build(m):
        tensors = [m.input(x) if isinstance(x, tuple) else x(m) if callable(x) else x for x in inputs]
        return m.op(name, *tensors, **options)

    return build


def typed(shape, dtype, quant=None):
    return lambda m: m.input(shape, dtype, quant=quant)


def ones(*shape):
    return np.ones(shape)


def halves(*shape):
    return op("DEQUANTIZE", np.ones(shape, np.float16), dtype="float32")


def sparse(m):
    dense = schema.DimensionMetadataT(format=schema.DimensionType.DENSE, denseSize=3)
    return m.constant(ones(3), sparsity=schema.SparsityParametersT([0], [], [dense]))


def comparison_read_by(*readers, comparison=None):
    def build(m):
        result = (comparison or LESS)(m)
        for name in readers:
            m.op(name, result, dtype="float32" if name == "CAST" else "bool")
        return result

    return build


def strided(shape, begin, end, strides=None, **masks):
    return op("STRIDED_SLICE", shape, begin, end, strides or [1] * len(shape), **masks)


def lstm(inputs=20, batch=1, of=("float32",), **options):
    def build(m):
        gates = [*[ones(3, 2)] * 4, *[ones(3, 3)] * 4, *[None] * 3, *[ones(3)] * 4, None, None]
        tensors = [
            typed((batch, 2), *of)(m),
            *gates,
            m.variable((batch, 3)),
            m.variable((batch, 3)),
            *[None] * 4,
        ]
        return m.op(
            "LSTM", *tensors[:inputs], shape=(batch, 3), **{"fused_activation_function": "TANH", **options}
        )

    return build


def basic_lstm(outputs=4, of=("float32",), **options):
    tensors = typed((1, 2), *of), (1, 3), ones(12, 5), ones(12), (1, 3)
    build = op(
        "LSTM", *tensors, outputs=outputs, kernel_type="BASIC", fused_activation_function="TANH", **options
    )
    return lambda m: build(m)[0]


LESS = op("LESS", (2, 3), 0.0, dtype="bool")
WIDE = typed(PICTURE, "float64")  # The engine refuses it before it can find a zero stride invalid.
UNLOWERED = "int8", (np.inf, 0)  # The same, for a type that the profile accepts.
FILTER = ones(3, 1, 1, 2)
PADDINGS = [[0, 0], [1, 1], [1, 1], [0, 0]]

CHECKS = [
    (checks.rank_at_most_four, op("ABS", PICTURE), op("ABS", (1, *PICTURE))),
    (checks.rank_at_most_four, op("RESHAPE", (4,), [1, 2, 2, 1]), op("RESHAPE", (4,), [1, 2, 2, 1, 1])),
    (checks.runtime_types, op("ABS", typed((3,), "int8", Q)), op("ABS", typed((3,), "int16", Q))),
    (checks.runtime_types, op("TILE", (3,), [2]), op("TILE", typed((3,), "int32"), [2])),
    (checks.runtime_types, op("CAST", LESS, dtype="float32"), op("RESHAPE", LESS, [6])),
    (
        checks.no_sign_bit,
        op("ADD", (3,), 1.0, fused_activation_function="RELU6"),
        op("ADD", (3,), 1.0, fused_activation_function="SIGN_BIT"),
    ),
    (checks.one_runtime_input, op("EXP", (3,)), op("EXP", ones(3))),
    (
        checks.two_runtime_inputs,
        op("BATCH_MATMUL", (1, 2, 3), (1, 3, 2)),
        op("BATCH_MATMUL", (1, 2, 3), halves(1, 3, 2)),
    ),
    (
        checks.at_most_two_runtime_inputs,
        op("CONV_2D", PICTURE, FILTER.shape, ones(3)),
        op("CONV_2D", PICTURE, FILTER.shape, (3,)),
    ),
    (checks.a_runtime_operand, op("SUB", 1.0, (3,)), op("SUB", 1.0, ones(3))),
    (checks.one_operand_covers, op("MUL", (1, 3), (2, 3)), op("MUL", (1, 3), (2, 1))),
    (checks.feeds_one_cast, comparison_read_by("CAST"), comparison_read_by("CAST", "CAST")),
    (checks.feeds_one_cast, comparison_read_by("CAST"), comparison_read_by("LOGICAL_NOT")),
    (
        checks.follows_comparison,
        op("CAST", LESS, dtype="float32"),
        op("CAST", typed((3,), "bool"), dtype="float32"),
    ),
    (
        checks.follows_comparison,
        op("CAST", LESS, dtype="float32"),
        op("CAST", comparison_read_by("LOGICAL_NOT"), dtype="float32"),
    ),
    (checks.bool_to_float, op("CAST", LESS, dtype="float32"), op("CAST", LESS, dtype="int8")),
    (
        checks.positive_steps,
        op("CONV_2D", PICTURE, FILTER, ones(3), stride_w=2),
        op("CONV_2D", WIDE, FILTER, ones(3), stride_w=0),
    ),
    (
        checks.plain_depth_multiplier,
        op("DEPTHWISE_CONV_2D", (1, 4, 4, 1), ones(1, 1, 1, 2), ones(2), depth_multiplier=2),
        op("DEPTHWISE_CONV_2D", PICTURE, ones(1, 1, 1, 4), ones(4), depth_multiplier=2),
    ),
    (
        checks.default_weights_format,
        op("FULLY_CONNECTED", (1, 3), ones(2, 3)),
        op("FULLY_CONNECTED", (1, 3), ones(2, 3), weights_format=1),
    ),
    (
        checks.not_int16,
        op("DEQUANTIZE", typed((3,), "int8", Q), dtype="float32"),
        op("DEQUANTIZE", lambda m: m.random((3,), "int16", quant=Q), dtype="float32"),
    ),
    (checks.constant_axes, op("MEAN", PICTURE, [1, 2]), op("MEAN", PICTURE, op("ADD", [1], [1]))),
    (checks.three_or_four_paddings, op("PAD", PICTURE, PADDINGS), op("PAD", (2, 3), PADDINGS[:2])),
    (
        checks.reflects,
        op("MIRROR_PAD", PICTURE, PADDINGS),
        op("MIRROR_PAD", PICTURE, PADDINGS, mode="SYMMETRIC"),
    ),
    (
        checks.rank_three_or_four,
        op("SLICE", (2, 2, 2), [0, 0, 1], [1, 1, 1]),
        op("SLICE", (2, 2), [0, 1], [1, 1]),
    ),
    (
        checks.plain_masks,
        strided(PICTURE, [0] * 4, [1] * 4, end_mask=2),
        strided(PICTURE, [0] * 4, [1] * 4, shrink_axis_mask=2),
    ),
    (checks.unit_beta, op("SOFTMAX", (1, 3), beta=1.0), op("SOFTMAX", (1, 3), beta=2.0)),
    (
        checks.real_blocks,
        op("SPACE_TO_DEPTH", PICTURE, block_size=2),
        op("DEPTH_TO_SPACE", PICTURE, block_size=1),
    ),
    (checks.full_lstm_inputs, lstm(24), lstm(22, of=UNLOWERED)),
    (checks.lstm_activation, lstm(), lstm(fused_activation_function="RELU")),
    (checks.basic_lstm_unclipped, basic_lstm(), basic_lstm(cell_clip=3.0)),
]

BUILD_FAILURES = [
    (needs.runtime_first_input, op("RELU", (3,)), op("RELU", ones(3))),
    (
        checks.a_runtime_operand,
        comparison_read_by("CAST"),
        comparison_read_by("CAST", comparison=op("LESS", [1.0], [2.0], dtype="bool")),
    ),
    (needs.no_runtime_scalars, op("MUL", (3,), 2.0), op("MUL", (3,), ())),
    (needs.no_runtime_scalars, op("SUM", (1, 8), [0, 1], keep_dims=True), op("SUM", (1, 8), [0, 1])),
    (needs.readable_constant, op("MUL", PICTURE, ones(4, 4, 2)), op("MUL", (2, 1), ones(2, 3))),
    (
        needs.one_row_per_batch,
        op("FULLY_CONNECTED", (2, 2, 3), ones(4, 6)),
        op("FULLY_CONNECTED", (1, 2, 3), ones(4, 3)),
    ),
    (
        needs.one_row_per_batch,
        op("FULLY_CONNECTED", (1, 2, 3), (4, 3)),
        op("FULLY_CONNECTED", (1, 2, 3), halves(4, 3)),
    ),
    (needs.full_alpha, op("PRELU", PICTURE, ones(1, 1, 2)), op("PRELU", PICTURE, ones(1))),
    (needs.full_alpha, op("PRELU", PICTURE, ones(4, 4, 2)), op("PRELU", PICTURE, (2,))),
    (
        needs.one_alignment,
        op("RESIZE_BILINEAR", PICTURE, [8, 8], align_corners=True),
        op(
            "RESIZE_BILINEAR", typed(PICTURE, *UNLOWERED), [8, 8], align_corners=True, half_pixel_centers=True
        ),
    ),
    (needs.rank_at_least_two, op("TRANSPOSE", (2, 3), [1, 0]), op("TRANSPOSE", (3,), [0])),
    (needs.sparse_input, op("DENSIFY", sparse), op("DENSIFY", ones(3))),
    (
        needs.forward_strides,
        strided(PICTURE, [0] * 4, [1, 4, 4, 2], [1, 2, 3, 1]),
        strided(PICTURE, [0, 3, 0, 0], [1, 0, 4, 2], [1, -1, 1, 1]),
    ),
    (
        needs.literal_bounds,
        strided(PICTURE, [0, -3, 0, 0], [1, -1, 4, 2]),
        strided(PICTURE, [0] * 4, [1, 9, 4, 2]),
    ),
    (
        needs.literal_bounds,
        strided((2, 3, 4), [0, 0, 0], [0, 2, 4], end_mask=1),
        strided((2, 3, 4), [0, 0, 0], [2, 2, 4]),
    ),
    (
        needs.literal_bounds,
        strided((1, 3, 4), [0, 0, 0], [1, 2, 4]),
        strided((2, 3, 4), [0, 0, 0], [1, 2, 4]),
    ),
    (needs.basic_lstm_tensors, basic_lstm(), basic_lstm(outputs=2, of=UNLOWERED)),
    (needs.unbatched_lstm, lstm(), lstm(batch=2)),
]

HAZARDS = [
    (
        hazards.guessed_axis,
        op("CONCATENATION", PICTURE, PICTURE, axis=3),
        op("CONCATENATION", PICTURE, PICTURE, axis=0),
    ),
    (hazards.padded_batch, op("PAD", PICTURE, PADDINGS), op("PAD", (2, 3, 4), PADDINGS[:3])),
    (
        hazards.dropped_activation,
        op("SUB", (3,), (3,), fused_activation_function="RELU"),
        op("SUB", (3,), 1.0, fused_activation_function="RELU"),
    ),
    (
        hazards.dropped_activation,
        op("DIV", 1.0, (3,)),
        op("DIV", 1.0, (3,), fused_activation_function="RELU"),
    ),
    (
        hazards.ignored_adjoint,
        op("BATCH_MATMUL", (1, 2, 2), (1, 2, 2)),
        op("BATCH_MATMUL", (1, 2, 2), (1, 2, 2), adj_y=True),
    ),
    (hazards.misaligned_ranks, op("ADD", PICTURE, (1, 4, 2)), op("ADD", PICTURE, (4, 4, 2))),
    (hazards.small_first_operand, op("MUL", (1, 1, 1, 2), PICTURE), op("MUL", (1, 4, 4, 1), PICTURE)),
    (hazards.ignored_keep_dims, op("MEAN", PICTURE, [1, 2]), op("MEAN", PICTURE, [3])),
    (
        hazards.unexpanded_inputs,
        op("PACK", (1, 4, 2), (1, 4, 2), axis=1, values_count=2),
        op("PACK", (1, 4, 2), (1, 4, 2), axis=3, values_count=2),
    ),
    (hazards.vector_softmax, op("SOFTMAX", (1, 3), beta=1.0), op("SOFTMAX", (3,), beta=1.0)),
]

VERSION_LIMITS = {
    1: "DENSIFY PRELU RESHAPE",
    2: "ABS ADD AVERAGE_POOL_2D CONCATENATION COS DIV ELU EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD GREATER "
    "GREATER_EQUAL LEAKY_RELU LESS LESS_EQUAL LOG LOGISTIC MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD NEG "
    "NOT_EQUAL PAD POW QUANTIZE RELU RELU6 RSQRT SIN SLICE SOFTMAX SPACE_TO_DEPTH SQRT SQUARE "
    "SQUARED_DIFFERENCE STRIDED_SLICE SUB TANH TRANSPOSE MaxPoolingWithArgmax2D",
    3: "DEQUANTIZE MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR TRANSPOSE_CONV",
    4: "LSTM",
    5: "CONV_2D",
    6: "DEPTHWISE_CONV_2D",
    9: "FULLY_CONNECTED",
}
LIMIT_OF = {name: limit for limit, names in VERSION_LIMITS.items() for name in names.split()}


def placement(build, profile="classic"):
    m = ModelBuilder()
    result = build(m)
    plan = make_plan(read_model(m.build(result)), PlanOptions(profile=profile, max_partitions=99))
    return plan.ops[plan.scope.writers[result.index].index]


def refusals(build):
    """Those that the profile adds to the engine's."""
    return set(placement(build).reasons) - set(placement(build, "full").reasons)


def table(rows):
    return pytest.mark.parametrize(("rule", "good", "bad"), rows, ids=[row[0].holds.__name__ for row in rows])


@table(CHECKS)
def test_a_check_accepts_and_refuses(rule, good, bad):
    assert refusals(good) == set()
    assert rule.sentence in placement(bad).reasons
    assert not placement(bad).on_gpu


@table(BUILD_FAILURES)
def test_a_build_failure_says_that_it_is_one(rule, good, bad):
    assert refusals(good) == set()
    assert refusals(bad) == {BUILD_FAILURE + rule.sentence}
    assert not placement(bad).on_gpu


@table(HAZARDS)
def test_a_hazard_is_flagged_and_refuses_nothing(rule, good, bad):
    assert (placement(good).on_gpu, placement(good).hazards) == (True, ())
    assert (placement(bad).on_gpu, placement(bad).hazards) == (True, (rule.sentence,))
    assert placement(bad, "full").hazards == ()


@pytest.mark.parametrize(("is_custom", "name"), STOCK_OPS)
def test_version_limits(is_custom, name):
    def version_refusals(version):
        def build(m):  # The engine lowers no complex128, so the op need not be consistent.
            add = functools.partial(m.custom, options=struct.pack("<10i", *[1] * 10)) if is_custom else m.op
            return add(name, *[m.input((1,) * 5, "complex128")] * 4, version=version)

        return [reason for reason in placement(build).reasons if "version" in reason]

    limit = LIMIT_OF.get(name)
    assert version_refusals(limit or 99) == []
    if limit:
        assert version_refusals(limit + 1) == [f"the op's version must be at most {limit}"]


def test_every_rule_has_a_row_above():
    stock = STOCK_OPS.values()
    versions = {checks.version_at_most(limit).sentence for limit in VERSION_LIMITS}
    others = {rule for entry in stock for rule in entry.checks if rule.sentence not in versions}
    assert {*COMMON_CHECKS, *others} == {row[0] for row in CHECKS}
    assert set(COMMON_NEEDS).union(*(entry.needs for entry in stock)) == {row[0] for row in BUILD_FAILURES}
    assert {rule for entry in stock for rule in entry.hazards} == {row[0] for row in HAZARDS}


def test_the_stock_delegate_has_68_builtins_and_4_custom_ops():
    builtins = {name for is_custom, name in STOCK_OPS if not is_custom}
    assert builtins <= set(OP_NAMES.values())
    assert (len(builtins), len(STOCK_OPS)) == (68, 72)


@pytest.mark.parametrize(
    "build",
    [
        op("GELU", (3,)),
        op("SPACE_TO_BATCH_ND", PICTURE, [2, 2], [[0, 0], [0, 0]]),
        op("BATCH_TO_SPACE_ND", (4, 2, 2, 1), [2, 2], [[0, 0], [0, 0]]),
        op("CEIL", ones(3)),
    ],
)
def test_an_op_that_the_stock_delegate_lacks_is_refused_even_if_it_folds(build):
    assert placement(build, "full").on_gpu
    assert (placement(build).on_gpu, placement(build).reasons) == (False, (UNKNOWN_OP,))


@pytest.mark.parametrize("build", [lstm(), lstm(24), basic_lstm()])
def test_one_plain_lstm_step_is_on_the_gpu(build):
    assert placement(build).on_gpu


@pytest.mark.parametrize(
    "build",
    [
        lstm(batch=2),
        lstm(fused_activation_function="RELU"),
        basic_lstm(cell_clip=3.0),
        op("RNN", (1, 2), ones(3, 2), ones(3, 3), ones(3), lambda m: m.variable((1, 3))),
    ],
)
def test_only_full_takes_other_recurrent_cells(build):
    assert (placement(build).on_gpu, placement(build, "full").on_gpu) == (False, True)


def test_every_reason_is_reported():
    build = op("SOFTMAX", typed((1, *PICTURE), "int16", Q), beta=2.0, version=3)
    rules = (checks.version_at_most(2), checks.unit_beta, checks.rank_at_most_four, checks.runtime_types)
    assert placement(build).reasons == tuple(rule.sentence for rule in rules)


def test_what_the_engine_refuses_stays_off_the_gpu():
    build = op("ABS", typed((3,), *UNLOWERED))
    assert (placement(build).on_gpu, refusals(build)) == (False, set())
