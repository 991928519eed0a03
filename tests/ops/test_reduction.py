import itertools

import numpy as np

from cases import ODD, QUANT, exactly, given, on
from host_tester import error_test, host_test, refusal_test
from tester import Case, table_test

NUMERIC = ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
AXES = [0, [-1], [1, 2], [0, 2], [3, 1, -1], [0, 1, 2, 3], np.zeros(0, np.int32)]
ONE_SET = np.arange(66).reshape(ODD) == 40


def along(name, shape, axes, **keywords):
    return on(name, shape, constants=[axes], **keywords)


def long_sums(shape, axis, exclusive, reverse):
    return along("CUMSUM", shape, axis, of="int32", exclusive=exclusive, reverse=reverse)


ON_DEVICE = {
    "MEAN over an image": along("MEAN", (2, 5, 7, 11), [1, 2], keep_dims=True),
    "MEAN int8": along("MEAN", (2, 5, 7, 3), [1, 2], of="qint8", quant=(0.01, 4)),
    "SUM over separate axes": along("SUM", (3, 2, 5, 1, 2, 3), [0, -2]),
    "SUM of a long row": along("SUM", (2, 6000), 1, of="int64"),
    "REDUCE_PROD": along("REDUCE_PROD", ODD, 1),
    "REDUCE_MIN int32": along("REDUCE_MIN", ODD, -1, of="int32"),
    "REDUCE_ANY": given("REDUCE_ANY", ONE_SET, of="bool", constants=[2]),
    "REDUCE_ALL": given("REDUCE_ALL", ~ONE_SET, of="bool", constants=[1]),
    "CUMSUM": along("CUMSUM", ODD, 1),
    "CUMSUM int64 backwards": along("CUMSUM", ODD, -1, of="int64", exclusive=True, reverse=True),
    "CUMSUM in blocks": long_sums((2, 1001), 1, exclusive=False, reverse=True),
}
ON_HOST = {
    **ON_DEVICE,
    **{
        f"{name} {axes} {keep}": along(name, (2, 3, 4, 5), axes, keep_dims=keep)
        for name, axes, keep in itertools.product(NUMERIC, AXES, (False, True))
    },
    **{
        f"{name} {of}": along(name, ODD, [0, 1], of=of)
        for name, of in itertools.product(NUMERIC, ("int32", "int64"))
    },
    **{
        f"{name} {dtype}": along(name, ODD, 1, of=f"q{dtype}")
        for name, dtype in itertools.product(NUMERIC[:4], QUANT)
    },
    **{
        f"{name} {axes}": along(name, (2, 3, 2, 5), axes, of="bool")
        for name, axes in itertools.product(("REDUCE_ALL", "REDUCE_ANY"), AXES)
    },
    **{
        f"CUMSUM {shape} {exclusive} {reverse}": long_sums(shape, axis, exclusive, reverse)
        for shape, axis in [((2, 1, 3, 4, 2, 3), -3), ((1,), 0), ((2, 700, 3), 1), ((40_001,), 0)]
        for exclusive, reverse in itertools.product((False, True), repeat=2)
    },
    "REDUCE_PROD int8": Case(
        along("REDUCE_PROD", ODD, 0, of="qint8"), expected=exactly(lambda x: x.prod(0), "qint8")
    ),
    "SUM of a scalar": along("SUM", (), 0),
    "SUM of a row of prime length": along("SUM", (2, 4099), 1),
    "MEAN int32 does not overflow": given("MEAN", [2**31 - 1] * 3, of="int32", constants=[0]),
}
EMPTY = {
    "SUM of nothing": along("SUM", (2, 0, 3), 1),
    "REDUCE_ALL of nothing": along("REDUCE_ALL", (2, 0), 1, of="bool"),
    "CUMSUM of nothing": along("CUMSUM", (2, 0), 1),
}

test_kernels = table_test(ON_DEVICE | EMPTY)
test_lowerings = host_test(ON_HOST)
test_errors = error_test(
    {
        "axis 3 does not exist at rank 3": along("SUM", ODD, [0, 3]),
        "axis -4 does not exist at rank 3": along("CUMSUM", ODD, -4),
        "must be integers, not float32": along("MEAN", ODD, [1.0]),
        "must be 1 integers": along("CUMSUM", ODD, [0, 1]),
        "must be bool, not float32": along("REDUCE_ANY", ODD, 0),
        "its input 1 is missing": on("REDUCE_MAX", ODD),
    }
)
test_refusals = refusal_test(
    {
        "the axes must be known": on("SUM", ODD, (1,), of="int32"),
        "the axis must be known": on("CUMSUM", ODD, (), of="int32"),
    }
)
