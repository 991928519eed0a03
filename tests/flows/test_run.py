"""Whole runs, with real Prefect and a real device."""

import hashlib
import json
import sqlite3
from types import SimpleNamespace

import pandas as pd
import pytest

from adapter import no_adapter
from commands import PLANTED, is_running, read_tables, scaling_model, tflgpu
from loops import while_
from models import ModelBuilder

FAULTS = ("wrong_kernel", "driver_crash", "driver_hang", "benchmark_crash", "crash_at_exit", "xnnpack_crash")


def endless_loop():
    m = ModelBuilder()
    (y,) = while_(
        m,
        [m.input((1,))],
        lambda g, x: g.op("LESS", x, 1e9, dtype="bool", shape=(1,)),
        lambda g, x: g.op("ABS", x, shape=(1,)),
    )
    return m.build(y)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def mixed(home, device, small_model):
    """A run over good models, bad files and planted faults, which starts its own Prefect server."""
    custom, where = ModelBuilder(), ModelBuilder()
    relu = custom.op("RELU", custom.input((1, 4)), shape=(1, 4))
    files = dict.fromkeys(FAULTS, scaling_model()) | {
        "good": small_model,
        "empty": b"",
        "endless": endless_loop(),
        "truncated": small_model[: len(small_model) // 2],
        "[b]{text}\udce9": b"<html>Not Found</html>",
        "custom": custom.build(custom.custom("Mystery", relu, shape=(1, 4))),
        "off_device": where.build(where.op("WHERE", where.input((16,), "bool"), dtype="int64")),
    }
    (home / "models").mkdir()
    for name, content in files.items():
        (home / "models" / f"{name}.tflite").write_bytes(content)
    (home / "more.toml").write_text(
        f'[[models]]\npath = "models/good.tflite"\nname = "tampered"\nsha256 = "{"0" * 64}"\n'
        '[[models]]\npath = "models/good.tflite"\nname = "unsigned"\nsignature = "decode"\n'
    )
    options = [
        "--out=mixed",
        f"--device={device.index}",
        "--timeout=30",
        "--benchmark-seconds=0.1",
        "--jobs=3",
    ]
    planted = {"PYTHONPATH": PLANTED, "PLANTED_PID_FILE": str(home / "hung.pid")}
    done = tflgpu(
        "run", "models", "missing.tflite", "more.toml", *options, home=home, PREFECT_API_URL=None, **planted
    )
    assert done.returncode == 1, done.stderr
    tables = read_tables(home / "mixed")
    return SimpleNamespace(done=done, row=tables.models.set_index("model").loc, **vars(tables))


@pytest.mark.parametrize(
    ("model", "status", "stage", "cause"),
    [
        ("good", "passed", "benchmark", "error"),
        ("missing", "invalid", "parse", "does not exist"),
        ("empty", "invalid", "parse", "empty"),
        ("truncated", "invalid", "parse", "truncated"),
        ("[b]{text}\\udce9", "invalid", "parse", "not a TFLite model"),
        ("tampered", "invalid", "parse", "sha256"),
        ("unsigned", "error", "parse", "no signature 'decode'"),
        ("custom", "no_reference", "reference", "custom ops: Mystery"),
        ("off_device", "cpu_only", "reference", "WHERE"),
        ("endless", "timeout", "reference", "within 30 s"),
        ("wrong_kernel", "mismatch", "validate", "L2 error"),
        ("driver_crash", "crashed", "compile", "SIGSEGV (Segmentation fault); its last output: last words"),
        ("driver_hang", "timeout", "compile", "within 30 s"),
        ("benchmark_crash", "crashed", "benchmark", "SIGSEGV"),
        ("crash_at_exit", "no_reference", "reference", "SIGSEGV"),
        ("xnnpack_crash", "passed", "benchmark", "error"),
    ],
)
def test_each_model_gets_one_row_that_names_the_cause(mixed, model, status, stage, cause):
    (row,) = mixed.models[mixed.models.model == model].itertuples()
    assert (row.status, row.stage) == (status, stage), row.message
    assert cause in row.message
    assert model in mixed.done.stdout


def test_the_hung_child_is_gone(mixed, home):
    assert not is_running(int((home / "hung.pid").read_text()))


def test_an_endless_loop_costs_one_deadline(mixed):
    assert 30 <= mixed.row["endless"].reference_seconds < 60


def test_a_wrong_kernel_shows_its_error(mixed):
    (row,) = mixed.accuracy.query("model == 'wrong_kernel' and role == 'output' and step == 0").itertuples()
    assert not row.passed
    assert row.relative_l2 == pytest.approx(0.25)  # The factor 1.25 was applied twice.


def test_a_model_without_reference_has_coverage_and_costs_no_compile(mixed):
    row = mixed.row["custom"]
    assert (row.total_ops, row.gpu_ops, row.partitions) == (2, 1, 1)
    assert pd.isna(row.compile_outcome)
    assert mixed.ops[mixed.ops.model == "custom"].on_gpu.tolist() == [True, False]


def test_stages_have_their_own_outcome_and_time(mixed):
    row = mixed.row["driver_hang"]
    assert (row.transform_outcome, row.compile_outcome) == ("passed", "timeout")
    assert row.compile_seconds >= 30 > row.transform_seconds > 0
    assert pd.isna(row.validate_seconds)


def test_latency_stands_beside_the_best_cpu_kernels_that_run(mixed):
    latency = mixed.latency.set_index("model")
    assert latency.cpu_kernel_set.to_dict() == {"good": "xnnpack", "xnnpack_crash": "builtin"}
    assert latency.drop(columns="core_share").notna().all(axis=None)  # That is only for a slowdown.
    good = latency.loc["good"]
    assert good.median_over_cpu == good.median_ms / good.cpu_median_ms
    assert 0 < good.min_ms <= good.median_ms <= good.p90_ms
    assert (mixed.kernels.model == "good").sum() == mixed.row["good"].launches


def test_kernels_stand_against_the_roofline_of_the_run(mixed):
    (run,), kernels = mixed.runs.itertuples(), mixed.kernels[mixed.kernels.duration_ms > 0]
    assert len(kernels) and run.peak_gflop_per_s > 0 and run.peak_gb_per_s > 0
    for row in kernels.itertuples():
        assert row.gflop_per_s == pytest.approx(row.flop_count / row.duration_ms / 1e6)
        assert row.gb_per_s == pytest.approx(row.moved_bytes / row.duration_ms / 1e6)
        shares = row.gflop_per_s / run.peak_gflop_per_s, row.gb_per_s / run.peak_gb_per_s
        assert row.roofline_share == pytest.approx(max(shares))


def test_artifacts_are_named_by_their_content(mixed, home, small_model):
    row = mixed.row["good"]
    assert row.sha256 == hashlib.sha256(small_model).hexdigest()
    for relative in (row.plan_path, row.graph_path, row.source_path):
        path = home / "mixed" / relative
        assert path.stem == hashlib.sha256(path.read_bytes()).hexdigest()
    assert "kernel" in (home / "mixed" / row.source_path).read_text()


def test_the_run_is_recorded_here_and_failed_in_prefect(mixed, home, device):
    (run,) = mixed.runs.itertuples()
    assert (run.complete, run.planned_models, run.failed_models) == (True, 16, 11)
    assert (run.device, run.driver_version) == (device.name, device.driver)
    assert "prefect" in json.loads(run.library_versions_json)
    database = sqlite3.connect(home / "prefect" / "prefect.db")
    states = database.execute("select state_type from flow_run where name = ?", [run.run_id]).fetchall()
    database.close()
    assert states == [("FAILED",)]


@pytest.mark.slow
def test_a_zoo_runs_in_each_precision_with_its_signature_and_shapes_and_outlasts_a_missing_peer(
    home, device, m
):
    m.finish(m.op("RELU", m.input((1, 2))), signature="first")
    second = m.subgraph()
    second.finish(second.op("ADD", second.input((-1, 4), name="x"), 1.0), signature="second")
    (home / "two.tflite").write_bytes(m.build())
    (home / "nightly.toml").write_text(
        '[[models]]\npath = "two.tflite"\nsignature = "second"\ninput_shapes.x = [6, 4]'
    )
    options = [
        "--precision=fp32, fp16",
        "--schedule=gpu",
        "--peer=litert-gpu",
        "--benchmark-seconds=0",
        f"--device={device.index}",
    ]
    done = tflgpu("run", "nightly.toml", "--out=zoo", *options, home=home, **no_adapter(home))
    assert done.returncode == 0, done.stdout + done.stderr
    tables = read_tables(home / "zoo")
    rows = tables.models[["signature", "precision", "schedule", "status"]].to_numpy().tolist()
    assert rows == [["second", precision, "gpu", "passed"] for precision in ("fp32", "fp16")]
    assert tables.accuracy[["step", "elements"]].to_numpy().tolist() == [[0, 24], [1, 24]] * 2
    assert tables.runs.series.tolist() == ["nightly"]
    assert tables.latency.empty
    assert (done.stdout + done.stderr).count("no working adapter") == 1
    assert tables.runs.adapter.isna().all() and set(tables.models.target) == {"opencl"}
    assert "By the profile litert" in done.stdout.splitlines()[-1]
