import itertools

import numpy as np

from cases import ODD, QUANT, given, on
from host_tester import error_test, host_test, refusal_test
from tester import Case, table_test

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
TYPES = ("float32", "bool", *INTEGERS)
FAR = [-np.inf, -1e19, -3e9, -129, -1.9, -0.5, 0.9, 127.5, 256, 2**31, 5e9, 2.0**63, np.inf, np.nan]
PER_CHANNEL = ([0.02, 0.05, 0.11], [0, 0, 0], 1)


def from_constant(name, dtype, **keywords):
    return lambda m: m.op("ADD", m.input(ODD), m.op(name, m.random(ODD, dtype, **keywords), dtype="float32"))


def bitcast(source, result):
    """Against NumPy's view of the same bytes."""
    old, new = np.dtype(source).itemsize, np.dtype(result).itemsize
    floats = np.linspace(-3, 3, 24, dtype=np.float32).reshape(3, 8)
    x = floats.view(source).reshape(3, -1, *[new // old] * (new > old))
    wanted = floats.view(result).reshape(3, -1, *[old // new] * (old > new))
    return given("BITCAST", x, of=source, dtype=result, expected=lambda x: [wanted])


ON_DEVICE = {
    **{f"CAST saturates {to}": given("CAST", FAR, dtype=to) for to in ("uint8", "int32", "int64", "bool")},
    "CAST wraps": given("CAST", np.arange(-5, 6) * (2**33 + 77), of="int64", dtype="int8"),
    "QUANTIZE": on("QUANTIZE", ODD, dtype="int8", quant=(0.02, 5)),
    "QUANTIZE uint8 to int8": on("QUANTIZE", ODD, of="quint8", dtype="int8", quant=(0.03, -4)),
    "DEQUANTIZE per channel": lambda m: m.op(
        "DEQUANTIZE", m.input(ODD, "int8", quant=PER_CHANNEL), dtype="float32"
    ),
    "FAKE_QUANT": on("FAKE_QUANT", ODD, min=-1.3, max=3.1, num_bits=5),
    "BITCAST to bytes": bitcast("float32", "uint8"),
    "BITCAST from halves": bitcast("int16", "float32"),
}
ON_HOST = {
    **ON_DEVICE,
    **{f"CAST {of} {to}": on("CAST", ODD, of=of, dtype=to) for of, to in itertools.product(TYPES, TYPES)},
    **{f"CAST saturates {to}": given("CAST", FAR, dtype=to) for to in INTEGERS},
    **{
        f"BITCAST {of} {to}": bitcast(of, to)
        for of, to in itertools.product(("float32", "int8", "uint16", "uint32", "int64"), repeat=2)
    },
    **{f"QUANTIZE {dtype}": on("QUANTIZE", ODD, dtype=dtype, quant=QUANT[dtype]) for dtype in QUANT},
    **{f"DEQUANTIZE {dtype}": on("DEQUANTIZE", ODD, of=f"q{dtype}", dtype="float32") for dtype in QUANT},
    **{
        f"QUANTIZE {of} to {to}": on("QUANTIZE", ODD, of=f"q{of}", dtype=to, quant=QUANT[to])
        for of, to in [("int8", "uint8"), ("int8", "int16"), ("int16", "int8"), ("uint8", "uint8")]
    },
    **{
        f"FAKE_QUANT {options}": on("FAKE_QUANT", ODD, min=options[0], max=options[1], num_bits=options[2])
        for options in [(0, 1, 8), (-3, 0, 2), (-0.9, 0.9, 16), (-1, 1, 8)]
    },
    "BITCAST against LiteRT": Case(on("BITCAST", ODD, of="uint32", dtype="int16"), kernel_set="builtin"),
    "CAST ignores quantisation": on("CAST", ODD, of="quint8", dtype="float32"),
    "CAST float16 constant": from_constant("CAST", "float16"),
    "DEQUANTIZE float16 constant": from_constant("DEQUANTIZE", "float16"),
    "DEQUANTIZE int4 constant": from_constant("DEQUANTIZE", "int4", quant=PER_CHANNEL),
    "QUANTIZE per channel": on("QUANTIZE", ODD, shape=ODD, dtype="int8", quant=PER_CHANNEL),
    "a float tensor's scale is ignored": lambda m: m.op("NEG", m.input(ODD, quant=(0.5, 3))),
}

test_kernels = table_test(ON_DEVICE)
test_lowerings = host_test(ON_HOST)
test_errors = error_test(
    {
        "needs a last axis of 4": on("BITCAST", ODD, of="int8", dtype="int32"),
        "1 bits over": on("FAKE_QUANT", ODD, min=0, max=1, num_bits=1),
        "over [1.0, 1.0] make no grid": on("FAKE_QUANT", ODD, min=1, max=1, num_bits=8),
    }
)
test_refusals = refusal_test(
    {
        "narrow_range must be off": on("FAKE_QUANT", ODD, min=0, max=1, num_bits=8, narrow_range=True),
        "floats of up to 32 bits": on("CAST", ODD, dtype="float64"),
        "must have whole bytes": on("CAST", ODD, dtype="int4"),
        "whole-byte integers": on("BITCAST", ODD, of="uint8", dtype="bool"),
    }
)
