"""The results folder, and the page that describes it. `python tests/flows/test_tables.py` renews the page."""

import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tflgpu_core.errors import UsageError
from tflgpu_flows.regressions.compare import compare_runs
from tflgpu_flows.report.site import build_report
from tflgpu_flows.results.rows import Key
from tflgpu_flows.results.schemas import SCHEMAS, VERSION_KEY
from tflgpu_flows.results.statuses import CONVERSION_STATUSES, FAILING_STATUSES, STATUSES
from tflgpu_flows.results.store import Store

PAGE = Path(__file__).parents[2] / "docs/reference/tables.md"
MARK = "<!-- Generated from the schemas by tests/flows/test_tables.py. -->\n"


def current_page():
    def columns(fields):
        rows = [
            f"| `{f.name}` | {type_name(f.type)} | {f.metadata[b'description'].decode()} |" for f in fields
        ]
        return ["| Column | Type | Meaning |", "| --- | --- | --- |", *rows, ""]

    def type_name(kind):
        return f"list of {type_name(kind.value_type)}" if pa.types.is_list(kind) else str(kind)

    key = ["run_id", *Key._fields]
    lines = ["", "## Statuses", "", "| Status | Meaning | Fails the run |", "| --- | --- | --- |"]
    lines += [
        f"| `{s}` | {text} | {'yes' if s in FAILING_STATUSES else 'no'} |" for s, text in STATUSES.items()
    ]
    lines += ["", "## Statuses of conversions", "", "| Status | Meaning |", "| --- | --- |"]
    lines += [f"| `{status}` | {text} |" for status, text in CONVERSION_STATUSES.items()]
    lines += ["", "## The key", "", "Every table but `runs` starts with these columns.", ""]
    lines += columns(map(SCHEMAS["models"].field, key))
    for table, schema in SCHEMAS.items():
        lines += [f"## `{table}`", "", schema.metadata[b"description"].decode(), ""]
        lines += columns(field for field in schema if table == "runs" or field.name not in key)
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines)


def test_the_page_is_current():
    assert PAGE.read_text() == current_page(), "run: python tests/flows/test_tables.py"


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    store.prepare()
    return store


@pytest.mark.parametrize("table", SCHEMAS)
def test_an_empty_table_reads_with_its_columns(store, table):
    frame = pd.read_parquet(store.folder / table)
    assert (len(frame), list(frame.columns)) == (0, SCHEMAS[table].names)


def test_runs_add_up_and_a_repeated_write_replaces(store):
    store.write("models", "2026a", [{"run_id": "a", "status": "passed"}])
    store.write("models", "2026a", [{"run_id": "a", "status": "crashed"}])
    store.prepare()
    store.write("models", "2026b", [{"run_id": "b", "status": "passed"}])
    (store.folder / "models" / ".killed.partial").write_bytes(b"PAR1")
    assert pd.read_parquet(store.folder / "models").status.tolist() == ["crashed", "passed"]


def test_a_column_added_later_is_null_in_older_rows(store, monkeypatch):
    store.write("runs", "2026a", [{"run_id": "a"}])
    monkeypatch.setitem(SCHEMAS, "runs", SCHEMAS["runs"].append(pa.field("note", pa.string())))
    store.prepare()
    store.write("runs", "2026b", [{"run_id": "b", "note": "new"}])
    assert pd.read_parquet(store.folder / "runs").note.fillna("null").tolist() == ["null", "new"]


def version_1_schema(table):
    plain = {"text": pa.string(), "int": pa.int64(), "real": pa.float64(), "flag": pa.bool_()}

    def kind(name):
        return (
            pa.list_(kind(name[:-2]))
            if name.endswith("[]")
            else (plain | {"time": pa.timestamp("us", "UTC")})[name]
        )

    columns = tomllib.loads(Path(__file__).with_name("version_1_columns.toml").read_text())[table]
    pairs = (column.split(":") for column in columns.split())
    return pa.schema([(name, kind(text)) for name, text in pairs], metadata={VERSION_KEY: "1"})


def full_row(schema):
    def value(kind):
        return [value(kind.value_type)] if pa.types.is_list(kind) else pa.scalar(1).cast(kind).as_py()

    return {field.name: value(field.type) for field in schema}


@pytest.mark.parametrize("table", ["runs", "models", "ops", "passes", "accuracy", "latency", "kernels"])
def test_a_folder_of_the_first_release_reads_whole_after_a_new_run(tmp_path, table):
    old, new, folder = version_1_schema(table), SCHEMAS[table], tmp_path / table
    assert [new.field(field.name).type for field in old] == old.types
    folder.mkdir()
    pq.write_table(old.empty_table(), folder / "0-schema.parquet")
    pq.write_table(pa.Table.from_pylist([full_row(old)], old), folder / "20260101T000000Z-old.parquet")
    store = Store(tmp_path)
    store.prepare()
    store.write(table, "20260102T000000Z-new", [full_row(new)])
    first, second = (set(row.dropna().index) for _, row in pd.read_parquet(folder).iterrows())
    assert (first, second) == (set(old.names), set(new.names))


def test_a_stored_folder_of_version_1_opens_whole_in_every_reader(tmp_path):
    store = Store(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "results"))
    before = {table: pd.read_parquet(store.folder / table) for table in SCHEMAS.keys() - {"conversions"}}
    assert not (store.folder / "conversions").exists() and not len(store.read("conversions"))
    (run_id,) = before["runs"].run_id
    assert (compare_runs(store).head, compare_runs(store).tripped) == (run_id, False)
    assert run_id in Path(build_report(store)).read_text()
    store.prepare()
    store.compact(run_id)
    for table, rows in before.items():
        assert len(rows) and pd.read_parquet(store.folder / table)[rows.columns].equals(rows)
        assert store.read(table, columns=list(rows.columns)).to_pandas().equals(rows)


def test_a_damaged_file_is_named(store):
    store.write_file("models/20260101T000000Z-abcdef.parquet", b"PAR1")
    with pytest.raises(UsageError, match=r"abcdef\.parquet is damaged"):
        store.read("models")


def test_a_folder_of_another_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(SCHEMAS, "runs", SCHEMAS["runs"].with_metadata({VERSION_KEY: "2"}))
        Store(tmp_path).prepare()
    for use in (Store.prepare, compare_runs, build_report):
        with pytest.raises(UsageError, match=r"format 2.*upgrade tflgpu"):
            use(Store(tmp_path))


def test_a_misspelt_column_is_not_dropped_silently(store):
    with pytest.raises(ValueError, match="no column staus"):
        store.write("models", "2026a", [{"staus": "passed"}])


if __name__ == "__main__":
    PAGE.write_text(current_page())
