"""Exact 8-bit ops: their values, the kernel that each imitates, and what fuses."""

import functools

import numpy as np
import pytest

import integer_ops
from engines import HOST, transform_wholly
from host_tester import host_test
from integer_ops import random_op
from models import ModelBuilder
from tester import Case, random_input, table_test
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.planning.transform import transform
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.exactness import is_delegated, is_imitated_here

NAMES = list(integer_ops.OPS)
GRID = (0.05, -7)
ON_DEVICE = "CONV_2D ADD MUL TANH QUANTIZE AVERAGE_POOL_2D RESIZE_BILINEAR MEAN SOFTMAX"


def drawn(names, seeds):
    return {
        f"{name} {seed}": Case(functools.partial(random_op, name=name, seed=seed), kernel_set="xnnpack")
        for name in names
        for seed in seeds
    }


def image(m, quant=GRID):
    return m.input((1, 8, 8, 16), "int8", quant=quant)


def conv(m, x, size=1, **options):
    weights = m.random((16, size, size, 16), "int8", quant=(0.002, 0))
    bias = m.random((16,), "int32", quant=(GRID[0] * 0.002, 0))
    return m.op("CONV_2D", x, weights, bias, shape=(1, 8, 8, 16), **options)


def padded(m, x, *fill):
    values = [m.constant(np.int8(each), "int8", quant=GRID) for each in fill]
    widths = [[0, 0], [1, 1], [1, 1], [0, 0]]
    return m.op("PADV2" if fill else "PAD", x, widths, *values, shape=(1, 10, 10, 16))


def max_pool(m, x):
    return m.op("MAX_POOL_2D", x, filter_height=3, filter_width=3, padding="VALID")


def residual(m):
    x = image(m)
    return m.op("TANH", m.op("ADD", conv(m, x), x, quant=(0.07, 2)), quant=(2**-7, 0))


def square(m):
    x = m.input((3, 501), "int8", quant=(2**-4, 1))
    return m.op("MUL", x, x, quant=(0.125, -127))


# With the number of kernels that each needs.
FUSED = {
    "a convolution, a sum and a table": (residual, 1),
    "a sum of two convolutions": (lambda m: m.op("ADD", conv(m, image(m)), conv(m, image(m))), 2),
    "a pad with the zero point": (lambda m: conv(m, padded(m, image(m)), 3, padding="VALID"), 1),
    "a pad with stored zeros": (lambda m: conv(m, padded(m, image(m), 0), 3, padding="VALID"), 2),
    "zeros joined to an image": (
        lambda m: conv(
            m,
            m.op(
                "CONCATENATION",
                image(m),
                m.constant(np.zeros((1, 1, 8, 16)), "int8", quant=GRID),
                axis=1,
                shape=(1, 9, 8, 16),
            ),
            3,
        ),
        2,
    ),
    "a pad with the lowest value": (lambda m: max_pool(m, padded(m, image(m), -128)), 1),
    "a pad that can win a maximum": (lambda m: max_pool(m, padded(m, image(m))), 2),
    "a pad behind a convolution": (lambda m: padded(m, conv(m, image(m))), 2),
    "a transpose behind a convolution": (lambda m: m.op("TRANSPOSE", conv(m, image(m)), [0, 3, 1, 2]), 2),
    "a square": (square, 1),
}

test_agrees_with_litert = host_test(drawn(NAMES, range(2, 6)) | {name: row[0] for name, row in FUSED.items()})
test_agrees_on_the_device = table_test(drawn(ON_DEVICE.split(), [0]) | {"residual": residual})


@pytest.mark.parametrize("name", FUSED)
def test_only_8_bit_tensors_are_stored(name, m):
    build, kernels = FUSED[name]
    (graph,) = transform_wholly(m.build(build(m))).graphs
    assert [node.output.dtype for node in graph.nodes] == [np.int8] * kernels


@pytest.mark.skipif(not is_imitated_here(), reason="LiteRT's kernels round otherwise here")
@pytest.mark.parametrize(
    "seeds", [range(6, 10), pytest.param(range(10, 200), marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("name", NAMES)
def test_an_op_equals_the_kernel_that_it_claims(name, seeds):
    claimed = 0
    for seed in seeds:
        m = ModelBuilder(seed)
        content, rng = m.build(random_op(m, name, seed)), np.random.default_rng(seed)
        plan = (transformed := transform_wholly(content)).plan
        inputs = [random_input(plan.subgraph.tensors[index], rng) for index in plan.subgraph.inputs]
        for kernel_set in plan.scope.exact.values():
            claimed += 1
            actual = HOST.load(transformed, None).run(inputs)
            for each in {kernel_set, "xnnpack"}:
                np.testing.assert_array_equal(actual, CpuRunner(content, each, 1).run(inputs), f"seed {seed}")
            assert kernel_set == "builtin" or is_delegated(plan, inputs), f"seed {seed}"
    assert claimed >= len(seeds) * (0.5 if name == "TRANSPOSE_CONV" else 0.9)


def test_classic_imitates_in_float(m):
    plan = make_plan(read_model(m.build(conv(m, image(m)))), PlanOptions("classic"))
    (graph,) = transform(plan).graphs
    assert not plan.scope.exact
    assert [value.dtype for value in graph.nodes[-1].inputs[:2]] == [np.float32] * 2
