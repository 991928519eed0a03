"""A real Dask cluster and a real S3 server, both on loopback."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from adapter import adapter_or_skip
from commands import (
    PLANTED,
    TFLGPU,
    free_port,
    is_running,
    large_sum,
    read_tables,
    scaling_model,
    started,
    task_runs,
    tflgpu,
    wait_until,
)
from tflgpu_core.tflite.synthetic import recurrent_model

pytestmark = pytest.mark.slow
DASK = Path(sys.executable).with_name("dask")


@pytest.fixture
def home(tmp_path):
    (home := tmp_path / "coordinator").mkdir()
    (home / "scale.tflite").write_bytes(scaling_model())
    return home


@pytest.fixture
def cluster(tmp_path, home):
    """Its workers cannot open the coordinator's files."""
    port, pid_file = free_port(), tmp_path / "hung.pid"
    address = f"tcp://127.0.0.1:{port}"
    loopback = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
    planted = {"PYTHONPATH": PLANTED, "PLANTED_PID_FILE": str(pid_file), "PLANTED_OTHER_MACHINE": str(home)}
    with contextlib.ExitStack() as stack:

        def add_worker(name, *options):
            (tmp_path / name).mkdir()
            command = DASK, "worker", address, "--no-nanny", f"--local-directory={tmp_path / name}", *loopback
            worker = stack.enter_context(started(*command, *options, home=tmp_path / name, **planted))
            wait_until(lambda: "Registered to" in (tmp_path / name / "log.txt").read_text())
            return worker

        stack.enter_context(started(DASK, "scheduler", f"--port={port}", *loopback, home=tmp_path))
        yield SimpleNamespace(address=address, add_worker=add_worker, pid_file=pid_file)


def hung_child(cluster, run):
    wait_until(lambda: run.poll() is not None or (cluster.pid_file.exists() and cluster.pid_file.read_text()))
    return int(cluster.pid_file.read_text())


def test_a_worker_that_is_killed_costs_no_row_and_doubles_none(cluster, home):
    workers = [cluster.add_worker(name, "--resources=GPU=1") for name in ("first", "second")]
    np.save(home / "x.npy", np.arange(16, dtype=np.float32).reshape(1, 16))
    names = ["a", "hangs_once", "b", "c"]
    models = "".join(
        f'[[models]]\npath = "scale.tflite"\nname = "{name}"\ninput = "x.npy"\n' for name in names
    )
    models += 'baseline = "float.tflite"\n'
    (home / "float.tflite").write_bytes(scaling_model())
    (home / "sum.tflite").write_bytes(large_sum())
    models += '[[models]]\npath = "sum.tflite"\n[[models]]\npath = "missing.tflite"'
    (home / "zoo.toml").write_text(f'matrix.precisions = ["fp16"]\n{models}')
    command = TFLGPU, "run", "zoo.toml", f"--dask={cluster.address}", "--benchmark-seconds=0.02"
    with started(*command, home=home) as run:
        hung = hung_child(cluster, run)
        (victim,) = {each.pid for each in workers} & {each.pid for each in psutil.Process(hung).parents()}
        os.kill(victim, signal.SIGKILL)
        assert run.wait(600) == 1, (home / "log.txt").read_text()
    assert not is_running(hung)
    tables = read_tables(home / "results")
    expected = dict.fromkeys(names, "passed") | {"sum": "mismatch", "missing": "invalid"}
    assert sorted(zip(tables.models.model, tables.models.status, strict=True)) == sorted(expected.items())
    assert sorted(tables.latency.model) == ["a", "b", "c", "hangs_once"]
    assert tables.runs.complete.tolist() == [True]
    compared = tables.models.set_index("model").loc["c"]
    assert compared.baseline_path == str(home / "float.tflite") and compared.baseline_relative_l2 < 1e-3
    wrong = tables.models.set_index("model").loc["sum"]
    assert wrong.path == str(home / "sum.tflite") and (home / "results" / wrong.source_path).exists()
    report = json.loads((home / "results" / wrong.diagnosis_path / "diagnosis.json").read_text())
    assert Path(report["reproducer"]) == home / "results" / wrong.reproducer_path
    assert Path(report["reproducer"]).exists()
    states = {name: task["state_name"] for name, task in task_runs(wrong.run_id, count=35).items()}
    assert [
        states[f"{stage} sum (opencl, full, fp16)"]
        for stage in ("compile", "validate", "diagnose", "dispatch")
    ] == ["Completed", "Failed", "Completed", "Failed"]
    assert (
        states["benchmark a (opencl, full, fp16)"] == states["dispatch a (opencl, full, fp16)"] == "Completed"
    )


def test_both_targets_run_on_a_cluster(cluster, home):
    adapter = adapter_or_skip()
    cluster.add_worker("only")
    options = f"--dask={cluster.address}", "--target=opencl,litert-gpu", "--benchmark-seconds=0.02"
    done = tflgpu("run", "scale.tflite", *options, home=home)
    assert done.returncode == 0, done.stdout + done.stderr
    tables = read_tables(home / "results")
    assert sorted(tables.latency.target) == ["litert-gpu", "opencl"]
    assert (tables.models.status.tolist(), tables.runs.adapter.tolist()) == (["passed"] * 2, [adapter.name])


def test_conversions_run_on_a_cluster_and_bring_their_files_back(cluster, home):
    adapter = adapter_or_skip()
    cluster.add_worker("only")
    (home / "lstm.tflite").write_bytes(recurrent_model("lstm", steps=2, batch=1, inputs=4, cells=4))
    options = f"--dask={cluster.address}", "--convert", "--benchmark-seconds=0"
    done = tflgpu("run", "lstm.tflite", "missing.tflite", *options, home=home)
    assert done.returncode == 1, done.stdout + done.stderr
    rows = read_tables(home / "results").conversions.set_index("model")
    assert rows.status.to_dict() == {"lstm": "converted", "missing": "invalid"}
    assert (rows.adapter["lstm"], rows.path["lstm"]) == (str(adapter), str(home / "lstm.tflite"))
    assert (home / "results" / rows.converted_path["lstm"]).exists()
    assert len(np.load(home / "results" / rows.state_path["lstm"])) == 2


def test_a_worker_that_comes_back_at_its_old_address_is_enlisted_again(cluster, home):
    port = f"--worker-port={free_port()}"
    worker = cluster.add_worker("before", port)
    (home / "scale.tflite").rename(home / "hangs_once.tflite")
    command = TFLGPU, "run", "hangs_once.tflite", f"--dask={cluster.address}", "--benchmark-seconds=0"
    with started(*command, home=home) as run:
        hung_child(cluster, run)
        worker.kill()
        cluster.add_worker("after", port)
        assert run.wait(120) == 0, (home / "log.txt").read_text()
    assert read_tables(home / "results").models.status.tolist() == ["passed"]


def test_a_killed_coordinator_leaves_no_child_on_the_cluster_and_resumes(cluster, home):
    cluster.add_worker("only")
    (home / "scale.tflite").rename(home / "hangs_once.tflite")
    options = f"--dask={cluster.address}", "--benchmark-seconds=0"
    with started(TFLGPU, "run", "hangs_once.tflite", *options, home=home) as run:
        hung = hung_child(cluster, run)
    wait_until(lambda: not is_running(hung), seconds=30)
    done = tflgpu("run", "--resume", home=home)
    assert done.returncode == 0, done.stderr
    assert "passed, on " in done.stderr
    assert read_tables(home / "results").models.status.tolist() == ["passed"]
    done = tflgpu("run", "hangs_once.tflite", "--device=99", *options, home=home)
    assert done.returncode == 2 and "no Dask worker can take the run" in done.stderr
    assert "no OpenCL device matches '99'" in done.stderr
