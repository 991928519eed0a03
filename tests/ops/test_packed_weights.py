"""Weights that stay packed on the device. LiteRT rounds their ops' inputs, so NumPy is the reference."""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from host_tester import host_test, refusal_test, run_on_host
from judging import judge
from loops import repeat
from models import ModelBuilder
from tester import Case, assert_close, table_test
from tflgpu_core import compile_model
from tflgpu_core.tflite.interpreter import CpuRunner

RANGES = {"int2": (-2, 1), "int4": (-8, 7), "uint4": (0, 15), "int8": (-128, 127), "uint8": (0, 255)}


@dataclass
class Blockwise:
    """`block` is a shape, or a size for the older form. One block has the scale zero."""

    shape: tuple
    block: tuple | int
    dtype: str = "int4"
    zero_points: str | None = None
    scales: str = "float16"
    table: tuple | None = None  # The tables' shape, if they broadcast.

    def __post_init__(self):
        rng, (low, high) = np.random.default_rng(0), RANGES[self.dtype]
        block = (*[1] * len(self.shape[1:]), self.block) if isinstance(self.block, int) else self.block
        counts = self.table or [-(-extent // size) for extent, size in zip(self.shape, block, strict=True)]
        self.steps = rng.integers(low, high, self.shape, endpoint=True)
        scales = (rng.uniform(0.2, 1, counts) / (high - low)).astype(self.scales)
        scales.flat[1:2] = 0
        zero_points = rng.uniform(low, high, counts).astype(self.zero_points) if self.zero_points else None
        self.tables = scales, zero_points
        at = tuple(
            i // size % count for i, size, count in zip(np.indices(self.shape), block, counts, strict=True)
        )
        self.real = (self.steps - (0 if zero_points is None else zero_points[at].astype(float))) * scales[at]

    def __call__(self, m):
        return m.blockwise(self.steps, self.dtype, self.block, *self.tables)


@dataclass
class ByChannel:
    shape: tuple
    dtype: str
    axis: int | None = 0

    def __post_init__(self):
        rng, (low, high) = np.random.default_rng(0), RANGES[self.dtype]
        self.steps = rng.integers(low, high, self.shape, endpoint=True)
        along = [extent if axis == self.axis else 1 for axis, extent in enumerate(self.shape)]
        self.scales = (rng.uniform(0.2, 1, along) / high).astype(np.float32)
        self.real = self.steps * self.scales

    def __call__(self, m):
        return m.constant(self.steps, self.dtype, quant=(self.scales, 0, self.axis or 0))


def dense(rows, weights, dequantized=False):
    units, depth = weights.shape
    bias = np.linspace(-1, 1, units, dtype=np.float32)

    def build(m):
        w = dequantize(m, weights(m)) if dequantized else weights(m)
        return m.op("FULLY_CONNECTED", m.input((rows, depth)), w, bias, shape=(rows, units))

    return Case(build, expected=lambda x: [np.float32(x @ weights.real.T + bias)])


def matmul(shape, weights, adjoint=False):
    return Case(
        lambda m: m.op("BATCH_MATMUL", m.input(shape), weights(m), adj_y=adjoint),
        expected=lambda x: [np.float32(x @ (weights.real.swapaxes(-1, -2) if adjoint else weights.real))],
    )


def dequantize(m, weights):
    return m.op("DEQUANTIZE", weights, dtype="float32", shape=weights.shape)


def gather(weights, shape=(2, 3)):
    return Case(
        lambda m: m.op("GATHER", dequantize(m, weights(m)), m.input(shape, "int64")),
        inputs=lambda rng: [np.asarray(rng.integers(0, weights.shape[0], shape))],
        expected=lambda picks: [np.float32(weights.real[picks])],
    )


def lookup(weights):
    return Case(
        lambda m: m.op("EMBEDDING_LOOKUP", m.input((5,), "int32"), weights(m), dtype="float32"),
        inputs=lambda rng: [np.int32([weights.shape[0] - 1, 0, *rng.integers(0, weights.shape[0], 3)])],
        expected=lambda picks: [np.float32(weights.real[picks])],
    )


test_on_the_device = table_test(
    {
        "one row": dense(1, Blockwise((80, 96), 32)),
        "two rows, zero points": dense(2, Blockwise((32, 64), (1, 16), zero_points="int32")),
        "many rows, odd columns": dense(13, Blockwise((21, 64), 32, "int8", zero_points="int8")),
        "int4 by channel": dense(7, ByChannel((16, 37), "int4")),
        "batched": matmul((3, 2, 5, 32), Blockwise((2, 32, 16), (1, 16, 1))),
        "lookup": lookup(Blockwise((19, 64), 32, zero_points="int32")),
        "gather, blocks across the rows": gather(Blockwise((40, 9), (16, 1), zero_points="int8")),
    }
)


def test_a_large_product_keeps_15_bits_of_each_part_of_a_row(device):
    """Rows of any size, an outlier, zeros and a NaN. A processor may round the input to 16-bit integers."""
    weights, rng, m = ByChannel((100, 256), "int8"), np.random.default_rng(0), ModelBuilder()
    x = np.float32(rng.normal(size=(9, 256)) * np.logspace(-20, 20, 9)[:, None])
    x[4, 7], x[5], x[6, 200] = 1000, 0, np.nan
    y = m.op("FULLY_CONNECTED", m.input(x.shape), weights(m), None, shape=(9, 100))
    (found,), expected = (
        compile_model(m.build(y), device=device.index).run([x]),
        x @ weights.real.T.astype(float),
    )
    half_steps = np.abs(x.reshape(9, -1, 64)).max(axis=2).repeat(64, axis=1) / 32767 / 2
    # Errors that are uniform within half a step add up to this, in the root mean square.
    noise = np.sqrt(half_steps.astype(float) ** 2 / 3 @ weights.real.T**2)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    assert not (np.abs(found - expected) > 5 * noise).any()


@pytest.mark.parametrize("weights", [ByChannel((100, 256), "int8"), Blockwise((96, 64), (1, 32), "int2")])
def test_outliers_and_infinities_leave_a_large_product_its_precision(weights, device):
    """A trained model gives a large feature small weights, so the others make the result."""
    (units, depth), weights, m = weights.shape, copy.deepcopy(weights), ModelBuilder()
    weights.steps[:, [7, 41]] = weights.real[:, [7, 41]] = 0
    x = np.float32(np.random.default_rng(0).normal(size=(9, depth)))
    x[::2, [7, 41]], x[3, 20] = 1e4, -np.inf
    y = m.op("FULLY_CONNECTED", m.input(x.shape), weights(m), None, shape=(9, units))
    (found,) = compile_model(m.build(y), device=device.index).run([x])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, (x[:, None] * weights.real).sum(axis=2), atol=1e-3)


def test_a_large_product_with_a_quantised_result_passes(m, device):
    y = m.op("FULLY_CONNECTED", m.input((16, 128)), ByChannel((128, 128), "int8")(m), None, shape=(16, 128))
    assert judge(m.build(m.op("QUANTIZE", y, dtype="int16", quant=(3e-4, 0))), device).status == "passed"


NEWER = {
    "int2": Blockwise((20, 64), (1, 32), "int2"),
    "int8, float zero points": Blockwise((5, 24), (1, 8), "int8", "float32", "float32"),
    "uint4": Blockwise((5, 32), (1, 16), "uint4", "int32"),
    "uint8": Blockwise((5, 32), (1, 16), "uint8", "uint8"),
    "blocks of less than a word": Blockwise((5, 12), (1, 3), zero_points="int8"),
    "squares": Blockwise((24, 32), (8, 8), zero_points="int8"),
    "blocks across the rows": Blockwise((40, 9), (20, 1), zero_points="int8"),
    "blocks that are cut short": Blockwise((7, 40), (2, 16), zero_points="int8"),
    "cut short across the rows": Blockwise((21, 5), (16, 2), "uint4"),
    "one scale for all rows": Blockwise((6, 32), (1, 8), table=(1, 4)),
    "tiny blocks that share a scale": Blockwise((6, 32), (1, 1), zero_points="int8", table=(6, 1)),
    "one block to a row": Blockwise((6, 32), (1, 64)),
}

test_forms = host_test(
    {
        **{f"dense, {name}": dense(3, weights) for name, weights in NEWER.items()},
        **{f"lookup, {name}": lookup(weights) for name, weights in NEWER.items()},
        **{f"matmul, {name}": matmul((2, 3, weights.shape[0]), weights) for name, weights in NEWER.items()},
        **{f"gather, {name}": gather(weights) for name, weights in NEWER.items()},
        "gather, one index": gather(ByChannel((10, 21), "int8"), ()),
        "gather, a scale for each column": gather(ByChannel((10, 21), "int8", 1)),
        "lookup to bfloat16": Case(
            lambda m: m.op("EMBEDDING_LOOKUP", m.input((2,), "int32"), SHORT(m), dtype="bfloat16"),
            inputs=lambda _: [np.int32([6, 1])],
            expected=lambda picks: [np.float32(np.float32(SHORT.real[picks]).astype("bfloat16"))],
        ),
        "dense behind a DEQUANTIZE": dense(3, NEWER["squares"], dequantized=True),
        "dense, int8 by channel": dense(3, ByChannel((10, 21), "int8")),
        "dense, int2 with one scale": dense(3, ByChannel((10, 21), "int2", None)),
        "lookup, int4 by rows": lookup(ByChannel((10, 21), "int4")),
        "lookup of matrices": lookup(Blockwise((6, 3, 16), (1, 1, 8))),
        "matmul, adjoint": matmul((4, 32), Blockwise((3, 5, 32), 16), adjoint=True),
        "matmul, older form": matmul((3, 4, 5), Blockwise((3, 5, 32), 16, zero_points="int8")),
        "matmul, both broadcast": matmul((2, 1, 4, 8), ByChannel((3, 8, 5), "int8", 2)),
        "matmul, a scale for each matrix": matmul((3, 2, 4, 8), ByChannel((3, 1, 8, 5), "int4", 0)),
        "matmul, a scale along the depth": matmul((4, 8), ByChannel((8, 5), "int8", 0)),
        "DEQUANTIZE": Case(
            lambda m: m.op("ADD", m.input((7, 40)), m.op("DEQUANTIZE", SHORT(m), dtype="float32")),
            expected=lambda x: [np.float32(x + SHORT.real)],
        ),
    }
)
SHORT = NEWER["blocks that are cut short"]

test_refusals = refusal_test(
    {
        "per block only with constant scales": lambda m: m.op(
            "FULLY_CONNECTED",
            m.input((1, 32)),
            m.blockwise(np.ones((4, 32)), "int4", 32, m.input((4, 1), "float16")),
            None,
        ),
        "the table must have": lambda m: m.op(
            "EMBEDDING_LOOKUP", m.input((2,), "int32"), Blockwise((4, 32), 32, "int8")(m), dtype="int8"
        ),
        "for the constant weights of": lambda m: m.op("NEG", Blockwise((4, 32), 32, "int8")(m)),
        "quantisation must be": lambda m: m.op(
            "FULLY_CONNECTED",
            m.input((1, 32)),
            m.blockwise(np.ones((4, 32)), "int4", (1, 8), np.ones((4, 3))),
            None,
        ),
    }
)


def single(case):
    m = ModelBuilder()
    return m.build(case.build(m))


@pytest.mark.parametrize("name", ["int2", "int8, float zero points", "squares", "blocks across the rows"])
def test_blocks_mean_what_they_do_to_litert(name):
    content, picks = single(lookup(NEWER[name])), [np.int32([4, 0, 2, 2, 1])]
    assert_close(run_on_host(content, picks)[0], CpuRunner(content, "builtin", 1).run(picks)[0])


def test_weights_take_as_little_room_as_in_the_file(device):
    """The table serves both the lookup and the last product, as a language model's does."""
    m = ModelBuilder()
    table = Blockwise((1024, 256), 32)(m)
    x = m.op("EMBEDDING_LOOKUP", m.input((2,), "int32"), table, dtype="float32", shape=(2, 256))
    for weights in (Blockwise((256, 256), (1, 64))(m), ByChannel((256, 256), "int4")(m)):
        x = m.op("FULLY_CONNECTED", x, m.op("DEQUANTIZE", weights, dtype="float32", shape=(256, 256)), None)
    content = m.build(m.op("FULLY_CONNECTED", x, table, None))
    assert compile_model(content, device=device.index)._executable.info.constant_bytes < 1.02 * len(content)


@pytest.mark.parametrize(
    ("cases", "weights", "growth"),
    [
        ([partial(dense, 1)], Blockwise((128, 256), (1, 1), table=(128, 1)), 1),
        ([gather], Blockwise((128, 256), 32), 1),
        ([gather], ByChannel((128, 256), "int8"), 1),
        ([lookup, partial(dense, 1)], ByChannel((128, 256), "int8"), 1),
        ([lookup], Blockwise((128, 4, 64), 32), 2),
        ([lookup], Blockwise((128, 256), (32, 1)), 2),
    ],
    ids=["broadcast scales", "gather", "int8 gather", "tied int8", "matrices", "blocks across the rows"],
)
def test_no_table_becomes_floats(cases, weights, growth, device):
    m, alone = ModelBuilder(), single(cases[0](weights))
    content = m.build(*(case(weights).build(m) for case in cases))
    held = compile_model(content, device=device.index)._executable.info.constant_bytes
    assert held < 1.1 * growth * len(alone)


def test_packed_weights_in_a_loop(device, schedule):
    weights, m = Blockwise((16, 16), (1, 8), zero_points="int8"), ModelBuilder()

    def step(g, _, x):
        return [g.op("TANH", g.op("FULLY_CONNECTED", x, weights(g), None, shape=x.shape), shape=x.shape)]

    content = m.build(*repeat(m, 5, [m.input((2, 16))], step))
    x = expected = np.random.default_rng(0).uniform(-1, 1, (2, 16)).astype(np.float32)
    for _ in range(5):
        expected = np.tanh(expected @ weights.real.T)
    model = compile_model(content, device=device.index, schedule=schedule)
    assert model.coverage.gpu_ops == model.coverage.total_ops
    assert_close(model.run([x])[0], np.float32(expected))


@pytest.mark.parametrize(
    ("weights", "status"),
    [
        (Blockwise((16, 64), 32), "passed"),
        (Blockwise((16, 64), (1, 32), zero_points="int32"), "passed"),
        (Blockwise((16, 64), 32, zero_points="int32"), "disputed"),
    ],
    ids=["symmetric", "zero points", "zero points that LiteRT ignores"],
)
def test_verdicts(weights, status, device):
    verdict = judge(single(lookup(weights)), device)
    assert verdict.status == status, verdict.message
