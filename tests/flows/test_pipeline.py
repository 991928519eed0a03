"""One job at a time with real workers, and without Prefect."""

import math
import shutil

import pytest

from commands import PLANTED, read_tables, scaling_model
from jobs import job_for
from tflgpu_core.errors import StageError
from tflgpu_flows.pipeline import check as _pipeline
from tflgpu_flows.pipeline.benchmark import Rooflines, benchmark_model
from tflgpu_flows.pipeline.check import check_model
from tflgpu_flows.regressions.latency import LatencyLimit
from tflgpu_flows.results.store import Store


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "results")
    store.prepare()
    return store


@pytest.fixture
def make_job(tmp_path, monkeypatch, device):
    monkeypatch.setenv("PYTHONPATH", PLANTED, prepend=":")
    monkeypatch.setenv("PLANTED_PID_FILE", str(tmp_path / "hung.pid"))
    monkeypatch.setenv("PLANTED_SOURCE_FILE", str(tmp_path / "last.cl"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TFLGPU_CACHE_DIR", str(tmp_path / "chosen"))

    return lambda name, content, **options: job_for(tmp_path, device, content, name, **options)


def test_a_mismatch_is_stored_before_its_diagnosis_and_outlasts_its_failure(make_job, store, monkeypatch):
    seen = []

    def look_and_die(job, folder):
        seen.append(read_tables(store.folder))
        raise StageError("crashed", "the process died")

    monkeypatch.setattr(_pipeline, "diagnose_job", look_and_die)
    check_model(make_job("wrong_kernel", scaling_model()), store)
    (before,), after = seen, read_tables(store.folder)
    assert before.models.status.tolist() == ["mismatch"] and not before.accuracy.passed.all()
    assert after.accuracy.equals(before.accuracy)
    assert after.models.diagnosis_message.tolist() == ["the diagnosis did not finish: the process died"]
    assert (before.models.pending.tolist(), after.models.pending.count()) == (["check"], 0)
    changed = ["diagnosis_message", "pending"]
    assert after.models.drop(columns=changed).equals(before.models.drop(columns=changed))


@pytest.mark.slow
@pytest.mark.parametrize("usual_ms", [1e-9, 1e9])
def test_a_model_that_looks_slower_is_measured_again_and_so_is_the_load(make_job, store, usual_ms):
    centre = (math.log(usual_ms),) * 2 + (math.nan,) * 2
    limit = LatencyLimit(centre, (0.2,) * 4, 1.25, 0, None)
    checked = check_model(make_job("m", scaling_model()), store)
    latency = benchmark_model(checked, store, Rooflines(), limit).latency
    if usual_ms < 1:
        assert latency["measurements"] == 3 and 0 < latency["core_share"] < 1.01
    else:
        assert latency["measurements"] == 1 and "core_share" not in latency


def test_the_tuned_program_that_was_validated_is_the_one_benchmarked(make_job, store, tmp_path, m):
    content = m.build(m.op("FULLY_CONNECTED", m.input((24, 16)), m.random((64, 16)), None, shape=(24, 64)))
    checked = check_model(make_job("challenger_wins", content, tune_seconds=5), store)
    assert any((tmp_path / "chosen" / "tuning").iterdir())
    shutil.rmtree(tmp_path / "chosen")
    (tmp_path / "last.cl").unlink()
    row = benchmark_model(checked, store, Rooflines()).model
    assert (row["status"], row["tune_outcome"], row["tuned_kernels"]) == ("passed", "passed", 1)
    tuned = store.folder / row["source_path"]
    (untuned,) = set(tuned.parent.glob("*.cl")) - {tuned}
    assert (tmp_path / "last.cl").read_text() == tuned.read_text() != untuned.read_text()
    assert checked.latency["cold_compile_ms"] <= row["compile_seconds"] * 1e3
