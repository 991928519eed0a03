"""A model against its float original, with the figures checked by NumPy."""

import numpy as np
import pytest

from detectors import on_inputs
from models import ModelBuilder
from tflgpu_core.errors import UsageError
from tflgpu_core.inputs.steps import make_steps
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.baseline import compare_with_baseline

GAINS = np.linspace(0.5, 2, 6, dtype=np.float32)


def compared(content, baseline, count=1, **options):
    """The deviations, the inputs and the model's outputs."""
    plan, cpu = make_plan(read_model(content), PlanOptions(**options)), LiteRtCpu("builtin")
    steps, runner = make_steps(plan, 0, count), cpu.load(plan)
    outputs = [runner.run(inputs) for inputs in steps]
    return compare_with_baseline(plan, steps, outputs, read_model(baseline), cpu), steps, outputs


def relative(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def scaled(gain, shape=(1, 40, 6), then=lambda m, y: y):
    m = ModelBuilder()
    return m.build(then(m, m.op("MUL", m.input(shape), gain, shape=tuple(map(abs, shape)))))


def test_int8_inputs_and_outputs_count_as_real_values_with_a_row_of_scores_for_each_token(m):
    x = m.input((1, 40, 6), "int8", quant=(0.01, 5))
    y = m.op("MUL", m.op("DEQUANTIZE", x, dtype="float32", quant=None, shape=x.shape), GAINS, shape=x.shape)
    content = m.build(m.op("QUANTIZE", y, dtype="int8", quant=(0.7, -3), shape=x.shape))
    (found,), [[given]], [[got]] = compared(content, scaled(GAINS))
    actual, expected = (got + 3.0) * 0.7, (given - 5.0) * 0.01 * GAINS
    assert found.worst.relative_l2 == pytest.approx(relative(actual, expected), 1e-4)
    cosine = np.vdot(actual, expected) / np.linalg.norm(actual) / np.linalg.norm(expected)
    assert found.worst.cosine == pytest.approx(cosine)
    assert 1 > found.top1_agreement == np.mean(actual.argmax(-1) == expected.argmax(-1))


@pytest.mark.parametrize("by", ["signature", "tensor", "position"])
def test_inputs_and_outputs_find_their_partners(by):
    def build(order, prefix):
        m = ModelBuilder()
        # Beside a signature, the tensors' names mislead.
        names = {key: prefix + (key if by == "tensor" else str(at)) for at, key in enumerate(order)}
        x = {key: m.input((4,), name=names[key]) for key in order}
        ops = {"a": "SUB", "b": "DIV"}
        y = [m.op(ops[key], x["a"], x["b"], into=m.tensor((4,), name=f"y{names[key]}")) for key in order]
        m.finish(*y, signature="main" if by == "signature" else None)
        for signature in m.model.signatureDefs or ():
            for side in (signature.inputs, signature.outputs):
                side[0].name, side[1].name = order
        return m.build()

    baseline = build("ab", "other") if by == "position" else build("ba", "")
    found, _, _ = compared(build("ab", ""), baseline)
    assert [each.worst.relative_l2 for each in found] == [0, 0]


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_indices_are_equal_or_not(dtype):
    def best(m, y):
        index = m.op("ARG_MAX", y, -1, output_type="INT32", dtype="int32", shape=(1, 40))
        return m.op("CAST", index, dtype=dtype, shape=(1, 40))

    (found,), [[given]], _ = compared(scaled(GAINS, then=best), scaled(1.0, then=best))
    assert found.holds_labels and found.worst.cosine is None
    assert 1 > found.top1_agreement == np.mean((given * GAINS).argmax(-1) == given.argmax(-1))


def test_only_the_output_of_another_shape_is_left_out():
    def build(gain, *shapes):
        m = ModelBuilder()
        y = m.op("MUL", m.input((1, 6)), gain, shape=(1, 6))
        return m.build(*(m.op("RESHAPE", y, shape, shape=shape) for shape in shapes))

    (found,), _, _ = compared(build(1.5, (2, 3), (1, 1, 1, 6)), build(1.0, (3, 2), (1, 6)))
    assert (found.worst.place.output_index, found.worst.relative_l2) == (1, pytest.approx(0.5))


def normalised(m, y):
    scale = m.op("RSQRT", m.op("MEAN", m.op("SQUARE", y), [2], keep_dims=True))
    return m.op("ADD", m.op("MUL", y, scale), GAINS)


@pytest.mark.parametrize(
    ("then", "has_classes"),
    [
        (lambda m, y: m.op("L2_NORMALIZATION", y), False),
        (lambda m, y: m.op("MEAN", normalised(m, y), [1]), False),
        (lambda m, y: m.op("BATCH_MATMUL", normalised(m, y), m.random((6, 4))), True),
    ],
)
def test_an_embedding_has_no_best_class(then, has_classes):
    (found,), _, _ = compared(scaled(GAINS, then=then), scaled(1.0, then=then))
    assert (found.top1_agreement is not None) == has_classes


def test_a_detector_s_unwritten_rows_do_not_count_and_only_its_labels_agree(m):
    content = m.build(*on_inputs(m, count=3))
    _, steps, [(*lists, count)] = compared(content, content)
    for each in lists:
        each[0, int(count.item()) :] = 1e9
    plan = make_plan(read_model(content))
    found = compare_with_baseline(plan, steps, [[*lists, count]], plan.model, LiteRtCpu("builtin"))
    assert [(each.worst.error_l2, each.top1_agreement) for each in found] == [(0, None), (0, 1)] * 2


def test_both_models_keep_their_state_over_the_steps():
    def rnn(feedback):
        m, eye = ModelBuilder(), np.eye(3, dtype=np.float32)
        operands = m.input((1, 3)), eye, feedback * eye, np.zeros(3, np.float32), m.variable((1, 3))
        return m.build(m.op("RNN", *operands, shape=(1, 3)))

    (found,), steps, _ = compared(rnn(0.5), rnn(0.75), count=4)
    actual, expected, errors = 0, 0, []
    for (given,) in steps:
        actual, expected = given + 0.5 * actual, given + 0.75 * expected
        errors.append(relative(actual, expected))
    assert [step.relative_l2 for step in found.steps] == pytest.approx(errors, abs=1e-6)
    assert found.worst.place.step == np.argmax(errors) > 0


def with_signatures(**gains):
    graph = m = ModelBuilder()
    for number, (name, gain) in enumerate(gains.items()):
        graph = m.subgraph() if number else graph
        graph.finish(graph.op("MUL", graph.input((-1, 6)), gain, shape=(1, 6)), signature=name)
    return m.build()


def test_the_baseline_runs_the_same_signature_at_the_bound_shapes():
    content, baseline = with_signatures(first=1.0, second=5.0), with_signatures(second=4.0, first=2.0)
    for signature, error in ((None, 0.5), ("second", 0.25)):
        (found,), _, _ = compared(content, baseline, signature=signature, input_shapes=[(7, 6)])
        assert (found.worst.elements, found.worst.relative_l2) == (42, pytest.approx(error))
    with pytest.raises(UsageError, match="no signature 'second'; it has 'first'"):
        compared(content, with_signatures(first=1.0), signature="second")


@pytest.mark.parametrize(
    ("baseline", "cause"),
    [
        (scaled(1.0, (1, 20, 6)), r"input 't0' has the shape \[1, 40, 6\], but .* \[1, 20, 6\]"),
        (scaled(1.0, then=lambda m, y: m.op("ADD", y, m.input((1,)))), "takes 2 inputs, and the model 1"),
        (scaled(1.0, then=lambda m, y: m.op("SUM", y, [1], shape=(1, 6))), r"the baseline's has \[1, 6\]"),
    ],
    ids=["input", "count", "output"],
)
def test_a_baseline_that_does_not_fit_is_refused_with_the_cause(baseline, cause):
    with pytest.raises(UsageError, match=cause):
        compared(scaled(1.0), baseline)
