import itertools

import numpy as np

from cases import ODD, given, on
from host_tester import error_test, host_test, refusal_test
from tester import Case, table_test
from tflgpu_core import compile_model

SPECIAL = [
    [np.nan, -0.0, 0, -1, -np.inf],
    [np.nan, np.nan, np.nan, np.nan, np.nan],
    [0, -0.0, np.inf, np.nan, np.inf],
    [-3, -2, -2, -3, np.nan],
]
WIDE = np.add.outer(np.array([1, -2, 0, 1]) * 2**32, [5, 2**31 + 1, -7, 5, 2**31 - 1]).reshape(2, 10)


def arg_on(name, shape, axis, of="float32", dtype="int32"):
    return on(name, shape, of=of, constants=[axis], dtype=dtype, output_type=dtype)


def arg_given(name, x, **keywords):
    return given(name, x, constants=[-1], dtype="int32", output_type="int32", **keywords)


def top(shape, k, dtype="float32", index="int32", quant=None):
    def build(m):
        x = m.input(shape, dtype, quant=quant)
        return m.op("TOPK_V2", x, k, outputs=[m.tensor((), dtype, quant=quant), m.tensor((), index)])

    return build


ON_DEVICE = {
    # LiteRT's vectorised path for the last axis mishandles a leading NaN, so this reduces the first.
    "ARG_MAX ties, zeros and NaN": given(
        "ARG_MAX", np.transpose(SPECIAL), constants=[0], dtype="int32", output_type="int32"
    ),
    "ARG_MIN of a middle axis": arg_on("ARG_MIN", ODD, 1, dtype="int64"),
    "ARG_MAX uint8 of a long row": arg_on("ARG_MAX", (2, 1001), 1, "quint8"),
    "TOPK_V2 of many classes": top((2, 1001), 5),
    "TOPK_V2 of a long row whose lowest values tie with its padding": Case(
        top((1, 1001), 5, "int32"), lambda rng: [np.int32([[-(2**31)] * 999 + [7, 7]])]
    ),
    "TOPK_V2 ties, zeros and NaN": Case(top((4, 5), 4), lambda rng: [np.float32(SPECIAL)]),
    "TOPK_V2 of a row in parts": top((1, 50_001), 40),
    "TOPK_V2 large k with ties": top((3, 300), 290, "int32"),
}
ON_HOST = {
    **ON_DEVICE,
    **{
        f"{name} {of} {axis}": arg_on(name, (2, 3, 1, 30), axis, of)
        for name in ("ARG_MAX", "ARG_MIN")
        for of in ("float32", "int32", "qint8", "quint8", "bool")
        for axis in (0, 1, 2, -1)
    },
    **{
        f"{name} int64": arg_given(name, WIDE, of="int64", expected=lambda x, f=f: [np.int32(f(x, -1))])
        for name, f in {"ARG_MAX": np.argmax, "ARG_MIN": np.argmin}.items()
    },
    **{
        f"TOPK_V2 {k} of {extent}": top((2, extent), k, "int32")
        for extent, k in itertools.product((1, 2, 16, 17, 255, 257, 5000), (1, 2, 16, 17, 200, 5000))
        if k <= extent
    },
    "ARG_MIN ties, zeros and NaN": arg_given("ARG_MIN", SPECIAL),
    "ARG_MIN of the extreme integers": arg_given("ARG_MIN", [2**31 - 1, -(2**31), 0], of="int32"),
    "ARG_MAX rank 6": arg_on("ARG_MAX", (2, 1, 3, 4, 2, 3), [3]),
    "ARG_MAX in two stages": arg_on("ARG_MAX", (6000,), 0),
    "TOPK_V2 int64": Case(top((2, 10), 7, "int64"), lambda rng: [WIDE]),
    "TOPK_V2 int64 of a long row": Case(top((2, 700), 7, "int64"), lambda rng: [np.tile(WIDE, 70)]),
    "TOPK_V2 int8 of a very long row": top((2, 70_001), 3, "int8", quant=(0.1, 3)),
    "TOPK_V2 int8": top((2, 3, 2, 40), 9, "int8", quant=(0.1, 3)),
    "TOPK_V2 int16 positions": top((90,), np.int16(4), "uint8", "int16"),
}
EMPTY = {
    "TOPK_V2 of none": top(ODD, 0),
}

test_kernels = table_test(ON_DEVICE | EMPTY)
test_lowerings = host_test(ON_HOST)
test_errors = error_test(
    {
        "axis 3 does not exist": arg_on("ARG_MAX", ODD, 3),
        "must be 1 integers": arg_on("ARG_MIN", ODD, [0, 1]),
        "axis 1 of [2, 0] is empty": arg_on("ARG_MAX", (2, 0), 1),
        "float32 cannot hold the positions": arg_on("ARG_MAX", ODD, 0, dtype="float32"),
        "int16 cannot hold the positions along an axis of 40000": top((40_000,), 2, index="int16"),
        "cannot take 12 elements from an axis of 11": top(ODD, 12),
        "cannot take -1 elements": top(ODD, -1),
        "does not exist at rank 0": top((), 1),
        "it has 1 outputs, not 2": on("TOPK_V2", ODD, constants=[2]),
    }
)
test_refusals = refusal_test({"the number k must be known": on("TOPK_V2", ODD, (), of="int32", outputs=2)})


def test_half_precision_keeps_close_inputs_apart(m, device):
    content = m.build(arg_on("ARG_MAX", (4, 5), -1)(m))
    x = 1 + np.eye(4, 5, 1, np.float32) * 1e-6
    (positions,) = compile_model(content, precision="fp16", device=device.index).run([x])
    assert positions.tolist() == [1, 2, 3, 4]
