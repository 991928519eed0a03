"""Checks and times the `gpu` schedule on this machine, beside Google's accelerator, and writes one report."""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

from gpu_report.budget import Budget
from gpu_report.findings import Findings
from gpu_report.markdown import render
from gpu_report.op_suite import PATHS
from gpu_report.products import PRODUCTS
from gpu_report.survey import Scope, survey
from gpu_report.vulkan import driver_environment
from gpu_report.zoo import starter_entries
from tflgpu_core.errors import one_line
from tflgpu_core.workers.resources import usable_cores
from tflgpu_core.workers.worker import preload

_CLOSING_SECONDS = 4  # For the workers to end and the folders to be removed.
_REWRITE_SECONDS = 1
_MOST_JOBS = 16


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds above 0")
    return seconds


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "benchmarks/gpu_report/start.py", description=__doc__, allow_abbrev=False
    )
    add, starter = parser.add_argument, list(starter_entries())
    add("--out", type=Path, default=Path("gpu-report.md"), help="the report; default %(default)s")
    add("--seconds", type=_seconds, default=540.0, help="the budget of the whole run; default 540")
    add("--timeout", type=_seconds, default=120.0, help="when one step or test counts as hung; default 120")
    add(
        "--jobs",
        type=int,
        default=min(usable_cores(), _MOST_JOBS),
        help="workers at once; default %(default)s",
    )
    add("--device", help="an index, gpu, cpu or part of a name")
    add(
        "--same-card",
        action="store_true",
        help="compare although OpenCL and Vulkan name the card differently",
    )
    add("--models", nargs="*", default=starter, metavar="MODEL", help="names in the starter zoo, or files")
    add("--products", nargs="*", default=list(PRODUCTS), choices=PRODUCTS)
    add("--tests", nargs="+", default=PATHS, metavar="PATH", help="the op suite, from the repository's root")
    add("--spent", type=float, default=0.0, help=argparse.SUPPRESS)
    add("--unpacked", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if unknown := [name for name in given.models if name not in starter and not Path(name).is_file()]:
        parser.error(f"{unknown[0]} is neither a file nor in the starter zoo, which has {', '.join(starter)}")
    try:
        given.out.parent.mkdir(parents=True, exist_ok=True)
        given.out.write_text("")
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    return given


def _write(path: Path, text: str) -> None:
    (draft := path.with_name(f"{path.name}.new")).write_text(text, encoding="utf-8")
    draft.replace(path)


def _survey(findings: Findings, scope: Scope, budget: Budget, folder: Path) -> None:
    try:
        survey(findings, scope, budget, folder)
    except Exception as error:
        traceback.print_exc()
        findings.faults.append(f"the report itself stopped: {one_line(error)}")


def main() -> int:
    """This thread only writes, so it keeps the budget even if a driver's process cannot be killed."""
    given = _parse()
    started, bundle = time.monotonic() - given.spent, given.unpacked
    end = started + given.seconds - _CLOSING_SECONDS
    stopped = threading.Event()
    for ending in signal.SIGINT, signal.SIGTERM:
        signal.signal(ending, lambda *_: stopped.set())
    os.environ.update(driver_environment(bundle and bundle / "libraries"))
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin, and each core has a worker.
    preload("gpu_report.survey")
    findings = Findings(given.seconds, vouched_same_card=given.same_card)
    scope = Scope(given.device, given.models, given.products, given.tests, bundle and bundle / "models")
    print(f"Writing {given.out} as results come, for at most {given.seconds:g} s.", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        work = findings, scope, Budget(end, given.timeout, given.jobs), Path(folder)
        (thread := threading.Thread(target=_survey, args=work, daemon=True)).start()
        while thread.is_alive() and not stopped.is_set() and time.monotonic() < end + _CLOSING_SECONDS / 4:
            _write(given.out, render(findings, time.monotonic() - started))
            thread.join(min(_REWRITE_SECONDS, max(end - time.monotonic(), 0.1)))
        findings.ending = "Interrupted" if stopped.is_set() else "Ended"
        _write(given.out, text := render(findings, time.monotonic() - started))
        code = int(stopped.is_set() or not findings.is_success)
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()
    return code


if __name__ == "__main__":
    os._exit(main())  # Waits for no thread. Workers end with this process.
