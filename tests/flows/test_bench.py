import json

import pytest

from adapter import adapter_or_skip
from commands import scaling_model, tflgpu

# Ends a peer's process in the middle of the timing, as its native code might.
CRASH = """
import os, sys
if "tflgpu_core.workers._child" in sys.orig_argv:
    from tflgpu_flows.pipeline._stages import Stages
    turn, turns = Stages.take_turn, []
    def crashing(self, seconds):
        turns.append(seconds)
        if len(turns) == 3 and getattr(self.target, "kernel_set", self.target.name) == os.environ["CRASHING"]:
            os.abort()
        return turn(self, seconds)
    Stages.take_turn = crashing
"""


@pytest.fixture
def bench(tmp_path, small_model, device):
    (tmp_path / "small.tflite").write_bytes(small_model)
    (tmp_path / "scale.tflite").write_bytes(scaling_model())
    (tmp_path / "bad.tflite").write_bytes(b"not a model")

    def bench(*arguments, crashing=None):
        extra = {}
        if crashing:
            (tmp_path / "sitecustomize.py").write_text(CRASH)
            extra = {"PYTHONPATH": str(tmp_path), "CRASHING": crashing}
        return tflgpu(
            "bench", *arguments, "--seconds", 0.01, "--device", device.index, home=tmp_path, **extra
        )

    return bench


@pytest.mark.slow
def test_a_crash_costs_one_column_and_a_bad_file_one_model(bench):
    done = bench("bad.tflite", "small.tflite", "--json", crashing="builtin")
    assert done.returncode == 1
    report = json.loads(done.stdout)
    bad, small = report["models"]
    assert bad["sides"]["ours"]["status"] == "invalid"
    ours, xnnpack, builtin = (small["sides"][name] for name in ("ours", "xnnpack", "builtin"))
    assert xnnpack["ours_over"] == ours["median_ms"] / xnnpack["median_ms"]
    assert builtin["status"] == "crashed" and "median_ms" not in builtin
    assert "builtin" not in report["ours_over"] and report["ours_over"]["xnnpack"]["models"] == 1
    assert {op for kernel in small["kernels"] for op in kernel["ops"]} == {"CONV_2D", "ADD", "MEAN"}
    assert all(kernel["gb_per_s"] > 0 and kernel["roofline_share"] > 0 for kernel in small["kernels"])


def test_a_model_with_no_partition_has_no_latency_of_ours(bench, tmp_path, m):
    weights = m.op("DEQUANTIZE", m.random((8,), "float16"), shape=(8,), dtype="float32")
    (tmp_path / "open.tflite").write_bytes(m.build(m.op("ADD", m.input((1, -1, 8), name="x"), weights)))
    done = bench("open.tflite", "--keep-on-cpu", "ADD", "--json")
    report = json.loads(done.stdout)
    (model,) = report["models"]
    assert (done.returncode, model["sides"]["ours"], report["ours_over"]) == (0, {"status": "cpu_only"}, {})
    assert (model["gpu_ops"], model["bound_dimensions"]) == (0, "'x' [1, ?, 8] as [1, 64, 8]")
    assert model["sides"]["xnnpack"]["median_ms"] > 0


@pytest.mark.slow
def test_the_text_says_what_ran_where(bench, device, tmp_path):
    done = bench("small.tflite", "scale.tflite", "--keep-on-cpu", "MEAN,MUL", "--cold", "--tune")
    assert done.returncode == 0, done.stderr
    assert ("This device is a CPU" in done.stdout) == (device.kind == "cpu")
    assert done.stdout.count("has no working adapter") + done.stdout.count("(litert-gpu) runs on") == 1
    for phrase in (
        "1 of 3 ops ran in LiteRT",
        "cpu_only: no op runs on the device",
        "cold compile",
        "0 CONV_2D",
        "geometric mean",
    ):
        assert phrase in done.stdout
    assert not list((tmp_path / "cache/tflgpu/scratch").iterdir())


@pytest.mark.slow
def test_the_accelerator_has_a_column_until_it_crashes(bench):
    adapter = adapter_or_skip()
    report = json.loads(bench("scale.tflite", "--json", "--cold").stdout)
    sides = report["models"][0]["sides"]
    theirs = sides["accelerator"]
    assert report["accelerator"]["adapter"] == adapter.name and theirs["fully_accelerated"]
    assert theirs["cold_ours_over"] == sides["ours"]["cold_compile_ms"] / theirs["cold_compile_ms"]
    done = bench("scale.tflite", "--json", crashing="litert-gpu")
    sides = json.loads(done.stdout)["models"][0]["sides"]
    assert done.returncode == 0 and sides["accelerator"]["status"] == "crashed"
    assert [name for name, side in sides.items() if "median_ms" in side] == ["ours", "xnnpack", "builtin"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["gone.tflite"], "gone.tflite does not exist"), (["small.tflite", "--precision", "fp8"], "'fp8'")],
)
def test_a_bad_call_names_its_cause(bench, arguments, cause):
    done = bench(*arguments)
    assert done.returncode == 2 and cause in done.stderr


@pytest.mark.slow
def test_the_accelerator_alone_is_timed_only_where_it_runs_ops(bench, tmp_path, m):
    adapter = adapter_or_skip()
    x = m.input((2,) * 5)
    (tmp_path / "rank5.tflite").write_bytes(m.build(m.op("ADD", x, x, shape=x.shape)))
    report = json.loads(bench("scale.tflite", "rank5.tflite", "--target=litert-gpu", "--json").stdout)
    taken, refused = (model["sides"] for model in report["models"])
    assert report["accelerator"]["software"] == (adapter.kind == "cpu") and "ours" not in taken
    assert taken["xnnpack"]["ours_over"] == taken["accelerator"]["median_ms"] / taken["xnnpack"]["median_ms"]
    assert refused["accelerator"]["status"] == "cpu_only" and "median_ms" not in refused["accelerator"]


RESTORES = """
import sys
if "tflgpu_core.workers._child" in sys.orig_argv:
    from tflgpu_core.targets.opencl.target import OpenCl
    restore = OpenCl.restore
    OpenCl.restore = lambda *given: open("{log}", "a").write("restored ") and restore(*given)
"""


@pytest.mark.slow
def test_the_warm_load_comes_from_the_cache_of_models(tmp_path, small_model, device):
    (model := tmp_path / "small.tflite").write_bytes(small_model)
    (tmp_path / "sitecustomize.py").write_text(RESTORES.format(log=tmp_path / "log"))
    extra = {"PYTHONPATH": str(tmp_path), "TFLGPU_MODEL_CACHE_MIB": "64"}
    done = tflgpu(
        "bench", model, "--cold", "--seconds", 0.01, "--device", device.index, home=tmp_path, **extra
    )
    assert (done.returncode, (tmp_path / "log").read_text()) == (0, "restored ")
