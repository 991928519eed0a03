import shutil
import subprocess
import sys

import pytest
import sampler

from tflgpu_core.runtime._devices import open_device
from tflgpu_core.runtime._program import Program, describe_target


@pytest.mark.parametrize("target", sampler.TARGETS)
def test_every_template_computes_its_primitive(target, device):
    source = sampler.check(open_device(device), target)
    assert ("x_tile" in source) == (target == "small gpu")


@pytest.mark.parametrize("target", ["avx2", "small gpu"])
def test_half_storage(target, device):
    assert "vload_half" in sampler.check(open_device(device), target, "fp16")


@pytest.mark.parametrize("target", ["small gpu", "large gpu"])
def test_half_arithmetic(target, device):
    opened = open_device(device)
    if not describe_target(opened, None).half_arithmetic:
        pytest.skip("the device lacks cl_khr_fp16")
    assert "half4 w" in sampler.check(opened, target, "fp16")


def test_equal_kernels_are_compiled_once(device):
    graph, _ = sampler.sample_graph()
    opened = open_device(device)
    target = describe_target(opened, None)
    assert (
        Program([graph, graph], opened, target, "fp32").source
        == Program([graph], opened, target, "fp32").source
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
@pytest.mark.parametrize("target", sampler.TARGETS)
def test_no_template_leaves_its_buffers_or_races(target, tmp_path):
    log = tmp_path / "log"
    command = ["oclgrind", "--data-races", "--log", log, sys.executable, sampler.__file__, target]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.stdout == "agrees\n", result.stderr
    assert log.read_text() == ""
