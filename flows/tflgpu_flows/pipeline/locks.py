"""Locks among all the runs of one user on a machine. Each ends with its process."""

import fcntl
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from tflgpu_core.errors import UsageError
from tflgpu_flows.paths import cache_folder


@contextmanager
def machine_lock(*, exclusive: bool) -> Iterator[None]:
    """Gives benchmarks the machine to themselves. All enter through a turnstile, so none is starved."""
    with ExitStack() as held:
        with _flock("turnstile", fcntl.LOCK_EX):
            held.enter_context(_flock("machine", fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH))
        yield


@contextmanager
def claim(run_id: str) -> Iterator[None]:
    """Keeps `--resume` away from a run that is still going."""
    with ExitStack() as held:
        try:
            file = held.enter_context(_flock(run_id, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise UsageError(f"cannot resume: run {run_id} is still going") from None
        held.callback(file.unlink, missing_ok=True)
        yield


def is_claimed(run_id: str) -> bool:
    with suppress(UsageError), claim(run_id):
        return False
    return True


def claims_id() -> bytes:
    """Equal for the processes that see each other's claims, which a host's name does not tell."""
    with _flock("id", fcntl.LOCK_EX) as path:
        if not path.read_bytes():
            path.write_text(uuid.uuid4().hex)
        return path.read_bytes()


@contextmanager
def _flock(name: str, mode: int) -> Iterator[Path]:
    # The host is in the name because several machines may share a home folder.
    path = cache_folder("locks") / f"{socket.gethostname()}.{quote(name, safe='')}"
    with path.open("a+") as file:
        fcntl.flock(file, mode)
        yield path
