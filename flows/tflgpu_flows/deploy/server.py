"""Prefect's server in a worker: so it is silent, outlives a Ctrl-C and dies with us."""

import gc
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import copy_context

import httpx
from filelock import FileLock

from tflgpu_core.errors import StageError, UsageError
from tflgpu_core.workers.worker import Cancellation, CancelledError, Worker
from tflgpu_flows.paths import cache_folder
from tflgpu_flows.progress import announce

_START_SECONDS = 300.0  # The first start creates the database.
_CHECK_SECONDS, _ANSWER_SECONDS = 2.0, 120.0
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
_LAST_WORDS = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "NOTSET"}  # Its supervisor quotes them if it dies.
_LASTING_SETTINGS = {
    "PREFECT_UI_API_URL": "/api",
    # The database says that a run's slot is taken, and only its lease frees it. By default that is in
    # memory, so a server that died during a run would cancel every later one.
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
}


@contextmanager
def temporary_server() -> Iterator[str]:
    """The address of an ephemeral server."""
    announce("Starting a temporary Prefect server")
    settings = {f"PREFECT_SERVER_SERVICES_{service}_ENABLED": "false" for service in _NEEDLESS_SERVICES}
    with _serving(0, settings, ephemeral=True) as port:
        yield _api_url(port)


@contextmanager
def supervised_server(port: int) -> Iterator[str]:
    """The address of a whole server, with its UI and scheduler, restarted if it dies or hangs."""
    supervisor = _Supervisor(port)
    announce("Starting a Prefect server")
    with supervisor.cancellation:
        thread = threading.Thread(target=copy_context().run, args=[supervisor.keep_up], daemon=True)
        thread.start()
    try:
        supervisor.first_start.result()
        yield _api_url(supervisor.port)
    finally:
        supervisor.stopping.set()
        supervisor.cancellation.cancel()
        thread.join(_CHECK_SECONDS)


class _Supervisor:
    def __init__(self, port: int) -> None:
        self.port, self.first_start = port, Future[None]()
        self.stopping, self.cancellation = threading.Event(), Cancellation()

    def keep_up(self) -> None:
        pause = _CHECK_SECONDS
        while not self.stopping.is_set():
            settings = _LASTING_SETTINGS | {"PREFECT_UI_STATIC_DIRECTORY": str(cache_folder("ui"))}
            try:
                with _serving(self.port, settings, ephemeral=False) as self.port:
                    if not self.first_start.done():
                        self.first_start.set_result(None)
                    pause = _CHECK_SECONDS
                    self._watch()
            except CancelledError:
                return
            except (UsageError, OSError) as error:
                if not self.first_start.done():
                    self.first_start.set_exception(error)
                    return
                announce(f"Trying again in {pause:g} s: {error}")
                self.stopping.wait(pause)
                pause = min(2 * pause, 60)

    def _watch(self) -> None:
        with httpx.Client(trust_env=False, timeout=_ANSWER_SECONDS) as client:
            while not self.stopping.wait(_CHECK_SECONDS):
                try:
                    client.get(f"{_api_url(self.port)}/health", headers={"Connection": "close"})
                except httpx.TransportError:
                    if not self.stopping.is_set():
                        announce("The Prefect server gives no answer; starting it again")
                    return


def _api_url(port: int) -> str:
    return f"http://127.0.0.1:{port}/api"


@contextmanager
def _serving(port: int, settings: dict[str, str], ephemeral: bool) -> Iterator[int]:
    with ExitStack() as stack:
        try:
            worker = stack.enter_context(Worker(_Server(), _START_SECONDS, settings | _LAST_WORDS))
            with FileLock(cache_folder("locks") / "prefect"):  # Two first starts would both create tables.
                port = worker.call(_Server.start, port, ephemeral)
        except StageError as failure:
            raise UsageError(
                f"the Prefect server did not start: {failure.message}; "
                "an empty folder as PREFECT_HOME gives it a new database"
            ) from failure
        yield port


class _Server:
    """Lives in the child."""

    def start(self, port: int, ephemeral: bool) -> int:
        gc.disable()  # A tenth of the start would go on searching the imported modules for garbage.
        import uvicorn
        from prefect.server.api.server import create_app

        listener = socket.create_server(("127.0.0.1", port))
        app = create_app(ephemeral=ephemeral)
        gc.freeze()
        gc.enable()
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise SystemExit(1)  # The supervisor then quotes the server's last words.
            time.sleep(0.05)
        return int(listener.getsockname()[1])
