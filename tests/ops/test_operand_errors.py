"""Where LiteRT stops a run with an error, so does a compiled model, and nowhere else."""

import functools

import numpy as np
import pytest

from engines import FP16, FP32, HOST, transform_wholly
from loops import if_, repeat, set_item, while_
from models import ModelBuilder
from tester import assert_close
from tflgpu_core import OperandError, compile_model
from tflgpu_core.errors import InterpreterError
from tflgpu_core.tflite.interpreter import CpuRunner

TABLE = np.arange(57, dtype=np.float32).reshape(3, 19)
BAD_ROWS = [[-1, 0], [0, 3], [2**31 - 1, 0], [1, -(2**31)]]


def pair(m, dtype="int32", **keywords):
    return m.input((2,), dtype, **keywords)


def dividing(name, dtype="int32", **keywords):
    return lambda m: m.op(name, m.constant([8, 6], dtype, **keywords), pair(m, dtype, **keywords))


def first(g, numbers):
    return g.op("GATHER", numbers, 0, shape=())


def in_a_branch(m):
    """It divides by the second number only if the first is positive."""
    numbers = pair(m)
    taken = m.op("GREATER", first(m, numbers), 0, dtype="bool")

    def divide(g, numbers):
        return g.op("DIV", [8, 6], g.op("GATHER", numbers, [1, 1]))

    return if_(m, taken, [numbers], divide, lambda g, numbers: g.op("NEG", numbers), [numbers])


def add_row(g, total, row):
    return g.op("ADD", total, g.op("GATHER", TABLE, row))


def in_a_counted_loop(m):
    """It reads two rows, from the first number down."""

    def step(g, i, total, row):
        return add_row(g, total, g.op("SUB", row, i)), row

    return repeat(m, 2, [m.constant(TABLE[0]), first(m, pair(m))], step)[0]


def in_a_loop_that_would_not_end(m):
    """It counts up to the first number, and from 0 never reaches a negative one."""
    return while_(
        m,
        [m.constant(0), first(m, pair(m)), m.constant(TABLE[0])],
        lambda g, i, end, _: g.op("NOT_EQUAL", i, end, dtype="bool"),
        lambda g, i, end, total: [g.op("ADD", i, 1), end, add_row(g, total, i)],
    )[2]


def in_a_condition(m):
    """It walks from the first number to the next zero."""
    return while_(
        m,
        [first(m, pair(m))],
        lambda g, i: g.op("GREATER", g.op("GATHER", [1, 0, 1], i), 0, dtype="bool"),
        lambda g, i: g.op("ADD", i, 1),
    )


def in_a_list(m):
    def step(g, i, end, items):
        return g.op("ADD", i, 1), end, set_item(g, items, i, g.constant(TABLE[0]))

    initial = [m.constant(0), first(m, pair(m)), m.constant(TABLE)]
    return while_(m, initial, lambda g, i, end, _: g.op("LESS", i, end, dtype="bool"), step)[2]


# Each takes one pair of numbers. The rows give pairs that are fine, pairs that are not, and the message.
ROWS = {
    "GATHER": (lambda m: m.op("GATHER", TABLE, pair(m)), [[2, 0]], BAD_ROWS, "axis of 3"),
    "GATHER int64": (lambda m: m.op("GATHER", TABLE, pair(m, "int64")), [[2, 0]], [[3, 0]], "axis of 3"),
    "GATHER_ND": (lambda m: m.op("GATHER_ND", TABLE, pair(m)), [[2, 18]], [[3, 0], [-1, 0]], "the shape"),
    "EMBEDDING_LOOKUP": (
        lambda m: m.op("EMBEDDING_LOOKUP", pair(m), TABLE, dtype="float32"),
        [[2, 0]],
        BAD_ROWS,
        "axis of 3",
    ),
    "SLICE": (lambda m: m.op("SLICE", TABLE, pair(m), [2, 4]), [[1, 15]], [[2, 0], [0, 16]], "a begin"),
    "REVERSE_SEQUENCE": (
        lambda m: m.op("REVERSE_SEQUENCE", TABLE[:2], pair(m), seq_dim=1),
        [[0, 19]],
        [[20, 1]],
        "a length",
    ),
    "SCATTER_ND": (
        lambda m: m.op("SCATTER_ND", m.op("RESHAPE", pair(m), [2, 1]), TABLE[:2], [3, 19], dtype="float32"),
        [[2, 2]],
        BAD_ROWS,
        "an index is out of range",
    ),
    "SPARSE_TO_DENSE": (
        lambda m: m.op("SPARSE_TO_DENSE", pair(m), [3], [4.0, 5.0], 1.0, dtype="float32"),
        [[2, 0]],
        BAD_ROWS,
        "an index is out of range",
    ),
    "UNSORTED_SEGMENT_SUM": (
        lambda m: m.op("UNSORTED_SEGMENT_SUM", TABLE[:2], pair(m), 3),
        [[2, 2], [-(2**31), 1]],
        [[0, 3], [2**31 - 1, 0]],
        "out of range for 3 segments",
    ),
    "EMBEDDING_LOOKUP_SPARSE": (
        lambda m: m.op(
            "EMBEDDING_LOOKUP_SPARSE", pair(m), [[0, 0], [0, 1]], [1, 2], [1.0, 2.0], TABLE, dtype="float32"
        ),
        [[2, 0]],
        BAD_ROWS,
        "an axis of 3",
    ),
    "DIV": (dividing("DIV"), [[-1, 4]], [[1, 0]], "divides by zero"),
    "DIV float": (dividing("DIV", "float32"), [[0, 4]], [], ""),
    "DIV uint8": (dividing("DIV", "uint8", quant=(0.5, 2)), [[1, 4]], [[2, 4]], "divides by zero"),
    "FLOOR_DIV": (dividing("FLOOR_DIV"), [[-3, 4]], [[0, 1]], "divides by zero"),
    "FLOOR_DIV float": (dividing("FLOOR_DIV", "float32"), [[-3, 4]], [[0, 1]], "divides by zero"),
    "FLOOR_MOD": (dividing("FLOOR_MOD"), [[-3, 4]], [[0, 1]], "divides by zero"),
    "POW": (dividing("POW"), [[1, 3]], [[2, -1]], "negative power"),
    "RSQRT int8": (lambda m: m.op("RSQRT", pair(m, "int8", quant=(0.1, 0))), [[9, 40]], [[9, -1]], "root"),
    "a branch": (in_a_branch, [[1, 2], [0, 0]], [[1, 0]], "DIV of subgraph .*divides by zero"),
    "a counted loop": (in_a_counted_loop, [[1, 0], [2, 0]], [[0, 0], [3, 0]], "WHILE.*GATHER of subgraph"),
    "a loop without end": (in_a_loop_that_would_not_end, [[0, 0], [3, 0]], [[4, 0], [-1, 0]], "axis of 3"),
    "a loop's condition": (in_a_condition, [[0, 0], [1, 0]], [[2, 0], [3, 0]], "axis of 3"),
    "a list": (in_a_list, [[0, 0], [3, 0]], [[4, 0]], "a list of 3"),
}
ENGINES = [HOST, FP32[0], *(pytest.param(engine, marks=pytest.mark.slow) for engine in (FP32[1], *FP16))]


def content_of(*names):
    m = ModelBuilder()
    results = (ROWS[name][0](m) for name in names)
    return m.build(*(each[0] if isinstance(each, list) else each for each in results))


@functools.cache
def all_in_one(engine, device):
    transformed = transform_wholly(content_of(*ROWS))
    graph = transformed.plan.subgraph
    return engine.load(transformed, device), [graph.tensors[index].type.lower() for index in graph.inputs]


@pytest.mark.parametrize("engine", ENGINES, ids=str)
@pytest.mark.parametrize("name", ROWS)
def test_a_run_raises_where_litert_does(name, engine, device):
    (model, dtypes), position, (_, fine, bad, message) = (
        all_in_one(engine, device),
        [*ROWS].index(name),
        ROWS[name],
    )

    def inputs(numbers):
        pairs = (numbers if other == name else row[1][0] for other, row in ROWS.items())
        return [np.array(each, dtype) for each, dtype in zip(pairs, dtypes, strict=True)]

    def litert(numbers):
        return CpuRunner(content_of(name), "xnnpack", 1).run([inputs(numbers)[position]])[0]

    for numbers in bad:
        with pytest.raises(InterpreterError):
            litert(numbers)
        with pytest.raises(OperandError, match=message):
            model.run(inputs(numbers))
    for numbers in fine:  # No flag is left over from the runs that failed.
        assert_close(model.run(inputs(numbers))[position], litert(numbers), "int8" in name)


def test_an_index_beyond_int32_does_not_wrap_into_range(m, device):
    model = compile_model(m.build(m.op("GATHER", TABLE, pair(m, "int64"))), device=device.index)
    with pytest.raises(OperandError, match=r"op 0 \(GATHER\): an index is out of range"):
        model.run([np.int64([2**32 + 1, 1])])


def test_shapes_that_do_not_broadcast_raise_where_litert_aborts(m, device):
    model = compile_model(m.build(m.op("BROADCAST_ARGS", pair(m), [3, 1])), device=device.index)
    assert model.run([[1, 4]])[0].tolist() == [3, 4]
    with pytest.raises(OperandError, match="do not broadcast"):
        model.run([[2, 4]])


def test_a_later_partition_raises_too(m, device):
    rows = m.op("NEG", m.op("ABS", pair(m), shape=(2,)), shape=(2,))
    model = compile_model(m.build(m.op("GATHER", TABLE, rows)), device=device.index, keep_on_cpu=["NEG"])
    assert model.coverage.partitions == 2
    np.testing.assert_array_equal(model.run([[0, 0]])[0], TABLE[[0, 0]])
    with pytest.raises(OperandError, match="op 2"):
        model.run([[0, 1]])


def test_indices_that_are_known_cost_no_check(m):
    (graph,) = transform_wholly(m.build(m.op("GATHER", m.input((3, 4)), [2, 0]))).graphs
    assert (graph.checks, len(graph.outputs)) == ((), 1)
