"""Runs the command line as a user does."""

import atexit
import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import pandas as pd
import psutil

from models import ModelBuilder
from tflgpu_flows.deploy.server import temporary_server
from tflgpu_flows.deploy.session import NO_TELEMETRY
from tflgpu_flows.results.schemas import SCHEMAS

CHECKOUT = Path(__file__).parents[2]
PLANTED = str(Path(__file__).with_name("planted"))
TFLGPU = str(Path(sys.executable).with_name("tflgpu"))


def environment(home, **extra):
    """Keeps the user's own Prefect server, database and caches out of it."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "TFLGPU_DEBUG"))
    }
    return inherited | {"PREFECT_HOME": str(home / "prefect"), "XDG_CACHE_HOME": str(home / "cache"), **extra}


def _environment_for(command, home, extra):
    """Flows report to the shared Prefect server. With `PREFECT_API_URL=None` one starts its own."""
    if "PREFECT_API_URL" not in extra and command[1:2] in (["run"], ["convert"]):
        extra = extra | {"PREFECT_API_URL": shared_server()}
    return environment(home, **{name: value for name, value in extra.items() if value is not None})


@functools.cache
def shared_server():
    """A server's start costs more than most runs, so one lasts as long as the tests do."""
    atexit.register((stack := contextlib.ExitStack()).close)
    return stack.enter_context(prefect_server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))


def tflgpu(*arguments, home, program=TFLGPU, **extra):
    command = [program, *map(str, arguments)]
    done = subprocess.run(
        command,
        cwd=home,
        env=_environment_for(command, home, extra),
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert "Traceback" not in done.stdout + done.stderr
    return done


@contextlib.contextmanager
def started(*command, home, log="log.txt", **extra):
    """A process of ours in the background, with its output in a file."""
    command = list(map(str, command))
    with (
        (home / log).open("a") as file,
        subprocess.Popen(
            command,
            cwd=home,
            env=_environment_for(command, home, extra),
            stdout=file,
            stderr=file,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores it.
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def prefect_server(home, **extra):
    """The address of a server for one test's own records or settings."""
    with mock.patch.dict(os.environ, environment(home, **extra), clear=True), contextlib.ExitStack() as stack:
        os.environ.update(NO_TELEMETRY)
        url = stack.enter_context(temporary_server())
        running = stack.pop_all()
    with running:
        yield url


class _Patient(httpx.HTTPTransport):
    def handle_request(self, request):
        """Prefect's server answers 503 while its database is busy, and its own client then asks again."""
        deadline = time.monotonic() + 120
        while (
            response := super().handle_request(request)
        ).status_code == 503 and time.monotonic() < deadline:
            response.close()
            time.sleep(0.2)
        return response


def prefect_api(url):
    return httpx.Client(base_url=url, transport=_Patient(), trust_env=False, timeout=120)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def descendants_of(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def read_tables(folder):
    return SimpleNamespace(**{table: pd.read_parquet(folder / table) for table in SCHEMAS})


def scaling_model():
    m = ModelBuilder()
    x = m.input((1, 16), name="x")
    return m.build(m.op("MUL", x, 1.25, shape=x.shape))


def squeezing_model(name="x"):
    """The accelerator refuses SQUEEZE, for which the converter has a cure."""
    m = ModelBuilder()
    y = m.op("SQUEEZE", m.op("NEG", m.input((1, 1, 8), name=name)), shape=(1, 8), squeeze_dims=[1])
    return m.build(m.op("ABS", y))


def large_sum():
    """Each of the terms is within fp16's range, and so is the result."""
    m = ModelBuilder()
    terms = m.op("ADD", m.op("ABS", m.op("MUL", m.input((16, 32)), 4e3)), 2100.0)
    return m.build(m.op("MUL", m.op("SUM", terms, [1], shape=(16,)), 0.125))


def wait_until(condition, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(pause)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def in_shared_server(kind, run_id):
    """What the shared server holds of one run: its `flow_runs`, `task_runs` or `artifacts`."""
    with prefect_api(shared_server()) as api:
        return api.post(f"/{kind}/filter", json={"flow_runs": {"name": {"any_": [run_id]}}}).json()


def task_runs(run_id, count):
    """A run's task runs by name, once the shared server has recorded the end of that many."""
    found = {}

    def have_ended():
        found.update({task["name"]: task for task in in_shared_server("task_runs", run_id)})
        return sum(task["state_type"] in ("COMPLETED", "FAILED") for task in found.values()) >= count

    wait_until(have_ended, seconds=60, pause=0.5)
    return found
