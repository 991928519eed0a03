"""The program that a `Worker` runs: `python -m tflgpu_flows._child SOCKET PARENT_PID`."""

import ctypes
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection

from tflgpu_core._errors import InvalidModelError
from tflgpu_flows._job import JobEndedError, explain

_PR_SET_PDEATHSIG = 1


def _die_with(parent: int) -> None:
    """The kernel does the killing, since a thread of ours cannot run while native code holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)


def _serve(connection: Connection) -> None:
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
    descriptor, parent = map(int, sys.argv[1:])
    _die_with(parent)
    os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an expected result, not worth gigabytes.
    _serve(Connection(descriptor))
