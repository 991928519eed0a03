"""Verdicts on models without state, right ones and ones with a planted fault."""

from dataclasses import replace

import numpy as np
import pytest

from judging import failures, judge, plant_in_lowering
from models import ModelBuilder
from tflgpu_core import compile_model
from tflgpu_core.errors import InterpreterError, UsageError
from tflgpu_core.inputs.steps import make_inputs, make_steps
from tflgpu_core.passes import pipeline
from tflgpu_core.passes.attach_epilogues import attach_epilogues
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.interpreter import KERNEL_SETS, CpuRunner
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.reference import run_reference
from tflgpu_core.validation.tolerances import TOLERANCES, ToleranceOverride

RAMP = np.linspace(-1, 1, 2000, dtype=np.float32)
WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (12, 16)).astype(np.float32)
INT8_WEIGHTS = np.round(WEIGHTS * 127).astype(np.int8)


def roles(verdict):
    return {row.place.role for row in verdict.comparisons}


def dense(m, bias=0.0, rows=4):
    y = m.tensor((abs(rows), 12), name="y")
    return m.op("FULLY_CONNECTED", m.input((rows, 16)), WEIGHTS, np.full(12, bias), outputs=[y])[0]


def with_other_weights(right, wrong):
    """Makes the benchmarked program, and that alone, from a changed file."""

    def program(plan, target):
        damaged = bytes(plan.model.content).replace(right.tobytes(), wrong.tobytes())
        assert damaged != plan.model.content
        return target.load(make_plan(read_model(damaged)))

    return program


def plant_in_epilogues(monkeypatch, factor):
    """The pass that attaches epilogues also scales the weights."""

    def wrong(node, context):
        fused = attach_epilogues(node, context)
        if fused is None or fused.kind != "matmul":
            return fused
        x, weights, *others = fused.inputs
        return replace(fused, inputs=(x, replace(weights, data=weights.data * np.float32(factor)), *others))

    passes = tuple(wrong if rewrite is attach_epilogues else rewrite for rewrite in pipeline._PASSES)
    monkeypatch.setattr(pipeline, "_PASSES", passes)


def test_inputs_are_seeded_and_valid(m):
    dtypes = ["float32", "float16", "bool", "int8", "uint8", "int16", "int32", "int64"]
    tensors = [m.input((2000,), dtype) for dtype in dtypes]
    m.input(())
    rows = m.op("GATHER", m.random((2, 50)), m.op("RESHAPE", tensors[-1], [2000]), axis=1)
    plan = make_plan(read_model(m.build(rows)))
    *inputs, scalar = make_inputs(plan, 1)
    assert [array.dtype.name for array in inputs] == dtypes and isinstance(scalar, np.ndarray)
    ranges = [(round(float(array.min()), 1), round(float(array.max()), 1)) for array in inputs]
    assert ranges[:5] == [(-1, 1), (-1, 1), (0, 1), (-128, 127), (0, 255)] and ranges[6:] == [(1, 3), (0, 49)]
    assert np.array_equal(inputs[0], make_inputs(plan, 1)[0])
    assert not np.array_equal(inputs[0], make_inputs(plan, 2)[0])


def test_a_float_that_is_cast_to_an_integer_is_not_a_fraction(m):
    plan = make_plan(read_model(m.build(m.op("CAST", m.input((50,)), dtype="int32"))))
    assert set(make_inputs(plan, 0)[0]) == {1, 2, 3}


def test_an_input_that_cannot_be_made_up_is_named(m):
    with pytest.raises(UsageError, match=r"'text'.*STRING"):
        make_inputs(make_plan(read_model(m.build(m.input((1,), "string", name="text")))), 0)


@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
def test_the_cpu_runner_follows_the_shapes_of_its_inputs(m, kernel_set):
    runner = CpuRunner(m.build(dense(m, rows=-1)), kernel_set, 2)
    inputs = [RAMP[: rows * 16].reshape(rows, 16) for rows in (1, 5, 5, 2)]
    for x, (y,) in zip(inputs, [runner.run([x]) for x in inputs], strict=True):
        np.testing.assert_allclose(y, x @ WEIGHTS.T, atol=1e-5)


def test_the_cpu_runner_gives_the_cause_in_one_line(m):
    content = m.build(m.custom("Levitate", m.input((2,))))
    with pytest.raises(InterpreterError, match=r"\ALiteRT \(builtin\).*unresolved custom op: Levitate\.\Z"):
        CpuRunner(content, "builtin", 1).run([RAMP[:2]])
    with pytest.raises(UsageError, match="no kernel set 'fast'"):
        CpuRunner(content, "fast", 1)


def test_the_kernel_set_with_a_wrong_lrn_gives_no_reference(m):
    plan = make_plan(
        read_model(m.build(m.op("LOCAL_RESPONSE_NORMALIZATION", m.input((1, 2, 2, 8)), radius=2)))
    )
    with pytest.raises(InterpreterError, match="builtin_ref computes LOCAL_RESPONSE_NORMALIZATION wrongly"):
        run_reference(plan, make_steps(plan, 0, 1), "builtin_ref")


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_right_model_passes_by_its_outputs_and_a_wrong_op_is_named(device, m, monkeypatch, precision):
    content = m.build(dense(m))
    verdict = judge(content, device, precision=precision)
    assert (verdict.status, verdict.reference, roles(verdict)) == ("passed", "xnnpack", {"output"})
    plant_in_lowering(monkeypatch, "FULLY_CONNECTED", lambda y: y * 1.05)
    verdict = judge(content, device, precision=precision)
    assert verdict.status == "mismatch" and verdict.message.startswith("the result of op 0 (FULLY_CONNECTED)")


def test_a_wild_kernel_set_neither_condemns_nor_excuses(device, m):
    def edit(references):
        return [replace(references[0], outputs=[[references[0].outputs[0][0] * 2]]), *references[1:]]

    content = m.build(dense(m))
    verdict = judge(content, device, edit=edit)
    assert (verdict.status, verdict.reference) == ("passed", "builtin")
    verdict = judge(content, device, edit=edit, program=with_other_weights(WEIGHTS, WEIGHTS * 1.5))
    assert verdict.status == "mismatch"


def test_a_tolerance_of_the_zoo_is_binding_either_way(device, m, monkeypatch):
    content = m.build(dense(m))
    plant_in_lowering(monkeypatch, "FULLY_CONNECTED", lambda y: y * 1.05)
    assert judge(content, device, overrides=[ToleranceOverride(0.06)]).status == "passed"
    assert judge(content, device, overrides=[ToleranceOverride(0.06, output="y")]).status == "passed"
    overrides = [ToleranceOverride(0.06), ToleranceOverride(0.04, output="y")]
    verdict = judge(content, device, overrides=overrides)
    assert verdict.status == "mismatch" and verdict.message.startswith("output 0 ('y') disagrees")


def test_a_fault_that_fades_before_the_output_is_found(device, m, monkeypatch):
    content = m.build(m.op("ADD", m.op("MUL", dense(m), 1e-3), m.input((4, 12))))
    plant_in_lowering(monkeypatch, "FULLY_CONNECTED", lambda y: y * 1.05)
    assert [(place.role, place.op_index) for place in failures(judge(content, device))] == [("op", 0)]


def test_a_saturated_output_hides_no_fault(device, m, monkeypatch):
    m.finish(m.op("TANH", m.input((1,))))
    graph = m.subgraph()
    graph.finish(
        graph.op("RESHAPE", graph.op("LOGISTIC", dense(graph, -30.0, rows=-1)), [-1]), signature="mask"
    )
    content, plan = m.build(), {"signature": "mask", "input_shapes": [(4, 16)]}
    verdict = judge(content, device, plan=plan)
    assert (verdict.status, verdict.reference) == ("passed", "builtin+op_by_op")
    assert (verdict.comparisons[0].nearly_constant, verdict.comparisons[0].elements) == (True, 48)
    plant_in_lowering(monkeypatch, "FULLY_CONNECTED", lambda y: y * 1.05)
    (place,) = failures(judge(content, device, plan=plan))
    assert (place.role, place.subgraph, place.op_index) == ("op", 1, 0)


def test_constant_results_are_inconclusive(device, m):
    verdict = judge(m.build(m.op("MUL", m.input((4, 3)), 0.0)), device)
    assert verdict.status == "inconclusive" and "would not have shown" in verdict.message


def test_an_output_of_the_cpu_alone_proves_nothing(device, m):
    outputs = [m.tensor((2,)), m.tensor((2,), "int32")]
    content = m.build(m.op("UNIQUE", m.input((2,)), outputs=outputs, idx_out_type="int32")[0])
    assert judge(content, device).status == "inconclusive"


def test_near_ties_that_change_an_output_are_no_fault(device, m):
    rows = m.op(
        "FULLY_CONNECTED",
        m.input((64, 300)),
        m.random((12, 300), low=0.5, high=0.5000001),
        m.random((12,), low=3, high=3),
    )
    verdict = judge(
        m.build(m.op("ARG_MAX", rows, 1, dtype="int32", output_type="int32")),
        device,
        edit=lambda references: references[-1:],
    )
    assert (verdict.status, verdict.reference) == ("passed", "builtin_ref+op_by_op")
    assert verdict.comparisons[0].error_l2 > 0


def test_dynamic_range_weights_are_judged_at_float_tolerance(device, m):
    weights = m.constant(INT8_WEIGHTS, quant=(np.linspace(0.01, 0.02, 12), 0, 0))
    verdict = judge(m.build(m.op("FULLY_CONNECTED", m.input((4, 16)), weights, None, shape=(4, 12))), device)
    assert (verdict.status, verdict.reference) == ("passed", "xnnpack+dequantized_weights")
    assert verdict.comparisons[0].relative_l2 < 1e-6


@pytest.fixture(scope="module")
def quantized():
    m = ModelBuilder()
    x = m.op("QUANTIZE", m.input((8, 16)), dtype="int8", quant=(1 / 127, 0), shape=(8, 16))
    weights, bias = m.constant(INT8_WEIGHTS, quant=(1 / 127, 0)), m.random((12,), "int32", quant=(127**-2, 0))
    y = m.op("FULLY_CONNECTED", x, weights, bias, quant=(0.04, 3), shape=(8, 12))
    total = m.op("ADD", y, y, quant=(0.07, -5), shape=(8, 12))
    return m.build(m.op("DEQUANTIZE", total, dtype="float32", shape=(8, 12)))


@pytest.mark.parametrize("precision", TOLERANCES)
def test_the_float_imitation_is_judged_op_by_op(device, quantized, precision):
    verdict = judge(quantized, device, precision=precision, plan={"in_integers": False})
    assert (verdict.status, verdict.reference) == ("passed", "builtin+op_by_op")
    assert roles(verdict) == {"output", "op", "kernel", "repeat"}
    assert [row.place.op_index for row in verdict.comparisons if row.place.role == "op"] == [0, 1, 2, 3] * 2
    assert verdict.comparisons[0].max_error_steps in [pytest.approx(steps, abs=1e-3) for steps in (0, 1, 2)]


def test_fp16_changes_no_quantised_result(device, m):
    """Its terms are thousands of steps each, and cancel."""
    x, weights = m.input((64, 9), "uint8", quant=(0.0235, 0)), m.random((8, 9), "uint8", quant=(0.144, 128))
    content = m.build(m.op("FULLY_CONNECTED", x, weights, None, quant=(0.0235, 0), shape=(64, 8)))
    inputs = make_inputs(make_plan(read_model(content)), 0)
    results = [compile_model(content, device=device.index, precision=each).run(inputs) for each in TOLERANCES]
    np.testing.assert_array_equal(*results)


def test_only_the_wrong_quantised_op_is_blamed(device, quantized, monkeypatch):
    plant_in_lowering(monkeypatch, "FULLY_CONNECTED", lambda y: y * 1.05)
    verdict = judge(quantized, device)
    assert verdict.status == "mismatch" and "op 1 (FULLY_CONNECTED)" in verdict.message
    assert [place.op_index for place in failures(verdict, "op", "op_in_float")] == [1]


def test_a_pass_that_is_wrong_by_less_than_a_step_is_caught(device, quantized, monkeypatch):
    plant_in_epilogues(monkeypatch, 1.003)
    verdict = judge(quantized, device, plan={"in_integers": False})
    assert verdict.status == "mismatch" and "unfused" in verdict.message
    assert {place.role for place in failures(verdict)} == {"kernel"}


def test_right_ops_and_kernels_do_not_excuse_a_wrong_program(device, quantized):
    wrong = INT8_WEIGHTS.copy()
    wrong[0, 0] -= 10
    verdict = judge(quantized, device, program=with_other_weights(INT8_WEIGHTS, wrong))
    assert (verdict.status, [place.role for place in failures(verdict)]) == ("mismatch", ["repeat"])


def test_exact_ties_inside_a_kernel_may_go_either_way(device, m):
    x = m.input((1, 12, 12, 8), "int8", quant=(0.037, 3))
    verdict = judge(
        m.build(m.op("AVERAGE_POOL_2D", x, filter_width=3, filter_height=2, padding="VALID")), device
    )
    assert verdict.status == "passed", verdict.message
