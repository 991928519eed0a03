"""Has child processes forked by a launcher, whose program is `_child.py`."""

import atexit
import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple


class Ending(NamedTuple):
    code: int
    peak_bytes: int = 0  # Resident.
    over_limit: int = 0  # 1 if it was killed for its memory.


class Child:
    """Closing the lifeline, by any means, kills the process and all that it started."""

    def __init__(self, connection: int, log: int, limit_bytes: int) -> None:
        self._ending: Ending | None = None
        self._lifeline, theirs = socket.socketpair()
        self._lifeline.sendall(min(limit_bytes, sys.maxsize).to_bytes(8))
        with theirs:
            self._own_launcher = launcher.fork([connection, theirs.fileno(), log])

    def wait(self, seconds: float | None = None) -> Ending | None:
        """How it ended, or None if it is still running."""
        watched = select.poll()
        watched.register(self._lifeline, select.POLLIN)
        if self._ending is None and watched.poll(None if seconds is None else seconds * 1e3):
            self._ending = Ending(-signal.SIGKILL)  # Unless its keeper lived to tell.
            with contextlib.suppress(OSError, TypeError):
                self._ending = Ending(*map(int, self._lifeline.recv(64).split()))
        return self._ending

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> int:
        """Ends it, and gives its peak memory in bytes."""
        self.kill()
        ending = self.wait()
        self._lifeline.close()
        if self._own_launcher:
            self._own_launcher.wait()
        return ending.peak_bytes if ending else 0


class _Launcher:
    """Starts afresh when our environment changes, so that a child is as one that we had started."""

    def __init__(self) -> None:
        self.preloaded: frozenset[str] = frozenset()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._inherited: socket.socket | None = None

    def inherit(self, requests: int) -> None:
        """Has a worker's own workers forked by the launcher that forked it, which spares their imports."""
        os.set_inheritable(requests, False)
        self._inherited = socket.socket(fileno=requests)

    def fork(self, descriptors: list[int]) -> subprocess.Popen[bytes] | None:
        """A launcher that preloads nothing saves no time. It ends with this child, and is returned."""
        with self._lock:
            if self._inherited:
                with contextlib.suppress(ConnectionError):  # It has died, or its owner has stopped it.
                    socket.send_fds(self._inherited, [b"!"], [*descriptors, self._inherited.fileno()])
                    return None
            surroundings = dict(os.environ), Path().stat().st_ino, self.preloaded
            if not self._process or self._process.poll() is not None or surroundings != self._surroundings:
                self.stop()
                self._surroundings: object = surroundings
                self._start(log=descriptors[-1])
            if self.preloaded:
                socket.send_fds(self._requests, [b"!"], [*descriptors, self._requests.fileno()])
                return None
            with self._requests:
                socket.send_fds(self._requests, [b"!"], descriptors)
            process, self._process = self._process, None
            return process

    def stop(self) -> None:
        """It ends once it has served what was asked. Its children go on."""
        if self._process:
            with self._requests:
                self._requests.shutdown(socket.SHUT_WR)  # Its children hold the socket too.
            self._process.wait()
            self._process = None

    def _start(self, log: int) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "tflgpu_core.workers._child",
                    str(theirs.fileno()),
                    *sorted(self.preloaded),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


launcher = _Launcher()
atexit.register(launcher.stop)
