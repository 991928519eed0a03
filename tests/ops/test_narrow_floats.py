"""float16 and bfloat16, as activations and as tables."""

import ml_dtypes
import numpy as np
import pytest

from host_tester import host_test
from judging import judge, plant_in_lowering
from models import ModelBuilder
from tester import Case, table_test
from tflgpu_core import compile_model
from tflgpu_core.tflite.interpreter import CpuRunner

TYPES = ("float16", "bfloat16")
SHAPE = (3, 21)
# Ties, the ends of both ranges, subnormal halves, and a NaN whose rounding would carry into its sign.
EDGES = np.float32(
    [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 65519, 65520, 3.4e38, 2**-25, 1e-7, 0, np.inf]
)
EDGES = np.concatenate([EDGES, -EDGES, np.int32([0x7FFFFFFF]).view(np.float32)])


def narrow(m, dtype, shape=SHAPE):
    return m.op("CAST", m.input(shape), dtype=dtype, shape=shape)


def wide(m, x):
    return m.op("CAST", x, dtype="float32", shape=x.shape)


def rounded(x, dtype):
    with np.errstate(all="ignore"):
        return x.astype(dtype).astype(np.float32)


def chain(dtype):
    """Each op's result is rounded, though all are one kernel."""

    def build(m):
        x, y = narrow(m, dtype), narrow(m, dtype)
        return wide(m, m.op("SUB", m.op("ADD", x, y, shape=SHAPE), x, shape=SHAPE))

    def expected(x, y):
        x, y = rounded(x, dtype), rounded(y, dtype)
        return [rounded(rounded(x + y, dtype) - x, dtype)]

    return Case(build, expected=expected, tolerance=0)


def table(dtype, name="GATHER"):
    def build(m):
        operands = m.random((9, 6), dtype), m.input((4,), "int32")
        return wide(m, m.op(name, *operands[:: 1 if name == "GATHER" else -1], dtype=dtype, shape=(4, 6)))

    return Case(build, inputs=lambda _: [np.int32([8, 0, 3, 3])], tolerance=0)


test_on_the_device = table_test(
    {
        f"{name} of {dtype}": case(dtype)
        for dtype in TYPES
        for name, case in (("a chain", chain), ("a table", table))
    }
)


def on(name, dtype, count=1, *constants, **keywords):
    """LiteRT's kernels may round more than once."""

    def build(m):
        return m.op(name, *(m.input(SHAPE, dtype) for _ in range(count)), *constants, **keywords)

    def inputs(rng):
        return [rng.uniform(-4, 4, SHAPE).astype(dtype).astype(held) for _ in range(count)]

    held = np.float16 if dtype == "float16" else np.float32
    return Case(build, inputs, kernel_set="xnnpack", tolerance=2 * float(ml_dtypes.finfo(dtype).eps))


test_ops = host_test(
    {
        **{f"{name} {dtype}": on(name, dtype) for name in ("NEG", "TANH", "FLOOR") for dtype in TYPES},
        **{f"MAXIMUM {dtype}": on("MAXIMUM", dtype, 2) for dtype in TYPES},
        **{f"CONCATENATION {dtype}": on("CONCATENATION", dtype, 2, axis=1, shape=(3, 42)) for dtype in TYPES},
        **{f"PAD {dtype}": on("PAD", dtype, 1, [[1, 0], [0, 2]], shape=(4, 23)) for dtype in TYPES},
        **{name: on(name, "float16", shape=SHAPE) for name in ("GELU", "RELU", "SQUARE")},
        **{name: on(name, "float16", 2, shape=SHAPE) for name in ("ADD", "MUL", "SQUARED_DIFFERENCE")},
        "SOFTMAX": on("SOFTMAX", "float16", beta=1.0, shape=SHAPE),
        "BATCH_MATMUL": on("BATCH_MATMUL", "float16", 2, adj_y=True, shape=(3, 3)),
        "EMBEDDING_LOOKUP": table("float16", "EMBEDDING_LOOKUP"),
    }
)


@pytest.mark.parametrize("dtype", TYPES)
def test_rounding_at_the_edges(dtype, device, schedule):
    m = ModelBuilder()
    model = compile_model(
        m.build(wide(m, narrow(m, dtype, EDGES.shape))), device=device.index, schedule=schedule
    )
    (found,) = model.run([EDGES])
    np.testing.assert_array_equal(found, rounded(EDGES, dtype))
    np.testing.assert_array_equal(np.signbit(found[:-1]), np.signbit(EDGES[:-1]))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("on_cpu", [(), ["NEG"]])
def test_inputs_and_outputs_have_the_file_s_type(dtype, on_cpu, device):
    m = ModelBuilder()
    content = m.build(m.op("FLOOR", m.op("NEG", m.input(SHAPE, dtype), shape=SHAPE), shape=SHAPE))
    x = np.linspace(-300, 300, 63).reshape(SHAPE).astype(dtype)
    (found,) = compile_model(content, device=device.index, keep_on_cpu=on_cpu).run([x])
    assert found.dtype == np.dtype(dtype)
    np.testing.assert_array_equal(found.astype(np.float32), CpuRunner(content, "builtin", 1).run([x])[0])


@pytest.mark.parametrize("dtype", TYPES)
def test_a_table_that_is_widened_stays_narrow_on_the_device(dtype, device):
    m = ModelBuilder()
    content = m.build(
        m.op("GATHER", wide(m, m.random((512, 64), dtype)), m.input((3,), "int32"), shape=(3, 64))
    )
    model, picks = compile_model(content, device=device.index), [np.int32([511, 7, 0])]
    assert model._executable.info.constant_bytes < 1.05 * 2 * 512 * 64
    np.testing.assert_array_equal(model.run(picks), CpuRunner(content, "builtin", 1).run(picks))


@pytest.mark.parametrize("dtype", TYPES)
def test_verdicts(dtype, device, monkeypatch):
    m = ModelBuilder()
    x = narrow(m, dtype)
    for name in ("TANH", "NEG", "LOGISTIC"):
        x = m.op(name, x, shape=SHAPE)
    content = m.build(x)
    verdict = judge(content, device, op_by_op=True)
    assert verdict.status == "passed", verdict.message
    plant_in_lowering(monkeypatch, "TANH", lambda y: y * 1.03)
    assert judge(content, device, op_by_op=True).status == "mismatch"
