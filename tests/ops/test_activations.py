import numpy as np

from cases import ODD, QUANT, exactly, given, on
from host_tester import error_test, host_test, refusal_test
from tester import Case, table_test

PLAIN = ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "TANH", "LOGISTIC", "HARD_SWISH", "ELU", "GELU")
EXTREMES = [-1e30, -200, -20, -1e-6, 0, 1e-6, 7]
# The CPU kernels fix these outputs' quantisation.
UNIT_RANGE = {
    "LOGISTIC": {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0)},
    "TANH": {"int8": (2**-7, 0), "uint8": (2**-7, 128), "int16": (2**-15, 0)},
}
EXACT = {"LOGISTIC": lambda x: 1 / (1 + np.exp(-x)), "TANH": np.tanh}


def quantised_prelu(dtype):
    def build(m):
        alpha = m.random((11,), dtype, quant=(1 / 128, 128 * (dtype == "uint8")))
        return m.op("PRELU", m.input(ODD, dtype, quant=QUANT[dtype]), alpha)

    return build


ON_DEVICE = {
    **{name: given(name, np.linspace(-9, 9, 66).reshape(ODD), kernel_set="builtin") for name in PLAIN},
    "GELU approximate": on("GELU", ODD, approximate=True),
    "LEAKY_RELU": on("LEAKY_RELU", ODD, alpha=0.2),
    "PRELU": lambda m: m.op("PRELU", m.input((2, 3, 4, 5)), m.random((1, 1, 5))),
    "LOGISTIC int8": on("LOGISTIC", ODD, of="qint8", quant=UNIT_RANGE["LOGISTIC"]["int8"]),
    **{
        f"{name} far out": given(name, np.resize(EXTREMES, ODD), kernel_set="builtin")
        for name in ("TANH", "LOGISTIC", "ELU", "GELU")
    },
    "GELU approximate far out": given("GELU", np.resize(EXTREMES, ODD), approximate=True),
}
ON_HOST = {
    **ON_DEVICE,
    **{f"{name} rank 6": Case(on(name, (2, 1, 3, 2, 2, 3)), kernel_set="builtin") for name in PLAIN},
    **{
        f"{name} {of}": Case(on(name, ODD, of=of), kernel_set="builtin")
        for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "GELU")
        for of in ("qint8", "quint8")
    },
    **{
        f"{name} {dtype}": on(name, ODD, of=f"q{dtype}", quant=grids[dtype])
        for name, grids in UNIT_RANGE.items()
        for dtype in ("int8", "uint8")
    },
    **{
        f"{name} int16": Case(
            on(name, ODD, of="qint16", quant=grids["int16"]),
            expected=exactly(EXACT[name], "qint16", grids["int16"]),
        )
        for name, grids in UNIT_RANGE.items()
    },
    **{f"LEAKY_RELU {dtype}": on("LEAKY_RELU", ODD, of=f"q{dtype}", alpha=0.3) for dtype in QUANT},
    **{f"PRELU {dtype}": quantised_prelu(dtype) for dtype in ("int8", "uint8")},
    "GELU finely": given("GELU", np.linspace(-1, 0.1, 1000) * 6),
    "ELU int8": on("ELU", ODD, of="qint8"),
    "RELU int16 to another scale": on("RELU", ODD, of="qint16", quant=(1e-4, 0)),
    "LEAKY_RELU slope above 1": on("LEAKY_RELU", ODD, alpha=2.5),
    "PRELU runtime slope per row": on("PRELU", (2, 3, 4, 5), (3, 1, 1)),
}

test_kernels = table_test(ON_DEVICE)
test_lowerings = host_test(ON_HOST)
test_errors = error_test(
    {
        "[2, 3, 11] and [4] do not broadcast": on("PRELU", ODD, (4,)),
        "its input 1 is missing": on("PRELU", ODD),
        "it computes int32": on("RELU", ODD, of="int32", dtype="float32"),
    }
)
test_refusals = refusal_test({"must be a float or quantised": on("GELU", ODD, of="int32")})
