"""An op that needs a larger buffer than the device can allocate goes to the CPU."""

from dataclasses import replace

import numpy as np
import pytest

from tflgpu_core import compile_model
from tflgpu_core.inputs.steps import make_inputs
from tflgpu_core.limits import ALIGNMENT
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.targets.opencl.runtime import devices, storage
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.reader import read_model

LARGEST = 8192


def on_gpu(content, **options):
    return [op.on_gpu for op in make_plan(read_model(content), PlanOptions(**options)).ops]


def test_bytes_count_and_not_elements(m):
    results = [m.op("ABS", m.input((1 << 29,), dtype)) for dtype in ("float32", "int16")]
    first, second = make_plan(read_model(m.build(*results))).ops
    assert "a buffer of 2,147,483,648 bytes" in first.reasons[0] and second.on_gpu


def test_only_what_the_device_would_hold_counts(m):
    table = m.random((100, 64), "int8", quant=(0.5, 0))
    content = m.build(
        m.op("GATHER", m.input((4,)), [1]), m.op("SHAPE", m.input((9999,)), dtype="int32"), table
    )
    assert on_gpu(content, max_tensor_bytes=LARGEST) == [True, True]


def in_a_loop(m):
    condition, body = m.subgraph(), m.subgraph()
    counter, _ = condition.input((), "int32"), condition.input((64, 1))
    condition.finish(condition.op("LESS", counter, 20, dtype="bool"))
    counter, x = body.input((), "int32"), body.input((64, 1))
    outer = body.op("MUL", x, body.random((64,)))
    body.finish(body.op("ADD", counter, 1), body.op("REDUCE_MAX", outer, [1], keep_dims=True, shape=(64, 1)))
    results = [m.tensor((), "int32"), m.tensor((64, 1))]
    return m.op("WHILE", 0, m.input((64, 1)), outputs=results, cond_subgraph_index=1, body_subgraph_index=2)[
        1
    ]


TOO_LARGE = {
    "an input": lambda m: m.op("SUM", m.input((3, 1000)), [1], shape=(3,)),
    "a result": lambda m: m.op("TILE", m.input((3,)), [1000], shape=(3000,)),
    "a reshape": lambda m: m.op("RESHAPE", m.input((3, 1000)), [3000], shape=(3000,)),
    "a constant": lambda m: m.op("GATHER", m.random((1000, 3)), m.input((2,), "int32"), shape=(2, 3)),
    "folded weights": lambda m: m.op(
        "FULLY_CONNECTED",
        m.input((1, 64)),
        m.op("DEQUANTIZE", m.random((48, 64), "float16"), dtype="float32", shape=(48, 64)),
        None,
        shape=(1, 48),
    ),
    "dequantised weights": lambda m: m.op(
        "CONV_2D",
        m.input((1, 1, 1, 64)),
        m.random((48, 1, 1, 64), "int8", quant=(0.1, 0)),
        m.random((48,)),
        shape=(1, 1, 1, 48),
    ),
    "packed weights": lambda m: m.op(
        "FULLY_CONNECTED", m.input((1, 120)), m.random((17, 120)), None, shape=(1, 17)
    ),
    "an intermediate in a loop": in_a_loop,
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_small_device_leaves_it_to_the_cpu(name, m, device, monkeypatch):
    content = m.build(TOO_LARGE[name](m), m.op("NEG", m.input((3,))))
    assert all(on_gpu(content))
    monkeypatch.setattr(storage, "MAX_BUFFER", LARGEST + ALIGNMENT)
    plan = make_plan(read_model(content), PlanOptions(max_tensor_bytes=LARGEST))
    assert [op.on_gpu for op in plan.ops] == [*[False] * (len(plan.ops) - 1), True]
    inputs = make_inputs(plan, 0)
    found = OpenCl(device).load(plan).run(inputs)
    for ours, expected in zip(found, CpuRunner(content, "xnnpack", 1).run(inputs), strict=True):
        np.testing.assert_allclose(ours, expected, 1e-5, 1e-5)


def test_compile_model_plans_for_its_device(m, device, monkeypatch):
    small = devices.Choice(replace(device, max_allocation_bytes=LARGEST), ())
    monkeypatch.setattr(devices, "find_device", lambda _: small)
    assert compile_model(m.build(m.op("NEG", m.input((LARGEST,))))).coverage.gpu_ops == 0
