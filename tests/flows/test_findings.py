"""One whole run in fp16, with diagnoses, ops kept in fp32 and, where it has an adapter, the peer."""

from types import SimpleNamespace

import pytest

from adapter import adapter_or_skip
from commands import PLANTED, large_sum, read_tables, scaling_model, tflgpu
from models import ModelBuilder

pytestmark = pytest.mark.slow

OVERFLOW = "../../overflow"
ZOO = f"""
models = [
  {{ path = "sum.tflite", name = "{OVERFLOW}" }},
  {{ path = "sum.tflite", name = "kept", keep_fp32 = ["SUM"] }},
  {{ path = "exp.tflite", name = "kept_by_option" }},
  {{ path = "pad.tflite" }},
  {{ path = "scale.tflite", name = "off_device", keep_on_cpu = ["MUL"] }},
  {{ path = "scale.tflite", name = "accelerator_crash" }},
  {{ path = "scale.tflite", name = "accelerator_benchmark_crash" }},
]
"""


def large_exponential():
    m = ModelBuilder()
    return m.build(m.op("LOG", m.op("EXP", m.op("ADD", m.input((16,)), 12.0))))


def leading_pad():
    m = ModelBuilder()
    return m.build(m.op("PAD", m.input((16, 32, 8)), [[0, 4], [0, 0], [0, 0]], shape=(20, 32, 8)))


@pytest.fixture(scope="module")
def run(tmp_path_factory, device):
    home = tmp_path_factory.mktemp("home")
    builders = {"sum": large_sum, "exp": large_exponential, "pad": leading_pad, "scale": scaling_model}
    for name, build in builders.items():
        (home / f"{name}.tflite").write_bytes(build())
    (home / "zoo.toml").write_text(ZOO)
    options = ["--precision=fp16", "--keep-fp32=EXP", "--peer=litert-gpu"]
    options += ["--tune-seconds=0", "--benchmark-seconds=0.05"]
    done = tflgpu("run", "zoo.toml", f"--device={device.index}", *options, home=home, PYTHONPATH=PLANTED)
    assert done.returncode == 1, done.stderr
    tables = read_tables(home / "results")
    peer, tables.models = tables.models.query("advisory"), tables.models.query("not advisory")
    row, peer = (rows.set_index("model").loc for rows in (tables.models, peer))
    return SimpleNamespace(said=done.stdout, folder=home / "results", row=row, peer=peer, **vars(tables))


def test_only_the_overflow_fails_the_run(run):
    others = run.models[run.models.status != "passed"]
    assert dict(zip(others.model, others.status, strict=True)) == {
        OVERFLOW: "mismatch",
        "off_device": "cpu_only",
    }
    assert run.runs.failed_models.tolist() == [1]


def test_a_mismatch_comes_with_its_diagnosis(run):
    row = run.row[OVERFLOW]
    assert (row.stage, row.first_bad_op_index, row.first_bad_op) == ("validate", 3, "SUM"), (
        row.diagnosis_message
    )
    assert row.diagnosis_path == f"diagnoses/{row.run_id}-000000"
    assert row.reproducer_path.startswith(row.diagnosis_path)
    assert (run.folder / row.reproducer_path).read_bytes()[4:8] == b"TFL3"
    assert row.diagnosis_message in run.said
    assert run.models.diagnosis_message.count() == 1


def test_a_tuned_run_is_a_series_of_its_own(run):
    assert run.runs[["series", "tune_budget_seconds"]].to_numpy().tolist() == [["zoo+tuned", 0]]
    assert run.row["pad"].tuned_kernels == 0


@pytest.mark.parametrize(
    ("model", "status", "stage", "cause"),
    [
        ("pad", "mismatch", "validate", "disagrees with the CPU"),
        ("off_device", "passed", "benchmark", "error"),
        ("accelerator_crash", "crashed", "compile", "SIGSEGV"),
        ("accelerator_benchmark_crash", "crashed", "benchmark", "SIGSEGV"),
    ],
)
def test_the_peer_has_rows_of_its_own(run, model, status, stage, cause):
    assert [adapter_or_skip().name] == run.runs.adapter.tolist()
    row = run.peer[model]
    assert (row.target, row.status, row.stage) == ("litert-gpu", status, stage), row.message
    assert cause in row.message
    assert (model in set(run.latency.query("target == 'litert-gpu'").model)) == (status == "passed")
    assert (f"{model} (litert-gpu, fp16): {status}" in run.said) == (status != "passed")


def test_the_peer_also_runs_where_we_are_wrong(run):
    adapter_or_skip()
    assert run.peer[OVERFLOW].gpu_ops == run.peer[OVERFLOW].total_ops
