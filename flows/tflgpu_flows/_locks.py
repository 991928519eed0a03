"""Gives benchmarks the machine to themselves, across all the runs of one user."""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tflgpu_flows._places import cache_folder


@contextmanager
def machine_lock(*, exclusive: bool) -> Iterator[None]:
    """All enter through a turnstile, so a waiting benchmark holds back later work and is not starved."""
    with ExitStack() as held:
        with _flock("turnstile", fcntl.LOCK_EX):
            held.enter_context(_flock("machine", fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH))
        yield


@contextmanager
def _flock(name: str, mode: int) -> Iterator[None]:
    # The host is in the name because several machines may share a home folder.
    with (cache_folder("locks") / f"{socket.gethostname()}.{name}").open("a+") as file:
        fcntl.flock(file, mode)
        yield
