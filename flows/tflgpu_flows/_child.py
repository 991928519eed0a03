"""The program behind every `Worker`: `python -m tflgpu_flows._child SOCKET`.

Importing the compiler takes half a second, so one launcher does that and then forks. It never loads a driver.
For each worker it forks a keeper, which forks the child, reports its exit code on the supervisor's lifeline,
and kills its process group once the lifeline closes, as it does when the supervisor dies.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import resource
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from tflgpu_core._errors import InvalidModelError
from tflgpu_flows._job import JobEndedError, explain

_PR_SET_PDEATHSIG = 1
_PRELOADED = ("tflgpu_flows._stages", "tflgpu_flows._references")


def _launch(requests: socket.socket) -> int:
    """Returns in each child, with the descriptor of its connection."""
    for module in _PRELOADED:
        with contextlib.suppress(Exception):  # The child that needs it reports why.
            importlib.import_module(module)
    gc.freeze()  # A collection would make each child copy every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        connection, lifeline, log = descriptors
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            keeper = os.getpid()
            if child := os.fork():
                os.close(connection)
                _keep(child, lifeline)
            os.setpgid(0, 0)
            _die_with(keeper)
            os.close(lifeline)
            os.dup2(log, 1)
            os.dup2(log, 2)
            return connection
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _keep(child: int, lifeline: int) -> NoReturn:
    def kill() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)

    def kill_on_close() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        kill()

    with contextlib.suppress(OSError):
        os.setpgid(child, child)
    threading.Thread(target=kill_on_close, daemon=True).start()
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    kill()  # Whatever it started, such as a driver's linker, while its id cannot yet be reused.
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        os.write(lifeline, b"%d" % code)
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
        except JobEndedError as end:
            reply = end
        except Exception as error:
            reply = JobEndedError(
                "invalid" if isinstance(error, InvalidModelError) else "error", explain(error)
            )
        connection.send(reply)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an expected result, not worth gigabytes.
    descriptor = _launch(socket.socket(fileno=int(sys.argv[1])))
    with contextlib.suppress(OSError):  # If memory runs out, the kernel should end a worker and not the run.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.set_inheritable(descriptor, False)
    _serve(Connection(descriptor))
