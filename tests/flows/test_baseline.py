"""A zoo's `baseline`, from the file to the tables and pages."""

from dataclasses import replace

import pytest

from commands import read_tables, scaling_model, tflgpu
from jobs import checked, job_for, store_of
from models import ModelBuilder
from report_results import page, table_of
from tflgpu_flows.results.rows import AccuracyRow
from tflgpu_flows.results.store import Store
from tflgpu_flows.zoo.entry import Baseline
from zoos import load, serving, sha, table, write, zipped


def original(gain=1.0, size=16):
    """`scaling_model` has a gain of 1.25."""
    m = ModelBuilder()
    return m.build(m.op("MUL", m.input((1, size)), gain, shape=(1, size)))


def with_unknown_op():
    m = ModelBuilder()
    return m.build(m.custom("Unknown", m.input((1, 16)), shape=(1, 16)))


@pytest.fixture
def baseline_of(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    bundle = zipped({"a.tflite": original(), "b.tflite": original(2.0)})
    write(
        tmp_path, {"q.tflite": scaling_model(), "f/net.tflite": original(), "all.zip": bundle, "junk": "text"}
    )
    others = table(path="f/net.tflite", name="float") + table(path="all.zip")
    others += table(path="f/net.tflite", name="pinned", sha256="0" * 64)

    def find(text):
        zoo = table(path="q.tflite", baseline=text, tags=["q"]) + others
        (entry,) = load(tmp_path, zoo, names=["q"], tags=["q"], with_baselines=True).entries
        assert entry.problem is None
        return entry.baseline

    return find


@pytest.mark.parametrize("text", ["f/net.tflite", "float", "all/a", "all.zip:a.tflite"])
def test_a_baseline_is_a_path_or_an_entry_that_need_not_be_picked(baseline_of, text):
    baseline = baseline_of(text)
    assert (baseline.path.read_bytes(), baseline.sha256) == (original(), sha(original()))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("flaot", "did you mean 'float'?"),
        ("f/nett.tflite", "did you mean 'net.tflite'?"),
        ("junk", "not a TFLite model"),
        ("all.zip", "holds several models"),
        ("all/c", "holds no model 'c'"),
        ("pinned", "was expected"),
        ("ftp://me:hushed@127.0.0.1/a.tflite", "expected an address like https"),
    ],
)
def test_a_wrong_one_names_the_cause(baseline_of, text, cause):
    baseline = baseline_of(text)
    assert baseline.path is None and cause in baseline.problem[1] and "hushed" not in repr(baseline)


def test_an_address_is_downloaded_only_for_a_run_and_keeps_its_secrets(baseline_of, tmp_path):
    with serving() as server:
        server.files["/net.tflite"] = original()
        found, gone = (
            baseline_of(f"http://me:hushed@{server.place}/{name}.tflite?key=hushed")
            for name in ("net", "gone")
        )
        load(tmp_path, (tmp_path / "zoo.toml").read_text())
    assert server.asked == ["/net.tflite", "/gone.tflite"]
    assert (found.origin, found.sha256) == (f"{server.url}/net.tflite", sha(original()))
    assert "404" in gone.problem[1] and "hushed" not in repr([found, gone])


@pytest.mark.parametrize(
    ("content", "plan", "statuses", "message"),
    [
        (original(), {"keep_on_cpu": ["MUL"]}, ("cpu_only", "compared"), "relative L2 error 25.00%"),
        (original(size=8), {}, ("passed", "invalid"), "of the baseline has [1, 8]"),
        (with_unknown_op(), {}, ("passed", "no_reference"), "the baseline does not run"),
    ],
    ids=["on the CPU", "other shape", "unknown op"],
)
def test_the_verdict_is_the_model_s_own(tmp_path, device, content, plan, statuses, message):
    (path := tmp_path / "float.tflite").write_bytes(content)
    job = job_for(tmp_path, device, scaling_model(), **plan)
    model = checked(replace(job, entry=replace(job.entry, baseline=Baseline("float", path)))).model
    assert (model["status"], model["baseline_status"]) == statuses and message in model["baseline_message"]


def test_it_is_the_target_s_result_that_is_compared(tmp_path, device):
    (path := tmp_path / "float.tflite").write_bytes(original())
    job = job_for(tmp_path, device, scaling_model(), "wrong_kernel")
    model = checked(replace(job, entry=replace(job.entry, baseline=Baseline("float", path)))).model
    (ours,) = (row for row in store_of(job).rows(AccuracyRow) if row["role"] == "baseline")
    assert model["status"] == "mismatch"
    assert model["baseline_relative_l2"] == ours["relative_l2"] == pytest.approx(1.25**2 - 1)


@pytest.mark.slow
def test_a_run_shows_it_and_repeats_it_when_the_file_changes_without_tripping_the_gate(tmp_path, device):
    zoo = table(path="q.tflite", baseline="f.tflite") + table(
        path="q.tflite", name="same", baseline="g.tflite"
    )
    write(tmp_path, {"zoo.toml": zoo, "q.tflite": scaling_model(), "g.tflite": original()})
    options = "--changed-only", "--gate", "--benchmark-seconds=0", f"--device={device.index}"
    for gain in (1.24, 0.625):
        write(tmp_path, {"f.tflite": original(gain)})
        done = tflgpu("run", "zoo.toml", *options, home=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
    figures = "relative L2 error 100.00%, cosine 1.0000, top-1 agreement 100.0%"
    assert f"q (opencl, full, fp32): against its float original: {figures}" in done.stdout

    tables = read_tables(tmp_path / "results")
    first, second = tables.runs.run_id
    rows = tables.models[tables.models.run_id == second].set_index("model")
    assert rows.carried_from.dropna().to_dict() == {"same": first}
    assert rows.baseline_relative_l2.to_dict() == pytest.approx({"q": 1, "same": 0.25})
    assert (rows.baseline_path["q"], rows.baseline_sha256["q"]) == (
        str(tmp_path / "f.tflite"),
        sha(original(0.625)),
    )
    assert set(tables.accuracy.role) == {"output", "baseline"} and tables.accuracy.passed.all()

    html = page(Store(tmp_path / "results"), r".*\bq\b.*\.html")
    assert figures in html and not table_of(html, "tensors")
    assert table_of(html, "outputs")[0][2] < 1e-6
