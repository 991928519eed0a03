"""Spreads the op suite over workers."""

from __future__ import annotations

import contextlib
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpu_report import op_tests
from gpu_report.budget import Budget, OutOfTimeError
from gpu_report.findings import NOT_RUN, Findings, Outcome
from tflgpu_core.errors import StageError
from tflgpu_core.targets.opencl.runtime.devices import Device

_TEMPLATES = "tests/kernels/test_templates.py"
PATHS = ("tests/ops", _TEMPLATES)
_RANKS = {"tests/ops/test_convolution.py": -2, _TEMPLATES: -1}  # These come first.
_CASES_PER_JOB = 96  # As many as share a build.


def precision_of(test: str) -> str:
    return "fp16" if re.search(r"gpu-fp16|test_templates\.py::test_half", test) else "fp32"


def run_op_suite(findings: Findings, paths: Sequence[str], budget: Budget) -> None:
    if not findings.device:
        return
    try:
        findings.op_tests = dict.fromkeys(
            budget.call_once(op_tests.collect, paths, findings.device.index), Outcome()
        )
    except StageError as error:
        findings.faults.append(f"cannot collect the op suite: {error}")
    except OutOfTimeError:
        return
    budget.for_each(partial(_run, findings, findings.device, budget), _jobs(findings.op_tests))


def _jobs(tests: Iterable[str]) -> list[list[str]]:
    """Each holds tests of one file and precision. The files take turns."""
    functions = defaultdict[tuple[str, str], list[str]](list)
    for test in tests:
        functions[op_tests.function_of(test), precision_of(test)].append(test)
    files = defaultdict[tuple[str, str], list[list[str]]](list)
    for (function, precision), cases in functions.items():
        file = function.partition("::")[0]
        jobs, size = files[file, precision], 1 if file == _TEMPLATES else _CASES_PER_JOB
        for build in (cases[first : first + size] for first in range(0, len(cases), size)):
            if not jobs or len(jobs[-1]) + len(build) > size:
                jobs.append([])
            jobs[-1] += build
    ranked = [
        ((_RANKS.get(file, 0), turn, file), job)
        for (file, _), jobs in files.items()
        for turn, job in enumerate(jobs)
    ]
    return [job for _, job in sorted(ranked, key=lambda pair: pair[0])]


def _run(findings: Findings, device: Device, budget: Budget, tests: list[str]) -> None:
    """After a crash or a hang, a new worker goes on with the next test function."""
    unhurried = replace(budget, step_seconds=math.inf)  # Each test has a deadline of its own.
    while tests:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (log := Path(folder, "outcomes")).touch()
            ending: Outcome | None = None
            with contextlib.suppress(OutOfTimeError):
                try:
                    unhurried.call_once(op_tests.run, tests, device.index, budget.step_seconds, log)
                    ending = Outcome("error", "pytest ended without running it")
                except StageError as error:
                    hung = Outcome("timeout", f"no result within {budget.step_seconds:g} s")
                    ending = hung if "SIGALRM" in error.message else Outcome(error.status, error.message)
            outcomes = op_tests.read_log(log)
        done = {test: outcome for test, outcome in outcomes.items() if outcome.status != op_tests.RUNNING}
        findings.op_tests.update(done)
        if not ending or not (tests := [test for test in tests if test not in done]):
            return
        culprit = next((test for test in tests if test in outcomes), tests[0])
        alike = [test for test in tests if op_tests.function_of(test) == op_tests.function_of(culprit)]
        findings.op_tests.update(dict.fromkeys(alike, Outcome(NOT_RUN, "a case before it ended the process")))
        findings.op_tests[culprit] = ending
        tests = [test for test in tests if test not in alike]
