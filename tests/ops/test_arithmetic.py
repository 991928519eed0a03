import numpy as np

from cases import ODD, QUANT, exactly, given, on
from host_tester import error_test, host_test, refusal_test
from tester import Case, table_test

BASIC = ("ADD", "SUB", "MUL", "DIV")
BROADCASTS = [
    ((2, 3, 5), (2, 2, 3, 5)),
    ((1, 1, 1, 5), (2, 3, 4, 5)),
    ((2, 1, 4, 1), (1, 3, 1, 5)),
    ((7, 1), (7, 5)),
    ((), ODD),
    (ODD, (1, 1, 1, 1)),
    ((2, 1, 3, 1, 5), (4, 1, 2, 1)),
    ((2, 1, 3, 1, 2, 1), (3, 1, 2, 1, 5)),
]
POSITIVE = np.geomspace(0.01, 9, 66).reshape(ODD)
DIVIDENDS = np.array([[-7], [-6], [-1], [0], [1], [6], [7]])
DIVISORS = [-7, -3, -2, -1, 1, 2, 3, 4, 7]
FRACTIONS = [-2.5, -0.1, 0.1, 0.3, 3, -3, 1.5, 7, 1e-3]
HALVES = np.arange(-13, 14) / 4
LOWEST = np.iinfo(np.int32).min
NAN_PAIRS = [np.nan, 1, 2, -np.inf, 3], [1, np.nan, 3, 0, np.inf]


def with_constant(name, position, activation):
    def build(m):
        operands = [m.input((2, 3, 11))]
        operands.insert(position, m.random((11,), low=0.3, high=3))
        return m.op(name, *operands, fused_activation_function=activation)

    return build


def mixed_scales(name, dtype, **options):
    def build(m):
        scale, zero = QUANT[dtype]
        other = m.input((3, 1), dtype, quant=(scale * 0.7, zero and zero + 9))
        x = m.input(ODD, dtype, quant=(scale, zero))
        return m.op(name, x, other, quant=(scale * 2.3, zero and zero - 20), **options)

    return build


def output_is_also_consumed(m):
    total = m.op("ADD", m.input(ODD), m.input(ODD))
    return [total, m.op("MUL", total, total)]


ON_DEVICE = {
    "ADD rank 3 to rank 4": on("ADD", *BROADCASTS[0], fused_activation_function="RELU"),
    "MUL both broadcast": on("MUL", *BROADCASTS[2]),
    "SUB rank 6": on("SUB", *BROADCASTS[-1]),
    "DIV of a constant": with_constant("DIV", 0, "RELU6"),
    "ADD int8": mixed_scales("ADD", "int8"),
    "MUL int16": mixed_scales("MUL", "int16"),
    "MUL int64": given("MUL", DIVIDENDS * 2**33, DIVISORS, of="int64"),
    "output is also consumed": output_is_also_consumed,
    **{name: on(name, ODD) for name in ("ABS", "COS", "EXP", "SIN")},
    **{name: given(name, POSITIVE) for name in ("LOG", "RSQRT")},
    **{name: given(name, HALVES) for name in ("CEIL", "FLOOR", "ROUND", "SIGN")},
    **{name: given(name, *NAN_PAIRS) for name in ("MAXIMUM", "MINIMUM")},
    "ATAN2": given("ATAN2", *np.meshgrid(DIVIDENDS, [0, *DIVISORS])),
    "POW": given("POW", POSITIVE, np.linspace(-2, 2, 11)),
    "POW int32": given("POW", [-2, -1, -1, 0, 0, 1, 2, 3, 7], [31, 64, 99, 0, 64, 99, 30, 19, 1], of="int32"),
    "FLOOR_DIV": given("FLOOR_DIV", DIVIDENDS, FRACTIONS),
    "FLOOR_MOD": given("FLOOR_MOD", DIVIDENDS, FRACTIONS),
    "FLOOR_DIV int32": given("FLOOR_DIV", DIVIDENDS, DIVISORS, of="int32"),
    "FLOOR_MOD int64": given("FLOOR_MOD", DIVIDENDS * (2**40 + 1), DIVISORS, of="int64"),
    "DIV int32 does not trap": given(
        "DIV",
        [LOWEST, 5, 7, -7, 7],
        [-1, 1, -1, 2, -2],
        of="int32",
        expected=lambda a, b: [np.int32([LOWEST, 5, -7, -3, -3])],
    ),
    "ADD_N": on("ADD_N", *[ODD] * 3),
}
ON_HOST = {
    **ON_DEVICE,
    **{
        f"{name} {left} {right}": on(name, left, right)
        for name in (*BASIC, "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD")
        for left, right in BROADCASTS
    },
    **{
        f"{name} {activation} constant {position}": with_constant(name, position, activation)
        for name in BASIC
        for activation in ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")
        for position in (0, 1)
    },
    **{
        f"{name} {dtype} {activation}": mixed_scales(name, dtype, fused_activation_function=activation)
        for name in ("ADD", "SUB", "MUL")
        for dtype in QUANT
        for activation in ("NONE", "RELU_N1_TO_1")
    },
    **{
        f"{name} {of}": given(name, DIVIDENDS, DIVISORS, of=of, **options)
        for names, types, options in [
            (("ADD", "SUB", "MUL"), ("int32", "int64"), {"fused_activation_function": "RELU6"}),
            (("MAXIMUM", "MINIMUM"), ("int32", "int64", "qint8", "qint16"), {}),
            (("DIV", "SQUARED_DIFFERENCE"), ("int32",), {}),
            (("FLOOR_DIV", "FLOOR_MOD"), ("int8", "int16", "int32"), {}),
        ]
        for name in names
        for of in types
    },
    **{
        f"{name} {of}": on(name, ODD, of=of)
        for name, types in {
            "ABS": ("int32", "int16", "qint8", "qint16"),
            "EXP": ("qint8",),
            "NEG": ("float32", "int32", "int64"),
            "SIGN": ("int32",),
            "SQUARE": ("float32",),
        }.items()
        for of in types
    },
    **{
        f"STABLEHLO_{name}": on(f"STABLEHLO_{name}", ODD, ODD)
        for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")
    },
    **{
        f"POW {exponent}": on("POW", ODD, constants=[exponent]) for exponent in (0.0, 2.0, 3.0, 4.0, 5.0, 0.5)
    },
    "POW exponent of a higher rank": on("POW", (5,), constants=[[[2.0]]]),
    "POW int32 constant": on("POW", ODD, of="int32", constants=[3]),
    "SQRT of negatives": on("SQRT", ODD),
    "SQRT int8": given("SQRT", range(-7, 128), of="qint8", expected=exactly(np.sqrt, "qint8")),
    "RSQRT int8": given("RSQRT", range(-7, 128), of="qint8"),
    "LOG int8 at and below zero": given("LOG", range(-128, 128), of="qint8"),
    "EXP int16": Case(on("EXP", ODD, of="qint16"), expected=exactly(np.exp, "qint16")),
    "DIV uint8": given("DIV", range(256), [150], of="quint8"),
    "SQUARED_DIFFERENCE int8": mixed_scales("SQUARED_DIFFERENCE", "int8"),
    "FLOOR_DIV of infinity": given("FLOOR_DIV", [np.inf, -np.inf, 1, -1], [2, 2, np.inf, 4]),
    "ADD_N of 70": on("ADD_N", *[(2, 3)] * 70),
    "ADD_N int32": on("ADD_N", ODD, ODD, of="int32"),
}
EMPTY = {
    "ADD empty": on("ADD", (2, 0, 3), (3,)),
}

test_kernels = table_test(ON_DEVICE | EMPTY)
test_lowerings = host_test(ON_HOST)
test_errors = error_test(
    {
        "[2, 3] and [2] do not broadcast": on("ADD", (2, 3), (2,)),
        "different types: float32, int32": on("MUL", ODD, constants=[2]),
        "different types: float32, int64": on("POW", ODD, constants=[np.int64(2)]),
        "its input 1 is missing": on("MAXIMUM", ODD),
        "its input 0 is missing": on("ADD_N"),
        "differ in shape: [2, 3] and [3]": on("ADD_N", (2, 3), (3,)),
        "it computes float32": on("NEG", ODD, dtype="int32"),
        "sqrt is not defined on int32": on("SQRT", ODD, of="int32", dtype="float32"),
        "it has 2 outputs, not 1": on("ABS", ODD, outputs=2),
    }
)
test_refusals = refusal_test(
    {
        "fused activation must be": on("ADD", ODD, ODD, fused_activation_function=9),
        "must not be bool": on("ADD", ODD, ODD, of="bool"),
        "must be a float or quantised": on("FLOOR", ODD, of="int32"),
        "tensors must be bool, floats of up to 32 bits": on("SIGN", ODD, of="float64"),
    }
)
