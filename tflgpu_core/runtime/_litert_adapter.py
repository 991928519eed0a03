"""Asks a child process which adapter Google's GPU accelerator would use. As a module, it is that child."""

from __future__ import annotations

import json
import subprocess
import sys

import numpy as np

from tflgpu_core._errors import DeviceError, InterpreterError

_DEADLINE_SECONDS = 60


def find_adapter() -> str:
    """The adapter's name, once it has computed a sum correctly. Raises `DeviceError` if there is none."""
    command = [sys.executable, "-P", "-m", __spec__.name]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DEADLINE_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        answer = {"fault": f"it did not answer within {_DEADLINE_SECONDS} s"}
    else:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        died = {"fault": f"its process ended with status {done.returncode}: {last_words}"}
        answer = died if done.returncode else json.loads(done.stdout.splitlines()[-1])
    if "fault" in answer:
        raise DeviceError(f"LiteRT's GPU accelerator has no working adapter: {answer['fault']}")
    return answer["adapter"]


def _try_a_sum() -> dict[str, str]:
    from tflgpu_core.runtime._litert_gpu import LiteRtGpuRunner  # Native code, for the child alone.
    from tflgpu_core.tflite._builder import GraphBuilder

    graph, values = GraphBuilder(), np.arange(16, dtype=np.float32).reshape(1, 2, 2, 4)
    x = graph.input(values.shape)
    try:
        runner = LiteRtGpuRunner(graph.build(graph.op("ADD", x, x, shape=x.shape)))
        (doubled,) = runner.run([values])
    except InterpreterError as error:
        return {"fault": "; ".join(str(error).partition(": ")[2].split("; ")[:2])}
    if not runner.fully_accelerated:
        return {"fault": "it left a test model to the CPU"}
    if not np.array_equal(doubled, 2 * values):
        return {"fault": "it computed a test model wrongly"}
    return {"adapter": runner.adapter or "unnamed adapter"}


if __name__ == "__main__":
    print(f"\n{json.dumps(_try_a_sum())}")
