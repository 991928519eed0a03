"""Each elementary function is right over its whole range, whatever the other lanes of its vector hold."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import call
from tflgpu_core.graph.interpret import interpret
from tflgpu_core.passes.pipeline import run_passes
from tflgpu_core.targets.opencl.runtime.devices import open_device
from tflgpu_core.targets.opencl.runtime.program import Program, traits_of
from tflgpu_kernels.primitives.formula import FLOAT32
from tflgpu_kernels.primitives.functions import FUNCTIONS

TINY, LARGEST = np.finfo(np.float32).tiny, np.finfo(np.float32).max
# The error that is allowed, in units in the last place: none for exact functions, else OpenCL's own bound.
UNARY = dict.fromkeys(("neg", "abs", "floor", "ceil", "round_half_even", "round_half_away"), 0) | {
    "sqrt": 3,
    "exp": 3,
    "expm1": 3,
    "log": 3,
    "sin": 4,
    "cos": 4,
    "tanh": 5,
}
BINARY = {"div": 3, "rem": 0, "max": 0, "min": 0, "pow": 16, "atan2": 6}
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
WIDTHS = [
    pytest.param(1, marks=pytest.mark.slow),
    pytest.param(2, marks=pytest.mark.slow),
    pytest.param(4, marks=pytest.mark.slow),
    8,
    16,
]


def operands():
    """First in order of size, so that neighbours are alike, and then shuffled, so that they are not."""
    rng = np.random.default_rng(0)
    edges = [0, TINY, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 88.7, 89, 104, 2**23 + 1, 2**31, 2**32, 2**63]
    ordinary = np.concatenate([rng.uniform(0, 10, 2000), np.arange(1, 500) * np.pi / 2, np.arange(200) / 2])
    sizes = np.concatenate([[*edges, LARGEST, np.inf, np.nan] * 40, np.geomspace(TINY, 3e38, 4000), ordinary])
    values = np.sort(np.concatenate([sizes, -sizes]).astype(FLOAT32))
    x, y = ([values, *(rng.permutation(values) for _ in range(3))] for _ in range(2))
    return [np.resize(np.concatenate(parts), 16 * 3800) for parts in (x, [np.roll(values, 500), *y[1:]])]


@functools.cache
def results(device, lanes):
    """By function or type: the device's results, and the IR's."""
    b, opened, arrays = Builder(), open_device(device), operands()
    # Each row has a gap behind it, which keeps the axes apart and so fixes the vectors' width.
    row, schedule = (19, "gpu") if lanes == 1 else (lanes, "cpu")
    given = [np.pad(array.reshape(-1, row), [(0, 0), (0, 1)]) for array in arrays]
    inputs = [b.input(array.shape, FLOAT32) for array in given]
    x, y = inputs
    formulas = {name: call(name, x) for name in UNARY} | {name: call(name, x, y) for name in BINARY}
    formulas |= {name: x.cast(np.dtype(name)) for name in INTEGERS}
    outputs = [b.slice_axis(b.compute(formula), 1, range(row)) for formula in formulas.values()]
    graph = run_passes(b.graph(inputs, outputs))[0]
    target = replace(traits_of(opened, schedule), vector_width=16)
    program = Program([graph], opened, target, "fp32")
    assert f"const float{lanes if lanes > 1 else ''} v0 =" in program.source
    found = zip(program.executors[0].run(given), interpret(graph, given), strict=True)
    return {
        name: (ours.ravel(), defined.ravel()) for name, (ours, defined) in zip(formulas, found, strict=True)
    }


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("name", UNARY | BINARY)
def test_a_function_is_exact_to_a_few_places(name, lanes, device):
    arguments = [array.astype(np.float64) for array in operands()[: 1 + (name in BINARY)]]
    actual, _ = results(device, lanes)[name]
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name].numpy(*arguments)
        expected = exact.astype(FLOAT32)
        # Denormal results may be flushed.
        close = np.abs(actual - exact) <= (UNARY | BINARY)[name] * np.abs(np.spacing(expected / 2)) * 2 + TINY
    wrong = ~(close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
    assert not wrong.any(), (wrong.sum(), np.stack([*arguments, actual, expected], 1)[wrong][:8])


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_float_converts_to_the_integer_that_the_ir_defines(dtype, lanes, device):
    np.testing.assert_array_equal(*results(device, lanes)[dtype], strict=True)
