"""Tells the webhook when a gated run or a schedule cannot go on, since silence means that all is well.

A process that is killed can say nothing, so a child waits for its end. Run as a program, this is that child.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def watching(
    url: str | None, killed: str = "it was killed outright, perhaps for lack of memory"
) -> Iterator[None]:
    """Posts why the block fails, or `killed` if the process dies inside it."""
    if not url:
        yield
        return
    from tflgpu_flows.addresses import explain

    child = None
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # It must outlast a signal to the whole group.
        )
        assert child.stdin
        child.stdin.write(json.dumps([url, killed]).encode())  # A command line would show the secret.
        child.stdin.flush()
        yield
    except BaseException as error:
        report_failure(url, explain(error) if isinstance(error, Exception) else "it was told to stop")
        raise
    finally:
        if child:
            child.kill()
            child.communicate()


def report_failure(url: str | None, cause: str) -> None:
    from tflgpu_flows.progress import announce
    from tflgpu_flows.regressions.webhook import notify_failure

    if url and (fault := notify_failure(url, cause)):
        announce(f"Nobody was told: {fault}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all that a dead service leaves.
    report_failure(*json.load(sys.stdin))
