"""No kernel fails to build or spills for AMD, Intel or NVIDIA. `make compilers` sets up what this needs.

With TFLGPU_TEST_COMPILERS=required, only NVIDIA's may be missing, since no free package has `ptxas`.
"""

import os
from dataclasses import replace

import numpy as np
import offline
import pytest
import sampler

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import call
from tflgpu_core.options import PRECISIONS
from tflgpu_core.passes.pipeline import run_passes
from tflgpu_core.targets.opencl.codegen.generate import generate
from tflgpu_kernels.primitives.formula import FLOAT32, INT32
from tflgpu_kernels.primitives.kinds import Conv, Depthwise, MatMul, PackedMatMul, Pool, Softmax, Window
from tflgpu_kernels.schedules.kernel import NAME, Kernel

pytestmark = pytest.mark.slow
REQUIRED = os.environ.get("TFLGPU_TEST_COMPILERS") == "required"


@pytest.fixture(params=offline.GPUS)
def gpu(request):
    found = offline.GPUS[request.param]
    if found.missing == ["ptxas"] or (found.missing and not REQUIRED):
        pytest.skip(f"it needs {', '.join(found.missing)}")
    return found


def spills(gpu, kernels):
    return {name: usage for name, (_, usage) in gpu.compile(kernels).items() if usage.spilled}


def kernels_of(graph, traits):
    return [call.kernel for precision in PRECISIONS for call in generate(graph, traits, precision).calls]


def large_kernels(traits):
    """Of sizes that get the largest tiles and strips, which the starter zoo's do not."""
    b, inputs = Builder(), []

    def given(*shape, dtype=FLOAT32):
        inputs.append(b.input(shape, np.dtype(dtype)))
        return b.compute(-inputs[-1]) if dtype == FLOAT32 else inputs[-1]

    def layer(op):
        x, *constants = op.operand_sizes
        if getattr(op, "zero_points", None):
            sums = b.emit(op, [given(x, dtype="int8"), b.constant(np.ones(constants[0], np.int8))], INT32)
            return b.compute(sums + 1)
        types = [np.int32, np.float16] if isinstance(op, PackedMatMul) else [FLOAT32] * len(constants)
        y = b.emit(op, [given(x), *map(b.constant, map(np.ones, constants, types))], FLOAT32)
        return b.compute(call("tanh", y + given(*y.shape)))

    def window(size, stride=1, dilation=1):
        before = (size // 2 * dilation,) * 2
        return Window((size, size), (128 // stride,) * 2, (stride,) * 2, (dilation,) * 2, before)

    def attention(queries, keys, depth):
        scores = b.matmul(given(32, queries, depth), b.transpose(given(32, keys, depth), (0, 2, 1)))
        weights = b.emit(Softmax(32 * queries, keys), [scores], FLOAT32).reshape(*scores.shape)
        return b.matmul(weights, given(32, keys, depth))

    image = 2, 128, 128, 128
    products = [
        *(MatMul(1, 2048, 1024, columns) for columns in (2048, 1001, 64, 32)),
        *(Conv(image, window(3), filters) for filters in (128, 48)),
        Conv((4, 128, 128, 16), window(1), 96),
        MatMul(1, 1, 4096, 4096),
    ]
    ops = [
        *products,
        *(replace(each, zero_points=(3, 5)) for each in (products[0], *products[4:7])),
        *(PackedMatMul(1, rows, 1024, 4096, 4, 32, has_zero_points=False) for rows in (1, 8, 1024)),
        *(
            Depthwise(image, window(*sizes))
            for sizes in ((3,), (3, 2), (3, 1, 4), (5,), (5, 2), (7,), (9,), (13,))
        ),
        Depthwise(image, window(5), zero_points=(3, 5)),
        Pool(image, window(7), "max"),
    ]
    outputs = [*map(layer, ops), attention(1024, 1024, 64), attention(512, 512, 128), attention(4, 2048, 256)]
    return kernels_of(run_passes(b.graph(inputs, outputs))[0], traits)


def test_no_kernel_of_the_starter_zoo_spills(gpu):
    models = sorted((offline.FOLDER / "starter").glob("*.tflite"))
    if not (models or REQUIRED):
        pytest.skip("`make compilers` has not fetched the starter zoo")
    assert len(models) == 16
    assert spills(gpu, [kernel for path in models for kernel in offline.kernels_of(path, gpu.traits)]) == {}


def test_no_large_kernel_spills_or_crowds_out_other_waves(gpu):
    built = gpu.compile(large_kernels(gpu.traits))
    for name, (kernel, usage) in built.items():
        # An AMD SIMD has 256 registers for each lane. An NVIDIA core has 65,536, for at least 12 warps.
        most = 168 if gpu.traits.family.name == "nvidia" and kernel.local_size[0] <= 128 else 128
        assert usage.registers <= most and not usage.spilled, (name, usage)
    assert any("x_tile" in kernel.source for kernel, _ in built.values())


def test_every_template_builds(gpu):
    graphs = sampler.sample_graph(inner=True)[0], sampler.integer_graph()[0]
    assert (
        len(
            gpu.compile(
                [call.kernel for graph in graphs for call in generate(graph, gpu.traits, "fp16").calls]
            )
        )
        > 50
    )


def test_a_planted_spill_is_seen(gpu):
    sums = range(400)
    source = f"""ENTRY(256, 1, 1)
void {NAME}(__global volatile float *x, int steps) {{
  x += get_global_id(0);
  float {", ".join(f"s{i} = 0" for i in sums)};
  for (int step = 0; step < steps; ++step) {{ {" ".join(f"s{i} = s{i} * x[step] + {i};" for i in sums)} }}
  {" ".join(f"x[{i}] = s{i};" for i in sums)}
}}"""
    assert list(spills(gpu, [Kernel("planted", source, (256,), (256,), ())])) == ["planted_0"]
