import re
from unittest import mock

import numpy as np
import pytest
import sampler

from engines import unoptimised_stand_in
from tflgpu_core.graph.builder import Builder
from tflgpu_core.targets.opencl.runtime.byte_dots import computes
from tflgpu_core.targets.opencl.runtime.devices import open_device
from tflgpu_core.targets.opencl.runtime.program import Program, traits_of
from tflgpu_kernels.schedules import render
from tflgpu_kernels.schedules.families import FAMILIES


def check(device, target, *arguments, **changes):
    with unoptimised_stand_in(sampler.TARGETS[target]["schedule"]):
        return sampler.check(open_device(device), target, *arguments, **changes)


@pytest.mark.parametrize("target", sampler.TARGETS)
def test_every_template_computes_its_primitive(target, device):
    source = check(device, target)
    assert ("x_tile" in source) == (target in ("small gpu", "narrow gpu"))
    assert target != "phone gpu" or "acc3_1 = acc3_1 + x3" in source
    assert ("chain_" in source) == ("gpu" not in target)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "limit"), [("amd", 32), ("mali", 64), ("powervr", 32)])
def test_every_template_suits_the_other_families(family, limit, device):
    source = check(device, "small gpu", family=FAMILIES[family], max_work_group=limit)
    assert max(map(int, re.findall(r"ENTRY\((\d+)", source))) == limit


@pytest.mark.parametrize(
    ("target", "changes", "mark"),
    [
        ("avx2", {"byte_dot": None, "has_pair_dot": True, "is_cpu": True}, "step_sizes"),
        ("avx512", {}, "dot_pairs16(acc"),
        ("small gpu", {}, "x_tile"),
        ("large gpu", {}, "dot_bytes4(acc"),
        pytest.param("phone gpu", {}, "dot_bytes4(acc3_1", marks=pytest.mark.slow),
        pytest.param("avx2", {"shares_weights": True, "choice": 1}, "dot_pairs8(acc", marks=pytest.mark.slow),
    ],
)
def test_integer_products_are_exact(target, changes, mark, device):
    assert mark in check(device, target, sample=sampler.integer_graph(), **changes)


def test_the_layout_for_vnni_gives_the_same_integers(device):
    """A processor that lacks the instruction gets its portable form."""
    opened, fill = open_device(device), render.fill
    own = traits_of(opened, "cpu")

    def spelled_for_this_device(template, **values):
        return fill(template, **values | ({"byte_dot": own.byte_dot} if template == "dots.cl" else {}))

    with mock.patch.object(render, "fill", spelled_for_this_device):
        source = sampler.check(
            opened, "avx2", sample=sampler.integer_graph(), byte_dot="avx_vnni", is_cpu=True
        )
    assert "dot_quads8(acc" in source


def test_a_dot_product_is_used_only_if_the_device_builds_it(device):
    opened = open_device(device)
    assert computes(opened, None)
    assert computes(opened, "arm") == ("cl_arm_integer_dot_product_int8" in opened.extensions)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "choice"), [("avx2", 1), ("avx2", 3), ("large gpu", 2), ("large gpu", 5)])
def test_the_tuner_s_other_candidates_compute_the_same(target, choice, device):
    check(device, target, choice=choice)  # It asserts.


@pytest.mark.parametrize("target", ["avx2", "avx512", "small gpu"])
def test_half_storage(target, device):
    assert "vload_half" in check(device, target, "fp16")


@pytest.mark.parametrize("target", ["small gpu", "large gpu"])
def test_half_arithmetic(target, device):
    opened = open_device(device)
    if not traits_of(opened, None).half_arithmetic:
        pytest.skip("the device lacks cl_khr_fp16")
    assert "half4 w" in check(device, target, "fp16")


def test_equal_kernels_are_compiled_once(device):
    graph, _ = sampler.sample_graph()
    opened = open_device(device)
    target = traits_of(opened, None)
    assert (
        Program([graph, graph], opened, target, "fp32").source
        == Program([graph], opened, target, "fp32").source
    )


def test_kernels_that_differ_in_the_sign_of_a_zero_keep_their_own_text(device):
    b, opened = Builder(), open_device(device)
    x = b.input((3,), np.dtype(np.float32))
    graph = b.graph([x], [b.compute(x * 0.0), b.compute(x * -0.0)])
    program = Program([graph], opened, traits_of(opened, None), "fp32")
    plus, minus = program.executors[0].run([np.ones(3, np.float32)])
    assert not np.signbit(plus).any() and np.signbit(minus).all()
