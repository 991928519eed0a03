"""Audio features and MediaPipe's crops, which the accelerator lacks, in ops that it has."""

import numpy as np
import pytest

from adapter import adapter_or_skip
from conversion.converting import assert_equal_on_cpu, converted, faults_of, on_cpu, rewritten
from front_ends import attention, keyword_features, spectrogram
from host_tester import run_on_host
from tester import assert_close
from tflgpu_core.inputs.steps import make_inputs
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.reader import read_model

COMPLEX = "complex64"


def rfft(m, shape=(5, 1, 400), length=(1, 512)):
    return m.op("RFFT2D", m.input(shape), length, dtype=COMPLEX)


def real(m, z, name="COMPLEX_ABS"):
    return m.op(name, z, dtype="float32")


def filtered(m):
    z = m.op("MUL", rfft(m, (2, 6, 10), (8, 16)), np.complex64(np.arange(9) + 1j))
    return real(m, m.op("STRIDED_SLICE", m.op("TRANSPOSE", z, [2, 0, 1]), [1, 0, 0], [9, 2, 8], [2, 1, 1]))


CURED = {
    "a magnitude": lambda m: real(m, m.op("RESHAPE", rfft(m), [5, 257])),
    "a part, in three stages": lambda m: real(m, m.op("SQUEEZE", rfft(m, (2, 1, 5000), (1, 8192))), "IMAG"),
    "rank 5 inside": lambda m: real(m, m.op("SQUEEZE", m.op("RESHAPE", rfft(m), [1, 5, 1, 1, 257])), "REAL"),
    "a filter on two axes": filtered,
    "casts": lambda m: m.op(
        "CAST",
        m.op("MUL", m.op("CAST", m.input((4, 1, 1)), dtype=COMPLEX), rfft(m, (4, 1, 8), (1, 8))),
        dtype="float32",
    ),
    "a spectrogram of two channels": lambda m: spectrogram(m, m.input((300, 2)), 100, 40, squared=False),
    "coefficients": lambda m: keyword_features(m, m.input((1000, 1))),
    "a rate at run time": lambda m: keyword_features(m, m.input((1000, 1)), m.input((1,), "int32")),
}


@pytest.mark.parametrize("name", CURED)
def test_no_fault_and_no_complex_tensor_is_left(m, name):
    content = m.build(CURED[name](m))
    draft, file = rewritten(content)
    assert faults_of(draft) == []
    assert "COMPLEX64" not in {tensor.type for tensor in read_model(file.content).subgraphs[0].tensors}
    assert_equal_on_cpu(content, file)


def test_crops_become_builtin_ops(m):
    content = m.build(attention(m))
    draft, file = rewritten(content)
    inputs = make_inputs(make_plan(read_model(content)), 0)
    assert faults_of(draft) == []
    assert_close(*on_cpu(file)(inputs), *run_on_host(content, inputs))


@pytest.mark.parametrize(
    ("cause", "build"),
    [
        ("its complex result leaves the GPU", lambda m: [z := rfft(m), m.op("LOG", real(m, z))]),
        ("it reads a complex tensor", lambda m: [m.op("LOG", real(m, m.input((4, 9), COMPLEX)))]),
    ],
)
def test_a_complex_input_or_output_remains(m, cause, build):
    result = converted(m.build(*build(m)))
    assert result.status == "partial"
    assert cause in result.remaining[0].reason and "real inputs and outputs" in str(result.remaining[0])


@pytest.mark.slow
@pytest.mark.parametrize("build", [CURED["a magnitude"], CURED["a rate at run time"], attention])
def test_the_accelerator_runs_the_result(m, build):
    result = converted(m.build(build(m)), adapter_or_skip())
    assert (result.status, result.after.outcome) == ("converted", "right"), result.message
