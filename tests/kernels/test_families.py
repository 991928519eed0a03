"""What each family of GPUs gets, and what becomes of a kernel whose work-group the driver refuses."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
import sampler

from engines import transform_wholly
from loops import keras_lstm
from tflgpu_core.errors import DeviceError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.interpret import interpret
from tflgpu_core.options import BuildOptions
from tflgpu_core.passes.pipeline import run_passes
from tflgpu_core.targets.opencl.runtime import direct
from tflgpu_core.targets.opencl.runtime import program as program_module
from tflgpu_core.targets.opencl.runtime.binaries import build_options
from tflgpu_core.targets.opencl.runtime.devices import open_device
from tflgpu_core.targets.opencl.runtime.program import Program, traits_of
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.targets.opencl.tuning.tuner import Tuner
from tflgpu_kernels.primitives.formula import FLOAT16, FLOAT32
from tflgpu_kernels.primitives.kinds import MatMul, Softmax
from tflgpu_kernels.schedules.kernel import Operand
from tflgpu_kernels.schedules.limits import fit
from tflgpu_kernels.schedules.problem import Problem
from tflgpu_kernels.schedules.render import link


def gpu(vendor, name, units, unified=False):
    """What a driver says of a GPU."""
    return SimpleNamespace(
        vendor=vendor,
        name=name,
        type=cl.device_type.GPU,
        platform=SimpleNamespace(name=vendor),
        max_compute_units=units,
        native_vector_width_float=1,
        max_work_group_size=256,
        max_work_item_sizes=[256] * 3,
        local_mem_size=32768,
        extensions="cl_khr_fp16",
        host_unified_memory=unified,
        single_fp_config=0,
    )


@pytest.fixture(autouse=True)
def no_trial_of_dot_products(monkeypatch):
    monkeypatch.setattr("tflgpu_core.targets.opencl.runtime.program.byte_dot_of", lambda _: None)


GPUS = {
    "nvidia": gpu("NVIDIA Corporation", "NVIDIA H100 80GB HBM3", 132),
    "amd": gpu("Advanced Micro Devices, Inc.", "gfx906:sramecc+:xnack-", 60),
    "intel": gpu("Intel(R) Corporation", "Intel(R) Arc(TM) A770 Graphics", 512),
    "mali": gpu("ARM", "Mali-G710 r0p0", 7, unified=True),
    "adreno": gpu("QUALCOMM", "QUALCOMM Adreno(TM) 740", 6, unified=True),
    "powervr": gpu("Imagination Technologies", "PowerVR GE8320", 1, unified=True),
    "generic": gpu("Vivante Corporation", "Vivante OpenCL Device GC7000", 4, unified=True),
}


def product_kernel(family, rows, depth, columns):
    op = MatMul(1, rows, depth, columns)
    operands = tuple(Operand(FLOAT32, size) for size in op.operand_sizes)
    return Problem(op, operands, FLOAT32, traits_of(GPUS[family], None)).kernel()


@pytest.mark.parametrize("family", GPUS)
def test_a_device_is_known_by_its_vendor_or_name(family):
    traits = traits_of(GPUS[family], None)
    assert (traits.family.name, traits.has_own_memory) == (family, family in ("nvidia", "amd", "intel"))


@pytest.mark.parametrize("family", GPUS)
@pytest.mark.parametrize("columns", [1024, 1001])
def test_a_large_product_gets_tiles_except_on_a_phone(family, columns):
    kernel = product_kernel(family, 1024, 1024, columns)
    assert ("__local" in kernel.source) == (family not in ("mali", "adreno", "powervr"))
    assert ("x_tile" in kernel.source) == ("__local" in kernel.source)


@pytest.mark.parametrize(("family", "sums"), [("mali", 4), ("adreno", 8)])
def test_a_phone_sums_a_block_in_registers(family, sums):
    assert len(re.findall(r"acc\d+_\d+ = 0", product_kernel(family, 1024, 1024, 1024).source)) == sums


def test_a_gpu_keeps_denormals(device):
    assert "-cl-denorms-are-zero" not in build_options(GPUS["intel"])
    assert ("-cl-denorms-are-zero" in build_options(open_device(device))) == (device.kind != "gpu")


def test_weights_below_the_least_normal_half_count(device, schedule):
    b, opened = Builder(), open_device(device)
    x = b.input((8, 16), FLOAT32)
    product = b.matmul(b.compute(x * 1000.0), b.constant(np.full((16, 8), 2.0**-17, FLOAT32)))
    program = Program([b.graph([x], [product])], opened, traits_of(opened, schedule), "fp16")
    (found,) = program.executors[0].run([np.ones(x.shape, FLOAT32)])
    np.testing.assert_allclose(found, 16 * 1000 * 2.0**-17, rtol=2e-3)


def demanding_graph(rng):
    """A tile, a reduction and a softmax, which each ask for 256 work-items, and a map."""
    b = Builder()
    x = b.input((64, 64), FLOAT32)
    product = b.matmul(x, b.constant(rng.uniform(-1, 1, (64, 64)).astype(FLOAT32)))
    softmax = b.emit(Softmax(2, 2048), [x], FLOAT32)
    outputs = [product, b.reduce("max", x, [0]), softmax, b.compute(-x)]
    return run_passes(b.graph([x], outputs))[0]


def work_groups(graph, device, rng, **changes):
    """By the kind of kernel, once the results have been checked."""
    opened = open_device(device)
    program = Program([graph], opened, sampler.describe(opened, "small gpu", **changes), "fp32")
    inputs = [rng.uniform(-1, 1, each.shape).astype(each.dtype) for each in graph.inputs]
    for found, expected in zip(program.executors[0].run(inputs), interpret(graph, inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    return {call.kernel.kind: call.kernel.local_size[0] for call in program.executors[0].code.calls}


def test_only_the_kernels_that_the_driver_refuses_get_smaller(device, rng, monkeypatch):
    def limit(kernel, _):
        return {"matmul": 96, "softmax": 32}.get(kernel.function_name.partition("_")[0], 256)

    monkeypatch.setattr(direct, "work_group_limit", limit)
    sizes = work_groups(demanding_graph(rng), device, rng)
    assert sizes == {"matmul": 64, "softmax": 32, "reduce": 256, "map": 128}


def test_a_build_that_fails_as_a_whole_is_tried_once_more_with_small_work_groups(device, rng, monkeypatch):
    built, limit = program_module.built, 64

    def fussy(context, source, **options):
        is_over = max(map(int, re.findall(r"ENTRY\((\d+)", source))) > limit
        return built(context, source + "\n#error Out of registers" * is_over, **options)

    monkeypatch.setattr(program_module, "built", fussy)
    assert set(work_groups(demanding_graph(rng), device, rng, is_cpu=False).values()) == {64}
    limit = 0
    with pytest.raises(DeviceError, match="Out of registers"):
        work_groups(demanding_graph(rng), device, rng, is_cpu=False)


def test_a_loop_s_kernel_gets_smaller_too(m, device, rng, monkeypatch):
    monkeypatch.setattr(direct, "work_group_limit", lambda *_: 32)
    (graph,) = transform_wholly(m.build(*keras_lstm(m))).graphs
    assert work_groups(graph, device, rng)["loop"] == 32


def against_a_driver_with_a_low_limit(asks):
    from tflgpu_core.targets.opencl.runtime.devices import choose_device

    if not asks:
        direct.work_group_limit = lambda *_: 1024
    rng = np.random.default_rng(0)
    print(*sorted(set(work_groups(demanding_graph(rng), choose_device("Portable"), rng).values())))


@pytest.mark.parametrize("asks", [True, False], ids=["when asked", "at the launch"])
def test_a_real_driver_s_refusal_is_met(asks):
    """PoCL is given a limit of 64 that the schedules do not know of."""
    here = Path(__file__).parent
    result = subprocess.run(
        [sys.executable, "-c", f"import test_families as t; t.against_a_driver_with_a_low_limit({asks})"],
        env=os.environ | {"POCL_MAX_WORK_GROUP_SIZE": "64", "PYTHONPATH": f"{here}:{here.parent}"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.stdout.split() == ["64"], result.stderr


def test_a_launch_of_much_work_is_cut_into_slices(device, monkeypatch):
    monkeypatch.setattr(direct, "_MAX_FLOPS_PER_CORE", 1)
    offsets, launch = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(
        cl, "enqueue_nd_range_kernel", lambda *given: offsets.append(given[4]) or launch(*given)
    )
    graph = demanding_graph(rng := np.random.default_rng(0))
    opened = open_device(device)
    traits = replace(sampler.describe(opened, "small gpu"), max_work_group=16)
    program = Program([graph], opened, traits, "fp32")
    inputs = [rng.uniform(-1, 1, (64, 64)).astype(FLOAT32)]
    offsets.clear()
    for found, expected in zip(program.executors[0].run(inputs), interpret(graph, inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert len(offsets) == sum(call.kernel.global_size[0] // 16 for call in program.executors[0].code.calls)


def test_a_refusal_at_the_launch_leaves_the_weights_counted(device, rng, monkeypatch):
    graph, opened, warm_up = demanding_graph(rng), open_device(device), direct.DirectLauncher.warm_up

    def refusing(launcher, work, queue):
        if limits := {call.kernel.source: 128 for call, _ in work if call.kernel.local_size[0] > 128}:
            raise direct.WorkGroupError(limits)
        warm_up(launcher, work, queue)

    monkeypatch.setattr(direct.DirectLauncher, "warm_up", refusing)
    assert Program([graph], opened, sampler.describe(opened, "small gpu"), "fp32").constant_bytes >= 4 * 64**2


def test_a_cached_model_that_the_driver_now_refuses_is_generated_anew(m, device, monkeypatch):
    x, target = np.arange(8, dtype=FLOAT32), OpenCl(device, BuildOptions(schedule="gpu"))
    transformed = transform_wholly(m.build(m.op("NEG", m.input(x.shape))))
    generated = target.build(transformed).generated
    assert target.restore(generated)
    monkeypatch.setattr(direct, "work_group_limit", lambda *_: 32)
    assert target.restore(generated) is None
    np.testing.assert_array_equal(target.build(transformed).run([x])[0], -x)


def test_a_tuner_s_winner_that_is_refused_gives_way_to_the_default(device, tmp_path):
    op, traits = MatMul(1, 128, 32, 128), traits_of(GPUS["nvidia"], None)
    problem = Problem(op, tuple(Operand(FLOAT32, size) for size in op.operand_sizes), FLOAT32, traits)
    tuner = Tuner(open_device(device), tmp_path)
    default = tuner._choose(problem)
    (search,) = tuner._searches.values()
    search.best = max(each for each in range(default.choices) if problem.kernel(each).local_size == (256,))
    limits = {tuner._choose(problem).source: 128}
    found = fit(lambda traits: tuner._choose(replace(problem, traits=traits)), traits, limits)
    assert found.source == default.source


@pytest.mark.skipif(not shutil.which("clang-15"), reason="clang-15 is not installed")
def test_a_ragged_tile_of_halves_compiles_for_a_cpu_that_computes_in_half():
    op, traits = MatMul(1, 1024, 64, 1001), replace(traits_of(GPUS["generic"], None), is_cpu=True)
    kernel = Problem(op, tuple(Operand(FLOAT16, size) for size in op.operand_sizes), FLOAT16, traits).kernel()
    assert kernel.computes_in_half
    assert "x_tile" in kernel.source
    command = ["clang-15", "-x", "cl", "-target", "spir64", "-fsyntax-only", "-"]
    result = subprocess.run(command, input=link([kernel], traits)[0], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
