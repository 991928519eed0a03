"""`tflgpu schedule`, with the Prefect server that it starts."""

import json
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pandas as pd
import psutil
import pytest

from commands import (
    TFLGPU,
    descendants_of,
    free_port,
    is_running,
    prefect_api,
    scaling_model,
    started,
    tflgpu,
    wait_until,
)

pytestmark = pytest.mark.slow
MODEL = '[[models]]\npath = "scale.tflite"\n'


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("", "has no [schedule] table"),
        ('schedule.cron = "at two"', "is not a cron expression"),
        ('schedule = { cron = "0 2 * * *", timezone = "Mars/Olympus" }', "no time zone"),
        ('schedule.cron = "0 2 * * *"\nmatrix.precisions = ["fp8"]', "there is no precision"),
    ],
)
def test_a_mistake_stops_it_at_once(tmp_path, table, cause):
    (tmp_path / "zoo.toml").write_text(f"{table}\n{MODEL}")
    done = tflgpu("schedule", "zoo.toml", home=tmp_path)
    assert done.returncode == 2 and cause in done.stderr


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    posts = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret", posts
        server.shutdown()


def test_it_fires_gates_takes_submissions_and_outlasts_its_server(tmp_path, device, webhook):
    (url, posts), port = webhook, free_port()
    api = prefect_api(f"http://127.0.0.1:{port}/api")
    head = f"""
        name = "nights"
        matrix.devices = [{device.index}]
        run = {{ out = "tables", benchmark_seconds = 0 }}
        schedule = {{ cron = "* * * * * */10", timezone = "europe/berlin", port = {port} }}
        gate.webhook = "${{HOOK}}"
    """
    (tmp_path / "scale.tflite").write_bytes(scaling_model())
    (tmp_path / "zoo.toml").write_text(head + MODEL)

    def flow_runs(state):
        query = {"flow_runs": {"state": {"type": {"any_": [state]}}}}
        return api.post("/flow_runs/filter", json=query).json()

    def until(condition):
        def happened():
            assert process.poll() is None, (tmp_path / "log.txt").read_text()
            try:
                return condition()
            except httpx.TransportError:
                return False

        wait_until(happened, seconds=400, pause=1)

    with api, started(TFLGPU, "schedule", "zoo.toml", home=tmp_path, HOOK=url) as process:
        until(lambda: flow_runs("COMPLETED"))
        assert pd.read_parquet(tmp_path / "tables/models").status[0] == "passed" and not posts
        assert flow_runs("COMPLETED")[0]["name"].startswith("nights 20")
        (tmp_path / "next.toml").write_text(head + MODEL + 'keep_on_cpu = ["MUL"]')
        (tmp_path / "next.toml").replace(tmp_path / "zoo.toml")
        until(lambda: flow_runs("FAILED"))
        assert "the gate found regressions" in flow_runs("FAILED")[0]["state"]["message"]
        assert "cpu_only" in posts[0]["text"]
        summaries = api.post("/artifacts/filter", json={}).json()
        assert any(each["key"] == "tflgpu-nights" and "New regressions" in each["data"] for each in summaries)
        (tmp_path / "zoo.toml").write_text("[[")
        until(lambda: "not valid TOML" in posts[-1]["text"])
        deployment = api.get("/deployments/name/tflgpu-nightly/nights").json()
        assert deployment["schedules"][0]["schedule"]["timezone"] == "Europe/Berlin"
        api.post(f"/deployments/{deployment['id']}/pause_deployment").raise_for_status()
        until(lambda: not flow_runs("RUNNING") and not flow_runs("PENDING"))

        (server,) = (
            child
            for child in psutil.Process(process.pid).children(recursive=True)
            if any(each.status == "LISTEN" and each.laddr == ("127.0.0.1", port) for each in sockets(child))
        )
        server.kill()
        wait_until(lambda: not is_running(server.pid))
        until(lambda: api.get("/health").is_success)
        assert "<html" in httpx.get(f"http://127.0.0.1:{port}/", trust_env=False, follow_redirects=True).text

        submit = "deployment", "run", "tflgpu-run/nights", '--param=paths=["scale.tflite"]', "--param=seed=7"
        prefect = Path(sys.executable).with_name("prefect")
        done = tflgpu(
            *submit, home=tmp_path, program=prefect, PREFECT_API_URL=str(api.base_url), DO_NOT_TRACK="1"
        )
        assert done.returncode == 0, done.stdout + done.stderr
        until(lambda: any(run["name"].startswith("scale-") for run in flow_runs("COMPLETED")))
        children = descendants_of(process.pid)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 0
    wait_until(lambda: not any(map(is_running, children)), seconds=10)
    runs = pd.read_parquet(tmp_path / "tables/runs").sort_values("started_at")
    assert runs[runs.ad_hoc].seed.tolist() == [7]
    nights = runs[~runs.ad_hoc]
    assert not (nights.started_at < nights.finished_at.shift()).any()
    log = (tmp_path / "log.txt").read_text()
    assert "secret" not in log + "".join(runs.config_json) and "Traceback" not in log


def sockets(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []
