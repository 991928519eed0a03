"""How a complete run is judged and summed up."""

import pytest

from commands import read_tables, scaling_model, tflgpu
from models import ModelBuilder
from servers import webhook_server
from tflgpu_flows.config.run_config import resolve_config
from tflgpu_flows.pipeline.outcome import Outcome, judge_run
from tflgpu_flows.pipeline.summary import print_summary
from tflgpu_flows.results.rows import Key
from tflgpu_flows.results.store import Store


@pytest.mark.parametrize(
    ("models", "fails"),
    [
        ("cpu_only", True),
        ("no_reference inconclusive", True),
        ("cpu_only=cpu_only no_reference", True),
        ("cpu_only=mismatch", True),
        ("cpu_only=cpu_only mismatch=mismatch", False),
        ("cpu_only passed", False),
        ("no_reference disputed", False),
    ],
)
def test_a_gated_run_must_verify_a_model_unless_its_zoo_expects_otherwise(models, fails):
    pairs = (model.partition("=") for model in models.split())
    rows = {
        Key(str(number), target="opencl"): {"status": status, "expected_status": hope or None}
        for number, (status, _, hope) in enumerate(pairs)
    }
    assert Outcome("run", rows, {}, None, gated=True).finding.startswith("no model was verified") == fails
    assert not Outcome("run", rows, {}, None, gated=False).finding


@pytest.mark.parametrize("advisory", [False, True])
def test_each_target_but_the_peer_must_verify_a_model(advisory):
    rows = {
        Key("m", target="opencl"): {"status": "passed", "expected_status": None},
        Key("m", target="litert-gpu"): {"status": "cpu_only", "expected_status": None, "advisory": advisory},
    }
    finding = Outcome("run", rows, {}, None, gated=True).finding
    assert finding.startswith("no model was verified on litert-gpu") == bool(finding) == (not advisory)


def test_the_summary_tells_of_disputes_hazards_and_bound_dimensions(tmp_path, capsys):
    store, run_id = Store(tmp_path), "20260101T020000Z-ab12cd"
    row = {
        "run_id": run_id,
        "model": "m",
        "signature": "",
        "profile": "full",
        "device": "d",
        "stage": "validate",
    }
    row |= {"bound_dimensions": "'x' [?] as [64]", "hazards": None, "message": "LiteRT gives 3"}
    store.write("runs", run_id, [{"run_id": run_id, "ad_hoc": True}])
    half = {"precision": "fp16", "status": "passed", "hazards": ["-1e9 is beyond fp16"]}
    store.write("models", run_id, [row | {"precision": "fp32", "status": "disputed"}, row | half])
    print_summary(judge_run(store, run_id, resolve_config([], {})), store)
    said = capsys.readouterr().out
    assert "m (opencl, full, fp32): disputed at validate: LiteRT gives 3\n" in said
    assert "m (opencl, full, fp16): hazard: -1e9 is beyond fp16\n" in said
    assert said.count("m: open dimensions: 'x' [?] as [64]\n") == 1 and "--input-shape" in said


@pytest.mark.slow
def test_carried_and_resumed_rows_count_at_the_gate(tmp_path, device):
    (tmp_path / "scale.tflite").write_bytes(scaling_model())
    with webhook_server() as hook:

        def night(name, keys, *options):
            (tmp_path / "zoo.toml").write_text(f"""
                name = "{name}"
                gate.webhook = "http://{hook.place}/hook"
                run = {{ benchmark_seconds = 0, changed_only = true }}
                matrix.devices = [{device.index}]
                models = [{{ path = "scale.tflite", {keys} }}]
            """)
            return tflgpu("run", "zoo.toml", *options, home=tmp_path)

        on_cpu = 'keep_on_cpu = ["MUL"]'
        for done in (night("a", on_cpu), night("a", on_cpu), night("a", on_cpu, "--resume")):
            assert done.returncode == 1 and "no model was verified (opencl: 1 cpu_only)" in done.stdout
        assert [post["error"] for post in hook.posts] == ["no model was verified (opencl: 1 cpu_only)"] * 2
        assert night("a", f'{on_cpu}, expected_status = "cpu_only"').returncode == 0
        for done in (night("b", 'tags = "x"'), night("b", 'tags = "x"')):
            assert done.returncode == 0
        assert "1 passed; 1 carried forward" in done.stdout and len(hook.posts) == 2


@pytest.mark.slow
def test_shapes_and_the_memory_limit_reach_the_workers(tmp_path, device):
    m = ModelBuilder()
    x = m.input((1, -1), name="audio")
    (tmp_path / "m.tflite").write_bytes(m.build(m.op("MUL", x, 1.25, shape=x.shape)))
    common = "m.tflite", "--input-shape=audio=1,300", f"--device={device.index}"
    done = tflgpu("run", *common, "--benchmark-seconds=0", home=tmp_path)
    assert done.returncode == 0 and "as [1, 300]" in done.stdout
    assert read_tables(tmp_path / "results").models.input_shapes[0][0].tolist() == [1, 300]
    done = tflgpu("run", *common, "--memory-limit=20MB", home=tmp_path)
    assert done.returncode == 1 and "1 error" in done.stdout and "memory" in done.stdout
    for command in (["bench", "--seconds=0"], ["diagnose"]):
        done = tflgpu(*command, *common, "--json", home=tmp_path)
        assert done.returncode == 0 and "as [1, 300]" in done.stdout
