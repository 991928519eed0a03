"""SCATTER_ND, the segment ops, SPARSE_TO_DENSE, and updates of a cache."""

import numpy as np
import pytest

from engines import transform_wholly
from host_tester import error_test, host_test, refusal_test, run_on_host
from judging import judge
from loops import repeat, update_item
from scatters import beside_a_kernel, drawn, ids, scatter_nd, segment_sum, segments, to_dense
from tester import table_test
from tflgpu_core import OperandError
from tflgpu_kernels.primitives.kinds import Fused, Merge, Scatter

NAMES = ("SUM", "PROD", "MAX", "MIN")
TWICE = [[2, 1], [0, 3], [2, 1], [1, 0]]


def cache(shape, part, starts, of="float32", **kind):
    return lambda m: m.op(
        "DYNAMIC_UPDATE_SLICE", m.input(shape, of, **kind), m.input(part, of, **kind), ids(m, starts)
    )


def wrapped_then_widened(m):
    sums = scatter_nd(np.zeros((9, 1), int), (2, 5), "int8", quant=(0.5, 3))(m)
    return m.op("DEQUANTIZE", sums, dtype="float32")


test_on_the_device = table_test(
    {
        "SCATTER_ND": scatter_nd(TWICE, (3, 4, 11)),
        "SCATTER_ND at constants": scatter_nd(TWICE, (3, 4), "int64", fixed=True),
        "SCATTER_ND of bool": scatter_nd(TWICE, (3, 4, 5), "bool"),
        "SCATTER_ND wraps": wrapped_then_widened,
        "SEGMENT_SUM": segment_sum([0, 0, 1, 2, 2, 2], (9,)),
        "SEGMENT_SUM at run-time ids": segment_sum([0, 0, 1, 2, 2], (9,), fixed=False, declared=(3, 9)),
        **{name: segments(name, [3, -1, 0, 3, 1, 2, 3], (5,), 4) for name in NAMES},
        "SPARSE_TO_DENSE": to_dense(TWICE, (3, 4), (4,)),
        "sorted first": to_dense(drawn(900, 700), (700,), (900,), "int32"),
        "a cache": cache((2, 9, 3, 5), (2, 2, 3, 5), [0, 8, 0, 0]),
        "a cache along its last axis": cache((3, 17), (3, 1), [0, 5], "int8", quant=(0.1, 2)),
        "a cache of float16": cache((8, 5), (1, 5), [3, 0], "float16"),
    }
)

test_broadly = host_test(
    {
        **{
            f"SCATTER_ND {of} {fixed=}": scatter_nd(TWICE, (3, 4, 2), of, fixed)
            for of in ("float32", "int8", "uint8", "int32", "int64", "bool")
            for fixed in (False, True)
        },
        "SCATTER_ND quantised": scatter_nd(TWICE, (3, 4), "uint8", quant=(0.1, 100)),
        "SCATTER_ND with a grid of indices": scatter_nd(drawn((2, 3, 2, 1), 4), (4, 2, 1, 3)),
        "SCATTER_ND at rank 6": scatter_nd(drawn((9, 5), 2), (2, 2, 3, 2, 2, 3)),
        "SCATTER_ND at one point": scatter_nd([1, 2], (2, 3, 4)),
        "SCATTER_ND of nothing": beside_a_kernel(scatter_nd(np.zeros((0, 1)), (3, 2), fixed=True)),
        "SCATTER_ND of many": scatter_nd(drawn((5000, 2), 40), (40, 50, 2)),
        "SCATTER_ND of many constants": scatter_nd(drawn((5000, 2), 40), (40, 50, 2), fixed=True),
        "SEGMENT_SUM int32": segment_sum([0, 1, 1], (2, 3), "int32"),
        "SEGMENT_SUM of a vector": segment_sum([0, 0, 0], ()),
        **{
            f"{name} {of} with empty segments {fixed=}": segments(
                name, [[4, 0, 4], [-3, 1, 0]], (2,), 6, of, fixed
            )
            for name in NAMES
            for of in ("float32", "int32")
            for fixed in (False, True)
        },
        **{f"{name} of many": segments(name, drawn(3000, 900, -5), (), 900, "int32") for name in NAMES},
        "one segment id": segments("SUM", 1, (2, 3), 3),
        "no segment ids": beside_a_kernel(segments("PROD", [], (2,), 3, fixed=True)),
        **{
            f"SPARSE_TO_DENSE {of}": to_dense(TWICE, (3, 4), (4,), of)
            for of in ("int8", "uint8", "int32", "int64")
        },
        "SPARSE_TO_DENSE at int64 indices": to_dense(drawn((9, 4), 2), (2, 3, 2, 2), (9,), index="int64"),
        "SPARSE_TO_DENSE at one index": to_dense(2, (4,), ()),
        "SPARSE_TO_DENSE of one value": to_dense([3, 0], (4,), ()),
        "SPARSE_TO_DENSE keeps the last of many": to_dense(drawn(4000, 300), (300,), (4000,)),
        "SPARSE_TO_DENSE keeps the last constant": to_dense(drawn(400, 30), (30,), (400,), fixed=True),
        **{
            f"a cache of {of}": cache((2, 8, 3), (2, 2, 3), [5, -4, 1], of)
            for of in ("bool", "int16", "int64")
        },
    }
)

test_errors = error_test(
    {
        "do not fit the shape [3, 2]": lambda m: m.op("SCATTER_ND", [[0]], m.input((1, 3)), [3, 2]),
        "values [3] at indices [2, 1] do not fit": to_dense([0, 1], (4,), (3,)),
        "starts at 0 and rises by 0 or 1": segment_sum([0, 2], (3,)),
        "segment ids [2] do not match data [3]": lambda m: m.op(
            "UNSORTED_SEGMENT_SUM", m.input((3,)), [0, 1], 2
        ),
        "number of segments must be at least 0": lambda m: m.op(
            "UNSORTED_SEGMENT_MAX", m.input((1,)), [0], -1
        ),
    }
)
test_refusals = refusal_test(
    {
        "the segment ids, which decide the result's shape, must be known": segment_sum(
            [0], (2,), fixed=False
        ),
        "with several segments": segment_sum([0, 1], (2,), fixed=False, declared=(1, 2)),
        "the shape must be known": lambda m: m.op("SCATTER_ND", [[0]], [1], m.input((1,), "int32")),
        "it fails on every input: an index is out of range": scatter_nd([[3]], (3,), fixed=True),
    }
)


def summed(m, picks):
    return m.op("SEGMENT_SUM", m.input((4, 3)), picks, shape=(3, 3))


@pytest.mark.parametrize(
    ("picks", "cause"),
    [
        ([1, 1, 2, 2], "starts at 0"),
        ([0, 0, 2, 2], "rises by 0 or 1"),
        ([0, 1, 0, 2], "rises by 0 or 1"),
        ([0, 0, 1, 1], "the 3 segments that the file declares"),
        ([0, 1, 2, 3], "the 3 segments that the file declares"),
    ],
)
def test_run_time_segment_ids_are_checked(m, picks, cause):
    content = m.build(summed(m, m.input((4,), "int32")))
    with pytest.raises(OperandError, match=cause):
        run_on_host(content, [np.int32(picks), np.ones((4, 3), np.float32)])


@pytest.mark.parametrize(("picks", "status"), [(None, "passed"), ([0, 0, 1, 1], "inconclusive")])
def test_ids_that_break_the_declared_shape_are_no_mismatch(m, device, picks, status):
    sums = summed(m, ids(m, picks) if picks else m.input((4,), "int32"))
    verdict = judge(m.build(m.op("NEG", sums, shape=(3, 3))), device)
    assert verdict.status == status, verdict.message


def test_the_cpu_takes_any_count_of_segments(m, device):
    outputs = summed(m, ids(m, [0, 0, 1, 1])), m.op("NEG", m.input((3,)))
    verdict = judge(m.build(*outputs), device, plan={"keep_on_cpu": ["SEGMENT_SUM"]})
    assert verdict.status == "passed", verdict.message


@pytest.mark.parametrize(("kept", "status"), [([], "mismatch"), (["UNSORTED_SEGMENT_MAX"], "passed")])
def test_an_empty_segment_s_maximum_needs_fp32(m, device, kept, status):
    content = m.build(segments("MAX", [2, 0, 2], (4,), 3)(m))
    verdict = judge(content, device, precision="fp16", plan={"keep_fp32": kept})
    assert verdict.status == status and ("beyond fp16's range" in verdict.message) == (not kept)


def primitives(m, build):
    (graph,) = transform_wholly(m.build(build(m))).graphs
    found = [getattr(node, "primitive", node) for node in graph.nodes]
    return [each.head if isinstance(each, Fused) else each for each in found]


@pytest.mark.parametrize("fixed", [False, True])
def test_many_updates_are_sorted_and_constants_at_compile_time(m, fixed):
    found = primitives(m, segments("SUM", drawn(100_000, 50_000), (4,), 50_000, fixed=fixed))
    assert [each.ascending for each in found if isinstance(each, Scatter)] == [True]
    assert any(isinstance(each, Merge) for each in found) != fixed


@pytest.mark.parametrize(
    ("part", "scatters"), [((2, 1, 8), 1), ((2, 4, 8), 1), ((2, 9, 8), 0), ((1, 1, 8), 0)]
)
def test_only_a_small_update_along_one_axis_is_a_scatter(m, part, scatters):
    found = primitives(m, cache((2, 16, 8), part, [0, 3, 0], "int8", quant=(0.1, 2)))
    assert sum(isinstance(each, Scatter) for each in found) == scatters


def test_a_list_that_a_counted_loop_fills_needs_no_scatter(m):
    def step(g, i, items, x):
        return update_item(g, items, i, x), g.op("TANH", x, shape=x.shape)

    found = primitives(m, lambda m: repeat(m, 8, [m.input((8, 3)), m.input((3,))], step)[0])
    (loop,) = (each for each in found if hasattr(each, "body"))
    assert not any(
        isinstance(each, Scatter) for each in (*found, *(node.primitive for node in loop.body.nodes))
    )
