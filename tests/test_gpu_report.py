"""`make gpu-report` and its bundle."""

import os
import platform
import site
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from adapter import adapter_or_skip
from gpu_report import bundle, op_tests, start
from gpu_report.budget import Budget, OutOfTimeError
from gpu_report.findings import NOT_RUN, Findings, Outcome, Profile, Result, Row
from gpu_report.markdown import render
from gpu_report.measuring import Measurer
from gpu_report.op_suite import precision_of, run_op_suite
from gpu_report.vulkan import driver_environment
from tflgpu_core.errors import StageError, TflgpuError
from tflgpu_core.targets.litert_gpu.adapter import Adapter
from tflgpu_core.targets.opencl.roofline import Roofline
from tflgpu_core.targets.opencl.runtime.devices import Device

CARD = Device(0, "Intel(R) Arc(TM) A770 Graphics", "Intel", "Intel", "24", "OpenCL 3.0", "gpu", 512, 2**30)
ADAPTER = Adapter("Intel(R) Arc(tm) A770 Graphics (DG2)", "gpu", "intel")


@pytest.fixture(autouse=True)
def workers_find_the_package(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(start.ROOT / "benchmarks"), prepend=os.pathsep)


def budget(seconds=600, step_seconds=300):
    return Budget(time.monotonic() + seconds, step_seconds, jobs=1)


def timed(ms, status="passed", whole=True):
    return Result(Outcome(status), whole, ms, Profile(ms / 1e3, ms / 4e3, (("conv@0", ms / 1e3),)))


def findings_on(device=CARD, adapter=ADAPTER):
    pairs = {
        "hand_landmark_lite": (timed(0.4), timed(1.6)),
        "equal": (timed(2), timed(2)),
        "split": (timed(1), timed(100, whole=False)),
        "wrong": (timed(1), timed(100, "mismatch")),
        "cut": (Result(), Result()),
    }
    models = [Row(name, "fp32", Path(), None, *pair) for name, pair in pairs.items()]
    products = [Row("product", "fp32", Path(), 4 * 10**8, timed(1))]
    return Findings(540, device, adapter, Roofline(1e12, 1e11), models=models, products=products)


def test_only_whole_and_right_models_are_compared():
    findings = findings_on()
    page = render(findings, 1)
    assert "| 0.50, geometric mean of 2 of 5 models | met |" in page
    assert "| 40.0%, geometric mean of 1 of 1 products | missed |" in page
    assert "| 0.400 ms | met |" in page
    assert "| split | fp32 | passed | 1.000 | passed, partly on the CPU | 100.0 | – | 25.0% |" in page
    assert "Not run in fp32: cut" in page and "Checks not run: 1" in page and "No GPU" not in page
    assert findings.is_success


@pytest.mark.parametrize(
    ("device", "adapter", "why"),
    [
        (CARD, replace(ADAPTER, kind="cpu"), "software adapter"),
        (CARD, replace(ADAPTER, name="Intel(R) UHD Graphics 770"), "different names"),
        (CARD, None, "no adapter"),
        (replace(CARD, kind="cpu"), ADAPTER, "does not run on a GPU"),
    ],
)
def test_latencies_are_compared_only_on_one_card(device, adapter, why):
    findings = findings_on(device, adapter)
    assert why in findings.why_not_compared and not any(map(findings.ratio, findings.models))
    findings.vouched_same_card = True
    assert any(map(findings.ratio, findings.models)) == (why == "different names")


def test_a_cpu_meets_no_goal():
    page = render(findings_on(replace(CARD, kind="cpu"), replace(ADAPTER, kind="cpu")), 1)
    assert page.startswith("# GPU report\n\n**No GPU gave these figures.**") and "| met |" not in page


def test_a_failure_or_an_empty_run_is_no_success():
    findings, message = findings_on(), "<b>*a*</b> | [b](c) _d_ `e`"
    findings.op_tests = {"tests/ops/test_a.py::test[gpu-fp16-odd]": Outcome("failed", message)}
    assert not findings.is_success and not Findings(540, CARD).is_success
    html = MarkdownIt().render(render(findings, 1))
    assert "a.py::test[gpu-fp16-odd]: failed: &lt;b&gt;*a*&lt;/b&gt; | [b](c) _d_ `e`" in html


def test_the_end_of_the_budget_is_not_a_hang():
    with pytest.raises(OutOfTimeError):
        budget(seconds=0.3).call_once(time.sleep, 60)
    with pytest.raises(StageError, match="no answer within"):
        budget(step_seconds=0.1).call_once(time.sleep, 60)


def test_a_bad_model_costs_its_own_row(tmp_path):
    (tmp_path / "bad.tflite").write_text("no model")
    rows = [Row("bad", "fp32", tmp_path / "bad.tflite")]
    Measurer(Findings(540, CARD)).measure(rows, budget(seconds=0))
    assert rows[0].ours.outcome.status == NOT_RUN
    Measurer(Findings(540, CARD)).measure(rows, budget())
    assert rows[0].ours.outcome.status == "invalid"


def test_the_op_suite_has_every_case_in_both_precisions():
    tests = budget().call_once(op_tests.collect, ["tests/ops/test_logic.py"], 0)
    precisions = list(map(precision_of, tests))
    assert precisions.count("fp32") == precisions.count("fp16") > 0


SUITE = """
import os, signal, pytest
on = pytest.mark.parametrize("engine", ["cpu-fp32", "gpu-fp32-a", "gpu-fp32-b"])
@on
def test_crashes(engine): os.kill(os.getpid(), signal.SIGSEGV)
@on
def test_hangs(engine): signal.pause()
@on
def test_differs(engine): assert engine.endswith("a"), "off by one"
@pytest.mark.parametrize("engine", [f"gpu-fp16-{n}" for n in range(4)])
def test_does_not_build(engine): raise OSError("no compiler")
@pytest.mark.parametrize("engine", ["gpu-fp16"])
def test_skips(engine): pytest.skip()
"""


@pytest.mark.slow
def test_the_op_suite_outlives_crashes_and_hangs(tmp_path):
    (path := tmp_path / "test_suite.py").write_text(SUITE)
    findings = Findings(540, CARD)
    run_op_suite(findings, [str(path)], budget(step_seconds=8))
    found = {test.partition("::test_")[2]: outcome for test, outcome in findings.op_tests.items()}
    assert {test: outcome.status for test, outcome in found.items()} == {
        "crashes[gpu-fp32-a]": "crashed",
        "crashes[gpu-fp32-b]": NOT_RUN,
        "hangs[gpu-fp32-a]": "timeout",
        "hangs[gpu-fp32-b]": NOT_RUN,
        "differs[gpu-fp32-a]": "passed",
        "differs[gpu-fp32-b]": "failed",
        **{f"does_not_build[gpu-fp16-{n}]": "error" for n in range(3)},
        "does_not_build[gpu-fp16-3]": NOT_RUN,
        "skips[gpu-fp16]": "skipped",
    }
    assert "off by one" in found["differs[gpu-fp32-b]"].message


def test_the_machine_s_own_libraries_and_the_user_s_drivers_come_first(tmp_path, monkeypatch):
    for name in ("libm.so.6", "libabacus.so.1"):
        (tmp_path / name).touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own")
    monkeypatch.setenv("VK_DRIVER_FILES", "/own.json")
    environment = driver_environment(tmp_path)
    folders = environment["LD_LIBRARY_PATH"].split(os.pathsep)
    assert (folders[0], folders[-1]) == ("/own", str(tmp_path)) and "VK_ADD_DRIVER_FILES" not in environment
    assert [path.name for path in tmp_path.iterdir()] == ["libabacus.so.1"]


def write_bundle(folder, python=start.PYTHON_VERSION):
    """Its packages are a pointer to those of this environment, so it needs no network."""
    parts = {
        "packages": lambda into: (into / "outer.pth").write_text("\n".join(site.getsitepackages())),
        "models": Path.touch,
        "libraries": Path.touch,
    }
    bundle.write_bundle(folder, parts, python, platform.machine())


def report(*options):
    return subprocess.run([sys.executable, start.__file__, *options], capture_output=True, text=True)


def test_a_bundle_over_the_limit_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "LIMIT_BYTES", 100)
    with pytest.raises(TflgpuError, match=r"under 100 bytes, but .*packages\.tar\.xz has"):
        write_bundle(tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_a_bundle_for_another_python_says_how_to_make_the_right_one(tmp_path):
    write_bundle(tmp_path / "bundle", "3.9")
    result = report("--bundle", tmp_path / "bundle")
    assert result.returncode == 2 and f"make gpu-bundle GPU_PYTHON={start.PYTHON_VERSION}" in result.stderr


@pytest.mark.slow
def test_the_report_runs_from_a_bundle(tmp_path, device, small_model):
    adapter_or_skip()
    write_bundle(tmp_path / "bundle")
    (model := tmp_path / "small.tflite").write_bytes(small_model)
    result = report(
        *("--bundle", tmp_path / "bundle", "--out", tmp_path / "report.md", "--device", str(device.index)),
        *("--models", "synthetic_lstm", "hand_recrop", model, "--products", "matmul_1024"),
        *("--tests", "tests/ops/test_gru.py"),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    page = (tmp_path / "report.md").read_text()
    rows = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("|")]
    small = [row for row in rows if row[0].endswith("small.tflite")]
    assert [(row[1], row[2], row[4]) for row in small] == [
        (each, "passed", "passed") for each in ("fp32", "fp16")
    ]
    assert all(float(row[3]) > 0 and float(row[5]) > 0 and "conv@0" in row[9] for row in small)
    assert [row[2] for row in rows if row[0] == "synthetic_lstm"] == ["passed", "passed"]
    assert [row[-1][-1] for row in rows if row[:2] == ["matmul_1024", "passed"]] == ["%"]
    assert "Failures: 0. Checks not run: 0." in page and "(it is not in the bundle): hand_recrop" in page
    assert ("No GPU gave" in page) == (device.kind != "gpu")
