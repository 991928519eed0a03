"""Scatters, and the other ops that the accelerator lacks and that are lowered to them or beside them."""

import numpy as np
import pytest

from adapter import adapter_or_skip
from conversion.converting import assert_equal_on_cpu, converted, faults_of, names_of, rewritten
from models import ModelBuilder
from scatters import (
    bags,
    bucketize,
    case,
    drawn,
    hashtable_lookup,
    hlo_gather,
    hlo_pad,
    hlo_scatter,
    hlo_window,
    ids,
    random_bits,
    rotation,
    scatter_nd,
    segment_sum,
    segments,
    to_dense,
    window,
)

TWICE = [[2, 1], [0, 3], [2, 1], [1, 0]]
ROWS = [[2], [0], [9], [2], [-1]]


def of_int64(name, fixed):
    """The int64 values are wider than an int32, and stay inside the model."""

    def build(m):
        def wide(shape):
            return m.op(
                "MUL",
                m.op("CAST", m.input(shape, "int32"), shape=shape, dtype="int64"),
                np.int64(2**33),
                shape=shape,
            )

        operands = ids(m, TWICE, fixed), wide((4,)), [3, 4]
        if name == "SPARSE_TO_DENSE":
            operands = operands[0], operands[2], operands[1], np.int64(-1)
        return m.op("CAST", m.op(name, *operands, shape=(3, 4), dtype="int64"), shape=(3, 4), dtype="float32")

    return build


def cache(m):
    start = m.op("CONCATENATION", m.input((1,), "int32"), [0], shape=(2,))
    return m.op("DYNAMIC_UPDATE_SLICE", m.random((64, 3)), m.input((2, 3)), start, shape=(64, 3))


def at_indices(fixed):
    return {
        **{
            f"SCATTER_ND {of}": scatter_nd(TWICE, (3, 4, 2), of, fixed) for of in ("float32", "int32", "bool")
        },
        "SCATTER_ND int8": scatter_nd(TWICE, (3, 4), "int8", fixed, (0.1, 3)),
        "SCATTER_ND of one": scatter_nd([[1]], (3, 4), fixed=fixed),
        "SCATTER_ND into one": scatter_nd([[0], [0]], (1, 4), fixed=fixed),
        "many into few rows": segments("SUM", drawn(700, 5), (3,), 6, fixed=fixed),
        "many into many rows": segments("SUM", drawn(700, 300, -2), (8,), 300, fixed=fixed),
        **{
            name: segments(name, [3, -1, 0, 3, 1, 2, 3], (5,), 4, fixed=fixed)
            for name in ("PROD", "MAX", "MIN")
        },
        "MAX with an empty segment": segments("MAX", [2, 0, 2], (), 3, "int32", fixed),
        "no id in range": hlo_scatter("ADD", (3,), [[4], [-1]], (2,), [], [0], [0], fixed=fixed),
        "SPARSE_TO_DENSE": to_dense(TWICE, (3, 4), (4,), fixed=fixed),
        "SPARSE_TO_DENSE of one value": to_dense([1], (3,), (), fixed=fixed),
        **{f"{name} int64": of_int64(name, fixed) for name in ("SCATTER_ND", "SPARSE_TO_DENSE")},
        **{
            f"SCATTER {name}": hlo_scatter(
                name, (2, 4, 3), ROWS, (5, 2, 2, 3), [1, 2, 3], [], [1], fixed=fixed
            )
            for name in (None, "ADD", "MINIMUM")
        },
        "GATHER": hlo_gather((4, 3), ROWS, (5, 2, 3), [2, 3], [1, 2], [], [0], fixed=fixed),
    }


CURED = {
    **{f"{name}, {fixed=}": row for fixed in (True, False) for name, row in at_indices(fixed).items()},
    "SEGMENT_SUM": segment_sum([0, 0, 1, 2, 2, 2], (9,)),
    "few boundaries": bucketize((3, 11), [-2, 0, 1.5]),
    "many boundaries": bucketize((3, 11), np.arange(-10, 11) / 4),
    "HASHTABLE_LOOKUP": lambda m: hashtable_lookup([-7, -1, 0, 4, 8], (5,))(m)[0],
    "EMBEDDING_LOOKUP_SPARSE": bags([[0, 0], [0, 1], [2, 0]], [4, 2], (3,), "mean"),
    "a max pool": hlo_window(
        "MAXIMUM", (1, 7, 8, 5), [1, 3, 3, 1], -np.inf, padding=[0, 0, 1, 1, 0, 1, 0, 0]
    ),
    "a running sum": hlo_window("ADD", (3, 9), [1, 9], 0, padding=[0, 0, 8, 0]),
    "REDUCE_WINDOW": window("add", (7, 9), [2, 3], [2, 1], [3, 2]),
    "PAD": hlo_pad((3, 4), [1, -2], [0, 1], [1, 0]),
    "CASE": case(None),
    "a rotation": rotation((1, 3, 256), 128),
    "a cache": cache,
}


# A small proof mostly waits for its processes. LiteRT's CASE takes every subgraph of a file for a branch.
SHARING = [name for name in CURED if name != "CASE"]
MODELS = [["CASE"], *(SHARING[first : first + 9] for first in range(0, len(SHARING), 9))]


def content_of(*builds):
    m = ModelBuilder()
    return m.build(*(build(m) for build in builds))


@pytest.mark.parametrize("name", CURED)
def test_the_profile_finds_nothing_and_the_cpu_gives_the_same(name):
    draft, file = rewritten(content := content_of(CURED[name]))
    assert draft.changes and faults_of(draft) == []
    assert_equal_on_cpu(content, file)


@pytest.mark.slow
@pytest.mark.parametrize("names", MODELS, ids=lambda names: names[0])
def test_the_accelerator_runs_them(names):
    result = converted(content_of(*map(CURED.get, names)), adapter_or_skip())
    assert result.status == "converted" and result.after.outcome == "right", f"{result.message}, of {names}"


def test_constant_indices_cost_a_few_ops_and_no_table_of_pairs():
    _, file = rewritten(content_of(segments("SUM", drawn(20_000, 5000), (4,), 5000, fixed=True)))
    assert len(names_of(file.content)) < 20 and len(file.content) < 500_000


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (segments("SUM", drawn(9000, 5000), (), 5000), "too much to compare 9,000 indices"),
        (segment_sum([0, 1], (3,), fixed=False), "shape"),
        (segment_sum([0, 1], (3,), fixed=False, declared=(2, 3)), "arrive at run time"),
        (lambda m: random_bits("philox", (4,), "int32")(m)[1], "no bitwise operations"),
    ],
)
def test_what_cannot_be_written_remains_with_a_reason(build, reason):
    assert reason in " ".join(map(str, converted(content_of(build)).remaining))
