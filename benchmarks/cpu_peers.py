"""Times models beside XNNPACK and OpenVINO's CPU plugin, on equally many threads, copies included.

    pip install --no-deps openvino    # Without its telemetry package.
    python benchmarks/cpu_peers.py MODEL_OR_FOLDER...

`export_models.py` makes the full-size models. OpenVINO is timed on float models, in fp32, and counts
only where its outputs are LiteRT's.
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from tflgpu_core import compile_model
from tflgpu_core.errors import TflgpuError
from tflgpu_core.inputs.steps import make_inputs
from tflgpu_core.planning.plan import Plan, make_plan
from tflgpu_core.targets.opencl.runtime.devices import Device, choose_device
from tflgpu_core.targets.timing import alternate, take_turn
from tflgpu_core.tflite.dataflow import is_quantized
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.reader import read_model

_SMALL_MS = 1.0
_NEAR_MS = 0.02  # A small model that is this near to XNNPACK is as good as level.


class Row(NamedTuple):
    model: str
    is_quantized: bool  # In its activations or only in its weights.
    ours_ms: float
    xnnpack_ms: float
    openvino_ms: float | None
    activation_bytes: int

    @property
    def kind(self) -> str:
        return "small" if self.xnnpack_ms < _SMALL_MS else "quantised" if self.is_quantized else "float"

    @property
    def ratio(self) -> float:
        peer = self.openvino_ms if self.kind == "float" else None
        return self.ours_ms / min(self.xnnpack_ms, peer or np.inf)


def openvino_runner(
    path: Path, threads: int, inputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> Callable[[], object] | None:
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    with contextlib.suppress(RuntimeError):
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        found = list(request.infer(inputs).values())
        if all(any(_is_near(each, wanted) for each in found) for wanted in expected):
            return partial(request.infer, inputs)
    return None


def _is_near(found: np.ndarray, wanted: np.ndarray) -> bool:
    error = (
        np.linalg.norm(found.ravel() - wanted.ravel().astype(float)) if found.size == wanted.size else np.inf
    )
    return bool(error <= 1e-2 * np.linalg.norm(wanted) + 1e-4 * np.sqrt(wanted.size))


def _is_quantized(plan: Plan) -> bool:
    tensors = (tensor for graph in plan.model.subgraphs for tensor in graph.tensors)
    return any(is_quantized(tensor) or tensor.details for tensor in tensors)


def measure(path: Path, device: Device, seconds: float) -> Row:
    plan, threads = make_plan(read_model(path)), device.compute_units
    inputs, cpu = make_inputs(plan, 0), CpuRunner(path, "xnnpack", threads)
    ours = compile_model(path, device=device.index)
    sides = {"ours": partial(ours.run, inputs), "xnnpack": partial(cpu.run, inputs)}
    if not _is_quantized(plan) and (run := openvino_runner(path, threads, inputs, cpu.run(inputs))):
        sides["openvino"] = run
    timings = alternate({name: partial(take_turn, run) for name, run in sides.items()}, seconds * len(sides))
    medians = (
        timings[name].median_ms if name in timings else None for name in ("ours", "xnnpack", "openvino")
    )
    return Row(path.stem, _is_quantized(plan), *medians, ours._executable.info.activation_bytes)


def summarize(rows: Sequence[Row]) -> None:
    for kind in ("quantised", "float"):
        if ratios := [row.ratio for row in rows if row.kind == kind]:
            print(
                f"{len(ratios)} {kind}: geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}"
            )
    if small := [row for row in rows if row.kind == "small"]:
        far = [row.ratio for row in small if row.ours_ms - row.xnnpack_ms > _NEAR_MS]
        print(f"{len(small)} small: {len(far)} over {_NEAR_MS} ms behind, worst {max(far, default=0):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each runtime and model")
    arguments = parser.parse_args()
    device, rows = choose_device(arguments.device), []
    print(f"{device.name}, driver {device.driver}, {device.compute_units} threads\n")
    print(
        "| Model | Kind | tflgpu, ms | XNNPACK, ms | OpenVINO, ms | Ratio | Activations, MB |\n|"
        + " --- |" * 7
    )
    for path in (each for given in arguments.models for each in sorted(given.glob("*.tflite")) or [given]):
        try:  # A process for each model, since the peers crash on some.
            with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
                row = pool.submit(measure, path, device, arguments.seconds).result()
        except (TflgpuError, BrokenProcessPool) as error:
            print(f"| `{path.stem}` | Not timed: {error} |", flush=True)
            continue
        times = " | ".join(f"{ms:.3f}" if ms else "" for ms in (row.ours_ms, row.xnnpack_ms, row.openvino_ms))
        print(
            f"| `{row.model}` | {row.kind} | {times} | {row.ratio:.2f} | {row.activation_bytes / 1e6:.1f} |",
            flush=True,
        )
        rows.append(row)
    print()
    summarize(rows)


if __name__ == "__main__":
    main()
