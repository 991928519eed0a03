"""Shorthands for the rows of a test table."""

import numpy as np

from tester import Case

QUANT = {"int8": (0.04, -7), "uint8": (0.04, 120), "int16": (2.0**-13, 0)}
ODD = (2, 3, 11)


def on(name, *shapes, of="float32", constants=(), **keywords):
    """One op on inputs of some shapes. `of` is their dtype; "qint8" and the like are quantised."""
    dtype, quant = (of[1:], QUANT[of[1:]]) if of.startswith("q") else (of, None)
    return lambda m: m.op(
        name, *(m.input(shape, dtype, quant=quant) for shape in shapes), *constants, **keywords
    )


def given(name, *arrays, of="float32", expected=None, kernel_set="builtin_ref", **keywords):
    """One op on inputs with chosen values."""
    inputs = [np.asarray(array, of.removeprefix("q")) for array in arrays]
    build = on(name, *(array.shape for array in inputs), of=of, **keywords)
    return Case(build, lambda rng: inputs, expected, kernel_set)


def exactly(function, of, quant=None):
    """The `expected` of a quantised op, in float64, for where LiteRT lacks it or is over a step out."""
    dtype = of.removeprefix("q")
    (scale, zero), (new_scale, new_zero), limits = QUANT[dtype], quant or QUANT[dtype], np.iinfo(dtype)

    def expected(*inputs):
        steps = function(*((x.astype(np.float64) - zero) * scale for x in inputs)) / new_scale
        return [np.clip(np.rint(steps) + new_zero, limits.min, limits.max).astype(dtype)]

    return expected
