"""The program behind every `Worker`: `python -m tflgpu_core.workers._child SOCKET [MODULE…]`.

Importing the compiler takes half a second, so a launcher imports the modules once and then forks.
It never loads a driver. For each worker it forks a keeper, which forks the child and reports its exit code on
the supervisor's lifeline. The keeper kills the child's process group once the lifeline closes, as it does
when the supervisor dies, or once the child holds more memory than it may.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import resource
import select
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from tflgpu_core.errors import InvalidModelError, StageError, one_line
from tflgpu_core.workers._launcher import launcher
from tflgpu_core.workers.resources import MEMORY_COMPLAINT, anonymous_bytes, out_of_memory

_PR_SET_PDEATHSIG = 1
# Bytes a second. A child far below its cap is seldom looked at, which spares a benchmark.
_FASTEST_GROWTH = 10e9
_LEAST_PAUSE_SECONDS = 0.01
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def _launch(requests: socket.socket, preloaded: list[str]) -> int:
    """Returns in each child, with the descriptor of its connection."""
    gc.disable()  # Imports leave little garbage.
    for module in preloaded:
        with contextlib.suppress(Exception):  # The child that needs it reports why.
            importlib.import_module(module)
    gc.freeze()  # A collection would make each child copy every page.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        connection, lifeline, log, *shared = descriptors
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            keeper = os.getpid()
            limit_bytes = int.from_bytes(os.read(lifeline, 8))
            if child := os.fork():
                for descriptor in (connection, *shared):
                    os.close(descriptor)
                _keep(child, lifeline, limit_bytes)
            os.setpgid(0, 0)
            _die_with(keeper)
            os.close(lifeline)
            os.dup2(log, 1)
            os.dup2(log, 2)
            if shared:
                launcher.inherit(*shared)
            return connection
        for descriptor in descriptors:
            os.close(descriptor)
    if not preloaded:
        with contextlib.suppress(ChildProcessError):
            os.wait()
    os._exit(0)


def _keep(child: int, lifeline: int, limit_bytes: int) -> NoReturn:
    over_limit = threading.Event()

    def kill() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)

    def watch() -> None:
        closing = select.poll()
        closing.register(lifeline, select.POLLIN)
        while (room := limit_bytes - anonymous_bytes(child)) >= 0:
            if closing.poll(1e3 * min(max(room / _FASTEST_GROWTH, _LEAST_PAUSE_SECONDS), 1)):
                break
        else:
            over_limit.set()
        kill()

    with contextlib.suppress(OSError):
        os.setpgid(child, child)
    threading.Thread(target=watch, daemon=True).start()
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    kill()  # Whatever it started, such as a driver's linker, while its id cannot yet be reused.
    _, status, usage = os.wait4(child, 0)
    ending = os.waitstatus_to_exitcode(status), usage.ru_maxrss * _MAXRSS_UNIT, over_limit.is_set()
    with contextlib.suppress(OSError):
        os.write(lifeline, b"%d %d %d" % ending)
    os._exit(0)


def _die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)


def _serve(connection: Connection) -> None:
    os.environ.update(connection.recv())
    state = connection.recv()
    connection.send(None)
    while True:
        try:
            method, args, kwargs = connection.recv()
        except EOFError:
            return
        try:
            reply = method(state, *args, **kwargs)
        except StageError as end:
            reply = end
        except Exception as error:
            reply = _ending_of(error)
        connection.send(reply)


def _ending_of(error: Exception) -> StageError:
    cause = one_line(error)
    if isinstance(error, InvalidModelError):
        return StageError("invalid", cause)
    if isinstance(error, MemoryError) or MEMORY_COMPLAINT.search(f"{cause} {error.__cause__!r}"):
        return out_of_memory(cause)
    return StageError("error", cause)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an expected result, not worth gigabytes.
    descriptor = _launch(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    with contextlib.suppress(OSError):  # If memory runs out, the kernel should end a worker and not the run.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.set_inheritable(descriptor, False)
    _serve(Connection(descriptor))
