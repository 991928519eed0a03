"""The public Python interface."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tflgpu_core
from models import ModelBuilder
from tflgpu_core import TflgpuError
from tflgpu_core.tflite.interpreter import CpuRunner

X, N = np.float32([[1, -2, 3], [4, 5, -6]]), np.int32([7, 8])


@pytest.fixture(scope="module")
def compile_model(device):
    return lambda model, **options: tflgpu_core.compile_model(model, **{"device": device.index, **options})


@pytest.fixture(scope="module")
def content():
    m = ModelBuilder()
    x, n = m.input((-1, 3), name="x"), m.input((2,), "int32", name="n")
    other = m.subgraph()
    other.finish(other.op("SUB", other.input((3,)), other.input((3,))), signature="difference")
    return m.build(m.op("ADD", n, n), m.op("MUL", x, 2.0), signature="main")


@pytest.fixture(scope="module")
def model(compile_model, content):
    return compile_model(content, input_shapes={"x": (2, 3)})


def assert_doubled(outputs, x=X):
    assert isinstance(outputs, list)
    for actual, expected in zip(outputs, (2 * N, 2 * x), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def counts(model):
    return model.coverage.total_ops, model.coverage.gpu_ops, model.coverage.partitions


def test_outputs_have_the_files_order_and_dtypes(model):
    assert_doubled(model.run([X, N]))
    assert counts(model) == (2, 2, 1)


@pytest.mark.parametrize(
    "inputs",
    [{"n": N, "x": X}, {"in0": X, "in1": N}, (np.asfortranarray(X), N), [X.tolist(), N.tolist()]],
    ids=["names", "signature names", "column-major", "lists"],
)
def test_inputs_come_in_many_forms(model, inputs):
    assert_doubled(model.run(inputs))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X], "takes 2 inputs, not 1"),
        (X, "a list of arrays or a dict"),
        ({"x": X}, "'n'.* is missing"),
        ({"x": X, "n": N, "y": X}, "'y'"),
        ([X.T, N], r"'x'.* shape \[2, 3\], not \[3, 2\]"),
        ([X.astype(np.uint8), N], "must be float32, not uint8"),
        ([X, N + 0.5], "must be int32, not float64"),
        ([X, np.int64([1, 2**40])], "must be int32, not int64"),
    ],
)
def test_wrong_inputs_are_named(model, inputs, message):
    with pytest.raises(TflgpuError, match=message):
        model.run(inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profile": "fastest"}, "'fastest'.*full"),
        ({"precision": "fp8"}, "'fp8'.*fp32"),
        ({"schedule": "npu"}, "'npu'.*cpu"),
        ({"signature": "decode"}, "'decode'.*'main'"),
        ({"device": "abacus"}, "no OpenCL device matches 'abacus'"),
        ({"input_shapes": {"y": (1, 3)}}, "'y'"),
        ({"input_shapes": [(1, 3)]}, "1 shapes for 2 inputs"),
        ({"input_shapes": {"x": (3,)}}, "needs 2 sizes"),
        ({"input_shapes": {"x": (-1, 3)}}, "none negative"),
        ({"input_shapes": {"x": (1.5, 3)}}, "list of integers"),
    ],
)
def test_wrong_options_are_named(compile_model, content, options, message):
    with pytest.raises(TflgpuError, match=message):
        compile_model(content, **options)


def test_a_bad_file_raises_the_public_error(compile_model, content, tmp_path):
    for source in (tmp_path / "missing.tflite", b"", content[:100], None):
        with pytest.raises(TflgpuError):
            compile_model(source)


def test_a_path_is_as_good_as_bytes(compile_model, content, tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(content)
    for source in (path, str(path)):
        assert_doubled(compile_model(source, input_shapes=[X.shape, N.shape]).run([X, N]))


def test_a_dynamic_dimension_defaults_to_the_files(compile_model, content):
    assert_doubled(compile_model(content).run([X[:1], N]), X[:1])


def test_a_signature_picks_its_subgraph(compile_model, content):
    (result,) = compile_model(content, signature="difference").run({"in1": X[0], "in0": X[1]})
    assert result.tolist() == [3, 7, -9]


def test_outputs_outlive_later_runs_in_any_thread(model):
    inputs = [X + step for step in range(32)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: model.run([x, N]), inputs))
    for x, outputs in zip(inputs, results, strict=True):
        assert_doubled(outputs, x)


def test_an_output_may_be_an_input_a_constant_or_a_repeat(compile_model, m):
    x = m.input(X.shape)
    y = m.op("RESHAPE", x, [6])
    model = compile_model(m.build(x, m.op("ADD", [1.0], [2.0]), y, y))
    for _ in range(2):
        outputs = model.run([X])
        assert [output.tolist() for output in outputs] == [X.tolist(), [3], *[X.ravel().tolist()] * 2]
        assert not any(np.shares_memory(output, X) for output in outputs)
        outputs[1][:] = 0


def test_fp16_rounds_what_it_stores_and_keeps_the_files_dtypes(compile_model, small_model, rng):
    x = rng.uniform(-1, 1, (1, 8, 8, 3)).astype(np.float32)
    (expected,) = CpuRunner(small_model, "builtin", 1).run([x])
    (actual,) = compile_model(small_model, precision="fp16").run([x])
    assert actual.dtype == np.float32 and 1e-6 < np.abs(actual - expected).max() < 2e-3


def test_an_op_without_a_kernel_runs_in_litert(compile_model, m):
    x = m.op("RELU", m.input((3,)), shape=(3,))
    distinct, _ = m.op("UNIQUE", x, outputs=[m.tensor((3,)), m.tensor((3,), "int32")], idx_out_type="int32")
    model = compile_model(m.build(m.op("ADD", distinct, x)))
    assert counts(model) == (3, 2, 2)
    np.testing.assert_array_equal(model.run([np.float32([-1, 2, 3])])[0], [0, 4, 6])


def test_an_op_that_nothing_can_run_is_named(compile_model, m):
    with pytest.raises(TflgpuError, match="Levitate"):
        compile_model(m.build(m.custom("Levitate", m.input((3,)), shape=(3,)))).run([X[0]])


def resource_variable(m, x):
    def handle(graph):
        return graph.op("VAR_HANDLE", dtype="resource", shared_name="total", container="")

    start = m.subgraph()
    start.op("ASSIGN_VARIABLE", handle(start), np.float32([10, 20, 30]), outputs=0)
    m.op("CALL_ONCE", outputs=0, init_subgraph_index=start.finish())
    variable = handle(m)
    total = m.op("ADD", m.op("READ_VARIABLE", variable, dtype="float32", shape=(3,)), x, shape=(3,))
    m.op("ASSIGN_VARIABLE", variable, total, outputs=0)
    return total


def variable_tensor(m, x):
    weights = m.random((3, 3)), m.random((3, 3)), m.random((3,))
    return m.op("RNN", m.op("RESHAPE", x, [1, 3], shape=(1, 3)), *weights, m.variable((1, 3)), shape=(1, 3))


@pytest.mark.parametrize("stateful", [resource_variable, variable_tensor])
def test_state_persists_until_reset(compile_model, m, stateful):
    content = m.build(m.op("MUL", stateful(m, m.input((3,))), 2.0))
    interpreter, model = CpuRunner(content, "builtin", 1), compile_model(content)
    expected = [interpreter.run([X[0]]) for _ in range(3)]
    assert not np.allclose(expected[0], expected[1])
    for _ in range(2):
        np.testing.assert_allclose([model.run([X[0]]) for _ in range(3)], expected, rtol=1e-5)
        model.reset()


def test_importing_loads_no_driver():
    code = "import sys, tflgpu_core; print({'pyopencl', 'prefect', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_ops_can_keep_fp32_where_fp16_overflows(m, compile_model):
    total = m.op("SUM", m.input((2, 64)), [1], keep_dims=True)
    content = m.build(m.op("MEAN", total, [0]))
    x = np.full((2, 64), 2000, np.float32)
    results = [
        compile_model(content, precision="fp16", keep_fp32=kept).run([x])[0].item()
        for kept in ([], ["SUM"], [0])
    ]
    assert results == [np.inf, 128_000, 128_000]
    with pytest.raises(TflgpuError, match="keep_fp32 names 'SUN'"):
        compile_model(content, keep_fp32=["SUN"])
