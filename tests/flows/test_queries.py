"""The queries in docs/reference/tables.md, run as they stand there."""

import re
from pathlib import Path

import duckdb
import pytest

from report_results import add_run, model, new_store

PAGE = (Path(__file__).parents[2] / "docs/reference/tables.md").read_text()
ANSWERS = {
    "verdicts": [("face_landmark", "full", "passed", 2, 2), ("other", "full", "mismatch", 0, 3)],
    "coverage": [("full", 0.5), ("full", 1.0), ("full", 0.4)],
    "to_fix": [("full", "WHILE", 1)],
    "history": [(4.0,), (8.0,)],
}


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, name = new_store("results"), "face_landmark"
    first = add_run(store, 0, [model(name, ms=4, ops=[("ADD",), ("IF", "no")])], series="starter")
    add_run(store, 1, [model(name, ms=4, carried_from=first)], series="starter")
    add_run(
        store, 2, [model(name, ms=8), model("other", "mismatch", ops=[("WHILE", "no")] * 3)], series="starter"
    )
    add_run(store, 3, [model(name, ms=1)], series="starter", complete=False)
    add_run(store, 4, [model(name, ms=1)], series="another")


def blocks(language):
    return "\n".join(re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL))


def last_columns(frame, count):
    return list(frame.iloc[:, -count:].itertuples(index=False, name=None))


def test_pandas():
    names = {}
    exec(blocks("python"), names)
    assert {name: last_columns(names[name], len(rows[0])) for name, rows in ANSWERS.items()} == ANSWERS
    assert names["over_xnnpack"] == pytest.approx(4)


def test_duckdb():
    with duckdb.connect() as database:
        results = [
            (one.type, database.execute(one).df()) for one in database.extract_statements(blocks("sql"))
        ]
    frames = [frame for kind, frame in results if kind == duckdb.StatementType.SELECT]
    for frame, rows in zip(frames, ANSWERS.values(), strict=True):
        assert last_columns(frame, len(rows[0])) == rows
