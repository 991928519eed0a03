"""Sets Prefect up for a run: no telemetry, and a temporary server unless the user has one."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock

from tflgpu_core._errors import UsageError
from tflgpu_flows._job import JobEndedError, explain
from tflgpu_flows._places import cache_folder
from tflgpu_flows._progress import announce
from tflgpu_flows._worker import Worker

_START_SECONDS = 300.0  # The first start creates the database.
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
# These poll the database while benchmarks run, and serve only deployments, workers and automations.
_NEEDLESS_SERVICES = (
    "CANCELLATION_CLEANUP",
    "CLEANUP_RECONCILER",
    "FOREMAN",
    "LATE_RUNS",
    "PAUSE_EXPIRATIONS",
    "REPOSSESSOR",
    "SCHEDULER",
    "TRIGGERS",
)


@contextmanager
def prefect_session() -> Iterator[None]:
    """Enter this before anything imports Prefect, which reads its settings then."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    # A proxy cannot reach our loopback address.
    bypassed = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    os.environ["no_proxy"] = bypassed if bypassed == "*" else f"{bypassed},127.0.0.1".lstrip(",")
    if "PREFECT_LOGGING_LEVEL" not in os.environ:
        logging.disable()  # Prefect logs each failure with its traceback; we report them ourselves.

    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import get_current_settings, temporary_settings

    with ExitStack() as stack:
        if get_current_settings().api.url is None:
            stack.enter_context(temporary_settings({"api.url": stack.enter_context(_temporary_server())}))
        _check_server()
        stack.callback(EventsWorker.drain_all, timeout=10)
        stack.callback(APILogWorker.drain_all, timeout=10)
        yield


def _check_server() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise UsageError(
                f"cannot reach the Prefect server at {client.api_url} ({explain(error)}); "
                "without PREFECT_API_URL, a run needs none"
            )


@contextmanager
def _temporary_server() -> Iterator[str]:
    """Prefect's ephemeral server, in a worker: so it is silent, outlives a Ctrl-C and dies with us."""
    announce("Starting a temporary Prefect server")
    settings = {f"PREFECT_SERVER_SERVICES_{service}_ENABLED": "false" for service in _NEEDLESS_SERVICES}
    with ExitStack() as stack:
        try:
            worker = stack.enter_context(Worker(_Server(), _START_SECONDS, settings))
            with FileLock(
                cache_folder("locks") / "prefect"
            ):  # Two first starts would both create the tables.
                url = worker.call(_Server.start)
        except JobEndedError as failure:
            raise UsageError(
                f"the temporary Prefect server did not start: {failure.message}; "
                "an empty folder as PREFECT_HOME gives it a new database"
            ) from failure
        yield url


class _Server:
    def start(self) -> str:
        import uvicorn
        from prefect.server.api.server import create_app

        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(create_app(ephemeral=True), log_level="error", lifespan="on"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise SystemExit(1)  # The supervisor then quotes the server's last words.
            time.sleep(0.05)
        return f"http://127.0.0.1:{listener.getsockname()[1]}/api"
