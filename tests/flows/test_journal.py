"""What readers see of a run after each file operation of its writer, and what a kill then leaves."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from servers import ftp_store
from tflgpu_flows.results import run_file
from tflgpu_flows.results import store as store_module
from tflgpu_flows.results.rows import ModelRow
from tflgpu_flows.results.store import Store

RUN = "20260101T000000Z-abcdef"
SAVES = [(1, "checked"), (0, "checked"), (1, "timed")]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_CHECKPOINT_SECONDS", 1e9)
    (store := Store(tmp_path / "results")).prepare()
    return store


def save(store, number, message=""):
    row = {"run_id": RUN, "model": str(number)}
    store.write("ops", f"{RUN}-{number:06}", [row | {"op_index": index} for index in range(2)])
    store.write("models", f"{RUN}-{number:06}", [row | {"message": message}])


def whole_run(store):
    for number, message in SAVES:
        save(store, number, message)
    store.compact(RUN)


def after_each(store, operations, look):
    """Calls `look` after each of those operations on a single file."""

    def observed(real):
        def call(*arguments):
            found = real(*arguments)
            look()
            return found

        return call

    for name in operations:
        setattr(store._files, name, observed(getattr(store._files, name)))
    remove = store._files.remove
    store._files.remove = lambda names: [remove([name]) for name in names]


def changes(store, look):
    after_each(store, ("write", "rename", "remove"), look)


def pairs(frame):
    return sorted(zip(frame.model, frame.message, strict=True))


def distinct(states):
    return [state for state, before in zip(states, [None, *states], strict=False) if state != before]


STATES = [[], [("1", "checked")], [("0", "checked"), ("1", "checked")], [("0", "checked"), ("1", "timed")]]


def test_every_reader_sees_each_row_once_after_every_step(store):
    seen, names = {"pandas": [], "duckdb": [], "ours": []}, set()

    def look():
        models, ops = store.folder / "models", pd.read_parquet(store.folder / "ops")
        seen["pandas"].append(pairs(frame := pd.read_parquet(models, columns=["model", "message"])))
        seen["duckdb"].append(
            duckdb.sql(f"SELECT model, message FROM '{models}/*.parquet' ORDER BY 1").fetchall()
        )
        seen["ours"].append(pairs(Store(store.folder).read("models").to_pandas()))
        assert set(frame.model) <= set(ops.model) and set(ops.groupby("model").size()) <= {2}
        listed = set(store.folder.glob("*/*.parquet"))
        assert names <= listed  # So an earlier listing still opens.
        names.update(listed)

    changes(store, look)
    whole_run(store)
    assert {reader: distinct(states) for reader, states in seen.items()} == dict.fromkeys(seen, STATES)
    assert store.list_files("models") == ["0-schema.parquet", f"{RUN}.parquet"]
    assert not store.list_files(".journal")


def test_a_footer_or_size_from_an_earlier_checkpoint_still_reads_its_rows(store):
    versions = []
    for number, message in SAVES:
        save(store, number, message)
        versions.append(store.read_file(f"models/{RUN}.parquet"))
    for version, state in zip(versions, STATES[1:], strict=True):
        by_footer = pq.ParquetFile(io.BytesIO(versions[-1]), metadata=pq.read_metadata(io.BytesIO(version)))
        by_size = pq.ParquetFile(io.BytesIO(versions[-1][: len(version)]))
        assert pairs(by_footer.read().to_pandas()) == pairs(by_size.read().to_pandas()) == state
    store.compact(RUN)
    assert len(store.read_file(f"models/{RUN}.parquet")) < len(versions[1])


def test_earlier_versions_take_bounded_room(store, monkeypatch):
    save(store, 0)
    size = len(store.read_file(f"models/{RUN}.parquet"))
    monkeypatch.setattr(run_file, "_MOST_KEPT_BYTES", size)
    for _ in range(3):
        save(store, 0)
        assert len(store.read_file(f"models/{RUN}.parquet")) < 2.5 * size


@pytest.mark.parametrize("moment", range(1, 6))
def test_our_reader_misses_nothing_when_a_checkpoint_falls_between_its_own_steps(store, monkeypatch, moment):
    monkeypatch.setattr(store_module, "_CHECKPOINT_SECONDS", -1e9)
    for number, message in SAVES:
        save(store, number, message)
    reader, steps = Store(store.folder), []

    def look():
        steps.append(None)
        if len(steps) == moment:
            store.compact(RUN)

    after_each(reader, ("names", "read"), look)
    assert pairs(reader.read("models").to_pandas()) == STATES[-1] and len(steps) >= moment


def test_a_kill_after_any_step_loses_no_row_and_leaves_the_run_resumable(store, tmp_path):
    copies = []
    changes(store, lambda: copies.append(shutil.copytree(store.folder, tmp_path / str(len(copies)))))
    whole_run(store)
    for copy in copies:
        before = (next_run := Store(copy)).read_parts(ModelRow, RUN)
        next_run.compact(RUN)
        assert next_run.read_parts(ModelRow, RUN) == before and not next_run.list_files(".journal")
        assert pq.read_table(copy / "models").to_pylist() == [before[name][0] for name in sorted(before)]
    assert len(before) == 2


def test_a_run_that_is_over_its_budget_only_adds_to_the_journal(store, monkeypatch):
    save(store, 0)
    monkeypatch.setattr(store_module, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(store_module, "_CHECKPOINT_SHARE", 0)
    save(store, 1)
    assert (len(pd.read_parquet(store.folder / "models")), len(store.read("models"))) == (1, 2)
    store.remove_parts("models", RUN, but=[f"{RUN}-000001"])
    assert pd.read_parquet(store.folder / "models").model.tolist() == ["1"]


def test_threads_lose_none_of_each_others_rows(store):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda n: (save(store, n, "checked"), save(store, n, "timed")), range(3)))
    assert pairs(pd.read_parquet(store.folder / "models")) == [(str(n), "timed") for n in range(3)]


@pytest.mark.parametrize("remote", [False, True])
def test_a_stopped_run_of_version_1_keeps_its_parts_when_it_is_resumed(tmp_path, remote):
    with ftp_store(tmp_path / "ftp", "word") as server:
        folder = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "ftp/results")
        (run_id,) = pd.read_parquet(folder / "runs").run_id
        store, part = Store(f"ftp://me:word@{server.place}/results" if remote else folder), f"{run_id}-000000"
        store.prepare(["models"])
        before = pd.read_parquet(folder / "models")
        parts = store.read_parts(ModelRow, run_id)
        store.remove_parts("models", run_id, but=[part])
        assert list(parts) == [part] and store.read_parts(ModelRow, run_id) == parts
        assert store.list_files("models") == ["0-schema.parquet", f"{run_id}.parquet"]
        assert pd.read_parquet(folder / "models").model.equals(before.model)


@pytest.mark.parametrize("parts_left", [0, 1])
def test_a_merge_of_version_1_that_was_cut_short_is_read_and_then_finished(store, parts_left):
    rows = pa.table({"run_id": [RUN] * 2, "op_index": [0, 1]})
    pq.write_table(rows, store.folder / f"ops/.{RUN}.merged")
    if parts_left:
        pq.write_table(rows[1:], store.folder / f"ops/{RUN}-000001.parquet")
    assert store.read("ops")["op_index"].to_pylist() == [0, 1]
    store.prepare()
    assert store.list_files("ops") == ["0-schema.parquet", f"{RUN}.parquet"]
    assert pd.read_parquet(store.folder / "ops").op_index.tolist() == [0, 1]
