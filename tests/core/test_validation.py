"""Faults are planted by compiling a model whose constants differ from those that the CPU runs."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from models import ModelBuilder
from tflgpu_core._errors import InterpreterError, UsageError
from tflgpu_core.planning._plan import make_plan
from tflgpu_core.planning._transform import transform
from tflgpu_core.runtime._compiled import CompiledModel
from tflgpu_core.runtime._interpreter import KERNEL_SETS, CpuRunner
from tflgpu_core.tflite._reader import read_model
from tflgpu_core.validation._compare import TOLERANCES, Subject, is_mostly_flat, is_nearly_constant
from tflgpu_core.validation._inputs import make_inputs
from tflgpu_core.validation._reference import run_reference
from tflgpu_core.validation._verdict import validate

FP32 = TOLERANCES["fp32"]
RAMP = np.linspace(-1, 1, 2000, dtype=np.float32)
WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (12, 16)).astype(np.float32)
INT8_WEIGHTS = np.round(WEIGHTS * 127).astype(np.int8)


@pytest.fixture
def judge(device):
    """`fault` is a constant and its replacement; `edit` changes the list of references."""

    def judge(content, *, fault=None, only_in_program=False, edit=list, precision="fp32", **options):
        def build(plan, fault=None if only_in_program else fault):
            if fault:
                damaged = bytes(plan.model.content).replace(*(array.tobytes() for array in fault))
                assert damaged != plan.model.content
                plan = make_plan(
                    read_model(damaged), signature=plan.signature, input_shapes=plan.input_shapes
                )
            return CompiledModel(transform(plan), device, precision=precision)

        plan = make_plan(read_model(content), **options)
        inputs = make_inputs(plan, 0)
        references = [pickle.loads(pickle.dumps(run_reference(plan, inputs, name))) for name in KERNEL_SETS]
        return validate(
            build(plan, fault), plan, inputs, edit(references), precision=precision, recompile=build
        )

    return judge


def roles(verdict):
    return [(comparison.role, comparison.passed) for comparison in verdict.comparisons]


def dense(m, bias=0.0, rows=4):
    y = m.tensor((abs(rows), 12), name="y")
    return m.op("FULLY_CONNECTED", m.input((rows, 16)), WEIGHTS, np.full(12, bias), outputs=[y])[0]


def subject(actual):
    return Subject(0, "y", "output", np.asarray(actual))


def changed(array, position, value):
    array = array.copy()
    array[position] = value
    return array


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


@pytest.mark.parametrize(
    ("actual", "expected", "fault"),
    [
        (RAMP * 1.0009, RAMP, ""),
        (RAMP * 1.0011, RAMP, "L2 error"),
        (changed(RAMP, 7, 0), RAMP, "L2 error"),
        (RAMP * 0, RAMP * 1e-5, "L2 error"),
        (RAMP * 1e-6, RAMP * 0, ""),
        (RAMP * -1e38, RAMP * 1e38, "L2 error"),
        (RAMP[None], RAMP, "float32[1, 2000], not float32[2000]"),
        (RAMP.astype(np.float64), RAMP, "float64"),
        (changed(RAMP, 0, np.nan), RAMP, "NaN"),
        (RAMP, changed(RAMP, 0, np.nan), "NaN"),
        (changed(RAMP, 0, np.inf), changed(RAMP, 0, -np.inf), "infinity"),
        (changed(RAMP, [0, 1], [np.nan, np.inf]), changed(RAMP, [0, 1], [np.nan, np.inf]), ""),
        (changed(RAMP * 2, 0, np.inf), changed(RAMP, 0, np.inf), "L2 error"),
        (RAMP[:0], RAMP[:0], ""),
    ],
)
def test_the_rule_for_floats(actual, expected, fault):
    comparison = subject(actual).against_floats(expected, [expected], FP32)
    assert comparison.passed == (not fault) and fault in comparison.fault


@pytest.mark.parametrize(
    ("ours", "peer", "passed"),
    [(1.004, 1.005, True), (1.006, 1.005, False), (1.02, 1.5, False), (1.004, np.nan, False)],
)
def test_the_cpus_disagreement_excuses_only_so_much(ours, peer, passed):
    assert subject(RAMP * ours).against_floats(RAMP, [RAMP, RAMP * peer], FP32).passed == passed


def test_integers_are_compared_exactly_or_by_count():
    labels = np.arange(2000) + 2**60
    assert not subject(labels + (labels == 2**60)).against_integers(labels, [], 0).passed
    assert subject(changed(labels, [0, 1], 0)).against_integers(labels, [], 1e-3).passed
    assert "3 of its 2,000" in subject(changed(labels, [0, 1, 2], 0)).against_integers(labels, [], 1e-3).fault


def test_a_quantised_op_may_be_off_by_one_step_anywhere_and_by_two_nowhere():
    steps = np.arange(200, dtype=np.uint8)
    assert subject(steps + 1).against_steps(steps, FP32).passed
    assert "2 steps" in subject(changed(steps, 2, 0)).against_steps(steps, FP32).fault


@pytest.mark.parametrize(
    ("values", "nearly_constant", "mostly_flat"),
    [
        (RAMP, False, False),
        (RAMP * 1e-5, True, True),
        (RAMP * 1e-3 + 1, True, True),
        (RAMP * np.nan, True, True),
        (changed(RAMP * 0, 0, 1), False, True),
        (np.float32([0.4]), False, False),
        (np.float32([0.99999]), True, True),
        (np.int32([5, 5]), True, True),
        (np.int32([5]), False, False),
    ],
)
def test_what_counts_as_constant(values, nearly_constant, mostly_flat):
    assert (is_nearly_constant(values), is_mostly_flat(values)) == (nearly_constant, mostly_flat)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_right_model_passes_and_a_wrong_one_does_not(judge, m, precision):
    content = m.build(dense(m))
    verdict = judge(content, precision=precision)
    assert (verdict.status, verdict.reference, roles(verdict)) == ("passed", "xnnpack", [("output", True)])
    verdict = judge(content, precision=precision, fault=(WEIGHTS, changed(WEIGHTS, (11, 15), 1)))
    assert verdict.status == "mismatch" and verdict.message.startswith("output 0 ('y') disagrees")


def scaled(reference, factor):
    return replace(reference, outputs=[output * factor for output in reference.outputs])


def test_a_wild_kernel_set_neither_condemns_nor_excuses(judge, m):
    def edit(references):
        return [scaled(references[0], 2), *references[1:]]

    content = m.build(dense(m))
    verdict = judge(content, edit=edit)
    assert (verdict.status, verdict.reference) == ("passed", "builtin")
    verdict = judge(content, edit=edit, fault=(WEIGHTS, WEIGHTS * 1.5))
    assert verdict.status == "inconclusive" and "kernel sets differ" in verdict.message
    assert judge(content, edit=edit, fault=(WEIGHTS, WEIGHTS * -2)).status == "mismatch"


def test_a_saturated_output_is_judged_before_its_activation(judge, m):
    m.finish(m.op("TANH", m.input((1,))))
    graph = m.subgraph()
    graph.finish(
        graph.op("RESHAPE", graph.op("LOGISTIC", dense(graph, -30.0, rows=-1)), [-1]), signature="mask"
    )
    options = {"signature": "mask", "input_shapes": [(4, 16)]}
    verdict = judge(m.build(), **options)
    assert (verdict.status, roles(verdict)) == ("passed", [("output", True), ("pre_activation", True)])
    assert [(item.nearly_constant, item.elements) for item in verdict.comparisons] == [
        (True, 48),
        (False, 48),
    ]
    verdict = judge(m.build(), fault=(WEIGHTS, -WEIGHTS), **options)
    assert (verdict.status, roles(verdict)) == ("mismatch", [("output", True), ("pre_activation", False)])


def test_a_constant_output_is_inconclusive(judge, m):
    verdict = judge(m.build(m.op("MUL", dense(m), 0.0)))
    assert verdict.status == "inconclusive" and "nearly constant" in verdict.message


def test_an_output_of_the_cpu_alone_proves_nothing(judge, m):
    assert (
        judge(m.build(m.op("SCATTER_ND", [[2], [0]], m.input((2,)), [3], dtype="float32", shape=(3,)))).status
        == "inconclusive"
    )


def test_dynamic_range_weights_are_judged_at_float_tolerance(judge, m):
    weights = m.constant(INT8_WEIGHTS, quant=(np.linspace(0.01, 0.02, 12), 0, 0))
    content = m.build(m.op("FULLY_CONNECTED", m.input((4, 16)), weights, None, shape=(4, 12)))
    verdict = judge(content)
    assert (verdict.status, verdict.reference) == ("passed", "xnnpack+dequantized_weights")
    assert verdict.comparisons[0].relative_l2 < 1e-6
    assert judge(content, fault=(INT8_WEIGHTS, changed(INT8_WEIGHTS, (0, 0), 0))).status == "mismatch"


@pytest.fixture(scope="module")
def quantized():
    m = ModelBuilder()
    x = m.op("QUANTIZE", m.input((8, 16)), dtype="int8", quant=(1 / 127, 0), shape=(8, 16))
    weights, bias = m.constant(INT8_WEIGHTS, quant=(1 / 127, 0)), m.random((12,), "int32", quant=(127**-2, 0))
    y = m.op("FULLY_CONNECTED", x, weights, bias, quant=(0.04, 3), shape=(8, 12))
    total = m.op("ADD", y, y, quant=(0.07, -5), shape=(8, 12))
    return m.build(m.op("DEQUANTIZE", total, dtype="float32", shape=(8, 12)))


def test_quantised_activations_are_judged_op_by_op(judge, quantized):
    verdict = judge(quantized)
    assert (verdict.status, verdict.reference) == ("passed", "builtin+op_by_op")
    assert roles(verdict) == [("output", True), *[("op", True)] * 4]


def test_only_the_wrong_quantised_op_is_blamed(judge, quantized):
    verdict = judge(quantized, fault=(INT8_WEIGHTS, changed(INT8_WEIGHTS, (0, 0), 0)))
    assert verdict.status == "mismatch" and "op 1 (FULLY_CONNECTED)" in verdict.message
    assert [item.output for item in verdict.comparisons if item.role != "output" and not item.passed] == [1]


def test_right_ops_do_not_excuse_a_wrong_program(judge, quantized):
    verdict = judge(quantized, fault=(INT8_WEIGHTS, INT8_WEIGHTS[::-1]), only_in_program=True)
    assert (verdict.status, roles(verdict)) == ("mismatch", [("output", False), *[("op", True)] * 4])


def test_a_decision_that_differs_after_right_ops_is_inconclusive(judge, m):
    weights = m.constant(INT8_WEIGHTS, quant=(0.01, 0))
    x = m.input((8, 16), "int8", quant=(0.01, 0))
    y = m.op("FULLY_CONNECTED", x, weights, None, quant=(0.1, 0), shape=(8, 12))
    content = m.build(m.op("ARG_MAX", y, 1, dtype="int32", output_type="int32", shape=(8,)))
    verdict = judge(content, fault=(INT8_WEIGHTS, INT8_WEIGHTS[::-1]), only_in_program=True)
    assert verdict.status == "inconclusive" and "near tie" in verdict.message


def test_float_kernels_overrule_an_approximate_integer_kernel(judge, m):
    x = m.input((2000,), "int16", quant=(3e-4, 0))
    verdict = judge(m.build(m.op("TANH", x, quant=(2**-15, 0), shape=(2000,))))
    assert (verdict.status, roles(verdict)) == ("passed", [("output", True), ("op_in_float", True)])


def test_saturation_is_right_even_where_litert_overflows(m, judge):
    x = m.input((500,), "uint8", quant=(0.02, 0))
    verdict = judge(
        m.build(
            m.op(
                "MUL",
                x,
                m.op("LOGISTIC", x, quant=(2**-8, 0), shape=x.shape),
                quant=(3e-35, 0),
                shape=x.shape,
            ),
            x,
        )
    )
    assert ("op_in_float", True) in roles(verdict)
    assert verdict.status == "passed"
