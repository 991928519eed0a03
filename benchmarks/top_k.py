"""Times TOPK_V2 beside LiteRT, for one long row, several, and many short ones.

python benchmarks/top_k.py [--device D]
"""

from __future__ import annotations

import argparse
from functools import partial

import numpy as np

from tflgpu_core import compile_model
from tflgpu_core.targets.opencl.runtime.devices import choose_device
from tflgpu_core.targets.timing import alternate, take_turn
from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.interpreter import CpuRunner

# Rows, their length, and k.
SHAPES = (
    (1, 1000, 5),
    (1, 20_000, 100),
    (1, 50_000, 1),
    (1, 50_000, 40),
    (1, 300_000, 300),
    (64, 1000, 5),
    (16, 32_000, 50),
    (4096, 64, 8),
    (20_000, 8, 2),
)


def top_k_model(rows: int, extent: int, count: int) -> bytes:
    graph = GraphEditor()
    outputs = [graph.tensor((rows, count)), graph.tensor((rows, count), "int32")]
    return graph.build(*graph.op("TOPK_V2", graph.input((rows, extent)), np.int32(count), outputs=outputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    device = choose_device(parser.parse_args().device)
    print(f"{device.name}, driver {device.driver}; LiteRT on {device.compute_units} threads")
    print("  rows  length    k   ours ms  LiteRT ms  ratio  equal")
    for rows, extent, count in SHAPES:
        content = top_k_model(rows, extent, count)
        inputs = [np.random.default_rng(0).normal(size=(rows, extent)).astype(np.float32)]
        ours = compile_model(content, device=device.index)
        cpu = CpuRunner(content, "xnnpack", device.compute_units)
        equal = all(map(np.array_equal, ours.run(inputs), cpu.run(inputs)))
        sides = {"ours": partial(ours.run, inputs), "cpu": partial(cpu.run, inputs)}
        times = alternate({name: partial(take_turn, run) for name, run in sides.items()}, 4)
        mine, theirs = times["ours"].median_ms, times["cpu"].median_ms
        print(
            f"{rows:6} {extent:7} {count:4} {mine:9.3f} {theirs:10.3f} {mine / theirs:6.2f}  {equal}",
            flush=True,
        )


if __name__ == "__main__":
    main()
