"""A supervised child process that holds one object and runs its methods, each within a deadline."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

from tflgpu_flows._job import JobEndedError

State = TypeVar("State")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_START_SECONDS = 300.0  # Imports on a cold, busy machine; no model is involved yet.
_QUOTED_BYTES = 400

_living: set[Worker[Any]] = set()
_cancelled = threading.Event()


class CancelledError(BaseException):
    """The run is stopping, so the worker's end says nothing about its model."""


@contextlib.contextmanager
def cancelling_workers_on_error() -> Iterator[None]:
    """If the block fails or is interrupted, every thread that waits for a worker is released at once."""
    _cancelled.clear()
    try:
        yield
    except BaseException:
        _cancelled.set()
        for worker in list(_living):
            if worker.cancellable:
                worker.kill()
        raise


class Worker(Generic[State]):
    """Any failure of the child is a `JobEndedError`. The child ends with the `with` block or with us."""

    def __init__(
        self,
        state: State,
        deadline_seconds: float,
        environment: Mapping[str, str] | None = None,
        *,
        cancellable: bool = True,
    ) -> None:
        self.cancellable = cancellable
        self._state, self._deadline_seconds = state, deadline_seconds
        self._environment = {**os.environ, **(environment or {})}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._log = cleanup.enter_context(tempfile.TemporaryFile("a+b"))
            ours, theirs = socket.socketpair()
            self._connection = cleanup.enter_context(Connection(ours.detach()))
            with theirs:
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-m",
                        "tflgpu_flows._child",
                        str(theirs.fileno()),
                        str(os.getpid()),
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    env=self._environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            cleanup.callback(self._process.wait)
            cleanup.callback(self.kill)
            _living.add(self)
            cleanup.callback(_living.discard, self)
            self._exchange(self._state, _START_SECONDS)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def call(
        self,
        method: Callable[Concatenate[State, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        return cast(Result, self._exchange((method, args, kwargs), self._deadline_seconds))

    @contextlib.contextmanager
    def allowing(self, more_seconds: float) -> Iterator[None]:
        usual = self._deadline_seconds
        self._deadline_seconds += more_seconds
        try:
            yield
        finally:
            self._deadline_seconds = usual

    def finish(self) -> None:
        """Lets the child exit by itself, and fails unless it does so cleanly."""
        self._connection.close()
        if self._wait():
            raise self._crash()

    def kill(self) -> None:
        """Ends the child and whatever it started, such as a driver's linker."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _exchange(self, request: object, seconds: float) -> object:
        self._check_cancelled()
        try:
            self._connection.send(request)
            if not self._connection.poll(seconds):
                raise self._timeout(seconds)
            reply = self._connection.recv()
        except (EOFError, OSError):
            self._wait()
            raise self._crash() from None
        if isinstance(reply, JobEndedError):
            raise reply
        return reply

    def _wait(self) -> int:
        try:
            return self._process.wait(self._deadline_seconds)
        except subprocess.TimeoutExpired:
            raise self._timeout(self._deadline_seconds) from None

    def _check_cancelled(self) -> None:
        if self.cancellable and _cancelled.is_set():
            raise CancelledError

    def _timeout(self, seconds: float) -> JobEndedError:
        self.kill()
        return JobEndedError("timeout", f"no answer within {seconds:g} s, so the process was killed")

    def _crash(self) -> JobEndedError:
        self._check_cancelled()
        code = self._process.returncode
        cause = f"the process exited with code {code}"
        if code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            cause = f"the process died of {name} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL:
            cause += ", perhaps for lack of memory"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _QUOTED_BYTES))
        lines = self._log.read().decode(errors="replace").splitlines()
        # Indented lines are the frames of a traceback, and INFO is LiteRT's greeting.
        said = [line for line in lines if line and not line.startswith((" ", "Traceback", "INFO:"))]
        return JobEndedError(
            "crashed", f"{cause}; its last output: {' | '.join(said[-2:])}" if said else cause
        )
