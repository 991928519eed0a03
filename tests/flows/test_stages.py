"""What a real Prefect server shows of a run."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from commands import (
    PLANTED,
    in_shared_server,
    prefect_api,
    read_tables,
    scaling_model,
    shared_server,
    task_runs,
    tflgpu,
)
from servers import running

pytestmark = pytest.mark.slow
TO_THE_VERDICT = ("parse", "reference", "transform", "compile", "validate")


def logs_of(run_id):
    (flow,) = in_shared_server("flow_runs", run_id)
    with prefect_api(shared_server()) as api:
        return api.post("/logs/filter", json={"logs": {"flow_run_id": {"any_": [flow["id"]]}}}).json()


@pytest.fixture(scope="module")
def seen(tmp_path_factory, device):
    """A run of a good model, a wrong one, and one that crashes the driver; and what the API then answers."""
    home = tmp_path_factory.mktemp("stages")
    names = "good", "wrong_kernel", "driver_crash"
    for name in names:
        (home / f"{name}.tflite").write_bytes(scaling_model())
    options = "--benchmark-seconds=0.01", f"--device={device.index}"
    done = tflgpu("run", *(f"{name}.tflite" for name in names), *options, home=home, PYTHONPATH=PLANTED)
    assert done.returncode == 1, done.stderr
    (run_id,) = read_tables(home / "results").runs.run_id
    tasks, logs, artifacts = (
        task_runs(run_id, count=16),
        logs_of(run_id),
        in_shared_server("artifacts", run_id),
    )
    return {"tasks": tasks, "logs": logs, "artifacts": artifacts, "stderr": done.stderr, "home": home}


def test_each_stage_is_a_task_run_and_only_those_that_failed_are_failed(seen):
    def ran(model, *stages, failed=None):
        return {
            f"{stage} {model} (opencl, full, fp32)": "Failed" if stage == failed else "Completed"
            for stage in stages
        }

    assert {name: task["state_name"] for name, task in seen["tasks"].items()} == (
        ran("good", *TO_THE_VERDICT, "benchmark")
        | ran("wrong_kernel", *TO_THE_VERDICT, "diagnose", failed="validate")
        | ran("driver_crash", *TO_THE_VERDICT[:4], failed="compile")
    )


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("validate wrong_kernel", "mismatch: the result of op 0 (MUL) disagrees"),
        ("compile driver_crash", "crashed: the process died of SIGSEGV"),
        ("parse good", "1 of 1 ops on the GPU"),
    ],
)
def test_a_stage_s_message_is_in_its_state_and_its_log(seen, task, message):
    run = seen["tasks"][f"{task} (opencl, full, fp32)"]
    assert message in run["state"]["message"]
    assert any(message in log["message"] for log in seen["logs"] if log["task_run_id"] == run["id"])


def test_the_flow_s_log_has_what_the_terminal_has_and_the_terminal_has_no_log(seen):
    assert "good (opencl, full, fp32): passed" in [
        log["message"] for log in seen["logs"] if not log["task_run_id"]
    ]
    assert "Finished in state" not in seen["stderr"]


def test_the_summary_is_a_table_with_a_link_to_the_dashboard(seen):
    (table,) = (artifact for artifact in seen["artifacts"] if artifact["type"] == "table")
    rows = json.loads(table["data"])
    assert [(row["model"], row["status"]) for row in rows] == [
        ("driver_crash", "crashed"),
        ("wrong_kernel", "mismatch"),
        ("good", "passed"),
    ]
    assert (seen["home"] / "results/report/index.html").as_uri() in table["description"]


def test_a_download_is_a_task_that_is_retried_only_if_that_may_help(tmp_path, device):
    asked = []

    class Flaky(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path.partition("?")[0])
            self.send_response(404 if "gone" in self.path else 200 if len(asked) > 1 else 503)
            self.end_headers()
            self.wfile.write(scaling_model())

    with running(HTTPServer(("127.0.0.1", 0), Flaky)) as host:
        urls = [f"http://{host.place}/{name}.tflite?token=hush" for name in ("flaky", "gone")]
        done = tflgpu("run", *urls, "--benchmark-seconds=0", f"--device={device.index}", home=tmp_path)
    (run_id,) = read_tables(tmp_path / "results").runs.run_id
    tasks, logs = task_runs(run_id, count=8), logs_of(run_id)
    assert "1 passed, 1 error" in done.stdout and "Traceback" not in done.stderr
    assert asked == ["/flaky.tflite", "/flaky.tflite", "/gone.tflite"]
    flaky, gone = (tasks[f"download http://{host.place}/{name}.tflite"] for name in ("flaky", "gone"))
    assert (flaky["state_name"], flaky["run_count"]) == ("Completed", 2)
    assert (gone["state_name"], gone["run_count"]) == ("Failed", 1) and "404" in gone["state"]["message"]
    assert logs and "hush" not in json.dumps([logs, tasks])
