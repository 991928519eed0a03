import numpy as np

from cases import ODD, QUANT, given, on
from host_tester import error_test, host_test
from tester import table_test

COMPARISONS = ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
SPECIAL = np.array([-np.inf, -1, -0.0, 0, 1, 2, 3, np.inf, np.nan])
WIDE = np.arange(-4, 5) * 2**32
COUNTS = [[-1], [0], [3], [7], [40]]


def choose(name, condition, if_true, if_false, dtype="float32", quant=None, **keywords):
    def build(m):
        mask = m.input(condition, "bool")
        values = [m.input(shape, dtype, quant=quant) for shape in (if_true, if_false)]
        return m.op(name, mask, *values, dtype=dtype, quant=quant, **keywords)

    return build


def compare_across_scales(m):
    x, y = m.input(ODD, "int8", quant=(0.25, 3)), m.input((11,), "int8", quant=(0.5, -9))
    return m.op("GREATER_EQUAL", x, y, dtype="bool")


def window_mask(m):
    x = m.input(ODD)
    low, high = m.op("GREATER", x, -1.0, dtype="bool"), m.op("LESS", x, 2.0, dtype="bool")
    outside = m.op("LOGICAL_NOT", m.op("LOGICAL_AND", low, high))
    return m.op("CAST", m.op("LOGICAL_OR", outside, m.input((3, 1), "bool")), dtype="float32")


ON_DEVICE = {
    **{name: given(name, SPECIAL[:, None], SPECIAL, dtype="bool") for name in COMPARISONS[:4]},
    "LESS int64": given("LESS", WIDE[:, None], WIDE, of="int64", dtype="bool"),
    "comparisons and logic in one kernel": window_mask,
    "SELECT by rows": choose("SELECT", (2,), ODD, ODD),
    "SELECT_V2 int64": choose("SELECT_V2", (3, 8), (2, 1, 8), (), "int64"),
    "BITWISE_XOR": on("BITWISE_XOR", ODD, (11,), of="int16"),
    "RIGHT_SHIFT": given("RIGHT_SHIFT", np.arange(-128, 128, 23), COUNTS, of="int8"),
}
ON_HOST = {
    **ON_DEVICE,
    **{
        f"{name} {of}": on(name, (2, 1, 5, 7), (9, 1, 7), of=of, dtype="bool")
        for name in COMPARISONS
        for of in ("float32", "int32", "int64", "qint8", "quint8")
    },
    **{
        f"{name} bool": on(name, ODD, (11,), of="bool")
        for name in (*COMPARISONS[:2], "LOGICAL_AND", "LOGICAL_OR")
    },
    **{f"BITWISE_XOR {of}": on("BITWISE_XOR", ODD, ODD, of=of) for of in ("uint8", "int32", "uint32")},
    **{
        f"RIGHT_SHIFT {of}": given("RIGHT_SHIFT", [0, 77, np.iinfo(of).max], COUNTS[1:], of=of)
        for of in ("uint8", "int16", "uint16", "int32", "uint32")
    },
    **{
        f"{name} {dtype}": choose(name, ODD, ODD, ODD, dtype, QUANT.get(dtype))
        for name in ("SELECT", "SELECT_V2")
        for dtype in ("float32", "int32", "bool", *QUANT)
    },
    "LOGICAL_NOT": on("LOGICAL_NOT", ODD, of="bool"),
    "comparison across scales": compare_across_scales,
    "SELECT by a scalar": choose("SELECT", (), ODD, ODD),
    "SELECT by rows of a square": choose("SELECT", (7,), (7, 7), (7, 7)),
    "SELECT_V2 by columns of a square": choose("SELECT_V2", (7,), (7, 7), (7, 7)),
    "SELECT_V2 rank 5": choose("SELECT_V2", (2, 1, 3, 1, 5), (4, 1, 1, 1), (2, 5)),
    "SELECT of single elements": choose("SELECT", (1,), (), (1, 1), shape=(1,)),
}

test_kernels = table_test(ON_DEVICE)
test_lowerings = host_test(ON_HOST)
test_errors = error_test(
    {
        "its input 0 must be bool, not float32": on("SELECT_V2", ODD, ODD, ODD),
        "its input 0 must be bool, not int32": on("LOGICAL_AND", ODD, ODD, of="int32"),
        "a condition [11] cannot choose between": choose("SELECT", (11,), ODD, ODD),
        "do not broadcast": choose("SELECT_V2", (2,), ODD, ODD),
        "xor is not defined on float32": on("BITWISE_XOR", ODD, ODD),
        "it computes bool": on("LESS", ODD, ODD),
    }
)
