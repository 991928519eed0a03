"""The StableHLO ops that LiteRT's interpreter runs, and REDUCE_WINDOW."""

import random

import numpy as np
import pytest

from cases import ODD, given, on
from engines import transform_wholly
from host_tester import error_test, host_test, refusal_test
from judging import failures, judge, plant_in_lowering
from loops import subgraph
from scatters import (
    beside_a_kernel,
    body,
    case,
    drawn,
    hlo_gather,
    hlo_pad,
    hlo_scatter,
    hlo_window,
    random_bits,
    window,
)
from tester import table_test
from tflgpu_kernels.primitives.kinds import Scan

ROWS = [[2], [0], [9], [2], [-1]]
SAME = {"window_strides": [1, 2, 2, 1], "padding": [0, 0, 1, 1, 0, 1, 0, 0]}


def shift(of):
    return lambda m: m.op("STABLEHLO_SHIFT_LEFT", m.input((32,), of), np.arange(32, dtype=of))


def any_windows(seed, scatters):
    """A gather or a scatter with axes in any roles and any order, and some starts out of range."""
    pick = random.Random(seed)
    shape = [pick.randint(1, 4) for _ in range(pick.randint(1, 4))]
    axes = pick.sample(range(len(shape)), pick.randint(1, len(shape)))
    sizes = [pick.choice([1, n, pick.randint(1, n)]) for n in shape]
    dropped = [axis for axis, size in enumerate(sizes) if size == 1 and pick.random() < 0.7]
    batch = [pick.randint(1, 3) for _ in range(pick.randint(1, 2))]
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    places = sorted(pick.sample(range(len(kept + batch)), len(kept)))
    result, vector = list(batch), pick.randint(0, len(batch))
    for place, size in zip(places, kept, strict=True):
        result.insert(place, size)
    points = np.random.default_rng(seed).integers(-1, 4, [*batch[:vector], len(axes), *batch[vector:]])
    kind = {"fixed": seed % 3 == 0, "dtype": pick.choice(["int32", "int64"])}
    if scatters:
        name = pick.choice([None, None, "ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"])
        return hlo_scatter(name, shape, points, result, places, dropped, axes, vector, **kind)
    return hlo_gather(shape, points, result, sizes, places, dropped, axes, vector, **kind)


def any_reduction(seed):
    pick = random.Random(seed)
    rank = pick.randint(1, 5)
    name, neutral = pick.choice([("ADD", 0), ("STABLEHLO_MAXIMUM", -np.inf), ("MINIMUM", np.inf)])
    sizes, strides, dilations, factors = (pick.choices([1, 1, 1, 2, most], k=rank) for most in (3, 3, 1, 1))
    return hlo_window(
        name,
        pick.choices([5, 6], k=rank),
        sizes,
        pick.choice([None, neutral, neutral]),
        window_strides=strides,
        window_dilations=dilations,
        base_dilations=factors,
        padding=pick.choices([0, 0, 0, 0, 1, 2, -1], k=2 * rank),
    )


test_on_the_device = table_test(
    {
        "GATHER": hlo_gather((4, 11), ROWS, (5, 2, 11), [2, 11], [1, 2], [], [0]),
        "SCATTER": hlo_scatter(None, (4, 11), ROWS, (5, 11), [1], [0], [0]),
        "SCATTER by a sum of windows": hlo_scatter("ADD", (3, 4), ROWS, (3, 2, 5), [0, 1], [], [1]),
        "a max pool": hlo_window("STABLEHLO_MAXIMUM", (2, 7, 8, 5), [1, 3, 3, 1], -np.inf, **SAME),
        "a running sum": hlo_window("ADD", (3, 9), [1, 9], 0, padding=[0, 0, 8, 0]),
        "REDUCE_WINDOW": window("mul", (7, 9), [2, 3], [2, 1], [3, 2], of="int64"),
        "REDUCE_WINDOW of bool": window("any", (7, 9), [2, 1], [1, 1], [1, 1], False, "bool"),
        "REDUCE_WINDOW of int8": window("minimum", (7, 9), [1, 4], [1, 2], [1, 1], of="int8"),
        "PAD": hlo_pad(ODD, [0, -1, 2], [1, 2, -3], [0, 2, 1]),
        "AND": on("STABLEHLO_AND", ODD, ODD, of="int32"),
        "SHIFT_LEFT": shift("int8"),
        "CASE": case(1),
        "Philox": random_bits("philox", (3, 7), low=-2),
        "Threefry": random_bits("threefry", (5,), "uint64", low=-2),
    }
)
test_broadly = host_test(
    {
        **{f"GATHER {seed}": any_windows(seed, scatters=False) for seed in range(40)},
        **{f"SCATTER {seed}": any_windows(seed, scatters=True) for seed in range(60)},
        **{f"REDUCE_WINDOW {seed}": any_reduction(seed) for seed in range(50)},
        **{
            f"GATHER {of}": hlo_gather((4, 3), ROWS, (5, 3), [1, 3], [1], [0], [0], of=of)
            for of in ("bool", "int8", "float16", "int64")
        },
        "GATHER far outside": hlo_gather(
            (4,), [[2**40], [-(2**40)]], (2, 2), [2], [1], [], [0], dtype="int64"
        ),
        **{
            f"SCATTER {name} {of}": hlo_scatter(name, (4, 3), ROWS, (5, 3), [1], [0], [0], of=of)
            for name in (None, "ADD", "MULTIPLY", "MAXIMUM")
            for of in ("bool", "int16", "uint32")
        },
        "SCATTER far outside": hlo_scatter(None, (4,), [[2**32], [1]], (2, 2), [1], [], [0], dtype="int64"),
        "SCATTER of many": hlo_scatter(
            None, (2, 300), drawn((900, 1), 310, -9), (900, 2, 3), [1, 2], [], [1]
        ),
        **{
            f"{name} of {of}": window(name, (4, 5, 6), [2, 1, 3], [1, 2, 2], [2, 1, 1], of=of)
            for name in ("add", "mul", "minimum", "maximum", "all", "any")
            for of in ("float32", "uint8", "int16", "int32")
        },
        "a window over whole axes": window("add", (4, 5, 6), [4, 1, 6], [1, 1, 1], [1, 1, 1], 0),
        "a window larger than its operand": beside_a_kernel(window("add", (4, 5), [2, 6], [1, 1], [1, 1])),
        "a window of booleans": hlo_window("LOGICAL_AND", (9, 4), [2, 1], True, "bool", padding=[1, 1, 0, 0]),
        "a running sum backwards": hlo_window("ADD", (600, 2), [600, 1], 0, "int32", padding=[0, 599, 0, 0]),
        "a running maximum": hlo_window("MAXIMUM", (2, 9), [1, 9], -np.inf, padding=[0, 0, 8, 0]),
        **{f"PAD {of}": hlo_pad((3, 4), [1, -2], [0, 1], [1, 0], of) for of in ("bool", "int8", "float16")},
        "PAD that crops all values": hlo_pad((3,), [-5], [4], [0]),
        "PAD to nothing": beside_a_kernel(hlo_pad((3, 4), [-2, 0], [-1, 0], [0, 0])),
        **{f"AND {of}": on("STABLEHLO_AND", ODD, ODD, of=of) for of in ("bool", "int8", "int16", "int64")},
        **{f"SHIFT_LEFT {of}": shift(of) for of in ("int16", "int32")},
        "SHIFT_LEFT by too much": given(
            "STABLEHLO_SHIFT_LEFT", [3, 3], [32, -1], of="int32", expected=lambda x, _: [x * 0]
        ),
        **{f"CASE {i} {fixed=}": case(i, fixed=fixed) for i in (-1, 0, 2, 3) for fixed in (False, True)},
        "CASE of one branch": case(0, ["NEG"]),
        **{
            f"{algorithm} {of} {shape}": random_bits(algorithm, shape, of)
            for algorithm in ("default", "threefry")
            for of in ("int32", "uint32", "int64")
            for shape in ((), (4, 2), (9,))
        },
        "BITCAST from uint64": lambda m: m.op("BITCAST", random_bits("philox", (2,))(m)[0], dtype="uint32"),
        "Philox with a longer state": random_bits("philox", (9,), words=3),
    }
)


def uneven_case(m):
    x = m.input((3,))
    branches = [subgraph(m, [x], lambda g, x, n=n: g.op("TILE", x, [n])) for n in (1, 2)]
    return m.op("STABLEHLO_CASE", m.input((), "int32"), x, branch_subgraph_indices=branches, dtype="float32")


test_errors = error_test(
    {
        "cannot take slices [5] of [4]": hlo_gather((4,), ROWS, (5, 5), [5], [1], [], [0]),
        "do not fit rank 2": hlo_gather((4, 3), ROWS, (5, 3), [1, 3], [1], [], [0]),
        "cannot address axes [2]": hlo_gather((4, 3), ROWS, (5, 3), [1, 3], [1], [0], [2]),
        "window axes [4] do not exist": hlo_gather((4, 3), ROWS, (5, 3), [1, 3], [4], [0], [0]),
        "its updates must have the shape [5, 3]": hlo_scatter(None, (4, 3), ROWS, (4, 3), [1], [0], [0]),
        "its body must be empty, or one": hlo_scatter("AND", (4,), ROWS, (5,), [], [0], [0]),
        "its body is recursive": lambda m: m.op("STABLEHLO_REDUCE_WINDOW", m.input((3,)), 0.0),
        "it must reduce by one sum": hlo_window("SUB", (4,), [2]),
        "a positive size and steps": hlo_window("ADD", (4,), [2], window_strides=[0]),
        "a gap of 0 or more": hlo_pad((3,), [0], [0], [-1]),
        "one index and a branch": case(0, []),
        "uint64[3] is no state": random_bits("threefry", (2,), words=3),
    }
)
test_refusals = refusal_test({"its branches must give the same shapes": uneven_case})


def test_a_running_sum_is_not_quadratic(m):
    (graph,) = transform_wholly(m.build(hlo_window("ADD", (300,), [300], 0, padding=[299, 0])(m))).graphs
    assert [type(node.primitive) for node in graph.nodes] == [Scan]


def test_ops_with_a_body_pass_validation_on_drawn_indices(m, device):
    x, points = m.op("TANH", m.input((6, 4)), shape=(6, 4)), m.input((5, 1), "int32")
    axes = {"update_window_dims": [1], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    pooled = hlo_window("STABLEHLO_MAXIMUM", (6, 4), [2, 1], -np.inf)(m)
    options = {
        "index_vector_dim": 1,
        "update_computation_subgraph_index": body(m, "STABLEHLO_ADD", "float32"),
    }
    verdict = judge(
        m.build(m.op("STABLEHLO_SCATTER", x, points, pooled, **axes, **options)), device, op_by_op=True
    )
    assert verdict.status == "passed", verdict.message
    assert {row.place.op_index for row in verdict.comparisons if row.place.role == "op"} == {0, 1, 2}


@pytest.mark.parametrize("planted", [False, True])
def test_validation_looks_into_the_branches_of_a_case(m, device, monkeypatch, planted):
    if planted:
        plant_in_lowering(monkeypatch, "SIN", lambda x: x * 1.1)
    verdict = judge(m.build(case(None, ["SIN", "SIN"])(m)), device)
    assert (verdict.status == "passed") != planted, verdict.message
    assert any(place.subgraph for place in failures(verdict, "op")) == planted
