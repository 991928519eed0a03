"""A supervised child process that holds one object and runs its methods, each within a deadline."""

from __future__ import annotations

import contextlib
import operator
import os
import re
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Concatenate, Generic, ParamSpec, Self, TypeVar, cast

from tflgpu_core.errors import StageError
from tflgpu_core.workers._launcher import Child, Ending, launcher
from tflgpu_core.workers.resources import (
    MEMORY_COMPLAINT,
    current_cap,
    in_mib,
    inherited_limits,
    out_of_memory,
)

State = TypeVar("State")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_START_SECONDS = 300.0  # Imports on a cold, busy machine; no model is involved yet.
_SEARCHED_BYTES, _QUOTED_CHARACTERS = 2**16, 2000
# The frames of a traceback or a stack trace, their headings, and LiteRT's greetings.
_CHATTER = re.compile(
    r" (?! what)|Traceback|\*\*\* |INFO:|I\d{4} |WARNING: Logging before|Warning: maxDyn"
    r"|WARNING: \[(?:compiler_plugin|npu_registry)|└ Could not load shared"  # LiteRT's search for NPUs.
)
_LOG_PREFIX = re.compile(r"^[WEF]\d{4} [^]]*\] ")  # Abseil's: the time, the thread and the source line.


class CancelledError(BaseException):
    """The run is stopping, so the worker's end says nothing about its model."""


class Cancellation:
    """Reaches the workers that start inside it, also in threads that inherit the context.

    If the block fails or is interrupted, every thread that waits for one of them is released at once.
    """

    def __init__(self) -> None:
        self.cancelled = False
        self.children: set[Child] = set()

    def __enter__(self) -> Self:
        self._token = _cancellation.set(self)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        _cancellation.reset(self._token)
        if kind:
            self.cancel()

    def cancel(self) -> None:
        self.cancelled = True
        for child in list(self.children):
            child.kill()


_cancellation: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


class Worker(Generic[State]):
    """Any failure of the child is a `StageError`. The child ends with the `with` block or with us."""

    def __init__(
        self, state: State, deadline_seconds: float, environment: Mapping[str, str] | None = None
    ) -> None:
        self._state, self._deadline_seconds = state, deadline_seconds
        self._environment = dict(environment or {})
        self._cancellation = _cancellation.get() or Cancellation()
        self._cap = current_cap()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._log = cleanup.enter_context(tempfile.TemporaryFile("a+b"))
            ours, theirs = socket.socketpair()
            self._connection = cleanup.enter_context(Connection(ours.detach()))
            self._connection.send(os.environ | self._environment)  # Its launcher may be our parent's.
            with theirs:
                self._child = Child(theirs.fileno(), self._log.fileno(), self._cap.limit_bytes)
            cleanup.callback(self._close_child)
            self._cancellation.children.add(self._child)
            cleanup.callback(self._cancellation.children.discard, self._child)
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
        if self._wait().code:
            raise self._crash()

    def _close_child(self) -> None:
        self._cap.peak_bytes = max(self._child.close(), self._cap.peak_bytes)

    def _exchange(self, request: object, seconds: float) -> object:
        self._check_cancelled()
        try:
            self._connection.send(request)
            if not self._connection.poll(seconds):
                raise self._timeout(seconds)
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise self._crash() from None
        except MemoryError:
            raise out_of_memory("the run itself had no room for the arrays that it hands on") from None
        if isinstance(reply, StageError):
            raise reply
        return reply

    def _wait(self) -> Ending:
        if (ending := self._child.wait(self._deadline_seconds)) is None:
            raise self._timeout(self._deadline_seconds)
        return ending

    def _check_cancelled(self) -> None:
        if self._cancellation.cancelled:
            raise CancelledError

    def _timeout(self, seconds: float) -> StageError:
        self._child.kill()
        return StageError(
            "timeout", f"no answer within {seconds:g} s, so the process was killed{inherited_limits()}"
        )

    def _crash(self) -> StageError:
        code, peak_bytes, over_limit = self._wait()
        self._check_cancelled()
        if over_limit:
            limit = in_mib(self._cap.limit_bytes)
            return out_of_memory(f"the process went past its limit of {limit} (see --memory-limit)")
        if code == -signal.SIGKILL:
            held = f"; it had reached {in_mib(peak_bytes)}" if peak_bytes else ""
            return out_of_memory(f"the process died of SIGKILL, as when the kernel has no memory left{held}")
        cause = f"the process exited with code {code}"
        if code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            cause = f"the process died of {name} ({signal.strsignal(-code)})"
        if said := self._last_output():
            cause += f"; its last output: {said}"
        if MEMORY_COMPLAINT.search(said):
            return out_of_memory(cause)
        return StageError("crashed", cause + inherited_limits())

    def _last_output(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _SEARCHED_BYTES))
        lines = self._log.read().decode(errors="replace").splitlines()
        said = [_LOG_PREFIX.sub("", line) for line in lines if line and not _CHATTER.match(line)]
        return " | ".join(line[:_QUOTED_CHARACTERS] for line in said[-2:])


def call_in_worker(seconds: float, function: Callable[..., Result], *args: object) -> Result:
    """One call in a process of its own, which must also end cleanly."""
    with Worker(function, seconds) as worker:
        result: Result = worker.call(operator.call, *args)
        worker.finish()
    return result


def preload(*modules: str) -> None:
    """Has later workers forked from a process that has imported these, and stays until we end."""
    launcher.preloaded = launcher.preloaded.union(modules)
