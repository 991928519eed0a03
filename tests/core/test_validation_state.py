"""Verdicts on state, loops and recurrent ops."""

import numpy as np
import pytest

import integer_cells
from engines import Evaluator, HostModel
from judging import failures, judge, plant_in_lowering
from loops import assign, handle, if_, is_positive, keras_lstm, read, repeat, variables
from models import ModelBuilder
from mutations import unreset_state
from ops.recurrent_models import Lstm, Rnn, Svdf
from tflgpu_core import compile_model
from tflgpu_core.inputs.steps import make_steps, validation_steps
from tflgpu_core.ops.op import Op
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.op_by_op import compare_ops
from tflgpu_core.validation.reference import run_reference
from tflgpu_core.validation.tolerances import TOLERANCES
from tflgpu_core.validation.trace import trace_cpu

ALL_STEPS = [*((step, False) for step in range(9)), (0, True)]


def content_of(build):
    m = ModelBuilder()
    outputs = build(m)
    return m.build(*(outputs if isinstance(outputs, list | tuple) else [outputs]))


def ops_on_host(build):
    """The comparisons of each op, with the NumPy evaluator in the device's place."""
    plan = make_plan(read_model(content_of(build)))
    trace = trace_cpu(plan, validation_steps(plan, 0), "builtin")
    return compare_ops(trace, Evaluator(), TOLERANCES["fp32"])


def when(places):
    return [(place.step, place.after_reset) for place in places]


def ring_buffer(m):
    """Its output is saturated, whatever the state."""
    x, like = m.input((1, 5), "int8", quant=(0.1, 0)), m.tensor((3, 5), "int8", quant=(0.1, 0))
    state = handle(m, *variables(m, like))
    window = m.op("CONCATENATION", read(m, state, like), x, shape=(4, 5))
    assign(m, state, m.op("SLICE", window, [1, 0], [3, 5], shape=(3, 5)))
    return m.op("MAXIMUM", window, m.constant(np.int8([127]), quant=(0.1, 0)))


def basic_lstm_on_computed_state(m):
    h, c = (m.op("TANH", m.input((2, 4)), shape=(2, 4)) for _ in range(2))
    operands = m.input((2, 3)), h, m.random((16, 7)), m.random((16,)), c
    return m.op("LSTM", *operands, outputs=4, kernel_type="BASIC", fused_activation_function="TANH")[:2]


def gru(m):
    parameters = map(m.random, [(10, 8), (10,), (5, 8), (5,)])
    return m.custom(
        "UNIDIRECTIONAL_SEQUENCE_GRU", m.input((4, 2, 3)), m.input((2, 5)), *parameters, outputs=2
    )


STATEFUL = {
    "float LSTM": Lstm(form="sequence"),
    "hybrid LSTM": Lstm(form="sequence", weights="int8"),
    "hybrid RNN": Rnn(weights="int8", asymmetric=True),
    "hybrid SVDF": Svdf(weights="int8"),
    "integer LSTM": integer_cells.Lstm(),
    "integer SVDF": integer_cells.Svdf(),
    "integer basic LSTM": integer_cells.BasicLstm(),
}


@pytest.mark.parametrize("build", [*STATEFUL.values(), ring_buffer, basic_lstm_on_computed_state])
def test_a_stateful_op_is_judged_at_every_step_and_after_a_reset(build):
    rows = ops_on_host(build)
    assert [row.fault for row in rows if not row.passed] == []
    assert list(dict.fromkeys(when(row.place for row in rows))) == ALL_STEPS


@pytest.mark.parametrize("name", STATEFUL)
def test_state_that_is_never_stored_shows_from_the_second_step(name, monkeypatch):
    monkeypatch.setattr(Op, "update", lambda *_: None)
    failed = [row.place for row in ops_on_host(STATEFUL[name]) if not row.passed]
    assert sorted(set(when(failed))) == ALL_STEPS[1:9]


def test_an_integer_lstm_may_not_be_off_by_one_step(monkeypatch):
    run = HostModel.run
    monkeypatch.setattr(HostModel, "run", lambda self, inputs: [y ^ 1 for y in run(self, inputs)])
    assert {row.fault for row in ops_on_host(integer_cells.Lstm())} == {
        "it is off by up to 1 steps, where 0 is allowed"
    }


def test_a_hybrid_op_may_drift_by_its_own_rounding_noise_and_no_more(monkeypatch):
    large = Lstm(form="sequence", weights="int8", time=40, batch=4, inputs=48, units=32)
    run, noise = HostModel.run, np.random.default_rng(0).uniform(-2e-3, 2e-3, (40, 4, 48)).astype(np.float32)
    monkeypatch.setattr(HostModel, "run", lambda self, inputs: run(self, [inputs[0] + noise]))  # Flips a few.
    rows = ops_on_host(large)
    assert all(row.passed for row in rows)
    assert all(row.allowed_l2 < 0.005 * row.reference_l2 for row in rows if row.place.step < 8)
    assert any(row.relative_l2 > TOLERANCES["fp32"].relative for row in rows)
    plant_in_lowering(monkeypatch, "UNIDIRECTIONAL_SEQUENCE_LSTM", lambda y: y * 1.01)
    assert not any(row.passed for row in ops_on_host(large) if row.place.step < 8)


@pytest.mark.parametrize(("build", "role"), [(Rnn(), "output"), (ring_buffer, "op")])
def test_state_that_a_reset_leaves_is_caught(device, monkeypatch, build, role):
    verdict = judge(content_of(build), device)
    assert verdict.status == "passed" and "over 9 steps" in verdict.message
    assert when(row.place for row in verdict.comparisons if row.place.role == "output") == ALL_STEPS
    unreset_state(monkeypatch)
    verdict = judge(content_of(build), device)
    assert verdict.status == "mismatch" and "after a reset" in verdict.message
    assert when(failures(verdict, role)) == [(0, True)]


def test_ops_in_a_loop_are_judged_at_some_iterations(monkeypatch):
    plant_in_lowering(monkeypatch, "LOGISTIC", lambda y: y * 1.01)
    graphs = read_model(content_of(keras_lstm)).subgraphs
    failed = [row.place for row in ops_on_host(lambda m: keras_lstm(m, steps=12)) if not row.passed]
    assert {
        (graphs[at.subgraph].operators[at.op_index].name, at.subgraph, at.iteration) for at in failed
    } == {
        ("WHILE", 0, None),
        *(("LOGISTIC", 2, iteration) for iteration in (0, 1, 7, 11)),
    }
    assert (failed[0].iteration, failed[-1].subgraph) == (0, 0)


def test_only_the_branch_that_the_cpu_took_is_entered():
    def build(m):
        x = m.op("ABS", m.input((2, 3)), shape=(2, 3))
        return if_(m, is_positive(m, x), [x], lambda g, x: g.op("NEG", x), lambda g, x: g.op("EXP", x), [x])

    assert {(row.place.subgraph, row.passed) for row in ops_on_host(build)} == {(0, True), (1, True)}


def test_dynamic_range_weights_in_a_loop_are_dequantised_for_the_cpu(device):
    def step(g, _, x):
        return [g.op("TANH", g.op("FULLY_CONNECTED", x, g.random((8, 8), "int8", quant=(0.01, 0)), None))]

    verdict = judge(content_of(lambda m: repeat(m, 3, [m.input((2, 8))], step)), device, op_by_op=True)
    assert (verdict.status, verdict.reference) == ("passed", "builtin+dequantized_weights+op_by_op")
    assert max(row.relative_l2 for row in verdict.comparisons) < 1e-5
    assert {row.place.subgraph for row in verdict.comparisons} == {0, 2}


def test_a_gru_is_compared_and_timed_in_builtin_ops(device):
    content = content_of(gru)
    verdict = judge(content, device, op_by_op=True)
    assert (verdict.status, verdict.reference) == ("passed", "builtin+gru_in_builtins+op_by_op")
    plan = make_plan(read_model(content))
    (inputs,) = make_steps(plan, 0, 1)
    (expected,) = run_reference(plan, [inputs], "builtin").outputs
    for runner in (LiteRtCpu().load(plan), compile_model(content, keep_on_cpu=[0])):
        for actual, wanted in zip(runner.run(inputs), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5)
