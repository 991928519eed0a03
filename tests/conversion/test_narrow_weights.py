"""Blockwise weights and narrow floats, converted and proved on the accelerator."""

import numpy as np
import pytest
from converting import converted

from adapter import adapter_or_skip
from models import ModelBuilder


def blockwise_table(m):
    """Its blocks span rows, and the last of each row is cut short."""
    steps, scales, zero_points = (
        m.rng.integers(-8, 8, (16, 64)),
        m.rng.uniform(0, 1, (8, 3)),
        np.int32([[1, 0, -2]]),
    )
    table = m.blockwise(steps, "int4", (2, 24), scales, zero_points)
    return m.op("EMBEDDING_LOOKUP", m.input((5,), "int32"), table, dtype="float32", shape=(5, 64))


def bfloat16_table(m):
    rows = m.op("GATHER", m.random((9, 6), "bfloat16"), m.input((4,), "int32"), shape=(4, 6))
    return m.op("CAST", rows, dtype="float32", shape=(4, 6))


def halves(m):
    """The accelerator skips the roundings, which adds up to more than one step of a half."""
    x = y = m.op("CAST", m.input((4, 8)), dtype="float16", shape=(4, 8))
    for _ in range(6):
        y = m.op("ADD", m.op("MUL", y, x, shape=x.shape), m.random((8,), "float16"), shape=x.shape)
    return m.op("CAST", m.op("TANH", y, shape=x.shape), dtype="float32", shape=x.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "status"),
    [(blockwise_table, "converted"), (bfloat16_table, "converted"), (halves, "unchanged")],
)
def test_they_run_wholly(build, status):
    m = ModelBuilder()
    result = converted(m.build(build(m)), adapter_or_skip())
    assert result.status == status, result.message
