"""Runs that are stopped, resumed or repeated, on one Prefect server."""

import shutil
import signal

import pandas as pd
import pytest

from commands import (
    PLANTED,
    TFLGPU,
    descendants_of,
    is_running,
    read_tables,
    scaling_model,
    started,
    tflgpu,
    wait_until,
)

pytestmark = pytest.mark.slow

ZOO = """
run = { benchmark_seconds = 0.02, jobs = 1 }
models = [
  { path = "missing.tflite", expected_status = "invalid" },
  { path = "scale.tflite", name = "before", tags = ["early"] },
  { path = "scale.tflite", name = "hangs_once" },
  { path = "small.tflite", name = "after" },
]
"""
KEY = ["model", "signature", "profile", "precision", "device", "schedule"]
VARYING = (
    r"run_id|path$|_ms$|_seconds$|_runs$|_per_s$|roofline_share|median_over_cpu|measurements|core_share|carried_from"
    r"|peak_memory"
)


@pytest.fixture(scope="module")
def settings():
    return {"PYTHONPATH": PLANTED, "PLANTED_PID_FILE": "hung.pid"}


@pytest.fixture(scope="module")
def make_home(tmp_path_factory, small_model, device):
    def make(hang):
        home = tmp_path_factory.mktemp("home")
        (home / "zoo.toml").write_text(f"matrix.devices = [{device.index}]{ZOO}")
        (home / "scale.tflite").write_bytes(scaling_model())
        (home / "small.tflite").write_bytes(small_model)
        if not hang:
            (home / "hung.pid").touch()
        return home

    return make


@pytest.fixture(scope="module")
def unbroken(make_home, settings):
    home = make_home(hang=False)
    succeed("run", "zoo.toml", home=home, **settings)
    return home


def succeed(*arguments, **keywords):
    done = tflgpu(*arguments, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def lasting_rows(folder, run_id=None):
    """Each table without its times and places."""
    tables = {name: rows for name, rows in vars(read_tables(folder)).items() if name != "runs"}
    for name, rows in tables.items():
        rows = rows[rows.run_id == run_id] if run_id else rows
        rows = rows[rows.model != "missing"].drop(columns=rows.filter(regex=VARYING).columns)
        tables[name] = rows.sort_values(KEY, kind="stable").to_json(orient="records")
    return tables


def stop_at_the_hang(home, ending, settings):
    with started(TFLGPU, "run", "zoo.toml", home=home, **settings) as process:
        wait_until(lambda: (home / "hung.pid").exists() or process.poll() is not None)
        if ending == signal.SIGKILL:
            assert "is still going" in tflgpu("run", "--resume", home=home).stderr
        children = descendants_of(process.pid)
        process.send_signal(ending)
        assert process.wait(60) == (-ending if ending == signal.SIGKILL else 130)
    assert "Traceback" not in (home / "log.txt").read_text()
    assert int((home / "hung.pid").read_text()) in children
    wait_until(lambda: not any(map(is_running, children)), seconds=10)
    tables = read_tables(home / "results")
    assert tables.runs.complete.tolist() == [False]
    assert tables.models.pending.fillna("").tolist() == ["", "benchmark"]
    return tables.models.set_index("model")


def test_a_finished_run_is_one_file_per_table_and_has_a_dashboard(unbroken):
    (run,) = read_tables(unbroken / "results").runs.itertuples()
    assert (run.complete, run.ad_hoc, run.failed_models) == (True, False, 0)
    for table in ("models", "ops", "latency"):
        names = {path.name for path in (unbroken / "results" / table).iterdir()}
        assert names == {"0-schema.parquet", f"{run.run_id}.parquet"}
    assert run.run_id in (unbroken / "results/report/index.html").read_text()


def test_a_killed_run_resumes_to_the_rows_of_an_unbroken_one(make_home, settings, unbroken):
    home = make_home(hang=True)
    stopped = stop_at_the_hang(home, signal.SIGKILL, settings)
    assert "had other seed" in tflgpu("run", "zoo.toml", "--resume", "--seed=1", home=home).stderr
    assert "3 of 4 are left" in succeed("run", "zoo.toml", "--resume", home=home, **settings)
    tables = read_tables(home / "results")
    assert tables.runs.complete.tolist() == [True] and len(tables.models) == 4
    assert tables.models.set_index("model").validate_seconds["before"] == stopped.validate_seconds["before"]
    assert lasting_rows(home / "results") == lasting_rows(unbroken / "results")
    assert "Nothing is left" in succeed("run", "--resume", home=home)


def test_a_run_that_was_interrupted_resumes_over_a_changed_zoo_without_stale_rows(make_home, settings):
    home = make_home(hang=True)
    stop_at_the_hang(home, signal.SIGINT, settings)
    (home / "zoo.toml").write_text('models = [{ path = "small.tflite", name = "before" }]')
    succeed("run", "--resume", home=home, **settings)
    tables = read_tables(home / "results")
    assert tables.runs.planned_models.tolist() == [1]
    assert tables.models.total_ops.tolist() == [len(tables.ops)] == [3]


@pytest.mark.parametrize(
    "moment", [r"-000002\.accuracy", r"/latency/\w*Z-\w*\.parquet", r"/ops/\w*Z-\w*\.parquet"]
)
def test_a_full_disk_loses_nothing(make_home, settings, unbroken, moment):
    home = make_home(hang=False)
    done = tflgpu("run", "zoo.toml", home=home, PLANTED_FULL_DISK_AT=moment, **settings)
    assert done.returncode == 2 and "No space left on device" in done.stderr
    tables = read_tables(home / "results")
    assert tables.runs.complete.tolist() == [False] and not tables.models.duplicated(KEY).any()
    assert not tables.ops.duplicated([*KEY, "op_index"]).any()
    succeed("run", "--resume", home=home, **settings)
    assert lasting_rows(home / "results") == lasting_rows(unbroken / "results")


def test_only_what_changed_runs_again_and_the_gate_sees_it(unbroken, tmp_path, settings):
    home = shutil.copytree(unbroken, tmp_path / "home")
    zoo = (home / "zoo.toml").read_text().replace('"after"', '"after", keep_on_cpu = ["MEAN"]')
    untimed = "gate.latency_floor_ms = 1e6\n"  # The lost op may or may not also be slow enough to be listed.
    (home / "zoo.toml").write_text(untimed + zoo.replace("early", "renamed"))
    done = tflgpu("run", "zoo.toml", "--changed-only", "--gate", home=home, **settings)
    assert done.returncode == 1 and "1 new regression" in done.stdout, done.stdout + done.stderr
    tables = read_tables(home / "results")
    first, second = tables.runs.run_id
    rows = tables.models[tables.models.run_id == second].set_index("model")
    assert rows.carried_from.dropna().to_dict() == {"before": first, "hangs_once": first}
    assert (rows.gpu_ops["after"], list(rows.tags["before"])) == (2, ["renamed"])
    assert tables.latency.query("model == 'before'").median_ms.nunique() == 1
    assert tables.ops.groupby("run_id").size().tolist() == [5, 5]


def test_two_runs_share_a_folder_and_a_filtered_one_is_a_series_apart(make_home, settings):
    home = make_home(hang=False)
    with started(TFLGPU, "run", "zoo.toml", home=home, **settings) as whole:
        succeed("run", "zoo.toml", "--tag=early", home=home, **settings)
        assert whole.wait(300) == 0
    runs = pd.read_parquet(home / "results/runs").sort_values("planned_models")
    assert (runs.complete.tolist(), runs.ad_hoc.tolist()) == ([True, True], [True, False])
    assert runs.series.str.partition("-")[0].tolist() == ["zoo+filter", "zoo"]
    assert len(pd.read_parquet(home / "results/models")) == 5
    succeed("diff", "results", home=home)
