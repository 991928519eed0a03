"""What killed processes leave is removed by the next run, and what live ones hold is not."""

import signal
import subprocess
import sys

import pandas as pd
import pytest

from commands import read_tables, scaling_model, tflgpu
from tflgpu_flows.paths import replacing
from tflgpu_flows.pipeline import unpublished
from tflgpu_flows.pipeline.locks import claim, claims_id
from tflgpu_flows.pipeline.ownership import owning
from tflgpu_flows.results import store as store_module
from tflgpu_flows.results.store import Store
from zoos import A, load, outcomes, serving, sha, table, write

FIRST, NEXT = "20260101T000000Z-aaaaaa", "20260102T000000Z-bbbbbb"
KILL_AT_RENAME = """
import os, re, sys
def kill(event, arguments):
    if event == "os.rename" and re.search(os.environ["KILL_AT"], str(arguments[1])):
        os.kill(os.getpid(), 9)
sys.addaudithook(kill)
"""


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(store_module, "_CHECKPOINT_SECONDS", -1e9)
    (store := Store(tmp_path / "results")).prepare()
    return store


def add_row(store):
    store.write("models", f"{FIRST}-000000", [{"run_id": FIRST}])


def hidden_files(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(str(path) for path in found if any(part[0] == "." for part in path.parts))


def start_the_next_run(store):
    with owning(Store(store.folder), NEXT):
        pass
    return len(pd.read_parquet(store.folder / "models"))


def test_a_killed_writers_partial_file_goes_and_a_live_ones_stays(store, tmp_path):
    folders = [store.folder / name for name in ("models", ".journal", "report/assets", "diagnoses/a")]
    folders.append(tmp_path / "cache/tflgpu/models")
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    script = f"""
import os, pathlib, sys, tflgpu_flows.paths as paths
writers = [paths.replacing(pathlib.Path(folder, "file")) for folder in sys.argv[1:]]
[writer.__enter__() for writer in writers]
os.kill(os.getpid(), {signal.SIGKILL:d})"""
    subprocess.run([sys.executable, "-c", script, *folders], check=False)
    assert len(hidden_files(tmp_path)) == len(folders)
    write(store.folder, {"report/.mine.partial": b""})
    with replacing(store.folder / "report/index.html") as file, serving() as server:
        file.write(b"whole")
        start_the_next_run(store)
        server.files["/a"] = A
        assert outcomes(load(tmp_path, table(url=f"{server.url}/a", sha256=sha(A)))) == {"a": A}
    assert hidden_files(tmp_path) == ["results/report/.mine.partial"]
    assert store.read_file("report/index.html") == b"whole"


def test_only_a_run_that_is_known_to_be_dead_is_cleared_up(store, tmp_path, monkeypatch):
    store.write_file(f".journal/{FIRST}", claims_id())
    unpublished.mark(store, FIRST, has_webhook=True)
    add_row(store)
    left = hidden_files(store.folder)
    with claim(FIRST):
        assert start_the_next_run(store) == 0
    with monkeypatch.context() as other_machine:
        other_machine.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
        assert start_the_next_run(store) == 0
    assert hidden_files(store.folder) == left
    assert start_the_next_run(store) == 1 and not hidden_files(store.folder)


def test_an_interrupted_run_puts_its_rows_in_the_tables_and_keeps_its_mark(store):
    with pytest.raises(KeyboardInterrupt), owning(store, FIRST):
        unpublished.mark(store, FIRST, has_webhook=False)
        store.write("runs", FIRST, [{"run_id": FIRST}])
        add_row(store)
        assert not unpublished.abandoned(store)
        raise KeyboardInterrupt
    assert len(pd.read_parquet(store.folder / "models")) == 1
    assert hidden_files(store.folder) == [f".unpublished/{FIRST}"] and unpublished.abandoned(store) == [FIRST]
    unpublished.mark(store, FIRST, has_webhook=True)
    assert not unpublished.abandoned(store)


@pytest.mark.slow
def test_a_run_clears_up_after_killed_ones_which_can_still_be_resumed(tmp_path, device):
    write(
        tmp_path, {"a.tflite": scaling_model(), "planted/sitecustomize.py": KILL_AT_RENAME, "tmp/.keep": ""}
    )
    run = "run", "a.tflite", f"--device={device.index}", "--benchmark-seconds=0"
    settings = {"home": tmp_path, "TMPDIR": str(tmp_path / "tmp")}
    for moment in (r"/runs/\d+T", r"/models/\d+T"):
        done = tflgpu(*run, PYTHONPATH=str(tmp_path / "planted"), KILL_AT=moment, **settings)
        assert done.returncode == -signal.SIGKILL and hidden_files(tmp_path / "results")
    assert tflgpu(*run, **settings).returncode == 0
    assert not hidden_files(tmp_path / "results") and len(list((tmp_path / "tmp").iterdir())) == 1
    assert not [*tmp_path.glob("cache/tflgpu/scratch/*"), *tmp_path.glob("cache/tflgpu/locks/*Z-*")]
    assert read_tables(tmp_path / "results").models.status.tolist() == ["passed"] * 2
    assert "0 of 1 are left" in tflgpu("run", "--resume", **settings).stderr
    assert read_tables(tmp_path / "results").runs.complete.tolist() == [True, True]
