"""Drawn inputs are valid for whatever reads them."""

import numpy as np
import pytest

from front_ends import cepstrum
from tflgpu_core.errors import UsageError
from tflgpu_core.inputs.spec import InputSpec
from tflgpu_core.inputs.steps import make_inputs, make_steps, validation_steps
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.reader import read_model

N = 8


def rows(m, indices, count=7):
    return m.op("GATHER", m.random((count, 2)), indices, dtype="float32")


def ids(m, dtype="int32", shape=(N,)):
    return m.input(shape, dtype)


def wrapped(m):
    x = ids(m)
    return rows(
        m, m.op("SELECT", m.op("LESS", x, [0] * N, dtype="bool"), m.op("ADD", x, 7), x, dtype="int32")
    )


def loop(m, indices, limit):
    """Sums `table[counter] + table[indices]` while `counter < limit`; the table has 6 rows."""
    shapes = [((), "int32"), ((), "int32"), ((N,), "int32"), ((N, 2), "float32")]
    condition, body = m.subgraph(), m.subgraph()
    counter, end, *_ = (condition.input(*each) for each in shapes)
    condition.finish(condition.op("LESS", counter, end, dtype="bool"))
    counter, end, carried, total = (body.input(*each) for each in shapes)
    both = body.op("ADD", rows(body, counter, 6), rows(body, carried, 6))
    body.finish(body.op("ADD", counter, 1), end, carried, body.op("ADD", total, both, shape=(N, 2)))
    operands, outputs = [0, limit, indices, np.zeros((N, 2))], [m.tensor(*each) for each in shapes]
    return m.op("WHILE", *operands, outputs=outputs, cond_subgraph_index=1, body_subgraph_index=2)[-1]


def branches(m):
    for count in (9, 5):
        branch = m.subgraph()
        branch.finish(rows(branch, ids(branch), count))
    return m.op("IF", [False], ids(m), dtype="float32", then_subgraph_index=1, else_subgraph_index=2)


WHOLE = {
    "through a reshape and a cast": (
        lambda m: rows(m, m.op("CAST", m.op("RESHAPE", ids(m, "float32"), [2, 4]), dtype="int32")),
        0,
        6,
    ),
    "through a slice and a join": (
        lambda m: rows(m, m.op("PACK", *m.op("SPLIT", 0, ids(m), outputs=2, num_splits=2), values_count=2)),
        0,
        6,
    ),
    "with an offset": (lambda m: rows(m, m.op("SUB", ids(m), 10)), 10, 16),
    "with a stride": (lambda m: rows(m, m.op("ADD", m.op("MUL", ids(m), 2), [0, 1] * 4)), 0, 2),
    "wrapped if negative": (wrapped, 0, 6),
    "a narrow index": (lambda m: rows(m, m.op("CAST", ids(m, "uint8"), dtype="int32"), 5), 0, 4),
    "into a loop's body": (lambda m: loop(m, ids(m), 2), 0, 5),
    "a trip count": (lambda m: loop(m, [0] * N, ids(m, shape=())), 1, 6),
    "into both branches": (branches, 0, 4),
    "one-hot": (lambda m: m.op("ONE_HOT", ids(m), 9, 1.0, 0.0, dtype="float32", axis=-1), 0, 8),
    "scatter": (
        lambda m: m.op("SCATTER_ND", ids(m, shape=(N, 1)), m.random((N,)), [2], dtype="float32"),
        0,
        1,
    ),
    "a slice's start": (lambda m: m.op("SLICE", m.random((9,)), ids(m, shape=(1,)), [4]), 0, 5),
    "an axis": (lambda m: m.op("SUM", m.random((2, 3)), ids(m, shape=(1,))), 0, 1),
    "sequence lengths": (lambda m: m.op("REVERSE_SEQUENCE", m.random((N, 5)), ids(m), seq_dim=1), 1, 5),
    "lengths for a mask": (lambda m: m.op("LESS", list(range(9)), ids(m, shape=(N, 1)), dtype="bool"), 1, 9),
    "a divisor": (lambda m: m.op("FLOOR_DIV", m.random((N,), "int8"), ids(m, "int8")), 1, 127),
    "an index that also divides": (
        lambda m: m.op("ADD", m.op("DIV", 9, x := ids(m)), m.op("GATHER", [4] * 5, x)),
        1,
        4,
    ),
}


def draw(content, count=200, specs=()):
    return make_steps(make_plan(read_model(content)), 0, count, specs)


@pytest.mark.parametrize("name", WHOLE)
def test_whole_numbers_fill_their_valid_range(m, name):
    build, low, high = WHOLE[name]
    content = m.build(build(m))
    steps = draw(content)
    assert np.array_equal(np.unique(steps), range(low, high + 1))
    runner = CpuRunner(content, "builtin", 1)
    for inputs in steps[:20]:
        runner.run(inputs)


@pytest.mark.parametrize(
    "build",
    [
        lambda m, x: m.op("DIV", 1.0, m.op("RESHAPE", x, [2, 4])),
        lambda m, x: m.op("LOG", m.op("SUB", x, 5.0)),
        lambda m, x: m.op("RSQRT", m.op("MUL", x, 2.0)),
        lambda m, x: m.op("POW", x, 0.5),
    ],
)
def test_reals_stay_clear_of_poles(m, build):
    content = m.build(build(m, m.input((N,))))
    runner = CpuRunner(content, "builtin", 1)
    results = np.array([runner.run(inputs) for inputs in draw(content)])
    assert np.abs(results).max() <= 4 and results.std() > 0.1


def as_float(m, x):
    return m.op("CAST", x, dtype="float32")


def softmax_after(m, bias):
    return m.op("SOFTMAX", m.op("ADD", m.op("TANH", m.input((3, N))), bias), beta=1.0)


# What the model does with its first input; its type; the padding; and the range of the other values.
MASKS = {
    "cast to bool": (lambda m, x: m.op("CAST", x, dtype="bool"), "int32", 0, (1, 1)),
    "inverted": (lambda m, x: m.op("SUB", 1.0, as_float(m, x)), "int64", 0, (1, 1)),
    "scaled": (lambda m, x: m.op("MUL", m.op("SUB", 1.0, x), -1e4), "float32", 0, (1, 1)),
    "scaled and shifted": (lambda m, x: m.op("ADD", m.op("MUL", x, 1e9), -1e9), "float32", 0, (1, 1)),
    "one for padding": (lambda m, x: m.op("MUL", x, -1e9), "float32", 1, (0, 0)),
    "a weight": (lambda m, x: m.op("MUL", as_float(m, x), m.input((3, N))), "int32", 0, (1, 1)),
    "positive": (lambda m, x: m.op("GREATER", x, 0, dtype="bool"), "int32", 0, (1, 3)),
    "a token": (lambda m, x: [rows(m, x), m.op("NOT_EQUAL", x, 1, dtype="bool")][1], "int32", 1, (0, 6)),
    "added to scores": (softmax_after, "float32", -1e4, (-1, 1)),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_has_some_items_and_then_some_padding(m, name):
    use, dtype, padding, span = MASKS[name]
    steps = draw(m.build(use(m, m.input((3, N), dtype))))
    masks = np.concatenate([inputs[0] for inputs in steps])
    is_padding = masks == padding
    assert np.array_equal(is_padding, np.sort(is_padding)) and set(is_padding.sum(1)) == set(range(1, N))
    assert (masks[~is_padding].min(), masks[~is_padding].max()) == pytest.approx(span, abs=0.01)


def test_whole_frames_of_features_are_padded(m):
    ((x,),) = draw(m.build(m.op("NOT_EQUAL", m.input((1, N, 5)), 0.0, dtype="bool")), 1)
    assert x[0, 0].all() and not x[0, -1].any()


def test_a_guard_against_the_largest_float_is_no_mask(m):
    content = m.build(m.op("EQUAL", m.input((N,)), np.finfo(np.float32).max, dtype="bool"))
    assert np.abs(draw(content)).max() <= 1


def test_a_flag_is_tried_both_ways(m):
    plan = make_plan(read_model(m.build(m.op("CAST", m.input((1,), "int32"), dtype="bool"))))
    assert np.ravel(validation_steps(plan, 0)).tolist() == [1, 0]


def test_a_length_is_known_by_a_range_that_the_model_computes(m):
    content = m.build(m.op("LESS", m.op("RANGE", 0, 9, 1), ids(m, shape=(N, 1)), dtype="bool"))
    assert np.array_equal(np.unique(draw(content)), range(1, 10))


def test_only_what_is_ours_to_choose_is_drawn_larger(m):
    plan = make_plan(read_model(m.build(m.op("ADD", m.input((99,)), m.input((99,))))))
    steps = validation_steps(plan, 0, [InputSpec(1, range=(0, 2))])
    assert np.abs(steps).max(2).round().tolist() == [[1, 2], [8, 2]]
    assert len(validation_steps(plan, 0, [InputSpec(at, range=(0, 2)) for at in (0, 1)])) == 1


def test_a_square_keeps_negative_inputs(m):
    assert np.min(draw(m.build(m.op("POW", m.input((N,)), 2.0)))) < -0.9


def test_a_quantised_divisor_is_above_its_zero_point(m):
    x = m.input((N,), "uint8", quant=(0.05, 100))
    steps = draw(m.build(m.op("DIV", x, x)))
    assert 100 < np.min(steps) < 110 and np.max(steps) == 255


def test_segment_ids_ascend(m):
    steps = np.array(draw(m.build(m.op("SEGMENT_SUM", m.random((N, 2)), ids(m)))))
    assert set(np.diff(steps).flat) == {0, 1} and not steps[..., 0].any() and steps.max() > 1


@pytest.mark.parametrize("count", [2, N - 1, N])
def test_segment_ids_make_the_declared_segments(m, count):
    steps = draw(m.build(m.op("SEGMENT_SUM", m.random((N, 2)), ids(m), shape=(count, 2))))
    assert all(np.unique(each).tolist() == [*range(count)] for each in steps)


def test_keys_that_lie_far_apart_are_found_and_missed(m):
    results = [m.tensor((N, 2)), m.tensor((N,), "uint8")]
    _, hits = m.op("HASHTABLE_LOOKUP", ids(m), [10, 50_000, 400_000], m.random((3, 2)), outputs=results)
    runner = CpuRunner(content := m.build(hits), "builtin", 1)
    assert all(np.unique(runner.run(inputs)).tolist() == [0, 1] for inputs in draw(content))


def test_the_sample_rate_suits_the_frequency_limit(m):
    content = m.build(cepstrum(m, m.input((1, 2, 65)), m.input((1,), "int32"), upper=30_000))
    runner = CpuRunner(content, "builtin", 1)
    assert all(runner.run(inputs)[0].any() for inputs in draw(content))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_values_reach_every_bucket(m, dtype):
    content = m.build(m.op("BUCKETIZE", m.input((N,), dtype), boundaries=[1, 2, 40_000], dtype="int32"))
    runner = CpuRunner(content, "builtin", 1)
    assert np.unique([runner.run(inputs) for inputs in draw(content, 20)]).tolist() == [0, 1, 2, 3]


def test_steps_differ_and_more_of_them_change_no_earlier_one(m):
    content = m.build(m.op("ADD", m.input((N,)), m.input((N,))))
    steps = np.array(draw(content, 5))
    assert np.unique(steps).size == steps.size and np.array_equal(draw(content, 2), steps[:2])
    assert np.array_equal(make_inputs(make_plan(read_model(content)), 0), steps[0])


@pytest.mark.parametrize(
    ("dtype", "quant", "asked", "stored"),
    [
        ("float32", None, (10, 20), (10, 20)),
        ("int64", None, (-2.5, 2), (-2, 2)),
        ("bool", None, (1, 1), (1, 1)),
        ("int8", (0.5, 3), (-1, 2), (1, 7)),
        ("uint8", (1 / 128, 128), (0, 1), (128, 255)),
    ],
)
def test_a_range_is_in_real_values(m, dtype, quant, asked, stored):
    values = np.array(draw(m.build(m.input((N,), dtype, quant=quant)), specs=[InputSpec(range=asked)]))
    assert values.dtype == dtype and (round(float(values.min())), round(float(values.max()))) == stored


@pytest.mark.parametrize(
    ("dtype", "quant", "asked"),
    [
        ("uint8", None, (-1, 1)),
        ("int32", None, (0.2, 0.8)),
        ("float16", None, (0, 1e6)),
        ("int8", (0.1, 0), (50, 60)),
    ],
)
def test_a_range_that_the_input_cannot_hold_is_refused(m, dtype, quant, asked):
    with pytest.raises(UsageError, match=r"'x'.* holds .* so its range cannot be"):
        draw(m.build(m.input((N,), dtype, quant=quant, name="x")), specs=[InputSpec("x", range=asked)])
