"""The order of the work, and each part's share of the time.

The zoo may take 45% of the time, the large products a quarter of what is left, and the op suite the rest.
Models and products that were cut get what the op suite leaves.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_report.budget import Budget, OutOfTimeError
from gpu_report.findings import Findings, Row
from gpu_report.measuring import Measurer
from gpu_report.op_suite import run_op_suite
from gpu_report.products import write_product
from gpu_report.zoo import HEADLINE_MODEL, fetch_starter_zoo, starter_entries, write_synthetic_models
from tflgpu_core.errors import StageError
from tflgpu_core.options import PRECISIONS
from tflgpu_core.targets.litert_gpu.target import find_adapter
from tflgpu_core.targets.opencl.roofline import measure_roofline
from tflgpu_core.targets.opencl.runtime.devices import find_device

# Each of what is left when its part starts. The op suite may have all the rest.
_PROBE_SHARE, _ZOO_SHARE, _PRODUCTS_SHARE = 0.25, 0.45, 0.25


@dataclass(frozen=True)
class Scope:
    device: str | None
    models: Sequence[str]  # Names in the starter zoo, or files.
    products: Sequence[str]
    tests: Sequence[str]
    bundled_models: Path | None


def survey(findings: Findings, scope: Scope, budget: Budget, folder: Path) -> None:
    """What the op suite leaves of the budget goes to the rows that were cut."""
    _probe(findings, scope.device, budget)
    paths = _find_models(findings, scope, budget.share(_PROBE_SHARE), folder)
    names = sorted(paths, key=lambda name: (name != HEADLINE_MODEL, paths[name].stat().st_size))
    findings.models = [Row(name, precision, paths[name]) for precision in PRECISIONS for name in names]
    measurer = Measurer(findings)
    measurer.measure(findings.models, budget.share(_ZOO_SHARE))
    findings.products = [write_product(name, folder) for name in scope.products]
    measurer.measure(findings.products, budget.share(_PRODUCTS_SHARE))
    run_op_suite(findings, scope.tests, budget)
    measurer.measure([*findings.models, *findings.products], budget)


def _probe(findings: Findings, wanted: str | None, budget: Budget) -> None:
    try:
        findings.device, passed_over = budget.call_once(find_device, wanted)
        findings.notes += passed_over
        findings.roofline = budget.share(_PROBE_SHARE).call_once(measure_roofline, findings.device)
    except StageError as error:
        findings.faults.append(f"{'measuring the roofline' if findings.device else 'OpenCL'}: {error}")
    except OutOfTimeError:
        findings.notes.append("Time ran out while OpenCL was probed")
    try:
        findings.adapter = budget.share(_PROBE_SHARE).call_once(find_adapter)
    except StageError as error:
        findings.notes.append(str(error))
    except OutOfTimeError:
        findings.notes.append("Time ran out while the accelerator was probed")


def _find_models(findings: Findings, scope: Scope, budget: Budget, folder: Path) -> dict[str, Path]:
    starter, folder = starter_entries(), scope.bundled_models or folder
    paths = {name: folder / f"{name}.tflite" if name in starter else Path(name) for name in scope.models}
    write_synthetic_models(folder)
    missing = tuple(name for name, path in paths.items() if not path.exists())
    problems = dict.fromkeys(missing, "it is not in the bundle" if scope.bundled_models else "time ran out")
    if missing and not scope.bundled_models:
        with contextlib.suppress(OutOfTimeError):
            try:
                problems = budget.call_once(fetch_starter_zoo, folder, missing)
            except StageError as error:
                problems = dict.fromkeys(missing, str(error))
    for why in dict.fromkeys(problems.values()):
        names = ", ".join(name for name, own in problems.items() if own == why)
        findings.notes.append(f"Models left out ({why[:100]}): {names}")
    return {name: path for name, path in paths.items() if name not in problems}
