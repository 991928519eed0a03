"""Whole runs on Google's accelerator, on a machine with no OpenCL device."""

import json

import pytest

from adapter import adapter_or_skip, no_adapter
from commands import read_tables, scaling_model, tflgpu
from models import ModelBuilder
from tflgpu_core.tflite.synthetic import recurrent_model


@pytest.fixture
def run(tmp_path):
    adapter_or_skip()
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import pyopencl\npyopencl.get_platforms = list\n")
    return lambda *arguments: tflgpu("run", *arguments, home=tmp_path, PYTHONPATH=str(site))


def chain(*names, shape=(2, 8)):
    m = ModelBuilder()
    x = m.input(shape)
    for name in names:
        x = m.op(name, x)
    return m.build(x)


def test_a_folder_gets_its_verdicts_and_fails_on_the_wrong_model(run, tmp_path, m):
    padded = m.op("PAD", m.input((16, 32, 8)), [[0, 4], [0, 0], [0, 0]], shape=(20, 32, 8))
    files = {"pad": m.build(padded), "deep": chain("ABS", shape=(2,) * 5)}
    for name, content in (files | {"partly": chain("NEG", "RELU_0_TO_1")}).items():
        (tmp_path / f"{name}.tflite").write_bytes(content)
    done = run(".", "--target=litert-gpu", "--benchmark-seconds=0.02")
    assert done.returncode == 1, done.stdout + done.stderr
    tables = read_tables(tmp_path / "results")
    rows = tables.models.set_index("model")
    assert rows.status.to_dict() == {"deep": "cpu_only", "pad": "mismatch", "partly": "passed"}
    assert rows.first_bad_op["pad"] == "PAD" and (tmp_path / "results" / rows.reproducer_path["pad"]).exists()
    assert tables.ops.query("model == 'partly' and not on_gpu").op.tolist() == ["RELU_0_TO_1"]
    assert tables.latency.model.tolist() == ["partly"] and tables.kernels.empty and tables.passes.empty
    assert set(tables.accuracy.target) == {"litert-gpu"}
    assert ("on a software adapter" in done.stdout) == (adapter_or_skip().kind == "cpu")
    assert rows.litert_prediction.all() and "the profile litert" not in done.stdout


@pytest.mark.slow
def test_require_gpu_fails_a_model_that_is_right(run, tmp_path):
    (tmp_path / "partly.tflite").write_bytes(chain("NEG", "RELU_0_TO_1"))
    arguments = "partly.tflite", "--target=litert-gpu", "--benchmark-seconds=0"
    assert run(*arguments).returncode == 0
    done = run(*arguments, "--require-gpu")
    assert done.returncode == 1 and "only 1 of 2 ops are on the GPU" in done.stdout


@pytest.mark.slow
def test_a_gated_zoo_trips_on_an_op_that_falls_and_on_a_new_model_that_does_not_load(run, tmp_path):
    def night(**files):
        for name, content in files.items():
            (tmp_path / f"{name}.tflite").write_bytes(content)
        models = "".join(f'[[models]]\npath = "{name}.tflite"\n' for name in files)
        (tmp_path / "zoo.toml").write_text(f'[matrix]\ntargets = ["litert-gpu"]\n{models}')
        done = run("zoo.toml", "--gate", "--benchmark-seconds=0")
        found = tflgpu("diff", "results", "--format=json", home=tmp_path)
        changes = json.loads(found.stdout)["regressions"]
        return done.returncode, [(each["model"], each["target"], each["kind"]) for each in changes]

    assert night(a=chain("NEG")) == (0, [])
    assert night(a=chain("NEG", "RELU_0_TO_1")) == (1, [("a", "litert-gpu", "ops")])
    assert night(a=chain("NEG")) == (0, [])
    lstm = recurrent_model("lstm", steps=2, batch=1, inputs=4, cells=4)
    assert night(a=chain("NEG"), new=lstm) == (1, [("new", "litert-gpu", "status")])


def test_a_run_without_an_adapter_says_how_to_get_one(tmp_path):
    (tmp_path / "m.tflite").write_bytes(scaling_model())
    done = tflgpu("run", "m.tflite", "--target=litert-gpu", home=tmp_path, **no_adapter(tmp_path))
    assert done.returncode == 2 and "tflgpu install-adapter" in done.stderr


def test_an_adapter_that_cannot_be_installed_is_said(tmp_path):
    (tmp_path / "adapter").write_text("a file is in the way")
    done = tflgpu("install-adapter", home=tmp_path, **no_adapter(tmp_path))
    assert done.returncode == 2 and str(tmp_path / "adapter") in done.stderr
