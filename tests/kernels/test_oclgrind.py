"""Runs every template on odd shapes under Oclgrind, with a buffer for each value, to find races and overruns.

Oclgrind 21.10 leaves three gaps:

- It cannot compute in half. Those kernels run with shorts, which have the same addresses, and `make
  test-intel` checks their results.
- It cannot see that atomics order two work-groups. So the dispatcher's races are checked with a launch for
  each command, and its wait between phases has no race check.
- It cannot run x86 built-ins, so their OpenCL 1.2 forms run.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import sampler

from tflgpu_kernels.schedules.render import TEMPLATES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed"),
]

CPU = "avx2, launched"
CASES = [
    *(("defaults", target) for target in sampler.TARGETS),
    ("integers", CPU),
    ("integers", "small gpu"),
    ("integers", "large gpu"),
    ("integers_by_quads", "avx512"),
    ("half_storage", CPU),
    ("half_storage", "small gpu"),
    ("half_arithmetic", "small gpu"),
    ("half_arithmetic", "large gpu"),
    ("candidates", CPU),
    ("candidates", "large gpu"),
    ("dispatched", CPU),
    ("dispatched_by_phase", CPU),
]


@functools.cache
def watch(case, target):
    """Gives Oclgrind's complaints, and the templates that it saw."""
    races = [] if case == "dispatched" else ["--data-races"]
    with tempfile.NamedTemporaryFile("r") as log:
        oclgrind = ["oclgrind", *races, "--num-threads", "2", "--max-errors", "5", "--log", log.name]
        script = [sys.executable, Path(__file__).with_name("watched.py"), case, target]
        result = subprocess.run([*oclgrind, *script], capture_output=True, text=True, timeout=900)
        complaints = log.read()
    assert result.returncode == 0, complaints + result.stderr
    return complaints, result.stdout.split()


@pytest.mark.parametrize(("case", "target"), CASES)
def test_no_kernel_leaves_its_buffers_or_races(case, target):
    assert watch(case, target)[0] == ""


def test_every_template_is_watched():
    assert {name for case in CASES for name in watch(*case)[1]} == set(TEMPLATES.list_templates())


@pytest.mark.parametrize(("fault", "complaint"), [("overrun", "Invalid write"), ("race", "data race")])
def test_a_planted_fault_is_seen(fault, complaint):
    assert complaint in watch(fault, CPU)[0]


@pytest.mark.parametrize(
    "family",
    [
        "audio",
        "detection",
        "fourier",
        "hadamard",
        "landmarks",
        "lookups",
        "narrow_floats",
        "packed_weights",
        "scattering",
        "stablehlo",
    ],
)
def test_a_family_s_device_table_is_clean(family, tmp_path):
    """Unoptimised, since Oclgrind cannot run all that its optimiser writes."""
    here, log = Path(__file__).parent, tmp_path / "log"
    oclgrind = ["oclgrind", "--data-races", "--build-options", "-cl-opt-disable", "--log", log]
    tests = ["-p", "buffers_apart", "-k", "cpu-fp32 or gpu-fp32", here.parent / "ops" / f"test_{family}.py"]
    result = subprocess.run(
        [*oclgrind, sys.executable, "-m", "pytest", "--basetemp", tmp_path / "inner", *tests],
        env=os.environ | {"PYTHONPATH": str(here), "TFLGPU_TEST_DEVICE": "Oclgrind"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert (result.returncode, log.read_text()) == (0, ""), result.stdout
