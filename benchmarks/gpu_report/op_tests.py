"""Runs pytest inside a worker. Outcomes go to a file as they come, so that a crash loses none."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import signal
from collections import Counter
from collections.abc import Collection, Generator, Sequence
from pathlib import Path

import pytest

from gpu_report.findings import NOT_RUN, Outcome
from gpu_report.start import ROOT
from tflgpu_core.errors import StageError, one_line

RUNNING = "running"
_ON_GPU_SCHEDULE = re.compile(r"\[.*\bgpu\b")
_MOST_REPEATS = 3  # Cases share a build, which each would try again.


def collect(paths: Sequence[str], device_index: int) -> list[str]:
    """The ids of the tests that use the `gpu` schedule."""
    collector = _Collector()
    code = _pytest(collector, device_index, "--collect-only", *paths)
    if code or not collector.ids:
        cause = (
            "; ".join(collector.errors[:3]) or f"pytest ended with code {code} and {len(collector.ids)} tests"
        )
        raise StageError("error", cause)
    return collector.ids


def run(ids: Sequence[str], device_index: int, test_seconds: float, log: Path) -> None:
    """Runs tests of one file. The process dies of SIGALRM if one of them hangs."""
    _pytest(
        _Recorder(set(ids), test_seconds, log),
        device_index,
        f"--basetemp={log}.tmp",
        ids[0].partition("::")[0],
    )


def read_log(log: Path) -> dict[str, Outcome]:
    outcomes = {}
    for line in log.read_text().splitlines():
        with contextlib.suppress(ValueError):  # A kill may cut the last line.
            test, status, message = json.loads(line)
            outcomes[test] = Outcome(status, message)
    return outcomes


def _pytest(plugin: object, device_index: int, *arguments: str) -> int:
    os.environ["TFLGPU_TEST_DEVICE"] = str(device_index)  # It also decides which tests there are.
    os.chdir(ROOT)
    os.environ.pop("PYTEST_ADDOPTS", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return int(pytest.main(["-q", "-m", "", "-p", "no:cacheprovider", "--tb=line", *arguments], [plugin]))


class _Collector:
    def __init__(self) -> None:
        self.ids: list[str] = []
        self.errors: list[str] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(f"{report.nodeid}: {report.longreprtext.splitlines()[-1]}")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.ids = [_id_of(item) for item in session.items if _ON_GPU_SCHEDULE.search(item.name)]


class _Recorder:
    def __init__(self, ids: Collection[str], test_seconds: float, log: Path) -> None:
        self._ids, self._test_seconds, self._log = ids, test_seconds, log
        self._test, self._outcome = "", Outcome()
        self._errors = Counter[str]()  # For each test function, how many cases in a row raised an error.

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if _id_of(item) in self._ids]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        self._test = _id_of(item)
        if self._errors[function_of(self._test)] < _MOST_REPEATS:
            return None
        self._write(Outcome(NOT_RUN, "the cases before it raised errors"))
        return True

    def pytest_runtest_logstart(self) -> None:
        self._outcome = Outcome("passed")
        self._write(Outcome(RUNNING))
        signal.alarm(math.ceil(self._test_seconds))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.skipped:
            self._outcome = Outcome("skipped")
        elif report.failed:
            error = call.excinfo.value if call.excinfo else AssertionError(report.longreprtext)
            self._outcome = Outcome(
                "failed" if isinstance(error, AssertionError) else "error", one_line(error)
            )
        return report

    def pytest_runtest_logfinish(self) -> None:
        signal.alarm(0)
        self._write(self._outcome)
        function = function_of(self._test)
        self._errors[function] = self._errors[function] + 1 if self._outcome.status == "error" else 0

    def _write(self, outcome: Outcome) -> None:
        with self._log.open("a") as file:
            print(json.dumps([self._test, *outcome]), file=file)


def function_of(test: str) -> str:
    return test.partition("[")[0]


def _id_of(item: pytest.Item) -> str:
    """As pytest's own, but it always starts with the file's path from the repository's root."""
    return f"{os.path.relpath(item.path, ROOT)}::{item.nodeid.partition('::')[2]}"
