"""Files that today's converter would not write, but that LiteRT runs."""

import numpy as np
import pytest

from host_tester import host_test, run_on_host
from models import ModelBuilder
from tester import Case, assert_close, table_test
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.rewrites.float_form import has_plainer_form
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.reference import edit_for_reference

IMAGE = (2, 4, 5, 3)
POOL = {"filter_width": 2, "filter_height": 2}
MARGIN = [[0, 0], [1, 1], [0, 1], [0, 0]]
FINE, COARSE = (0.05, 3), (0.11, -7)


def unclamped(activation):
    fused = {"fused_activation_function": activation}
    return lambda m: [
        *(m.op(name, m.input(IMAGE), m.input(IMAGE), **fused) for name in ("ADD", "SUB", "MUL", "DIV")),
        m.op("CONV_2D", m.input(IMAGE), m.random((5, 1, 1, 3)), m.random((5,)), **fused),
        m.op("DEPTHWISE_CONV_2D", m.input(IMAGE), m.random((1, 2, 2, 3)), m.random((3,)), **fused),
        m.op("AVERAGE_POOL_2D", m.input(IMAGE), **POOL, **fused),
    ]


def whole_rows(rng):
    """Rows that the CPU quantises without loss, so that dynamic-range ops are exact."""
    return [np.insert(rng.integers(-127, 127, (2, 1, 1, 2)), 0, 127, axis=3).astype(np.float32)]


def dynamic_range(name, shape, dtype, **options):
    def build(m):
        weights = m.random(shape, dtype, quant=(1e-4, 0))
        return m.op(name, m.input((2, 1, 1, 3)), weights, m.random(shape[:1]), **options)

    return Case(build, whole_rows)


def rescaled(name, *constants, operands=1, quant=COARSE, **options):
    def build(m):
        inputs = [m.input(IMAGE, "int8", quant=FINE) for _ in range(operands)]
        return m.op(name, *inputs, *constants, dtype="int8", quant=quant, **options)

    return build


def chosen(name):
    def build(m):
        choices = [m.input(IMAGE, "int8", quant=quant) for quant in (FINE, COARSE)]
        return m.op(name, m.input(IMAGE, "bool"), *choices, dtype="int8", quant=COARSE)

    return build


APPLIED = {
    f"{name} is applied": dynamic_range("FULLY_CONNECTED", (5, 3), "int8", fused_activation_function=name)
    for name in ("TANH", "SIGN_BIT")
}
test_fused_activations = host_test(
    {
        **{f"{name} is ignored": unclamped(name) for name in ("TANH", "SIGN_BIT")},
        **APPLIED,
    }
)
test_stored_values_are_not_rescaled = host_test(
    {
        "pad": rescaled("PAD", MARGIN),
        "pad to plain bytes": rescaled("PAD", MARGIN, quant=None),
        "max pool": rescaled("MAX_POOL_2D", **POOL, fused_activation_function="RELU6"),
        "average pool": rescaled("AVERAGE_POOL_2D", **POOL),
        "concatenation": lambda m: m.op(
            "CONCATENATION", *(m.input((5,), "int16", quant=(scale, 0)) for scale in (0.1, 0.2))
        ),
        "resize": rescaled("RESIZE_BILINEAR", [8, 10]),
        **{name: rescaled(name, operands=2) for name in ("MAXIMUM", "MINIMUM")},
        **{name: chosen(name) for name in ("SELECT", "SELECT_V2")},
    }
)
test_stray_quantisation = host_test(
    {
        "wide integers move exactly": lambda m: m.op(
            "TRANSPOSE", m.input((3, 5), "int32", quant=(0.01, 0)), [1, 0]
        ),
        "wide integers are plain": lambda m: [
            m.op(name, m.input((5,), "int32"), m.constant([1, 2, 3, 4, 5], quant=(0.5, 0)))
            for name in ("MUL", "MAXIMUM", "CONCATENATION")
        ],
        "a scale of zero is none": lambda m: m.op("ADD", m.input((5,), "int32", quant=(0.0, 0)), [3]),
        "bool has none": lambda m: m.op("LESS", m.input((5,)), 0.0, dtype="bool", quant=(1.0, 0)),
    }
)
SIGNED_BYTES = {
    "convolution": dynamic_range("CONV_2D", (5, 1, 1, 3), "uint8"),
    "dense": dynamic_range("FULLY_CONNECTED", (5, 3), "uint8"),
}
test_signed_weights_called_uint8 = host_test(SIGNED_BYTES)
test_float16 = table_test(
    {
        "cast input": lambda m: m.op("CAST", m.input((3, 9), "float16"), dtype="float32"),
        "dequantised input": lambda m: m.op(
            "RELU", m.op("DEQUANTIZE", m.input((2, 8), "float16"), dtype="float32", version=3)
        ),
    }
)


@pytest.mark.parametrize("name", SIGNED_BYTES | APPLIED)
def test_the_dequantised_reference_means_the_same(name):
    m, inputs = ModelBuilder(), whole_rows(np.random.default_rng(0))
    content = m.build((SIGNED_BYTES | APPLIED)[name].build(m))
    plan = make_plan(read_model(content))
    graph = edit_for_reference(plan, has_plainer_form, plan.subgraph.operators)
    (expected,) = CpuRunner(graph.standalone(), "builtin", 1).run(inputs)
    assert_close(run_on_host(content, inputs)[0], expected)


def test_float16_crosses_from_the_cpu_to_the_device(device):
    m = ModelBuilder()
    content = m.build(
        m.op("CAST", m.op("CAST", m.input((3, 9)), dtype="float16", shape=(3, 9)), dtype="float32")
    )
    compiled = OpenCl(device).load(plan := make_plan(read_model(content), PlanOptions(keep_on_cpu=[0])))
    x = np.linspace(-1, 1, 27, dtype=np.float32).reshape(3, 9)
    assert plan.coverage.gpu_ops == 1
    np.testing.assert_array_equal(compiled.run([x])[0], x.astype(np.float16))


def test_classic_plans_the_mean_of_a_scalar():
    m = ModelBuilder()
    content = m.build(m.op("MEAN", m.input(()), [0]))
    assert make_plan(read_model(content), PlanOptions(profile="classic")).coverage.total_ops == 1
