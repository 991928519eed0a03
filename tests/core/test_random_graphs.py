"""Seeded random graphs agree with LiteRT, with the passes on and off."""

import math
import os
import random

import numpy as np
import pytest

from models import ModelBuilder
from tester import evaluate_graph, random_input, run_on_device
from tflgpu_core.passes._pipeline import PASS_NAMES
from tflgpu_core.planning._plan import make_plan
from tflgpu_core.planning._transform import transform
from tflgpu_core.runtime._interpreter import CpuRunner
from tflgpu_core.tflite._reader import read_model

SCALE = int(os.environ.get("TFLGPU_TEST_RANDOM_SCALE", "1"))


def unary(m, pick, x, earlier):
    return m.op(pick.choice(["RELU", "TANH", "LOGISTIC", "HARD_SWISH", "RELU6"]), x, shape=x.shape)


def binary(m, pick, x, earlier):
    broadcast = tuple(pick.choice([1, extent]) for extent in x.shape)[pick.randrange(4) :]
    twins = [tensor for tensor in earlier if tensor.shape == x.shape]
    other = pick.choice(twins) if pick.random() < 0.5 else pick.choice([m.random, m.input])(broadcast)
    return m.op(pick.choice(["ADD", "SUB", "MUL"]), *pick.sample([x, other], 2), shape=x.shape)


def pad(m, pick, x, earlier):
    widths = [[pick.choice([0, 0, 1, 3]), pick.choice([0, 0, 2])] for _ in x.shape]
    if pick.random() < 0.5:
        widths[0] = widths[3] = [0, 0]
    return m.op("PAD", x, widths, shape=[n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)])


def strided_slice(m, pick, x, earlier):
    begin = [pick.choice([0, pick.randrange(extent)]) for extent in x.shape]
    strides = [pick.choice([1, 1, 2, -1, -2]) if start else 1 for start in begin]
    shape = [len(range(n)[start::step]) for n, start, step in zip(x.shape, begin, strides, strict=True)]
    return m.op("STRIDED_SLICE", x, begin, [0] * 4, strides, end_mask=15, shape=shape)


def transpose(m, pick, x, earlier):
    order = pick.sample(range(4), 4)
    return m.op("TRANSPOSE", x, order, shape=[x.shape[axis] for axis in order])


def reshape(m, pick, x, earlier):
    shape, left = [], math.prod(x.shape)
    for _ in range(3):
        shape.append(pick.choice([n for n in range(1, 13) if left % n == 0]))
        left //= shape[-1]
    return m.op("RESHAPE", x, [*shape, left], shape=[*shape, left])


def concat(m, pick, x, earlier):
    axis = pick.randrange(4)
    other = pick.choice([tensor for tensor in earlier if tensor.shape == x.shape])
    return m.op(
        "CONCATENATION", x, other, axis=axis, shape=[n * (1 + (i == axis)) for i, n in enumerate(x.shape)]
    )


def mean(m, pick, x, earlier):
    axes = pick.sample(range(4), pick.randint(1, 2))
    return m.op("MEAN", x, axes, keep_dims=True, shape=[1 if i in axes else n for i, n in enumerate(x.shape)])


def window(m, pick, x, earlier):
    batch, height, width, channels = x.shape
    size, stride = (pick.randint(1, 3), pick.randint(1, 4)), pick.randint(1, 2)
    op = pick.choice(["CONV_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"])
    filters = pick.choice([channels, pick.randint(1, 30)]) if op == "CONV_2D" else channels
    options = {
        "stride_h": stride,
        "stride_w": stride,
        "shape": (batch, -(-height // stride), -(-width // stride), filters),
    }
    if "POOL" in op:
        return m.op(op, x, filter_height=size[0], filter_width=size[1], **options)
    limit = 1 / math.sqrt(channels)
    weights = m.random((filters if op == "CONV_2D" else 1, *size, channels), low=-limit, high=limit)
    return m.op(op, x, weights, m.random((filters,)), **options)


STEPS = [
    unary,
    binary,
    binary,
    binary,
    pad,
    pad,
    strided_slice,
    transpose,
    reshape,
    concat,
    mean,
    window,
    window,
]


def draw(seeds):
    """One model that holds a graph per seed, its inputs, and LiteRT's outputs."""
    m, outputs = ModelBuilder(), []
    for seed in seeds:
        pick = random.Random(seed)
        tensors = [m.input((pick.randint(1, 2), pick.randint(1, 7), pick.randint(1, 9), pick.randint(1, 20)))]
        for _ in range(pick.randint(3, 9)):
            small = [tensor for tensor in tensors if math.prod(tensor.shape) < 20_000]
            x = small[-1] if pick.random() < 0.85 else pick.choice(small)
            tensors.append(pick.choice(STEPS)(m, pick, x, tensors))
        outputs += dict.fromkeys([tensors[-1], pick.choice(tensors[-3:])])
    content = m.build(*outputs)
    graph, rng = read_model(content).subgraphs[0], np.random.default_rng(0)
    inputs = [random_input(graph.tensors[index], rng) for index in graph.inputs]
    return content, inputs, CpuRunner(content, "builtin_ref", 1).run(inputs)


def assert_agree(actual, expected, seeds):
    for ours, theirs in zip(actual, expected, strict=True):
        # Random sums cancel, so the error is judged against operands of about 1 as well as the result.
        tolerance = 2e-5 * max(1, np.abs(theirs).max())
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=tolerance, strict=True, err_msg=f"seeds {seeds}"
        )


@pytest.mark.parametrize("disabled", [(), PASS_NAMES], ids=["passes on", "passes off"])
def test_the_ir_agrees(disabled):
    for seed in range(400 * SCALE):
        content, inputs, expected = draw([seed])
        assert_agree(
            evaluate_graph(transform(make_plan(read_model(content)), disabled), inputs), expected, seed
        )


@pytest.mark.parametrize("batch", range(SCALE))
@pytest.mark.parametrize(("disabled", "count"), [((), 12), (PASS_NAMES, 3)], ids=["passes on", "passes off"])
def test_the_device_agrees(disabled, count, batch, device, schedule):
    seeds = range(batch * count, (batch + 1) * count)
    content, inputs, expected = draw(seeds)
    assert_agree(run_on_device(content, inputs, device, schedule, disabled), expected, seeds)
