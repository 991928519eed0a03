"""Plants secrets in every kind of address, and looks for them wherever tflgpu writes.

Each secret ends in MARK. The servers check the logins, so a run that passes has used them.
"""

import base64
import json
import os
import signal
import sqlite3
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from commands import (
    TFLGPU,
    free_port,
    large_sum,
    prefect_api,
    prefect_server,
    read_tables,
    scaling_model,
    started,
    wait_until,
)
from servers import ftp_store, webhook_server
from zoos import serving, sha, table, zipped

MARK = "Zq7Zq7"
LOGIN, QUERY = f"user{MARK}:word{MARK}", f"?token=query{MARK}"
# All that a user can turn on: tracebacks, and the libraries' logs, of which Prefect stores its own.
VERBOSE = {
    "TFLGPU_DEBUG": "1",
    "PREFECT_LOGGING_LEVEL": "DEBUG",
    "PREFECT_LOGGING_ROOT_LEVEL": "INFO",
}

SPY = """
import pickle, sys
loads = pickle.loads
def telling(content, **options):
    print("unpickled", bytes(content), file=sys.stderr)
    return loads(content, **options)
pickle.loads = telling
"""


def guarded(content):
    def answer(handler):
        basic = f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        allowed = handler.headers["Authorization"] == basic and handler.path.endswith(QUERY)
        handler.reply(*((200, content) if allowed else (401,)))

    return answer


def text_of(path):
    """Parquet is compressed; the bytes of anything else, Prefect's database too, speak for themselves."""
    if path.suffix == ".parquet":
        return repr(pq.read_table(path).to_pylist())
    return path.read_bytes().decode("latin-1")


def leaks(texts):
    return [
        (where, text[max(0, at - 150) : at + 30]) for where, text in texts if (at := text.find(MARK)) >= 0
    ]


@pytest.fixture
def world(tmp_path):
    """The servers and a home. Once the test is over, all that was said or written is searched."""
    with ExitStack() as stack:
        files, hook = stack.enter_context(serving()), stack.enter_context(webhook_server())
        store = stack.enter_context(ftp_store(tmp_path / "store", f"word{MARK}"))
        files.files |= {
            "/scale.tflite": guarded(scaling_model()),
            "/sum.tflite": guarded(large_sum()),
            "/two.task": guarded(zipped({"a.tflite": scaling_model(), "b.tflite": large_sum()})),
            "/page.tflite": guarded(b"<html>Please log in</html>"),
            "/moved.tflite": lambda handler: handler.reply(
                302, headers={"Location": f"/gone?s=signed{MARK}"}
            ),
        }
        said = []

        def call(*arguments, **extra):
            extra = {"PREFECT_API_URL": None} | extra  # Its own server's database is searched too.
            with started(TFLGPU, *arguments, home=tmp_path, log=f"said-{len(said)}.txt", **extra) as process:
                process.wait(600)
            said.append((tmp_path / f"said-{len(said)}.txt").read_text())
            return process.returncode, said[-1]

        yield SimpleNamespace(
            home=tmp_path,
            call=call,
            files=files,
            url=lambda name: f"{files.url.replace('//', f'//{LOGIN}@')}/{name}{QUERY}",
            store=store,
            out=f"ftp://{LOGIN}@{store.place}/results",
            hook=hook,
            webhook=f"http://{LOGIN}@{hook.place}/hooks/path{MARK}{QUERY}",
        )
        written = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "zoo.toml"]
        texts = [(path, f"{path} {text_of(path)}") for path in written]
        assert not leaks([*texts, ("webhook", json.dumps(hook.posts))])


def in_prefect(home, query):
    with closing(sqlite3.connect(home / "prefect/prefect.db")) as database:
        return "\n".join(str(row) for row in database.execute(query))


@pytest.mark.slow
def test_a_run_that_works_and_one_that_breaks_off(world, device):
    home, call, shown = world.home, world.call, f"ftp://{world.store.place}/results"
    (home / "zoo.toml").write_text(
        f'gate.webhook = "{world.webhook}"\nrun.out = "{world.out}"\n'
        + table(url=world.url("sum.tflite"), sha256=sha(large_sum()))
    )
    urls = [world.url(name) for name in ("scale.tflite", "absent.tflite", "page.tflite", "moved.tflite")]
    with prefect_server(home, PREFECT_SERVER_API_AUTH_STRING=LOGIN) as api:
        settings = VERBOSE | {"PREFECT_API_URL": api.replace("//", f"//{LOGIN}@")}
        options = f"--device={device.index}", "--benchmark-seconds=0", f"--out={world.out}"

        world.store.is_full = lambda path: path.endswith("-000003.models")
        code, said = call("run", *urls, *options, **settings)
        assert code == 1 and "Traceback" in said and "552 no room for the owner of ***" in said, said
        world.store.is_full = lambda path: False
        code, said = call("run", "--resume", *options)
        assert code == 2 and "give its whole address again" in said, said
        code, said = call("run", "--resume", *urls, *options, **settings)
        assert code == 1 and "Resuming run" in said and f"are in {shown}\n" in said, said
        models = read_tables(home / "store/results").models.set_index("model")
        assert models.status.to_dict() == {
            "scale": "passed",
            "absent": "error",
            "page": "invalid",
            "moved": "error",
        }
        assert models.path["scale"] == f"{world.files.url}/scale.tflite"
        assert (
            models.message["absent"] == f"cannot download {world.files.url}/absent.tflite: HTTP 404 Not Found"
        )

        # The mismatch has a diagnosis, whose files name their place in the store. Nothing is verified.
        world.hook.status = 404
        code, said = call("run", "zoo.toml", "--precision=fp16", *options[:2], **settings)
        assert code == 1 and f"Its files are in {shown}/diagnoses/" in said, said
        assert "HTTP Request: POST *** " in said and "the webhook answered with status 404" in said
        assert world.hook.posts[0]["error"] == "no model was verified (opencl: 1 mismatch)"
    assert "552 no room" in in_prefect(home, "select message from flow_run_state")
    assert "552 no room" in in_prefect(home, "select message from log")
    assert call("diff", world.out, f"--webhook={world.webhook}")[0] == 0
    assert call("report", world.out) == (0, f"{shown}/report/index.html\n")
    assert f"{world.files.url}/absent.tflite" in "".join(
        map(text_of, home.glob("store/results/report/*.html"))
    )


def test_commands_for_one_model_fetch_a_url(world, device):
    code, said = world.call("inspect", world.url("two.task:a.tflite"), "--json")
    assert code == 0 and json.loads(said)["gpu_ops"] == 1
    code, said = world.call(
        "diagnose", world.url("sum.tflite"), "--precision=fp16", f"--device={device.index}"
    )
    assert (
        code == 1
        and said.startswith("sum (opencl, fp16")
        and (world.home / "diagnosis/diagnosis.json").exists()
    )


@pytest.mark.slow
def test_bench_fetches_a_url(world, device):
    code, said = world.call(
        "bench", world.url("scale.tflite"), "--seconds=0", "--json", f"--device={device.index}"
    )
    assert code == 0 and json.loads(said)["models"][0]["model"] == "scale"


@pytest.mark.slow
def test_calls_that_fail(world):
    url, closed = world.url, f"127.0.0.1:{free_port()}"
    for arguments, cause in [
        (["inspect", url("absent.tflite")], "HTTP 404"),
        (["inspect", url("two.task")], f"Pick one, as in {world.files.url}/two.task:a.tflite"),
        (["diagnose", url("a.tflite"), url("b.tflite")], "unexpected extra argument"),
        (["inspect", f"http://me:one{MARK}/two{MARK}@{closed}/a.tflite"], "%2F"),
        (["inspect", f"http:/{LOGIN}@{closed}/a.tflite"], "expected an address like"),
        (["inspect", f"{LOGIN}@{closed}/a.tflite"], f"cannot download {closed}/a.tflite: expected"),
        (["run", f"{closed}/a.tflite{QUERY}"], f"cannot download {closed}/a.tflite: expected"),
        (["inspect", f"ftp://{LOGIN}@{closed}/a.tflite"], f"cannot download ftp://{closed}/a.tflite"),
        (["run", url("zoo.toml")], "a zoo file must be on this machine"),
        (["run", f"--model-folder={url('models')}"], "must be on this machine"),
        (["diagnose", url("scale.tflite"), f"--out={world.out}"], "must be on this machine"),
        (["run", f"--out=ftp://me:wrong{MARK}@{world.store.place}/results"], "530 *** is wrong"),
        (
            ["diff", f"ftp://me:one{MARK}/two{MARK}@{closed}/results"],
            f"cannot use the address ftp://{closed}/",
        ),
        (["diff", f"simplecache::{world.out}"], "there is no results folder at simplecache::ftp://127"),
        (["report", f"nowhere://{LOGIN}@{closed}/results{QUERY}"], "Protocol not known"),
    ]:
        code, said = world.call(*arguments, TFLGPU_DEBUG="1")
        assert code and cause in said, said


@pytest.mark.slow
def test_servers_that_cannot_be_reached(world):
    (world.home / "m.tflite").write_bytes(scaling_model())
    closed = f"127.0.0.1:{free_port()}"
    for arguments, settings, cause in [
        (
            ["run", "m.tflite"],
            {"PREFECT_API_URL": f"http://{LOGIN}@{closed}/api"},
            "cannot reach the Prefect",
        ),
        (["run", "m.tflite"], {"PREFECT_API_URL": f"http://{closed}/api{QUERY}"}, "cannot reach the Prefect"),
        (["run", "m.tflite", f"--dask=tcp://{LOGIN}@{closed}"], {}, f"Dask scheduler at tcp://{closed} "),
        (["schedule", world.url("zoo.toml")], {}, "must be on this machine"),
    ]:
        code, said = world.call(*arguments, **VERBOSE, **settings)
        assert code and cause in said, said


@pytest.mark.slow
def test_a_run_on_a_cluster(world, device):
    home, port, dask = world.home, free_port(), Path(sys.executable).with_name("dask")
    scheduler = f"tcp://127.0.0.1:{port}"
    loopback = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
    # The worker logs all that it unpickles. It needs Prefect's login, which is another.
    (home / "sitecustomize.py").write_text(SPY)
    spy = {"PYTHONPATH": os.pathsep.join([str(home), os.environ.get("PYTHONPATH", "")])}
    with (
        prefect_server(home, PREFECT_SERVER_API_AUTH_STRING="worker:for-prefect") as api,
        started(dask, "scheduler", f"--port={port}", *loopback, home=home),
        started(
            dask, "worker", scheduler, "--no-nanny", f"--local-directory={home}", *loopback, home=home, **spy
        ),
    ):
        options = f"--dask={scheduler}", f"--out={world.out}", f"--device={device.index}", "--precision=fp16"
        settings = VERBOSE | {"PREFECT_API_URL": api.replace("//", "//worker:for-prefect@")}
        code, said = world.call("run", world.url("sum.tflite"), *options, **settings)
    assert code == 1 and "1 mismatch" in said, said
    assert "unpickled" in (home / "log.txt").read_text()
    (diagnosis,) = home.glob("store/results/diagnoses/*/diagnosis.json")
    assert f"ftp://{world.store.place}/results/diagnoses" in diagnosis.read_text()


@pytest.mark.slow
def test_a_schedule_reaches_its_store_and_tells_the_webhook_when_it_cannot(world, device):
    home, port = world.home, free_port()
    (home / "zoo.toml").write_text(f"""
        matrix.devices = [{device.index}]
        run.benchmark_seconds = 0
        schedule = {{ cron = "0 0 29 2 *", port = {port} }}
        gate.webhook = "$HOOK"
        {table(url=world.url("scale.tflite"), sha256=sha(scaling_model()))}
    """)
    command = TFLGPU, "schedule", "zoo.toml", f"--out={world.out}"
    with (
        prefect_api(f"http://127.0.0.1:{port}/api") as api,
        started(*command, home=home, HOOK=f"{world.webhook}\n", **VERBOSE) as process,
    ):

        def end_of(flow, **parameters):
            wait_until(lambda: api.get(f"/deployments/name/{flow}/zoo").is_success, pause=1)
            deployment = api.get(f"/deployments/name/{flow}/zoo").json()["id"]
            run = api.post(f"/deployments/{deployment}/create_flow_run", json={"parameters": parameters})
            assert run.is_success, run.text
            run = run.json()
            wait_until(lambda: api.get(f"/flow_runs/{run['id']}").json()["end_time"], pause=1)
            return api.get(f"/flow_runs/{run['id']}").json()["state_type"]

        wait_until(lambda: process.poll() is not None or "Serving" in (home / "log.txt").read_text())
        assert end_of("tflgpu-nightly") == end_of("tflgpu-run", paths=["zoo.toml"]) == "COMPLETED"
        assert read_tables(home / "store/results").models.status.tolist() == ["passed", "passed"]
        world.store.password = "changed"
        assert end_of("tflgpu-nightly") == "FAILED"
        assert f"ftp://{world.store.place}/results" in world.hook.posts[0]["error"]
        # Prefect stores what is submitted before tflgpu sees it, so this secret is of another spelling.
        end_of("tflgpu-run", paths=[f"{world.files.url}/a.tflite?token=submitted"])
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 0
    parameters = in_prefect(home, "select parameters from flow_run")
    assert "/a.tflite" in parameters and "submitted" not in parameters
