"""Measures what the host spends on each launch beyond the driver's own call, with launches one by one.

    python benchmarks/host_share.py [--device D] [MODEL...]

A run's processor time is split into the time inside calls that enqueue or wait, and the rest, which is ours.
PyOpenCL's wrapping of a launch counts as ours too: it is timed against the same from C, which needs `cc`.
"""

from __future__ import annotations

import argparse
import ctypes
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter, thread_time
from unittest import mock

import numpy as np
import pyopencl as cl

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import call
from tflgpu_core.graph.ir import Graph
from tflgpu_core.graph.loops import Carry, Trace
from tflgpu_core.passes.pipeline import run_passes
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.planning.transform import transform
from tflgpu_core.targets.opencl.runtime import direct
from tflgpu_core.targets.opencl.runtime.devices import choose_device, open_device
from tflgpu_core.targets.opencl.runtime.program import Program, traits_of
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.tflite.synthetic import recurrent_model
from tflgpu_kernels.primitives.formula import FLOAT32
from tflgpu_kernels.schedules import loop

_ROUNDS, _LAUNCHES = 9, 2000
_DRIVER_CALLS = [
    (cl, "enqueue_nd_range_kernel"),
    *((cl._cl, f"_enqueue_{kind}_buffer") for kind in ("read", "write", "copy")),
    *((cl.CommandQueue, name) for name in ("flush", "finish")),
]
_FROM_C = """
#include <stddef.h>
typedef int Enqueue(void *, void *, unsigned, void *, size_t *, size_t *, unsigned, void *, void *);
void launch(Enqueue *enqueue, void *queue, void *kernel, int count) {
  size_t one = 1;
  while (count--) enqueue(queue, kernel, 1, 0, &one, &one, 0, 0, 0);
}
"""


def wrapping_seconds(device: cl.Device) -> float:
    """What a launch takes more from Python than from C. The queue is held up meanwhile."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/launch.so"]
        subprocess.run(command, input=_FROM_C, text=True, check=True)
        from_c = ctypes.CDLL(f"{folder}/launch.so").launch
    context = cl.Context([device])
    queue, kernel = cl.CommandQueue(context), cl.Program(context, "kernel void nothing() {}").build().nothing
    handles = (ctypes.c_void_p(each.int_ptr) for each in (queue, kernel))
    arguments = ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel, *handles, _LAUNCHES

    def from_python() -> None:
        for _ in range(_LAUNCHES):
            cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,), None)

    def seconds(launch: Callable[[], object]) -> float:
        gate = cl.UserEvent(context)
        cl.enqueue_barrier(queue, [gate])
        started = perf_counter()
        launch()
        taken = perf_counter() - started
        gate.set_status(cl.command_execution_status.COMPLETE)
        queue.finish()
        return taken / _LAUNCHES

    return statistics.median(
        seconds(from_python) - seconds(lambda: from_c(*arguments)) for _ in range(_ROUNDS)
    )


def own_seconds(run: Callable[[], object]) -> tuple[int, float]:
    """The launches of a run, and the processor time outside the driver, less what measuring it takes."""
    inside, calls, launches = 0.0, 0, 0

    def timed(real: Callable[..., object], is_launch: bool) -> Callable[..., object]:
        def wrapper(*arguments: object, **keywords: object) -> object:
            nonlocal inside, calls, launches
            calls, launches = calls + 1, launches + is_launch
            started = thread_time()
            result = real(*arguments, **keywords)
            inside += thread_time() - started
            return result

        return wrapper

    nothing, started = timed(tuple, False), thread_time()
    for _ in range(_LAUNCHES):
        nothing()
    measuring, inside, calls = (thread_time() - started - inside) / _LAUNCHES, 0.0, 0
    with ExitStack() as stack:
        for owner, name in _DRIVER_CALLS:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), "kernel" in name)))
        started = thread_time()
        run()
        return launches, thread_time() - started - inside - calls * measuring


def open_loop() -> Graph:
    """A recurrence that ends when a counter, which the input starts, reaches 500."""
    b, weights = Builder(), np.random.default_rng(0).uniform(-0.1, 0.1, (2, 64, 64)).astype(FLOAT32)
    initial = [b.input((1,), FLOAT32), b.input((1, 64), FLOAT32)]
    initial.insert(0, b.compute(initial[0] < 500))
    trace = Trace(b)
    _, count, state = current = [b.input(each.shape, each.dtype) for each in initial]
    for matrix in weights:
        state = b.compute(call("tanh", b.matmul(state, b.constant(matrix))))
    following = [b.compute(count + 1 < 500), b.compute(count + 1), state]
    finals, _ = trace.close(list(map(Carry, initial, current, following)), [], [], None)
    return run_passes(b.graph(initial[1:], finals[1:]))[0]


def graphs(paths: list[Path]) -> Iterator[tuple[str, Graph]]:
    def lowered(source: Path | bytes) -> Graph:
        return transform(make_plan(read_model(source))).graphs[0]

    for kind in ("lstm", "gru"):
        yield (
            f"{kind.upper()}, 500 steps",
            lowered(recurrent_model(kind, steps=500, batch=1, inputs=32, cells=32)),
        )
    yield "A loop that ends by its data", open_loop()
    yield from ((f"`{path.stem}`", lowered(path)) for path in paths)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device")
    parser.add_argument("models", nargs="*", type=Path)
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    opened = open_device(device)
    wrapping = wrapping_seconds(opened)
    print(f"{device.name}, driver {device.driver}. PyOpenCL adds {wrapping * 1e6:.1f} µs to a launch.\n")
    print("| Model | Launches | Host's share of each, µs |\n| --- | ---: | ---: |")
    with (
        mock.patch.dict(loop._FLOPS_PER_LAUNCH, gpu=-1),
        mock.patch.object(direct, "record", lambda *_: None),
    ):
        for name, graph in graphs(arguments.models):
            (executor,) = Program([graph], opened, traits_of(opened, "gpu"), "fp32").executors
            run = partial(executor.run, [np.zeros(each.shape, each.dtype) for each in executor.code.inputs])
            run()
            launches, seconds = sorted(own_seconds(run) for _ in range(_ROUNDS))[_ROUNDS // 2]
            print(f"| {name} | {launches:,} | {(seconds / launches + wrapping) * 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    main()
