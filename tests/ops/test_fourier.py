"""RFFT2D, and what can be done with complex tensors."""

import numpy as np
import pytest

from cases import given, on
from engines import transform_wholly
from host_tester import error_test, host_test, refusal_test, run_on_host
from judging import failures, judge, replace_lowering
from tester import Case, table_test
from tflgpu_core.ops.complex_numbers import Parts, join, product, split

COMPLEX = "complex64"


def rfft(shape, length, **keywords):
    return on("RFFT2D", shape, constants=[length], dtype=COMPLEX, **keywords)


def of_complex(name, *constants, shapes=((2, 3, 7),), expected=None, **options):
    """`expected` is for the ops that LiteRT does not run on complex tensors."""
    build = on(name, *shapes, of=COMPLEX, constants=constants, **options)
    return Case(build, expected=expected and (lambda *arrays: [expected(*arrays)]))


def phase(length):
    def build(m):
        z = rfft((9, 1, length), [1, length])(m)
        return m.op("ATAN2", m.op("IMAG", z, dtype="float32"), m.op("REAL", z, dtype="float32"))

    return Case(build, kernel_set="builtin", tolerance=1e-4)  # The phase of a weak bin magnifies its error.


def powers(m):
    """z⁴, by a loop that carries a complex tensor."""
    condition, body = m.subgraph(), m.subgraph()
    (count, _), (step, z) = ([g.input((), "int32"), g.input((5,), COMPLEX)] for g in (condition, body))
    return m.op(
        "WHILE",
        0,
        m.input((5,), COMPLEX),
        outputs=[m.tensor((), "int32"), m.tensor((5,), COMPLEX)],
        cond_subgraph_index=condition.finish(condition.op("LESS", count, 2, dtype="bool")),
        body_subgraph_index=body.finish(body.op("ADD", step, 1), body.op("MUL", z, z, shape=(5,))),
    )[1]


EXTREMES = [0, 3e30 + 4e30j, 3e-30 - 4e-30j, complex(np.inf, -np.inf), complex(1, np.nan), complex(np.nan, 1)]
ON_THE_DEVICE = {
    "one stage": rfft((3, 1, 50), [1, 64]),
    "two stages": rfft((3, 1, 400), [1, 512]),
    "two axes": rfft((2, 5, 11), [8, 8]),
    "phase": phase(16),
    "COMPLEX_ABS": of_complex("COMPLEX_ABS", dtype="float32"),
    "MUL": of_complex("MUL", shapes=[(2, 1, 19), (3, 19)]),
    "CAST to complex": on("CAST", (19,), dtype=COMPLEX),
    "TRANSPOSE": of_complex("TRANSPOSE", [2, 0, 1]),
    "PAD": of_complex(
        "PAD", [[0, 1], [2, 3]], shapes=[(2, 17)], expected=lambda z: np.pad(z, [(0, 1), (2, 3)])
    ),
    "GATHER": of_complex("GATHER", [2, 0], axis=1, expected=lambda z: z[:, [2, 0]]),
    "CONCATENATION": of_complex(
        "CONCATENATION", shapes=[(2, 3), (2, 9)], axis=1, expected=lambda *z: np.hstack(z)
    ),
    "WHILE": Case(powers, kernel_set="builtin"),
}
test_on_the_device = table_test(ON_THE_DEVICE)

test_transforms = host_test(
    {
        **{
            f"length {1 << bits}": rfft((2, 1, 1 << bits), [1, 1 << bits])
            for bits in (1, 2, 6, 7, 9, 12, 13, 16, 19)
        },
        "cropped": rfft((3, 9, 300), [4, 256]),
        "padded": rfft((3, 3, 5), [8, 1024]),
        "one row of several": rfft((2, 3, 8), [1, 8]),
        "one row, padded": rfft((2, 1, 8), [4, 8]),
        "tall": rfft((200, 3), [256, 4]),
        "long on both axes": rfft((130, 129), [128, 256]),
        "batches": rfft((2, 1, 3, 2, 4, 6), [2, 8]),
        "phase in two stages": phase(128),
    }
)

test_complex_tensors = host_test(
    {
        **{name: of_complex(name, dtype="float32") for name in ("REAL", "IMAG")},
        **{f"the magnitude of {z}": given("COMPLEX_ABS", [z], of=COMPLEX, dtype="float32") for z in EXTREMES},
        **{f"CAST to {to}": of_complex("CAST", dtype=to) for to in ("float32", "int32", "bool", COMPLEX)},
        **{f"CAST of {of}": on("CAST", (7,), of=of, dtype=COMPLEX) for of in ("int16", "int64", "bool")},
        "MUL by a constant": of_complex("MUL", np.complex64([1j, 2, 3 - 1j]), shapes=[(2, 3)]),
        "RESHAPE": of_complex("RESHAPE", [6, 7]),
        "SQUEEZE": of_complex("SQUEEZE", shapes=[(2, 1, 7)]),
        "EXPAND_DIMS": of_complex("EXPAND_DIMS", 1),
        "SLICE": of_complex("SLICE", [1, 0, 2], [1, 2, 4]),
        "STRIDED_SLICE": of_complex("STRIDED_SLICE", [0, 2, 1], [2, 0, 7], [1, -1, 2]),
        "TILE": of_complex("TILE", [1, 2, 2]),
        "BROADCAST_TO": of_complex("BROADCAST_TO", [2, 2, 3, 7]),
        "SHAPE": lambda m: m.op(
            "RESHAPE",
            m.input((6,)),
            of_complex("SHAPE", shapes=[(2, 3)], dtype="int32", out_type="INT32").build(m),
        ),
        "REVERSE_V2": of_complex("REVERSE_V2", [0], expected=lambda z: z[::-1]),
        "GATHER_ND": of_complex("GATHER_ND", [[1, 2]], expected=lambda z: z[1, 2:]),
        "PACK": of_complex("PACK", shapes=[(3,), (3,)], values_count=2, expected=lambda *z: np.stack(z)),
        "PADV2": of_complex(
            "PADV2",
            [[1, 2]],
            np.complex64(2j),
            shapes=[(3,)],
            expected=lambda z: np.pad(z, (1, 2), constant_values=2j),
        ),
        "UNPACK": Case(on("UNPACK", (2, 3), of=COMPLEX, num=2, outputs=2), expected=list),
    }
)

test_errors = error_test(
    {
        "must be powers of two, not [1, 12]": rfft((1, 12), [1, 12]),
        "must be powers of two, not [-4, 8]": rfft((1, 8), [-4, 8]),
        "must be 2 integers": rfft((1, 8), [8]),
        "must have rank 2 or more": rfft((8,), [1, 8]),
        "is int32 without": rfft((1, 8), [1, 8], of="int32"),
        "must be complex64, not float32": on("REAL", (3,)),
        "not defined on complex64": on("MUL", (3,), (3,), of=COMPLEX, fused_activation_function="RELU"),
        "past the limit": rfft((1, 8), [1, 1 << 29]),
    }
)

test_refusals = refusal_test(
    {
        "FFT length must be known": lambda m: m.op(
            "RFFT2D", m.input((1, 8)), m.input((2,), "int32"), dtype=COMPLEX
        ),
        "must not be 1": rfft((4, 4), [4, 1]),
        "complex64 only where": on("ADD", (3,), (3,), of=COMPLEX),
        "floats of up to 32 bits": on("REAL", (3,), of="complex128", dtype="float64"),
    }
)


@pytest.mark.parametrize("length", [64, 512, 4096, 1 << 16])
def test_the_noise_beside_a_tone_is_that_of_rounding_it(m, length):
    tone = np.float32(np.sin(0.3 * np.arange(length)) * np.hanning(length))[None]
    (actual,) = run_on_host(m.build(rfft(tone.shape, [1, length])(m)), [tone])
    expected = np.fft.rfft(tone.astype(np.float64))
    assert np.linalg.norm(actual - expected) < 3e-7 * np.linalg.norm(expected)


def test_a_long_transform_is_not_quadratic(m):
    length = 1 << 18
    (graph,) = transform_wholly(m.build(rfft((1, length), [1, length])(m))).graphs
    assert sum(node.primitive.flops for node in graph.nodes) < 2000 * length
    assert sum(x.size for node in graph.nodes for x in node.inputs if x.data is not None) < 8 * length


def filtered(m):
    spectrum = m.op("MUL", rfft((3, 1, 100), [1, 128])(m), m.input((65,), COMPLEX))
    return m.build(spectrum, m.op("COMPLEX_ABS", m.op("RESHAPE", spectrum, [3, 65]), dtype="float32"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_complex_tensors_are_judged_by_op_and_by_kernel(m, device, precision):
    verdict = judge(filtered(m), device, precision=precision, op_by_op=True)
    assert verdict.status == "passed", verdict.message
    assert {"op", "kernel"} <= {row.place.role for row in verdict.comparisons}
    assert max(row.relative_l2 for row in verdict.comparisons) < 1e-5


def test_a_wrong_imaginary_part_is_found(m, device, monkeypatch):
    def conjugate(_, op):
        real, imag = product(split(op, 0), split(op, 1))
        return join(op.builder, Parts(real, -imag))

    replace_lowering(monkeypatch, "MUL", conjugate)
    verdict = judge(filtered(m), device)
    assert (verdict.status, [place.op_index for place in failures(verdict, "op")]) == ("mismatch", [1])
