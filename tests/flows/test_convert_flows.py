"""Conversion under Prefect: a batch into a folder, and the stage of a run."""

import json
import zipfile
from functools import partial

import numpy as np
import pandas as pd
import pytest

from adapter import adapter_or_skip, no_adapter
from commands import (
    PLANTED,
    TFLGPU,
    in_shared_server,
    is_running,
    read_tables,
    scaling_model,
    squeezing_model,
    started,
    task_runs,
    tflgpu,
    wait_until,
)
from report_results import page
from tflgpu_core.tflite.synthetic import recurrent_model
from tflgpu_flows.results.store import Store
from zoos import serving, sha, table, write, zipped

LSTM = recurrent_model("lstm", steps=2, batch=1, inputs=4, cells=4)


@pytest.fixture
def command(tmp_path):
    return partial(tflgpu, home=tmp_path, PYTHONPATH=PLANTED)


def test_a_batch_converts_what_it_can_with_a_task_and_a_row_for_each_model(command, tmp_path):
    files = {"v1/m.tflite": squeezing_model(), "v2/m.tflite": scaling_model(), "text.tflite": b"No model."}
    files |= {"converter_crash.tflite": LSTM, "b.task": zipped({"lstm.tflite": LSTM, "labels.txt": "cat"})}
    write(tmp_path / "in", files)
    with serving() as server:
        server.files["/far.tflite"] = scaling_model()
        url = f"http://me:hunter2@{server.place}/far.tflite?token=sesame"
        done = command("convert", "in", url, "--out=gpu", "--profile=classic")
    assert done.returncode == 1, done.stdout + done.stderr
    out = tmp_path / "gpu"
    rows = pd.read_parquet(out / "conversions").set_index("model")
    assert rows.status.to_dict() == {
        "b/lstm": "converted",
        "converter_crash": "failed",
        "far": "unchanged",
        "text": "invalid",
        "v1/m": "converted",
        "v2/m": "unchanged",
    }
    written = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    models = {"b.task", "far.tflite", "v1/m.tflite", "v2/m.tflite"}
    tables = {"conversions/0-schema.parquet", f"conversions/{rows.run_id.iloc[0]}.parquet"}
    assert written == models | tables | {"b.state.npz"} and set(rows.converted_path.dropna()) == models
    assert rows.converted_sha256["v1/m"] == sha((out / "v1/m.tflite").read_bytes()) != rows.sha256["v1/m"]
    assert zipfile.ZipFile(out / "b.task").namelist() == ["lstm.tflite", "labels.txt"]
    assert all((tmp_path / "in" / name).read_bytes() == content for name, content in files.items())
    assert "text (fp32): invalid: not a TFLite model" in done.stdout and "2 converted" in done.stdout
    tasks = task_runs(rows.run_id.iloc[0], count=7)
    (flow,) = in_shared_server("flow_runs", rows.run_id.iloc[0])
    failed = {name for name, task in tasks.items() if task["state_type"] == "FAILED"}
    assert failed == {"convert text (fp32)", "convert converter_crash (fp32)"}
    assert {f"convert {name} (fp32)" for name in rows.index} <= tasks.keys()
    assert (flow["name"], flow["state_type"]) == (rows.run_id.iloc[0], "FAILED")
    said = done.stdout + done.stderr + rows.to_csv() + json.dumps([tasks, flow])
    assert "hunter2" not in said and "sesame" not in said


@pytest.mark.slow
def test_a_batch_into_its_own_input_folder_can_be_repeated(command, tmp_path):
    write(tmp_path, {"in/m.tflite": squeezing_model()})
    for _ in range(2):
        done = command("convert", "in", "--out=in/gpu", "--profile=classic", "--json")
        (row,) = json.loads(done.stdout)["models"]
        assert (done.returncode, row["status"], row["converted_path"]) == (0, "converted", "m.tflite")
    done = command("convert", "in/gpu", "--out=in/gpu")
    assert done.returncode == 2 and "would overwrite the original" in done.stderr


@pytest.mark.slow
def test_a_run_converts_each_file_once_and_shows_it(command, tmp_path):
    adapter = adapter_or_skip()
    write(tmp_path, {"lstm.tflite": LSTM})
    done = command("run", "lstm.tflite", "--convert", "--profile=full,classic", "--benchmark-seconds=0")
    assert done.returncode == 0, done.stdout + done.stderr
    tables, store = read_tables(tmp_path / "results"), Store(tmp_path / "results")
    (row,) = tables.conversions.itertuples()
    assert tables.models.target.tolist() == ["opencl"] * 2
    assert (row.status, row.target, row.device) == ("converted", "litert-gpu", adapter.name)
    assert row.adapter == str(adapter)
    assert (row.before_outcome, row.after_outcome, row.after_measured) == ("will not load", "right", True)
    assert row.converted_path.startswith("converted/lstm-fp32-") and row.proof_steps >= 100
    assert sha(store.read_file(row.converted_path)) == row.converted_sha256
    assert len(np.load(store.folder / row.state_path)) == 2
    assert store.list_files("conversions") == ["0-schema.parquet", f"{row.run_id}.parquet"]
    assert "before: will not load" in done.stdout and "after: right" in done.stdout
    for name in (name for name in store.list_files("report") if name.startswith("model-")):
        assert f'href="../{row.converted_path}"' in page(store, name)


@pytest.mark.slow
def test_a_gated_zoo_carries_conversions_and_trips_when_one_stops_working(command, tmp_path):
    write(tmp_path, {"m.tflite": squeezing_model()})
    write(tmp_path, {"zoo.toml": "[gate]\n[run]\nconvert = true\n" + table(path="m.tflite")})

    def night(*options, **planted):
        done = command(
            "run", "zoo.toml", "--benchmark-seconds=0", *options, **planted, **no_adapter(tmp_path)
        )
        return done, read_tables(tmp_path / "results").conversions

    done, rows = night()
    assert done.returncode == 0 and "did not run on the accelerator" in done.stdout, done.stdout + done.stderr
    assert (rows.status.tolist(), rows.device.tolist()) == (["converted"], [""])
    done, rows = night("--changed-only", PLANTED_CONVERTER_CRASH="m")
    assert done.returncode == 0 and rows.carried_from.tolist()[1] == rows.run_id[0]
    done, rows = night("--no-convert")
    assert (done.returncode, len(rows)) == (0, 2)
    done, rows = night(PLANTED_CONVERTER_CRASH="m")
    assert done.returncode == 1 and "the conversion went from converted to failed" in done.stdout
    done, rows = night("--changed-only")
    assert done.returncode == 0 and "1 fix" in done.stdout and pd.isna(rows.carried_from.iloc[-1])
    assert len(list((tmp_path / "results/converted").iterdir())) == 1


@pytest.mark.slow
def test_a_run_that_is_killed_while_it_converts_resumes_with_what_is_left(command, tmp_path):
    write(tmp_path, {"a.tflite": squeezing_model(), "converter_hangs_once.tflite": squeezing_model()})
    pid_file = tmp_path / "hung.pid"
    planted = {"PYTHONPATH": PLANTED, "PLANTED_PID_FILE": str(pid_file)}
    arguments = (
        "run",
        "a.tflite",
        "converter_hangs_once.tflite",
        "--convert",
        "--jobs=1",
        "--benchmark-seconds=0",
    )
    with started(TFLGPU, *arguments, home=tmp_path, **planted) as run:
        wait_until(lambda: run.poll() is not None or (pid_file.exists() and pid_file.read_text()))
    wait_until(lambda: not is_running(int(pid_file.read_text())), seconds=30)
    (first,) = read_tables(tmp_path / "results").conversions.itertuples()
    done = command("run", "--resume", **planted)
    assert done.returncode == 0 and "Converting 1 of 2" in done.stderr, done.stdout + done.stderr
    rows = read_tables(tmp_path / "results").conversions
    assert rows.status.tolist() == ["converted"] * 2 and rows.convert_seconds[0] == first.convert_seconds


@pytest.mark.slow
@pytest.mark.parametrize("out", ["gpu", "new.tflite"])
def test_a_conversion_that_is_stopped_ends_its_worker_and_writes_no_model(tmp_path, out):
    write(tmp_path, {"converter_hang.tflite": LSTM})
    pid_file = tmp_path / "hung.pid"
    planted = {"PYTHONPATH": PLANTED, "PLANTED_PID_FILE": str(pid_file)}
    arguments = "convert", "converter_hang.tflite", f"--out={out}", "--profile=classic"
    with started(TFLGPU, *arguments, home=tmp_path, **planted) as process:
        wait_until(lambda: process.poll() is not None or (pid_file.exists() and pid_file.read_text()))
        process.terminate()
        assert process.wait(60) == 130, (tmp_path / "log.txt").read_text()
    assert not is_running(int(pid_file.read_text()))
    assert [path.name for path in tmp_path.rglob("*.tflite")] == ["converter_hang.tflite"]
