"""Models that compute in integers are judged by equality, wherever LiteRT ran the kernels that we imitate."""

import numpy as np
import pytest

import mutations as plant
from judging import case_of, failures, judge
from models import ModelBuilder
from tflgpu_core.diagnosis.diagnose import diagnose
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.validation import exactness, verdict

pytestmark = pytest.mark.skipif(
    not exactness.is_imitated_here(), reason="LiteRT's kernels round otherwise here"
)
SHAPE, GRID = (1, 6, 6, 8), (0.05, 3)


def network(*tail):
    """A convolution, a residual sum, and then ops of one input."""
    m = ModelBuilder()
    x = m.input(SHAPE, "int8", quant=GRID)
    weights, bias = (
        m.random((8, 3, 3, 8), "int8", quant=(2**-9, 0)),
        m.random((8,), "int32", quant=(0.05 / 2**9, 0)),
    )
    y = m.op("CONV_2D", x, weights, bias, shape=SHAPE)
    y = m.op("ADD", y, x, quant=(0.09, -5))
    for name in tail:
        options = {"ARG_MAX": {"dtype": "int32", "output_type": "INT32"}, "DEQUANTIZE": {"dtype": "float32"}}
        y = m.op(name, y, *[[3]] * (name == "ARG_MAX"), **options.get(name, {}))
    return m.build(y)


def allowed(found, role):
    return {row.allowed_l2 for row in found.comparisons if row.place.role == role}


@pytest.mark.parametrize(("tail", "precision"), [((), "fp32"), (("DEQUANTIZE",), "fp32"), ((), "fp16")])
def test_equal_outputs_decide_alone(tail, precision, device):
    found = judge(network(*tail), device, precision=precision)
    assert (found.status, found.reference) == ("passed", "xnnpack+exact")
    assert "bit for bit" in found.message
    assert {(row.place.role, row.allowed_l2) for row in found.comparisons} == {("output", 0)}


def test_labels_send_the_model_op_by_op(device):
    found = judge(network("ARG_MAX"), device)
    assert (found.status, found.reference) == ("passed", "xnnpack+exact+op_by_op")
    assert allowed(found, "op") == allowed(found, "output") == {0}


@pytest.mark.parametrize(
    ("values", "is_free"),
    [
        (np.arange(-50, 50), True),
        (np.repeat([-128, 127], 50), False),
        (np.r_[np.arange(50), np.full(1000, 7)], False),
        (np.arange(10), False),
    ],
)
def test_saturated_or_few_values_hide_a_fault(values, is_free):
    assert exactness._is_free_to_move(values) == is_free


def test_a_float_tail_has_the_float_tolerance(device):
    found = judge(network("DEQUANTIZE", "SIN"), device)
    assert (found.status, found.reference) == ("passed", "builtin+op_by_op")
    outputs = [row for row in found.comparisons if row.place.role == "output"]
    assert all(row.allowed_l2 < 1.1e-3 * row.reference_l2 for row in outputs)


def test_a_float_tail_that_magnifies_rounding_has_the_coarse_bound(m, device):
    x = m.input((36, 8), "int8", quant=GRID)
    y = m.op("DEQUANTIZE", m.op("ADD", x, x, quant=(0.09, -5)), dtype="float32")
    for _ in range(6):
        y = m.op("SIN", m.op("FULLY_CONNECTED", y, m.random((8, 8), low=-12, high=12), None))
    found = judge(m.build(y), device)
    assert found.status == "passed"
    assert max(row.relative_l2 for row in found.comparisons if row.place.role == "output") > 1e-3


@pytest.mark.parametrize("tail", [(), ("ARG_MAX",), ("DEQUANTIZE", "SIN")], ids=str)
def test_an_off_by_one_in_a_lowering_is_a_mismatch(tail, device, monkeypatch):
    plant.off_by_one("ADD")(monkeypatch)
    found = judge(network(*tail), device)
    assert found.status == "mismatch"
    assert "op 1 (ADD)" in found.message and "it must be exact" in found.message
    assert [place.op_index for place in failures(found, "op")] == [1]


@pytest.mark.parametrize(
    ("fault", "layer"),
    [
        (plant.off_by_one("CONV_2D"), "its lowering"),
        (plant.wrong_kernel_text(r"1\.2582912e\+07f|12582912\.0f", "12582913.0f"), "its kernel"),
    ],
    ids=["lowering", "kernel"],
)
def test_an_off_by_one_is_diagnosed(fault, layer, device, monkeypatch):
    fault(monkeypatch)
    found = diagnose(case_of(network()), OpenCl(device))
    assert (found.status, found.culprit.operator.name, found.confirmed) == ("mismatch", "CONV_2D", True)
    assert layer in found.message and found.reproducer


@pytest.mark.parametrize("tail", [(), ("DEQUANTIZE", "SIN")], ids=str)
def test_unequal_outputs_of_equal_ops_are_a_mismatch(tail, device, monkeypatch):
    """No op or kernel shows this fault, which is within a step."""
    run_steps = verdict.run_steps

    def wrong(*arguments):
        runs = run_steps(*arguments)
        first = runs[0].outputs[0].flat
        first[0] = first[0] + 0.05 if tail else first[0] ^ 1
        return runs

    monkeypatch.setattr(verdict, "run_steps", wrong)
    found = judge(network(*tail), device)
    assert (found.status, [place.role for place in failures(found)]) == ("mismatch", ["output"])


def test_a_step_is_allowed_without_the_imitated_kernel_set(device, monkeypatch):
    plant.off_by_one("ADD")(monkeypatch)
    assert judge(network(), device, edit=lambda references: references[1:]).status == "passed"


def test_a_step_is_allowed_on_another_processor(device, monkeypatch):
    plant.off_by_one("ADD")(monkeypatch)
    monkeypatch.setattr(exactness.platform, "machine", lambda: "aarch64")
    assert judge(network(), device).status == "passed"


def test_a_wrong_prediction_of_the_delegate_is_no_mismatch(device, monkeypatch):
    """The delegate refuses weights that arrive at run time."""
    m = ModelBuilder()
    x, weights = m.input((64, 8), "int8", quant=(2**-4, 0)), m.input((64, 8), "int8", quant=(2**-6, 0))
    monkeypatch.setattr("tflgpu_core.ops.integer._products.kernel_set_of", lambda *_: "xnnpack")
    found = judge(m.build(m.op("FULLY_CONNECTED", x, weights, None, quant=(0.25, 0))), device)
    assert (found.status, found.reference) == ("passed", "builtin+op_by_op")
    assert max(row.max_error_steps for row in found.comparisons if row.place.role == "op") == 1


@pytest.mark.parametrize("plan", [{"keep_on_cpu": [0]}, {"profile": "classic"}], ids=str)
def test_other_plans_pass(plan, device):
    found = judge(network(), device, plan=plan)
    assert found.status == "passed"
    assert ("+exact" in found.reference) == ("profile" not in plan)
    assert 0 not in allowed(found, "op")
