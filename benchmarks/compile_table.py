"""Makes the table of compile times and memory in docs/figures.md.

tflgpu bench --cold --json MODEL... > bench.json
python benchmarks/compile_table.py bench.json...
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from tflgpu_core.planning.plan import Plan, make_plan
from tflgpu_core.planning.transform import transform
from tflgpu_core.targets.opencl.codegen.generate import generate
from tflgpu_core.targets.opencl.runtime.devices import choose_device, open_device
from tflgpu_core.targets.opencl.runtime.lifetimes import lifetimes
from tflgpu_core.targets.opencl.runtime.memory import plan_memory
from tflgpu_core.targets.opencl.runtime.program import traits_of
from tflgpu_core.tflite.reader import read_model


class Row(NamedTuple):
    model: str
    cold_s: float
    cold_over_accelerator: float | None  # None where the accelerator did not take the whole model.
    warm_over_cold: float
    memory_over_alive: float


def memory_over_alive(plan: Plan) -> float:
    target = traits_of(open_device(choose_device(None)), None)
    planned = alive = 0
    for graph in transform(plan).graphs:
        blocks = list(lifetimes(generate(graph, target, "fp32")).values())
        planned += sum(plan_memory(blocks, 2**31 - 1).buffer_sizes)
        alive += max(sum(b.size for b in blocks if b.first <= at.first <= b.last) for at in blocks)
    return planned / alive


def make_row(result: dict[str, Any]) -> Row:
    ours, accelerator = result["sides"]["ours"], result["sides"].get("accelerator", {})
    return Row(
        result["model"],
        ours["cold_compile_ms"] / 1e3,
        accelerator.get("cold_ours_over") if accelerator.get("fully_accelerated") else None,
        ours["warm_load_ms"] / ours["cold_compile_ms"],
        memory_over_alive(make_plan(read_model(result["path"]))),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    results = [each for path in parser.parse_args().files for each in json.loads(path.read_text())["models"]]
    rows = sorted(make_row(each) for each in results if "warm_load_ms" in each["sides"]["ours"])
    for row in rows:
        cells = ("" if figure is None else f"{figure:.2f}" for figure in row[1:])
        print(f"| `{row.model}` | {' | '.join(cells)} |")
    for field in Row._fields[2:]:
        if figures := [figure for row in rows if (figure := getattr(row, field))]:
            print(
                f"{field}: geometric mean {geometric_mean(figures):.3f}, worst {max(figures):.3f}, "
                f"of {len(figures)} models"
            )


if __name__ == "__main__":
    main()
