"""Attention and norms that are spelt in plain ops, and the single kernels that they become."""

import numpy as np
import pytest

from engines import HostModel, transform_wholly
from host_tester import host_test
from tester import Case, table_test
from tflgpu_core import compile_model
from tflgpu_core.passes.pipeline import PASS_NAMES


def turn(m, x, *order):
    return m.op("TRANSPOSE", x, list(order))


def attention(queries=5, keys=19, depth=8, width=8, group=1, logits=None, weigh=None, after=None):
    """Two sets of keys and values, all laid out as projections leave them."""

    def build(m):
        def shared(size):
            x = m.op("RESHAPE", turn(m, m.input((1, keys, 2, size)), 0, 2, 1, 3), [2, 1, keys, size])
            return m.op("RESHAPE", m.op("TILE", x, [1, group, 1, 1]), [1, 2 * group, keys, size])

        q = turn(m, m.input((1, queries, 2 * group, depth)), 0, 2, 1, 3)
        scores = m.op("BATCH_MATMUL", q, m.op("MUL", shared(depth), np.float32(0.3)), adj_y=True)
        weights = m.op("SOFTMAX", logits(m, scores) if logits else scores, beta=1.0)
        factor = weigh(m, weights) if weigh else weights
        result = turn(m, m.op("BATCH_MATMUL", factor, shared(width)), 0, 2, 1, 3)
        return after(m, result, scores, weights) if after else result

    return build


def causal(m, scores):
    return m.op("SELECT_V2", m.constant(np.tri(5, 19, 3, bool)), scores, np.float32(-np.inf), dtype="float32")


def masked_again(m, weights):
    """As Keras does it."""
    return m.op("MUL", weights, m.op("CAST", m.input((5, 19), "bool"), dtype="float32"))


def capped(m, scores):
    return m.op("ADD", m.op("MUL", m.op("TANH", scores), np.float32(5)), m.random((6, 1, 19)))


def transposed_products(m):
    """As an einsum is converted: the keys and the values are the left factors."""
    scores = m.op("BATCH_MATMUL", m.input((2, 9, 4)), m.input((2, 4, 6)))
    weights = m.op("MUL", m.input((6, 1, 9)), m.op("SOFTMAX", turn(m, scores, 2, 0, 1), beta=1.0))
    return turn(m, m.op("BATCH_MATMUL", m.input((2, 5, 9)), turn(m, weights, 1, 2, 0)), 2, 0, 1)


def mean(m, x, axis=-1):
    return m.op("MEAN", x, [axis], keep_dims=True)


def layer_norm(shape, axis=-1, shows_mean=False):
    def build(m):
        x = m.op("ADD", m.input(shape), m.input(shape))
        centred = m.op("SUB", x, centre := mean(m, x, axis))
        variance = m.op("ADD", mean(m, m.op("SQUARE", centred), axis), np.float32(1e-5))
        y = m.op("MUL", m.op("MUL", centred, m.op("RSQRT", variance)), m.random(shape[-1:]))
        return [y, centre] if shows_mean else y

    return build


def rms_norm(m):
    x = m.input((3, 2, 7))
    return turn(m, m.op("MUL", x, m.op("RSQRT", mean(m, m.op("MUL", x, x)))), 1, 0, 2)


ON_DEVICE = {
    "boolean masks": (attention(logits=causal, weigh=masked_again), "map attention"),
    "grouped heads, a soft cap and a bias": (attention(group=3, width=5, logits=capped), "attention"),
    "layer norm": (layer_norm((2, 3, 150)), "rowmap"),
}
ON_HOST = {
    **ON_DEVICE,
    "one token": (attention(queries=1, group=4), "attention"),
    "transposed products": (transposed_products, "attention"),
    "an activation afterwards": (attention(after=lambda m, y, *_: m.op("TANH", y)), "attention"),
    "RMS norm, transposed": (rms_norm, "rowmap"),
    "a row that is summed in two stages": (layer_norm((2, 5120)), "rowmap"),
    "L2 norm": (lambda m: m.op("L2_NORMALIZATION", m.input((4, 9))), "rowmap"),
    "log-softmax": (lambda m: m.op("LOG_SOFTMAX", m.input((4, 9))), "rowmap"),
    "a mean that is an output": (layer_norm((4, 9), shows_mean=True), "map reduce rowmap"),
}
DECLINED = {
    "scores that are an output": attention(after=lambda m, y, scores, _: [y, scores]),
    "weights that are an output": attention(after=lambda m, y, _, weights: [y, weights]),
    "a term added to the weights": attention(weigh=lambda m, w: m.op("ADD", w, m.random((19,)))),
    "squared weights": attention(weigh=lambda m, w: m.op("MUL", w, w)),
    "weights in their own factor": attention(weigh=lambda m, w: m.op("MUL", w, m.op("TANH", w))),
    "very deep heads": attention(depth=300),
    "a norm of columns": layer_norm((9, 9), axis=0),
    "a very long row": layer_norm((1, 40_000)),
}

test_kernels = table_test({name: Case(build) for name, (build, _) in ON_DEVICE.items()})
test_passes = host_test({name: build for name, (build, _) in ON_HOST.items()} | DECLINED)


def kinds(m, build):
    outputs = build(m)
    (graph,) = transform_wholly(m.build(*(outputs if isinstance(outputs, list) else [outputs]))).graphs
    return [node.kind for node in graph.nodes]


@pytest.mark.parametrize("name", ON_HOST)
def test_the_expected_kernels_are_left(name, m):
    assert kinds(m, ON_HOST[name][0]) == ON_HOST[name][1].split()


@pytest.mark.parametrize("name", DECLINED)
def test_what_cannot_be_fused_is_left(name, m):
    assert not {"attention", "rowmap"} & set(kinds(m, DECLINED[name]))


@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
def test_masked_rows_and_special_values_are_as_unfused(schedule, m, device, rng):
    keys = 601
    content = m.build(attention(8, keys, logits=lambda m, x: m.op("ADD", x, m.input((8, keys))))(m))
    q, k, v = (rng.uniform(-1, 1, (1, count, 2, 8)).astype(np.float32) for count in (8, keys, keys))
    mask = np.zeros((8, keys), np.float32)
    mask[0], mask[1], mask[2] = -np.inf, -1e9, np.finfo(np.float32).min
    mask[3, :-1], mask[4, 1:], mask[5, 300], mask[6, 7] = -np.inf, -np.inf, np.nan, np.inf
    v[0, 14, 0, 0] = np.inf
    with np.errstate(invalid="ignore"):
        (expected,) = HostModel(transform_wholly(content, PASS_NAMES)).run([q, k, mask, v])
    (actual,) = compile_model(content, schedule=schedule, device=device.index).run([q, k, mask, v])
    assert np.isnan(expected[0, [0, 5, 6]]).all() and np.isfinite(expected[0, [1, 2, 3, 4, 7], 1]).all()
    np.testing.assert_allclose(actual, expected, atol=1e-6)
