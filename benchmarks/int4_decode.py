"""Times one token of a blockwise int4 language model beside XNNPACK, and weighs its weights on the device.

python benchmarks/int4_decode.py [--device D] [MODEL...]

The generated model has the sizes of SmolLM2-135M and random weights. Its caches are inputs and outputs, as
litert-torch exports them, so both sides copy them at each token. Of a file, the first subgraph is timed.
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core import compile_model
from tflgpu_core.inputs.steps import make_inputs
from tflgpu_core.targets.opencl.runtime.devices import choose_device
from tflgpu_core.targets.timing import alternate, take_turn
from tflgpu_core.tflite.editor import GraphEditor, TensorRef
from tflgpu_core.tflite.interpreter import CpuRunner

LAYERS, WIDTH, HIDDEN, WORDS = 30, 576, 1536, 49152
HEADS, GROUPS, HEAD = 9, 3, 64
BLOCK = 32


class Llama:
    def __init__(self, context: int) -> None:
        self.graph, self.rng, self.context = GraphEditor(), np.random.default_rng(0), context
        self.caches: list[TensorRef] = []

    def build(self) -> bytes:
        graph, table = self.graph, self.weights(WORDS, WIDTH)
        token, start = graph.input((1,), "int32"), graph.input((3,), "int32")
        x = graph.op("EMBEDDING_LOOKUP", token, table, dtype="float32", shape=(1, WIDTH), version=4)
        for _ in range(LAYERS):
            x = self.op("ADD", x, self.attention(self.norm(x), start))
            x = self.op("ADD", x, self.feed_forward(self.norm(x)))
        logits = graph.op("FULLY_CONNECTED", self.norm(x), table, None, shape=(1, WORDS), version=12)
        return graph.build(logits, *self.caches)

    def weights(self, rows: int, depth: int) -> TensorRef:
        graph, rng = self.graph, self.rng
        scales = graph.constant(rng.uniform(0.1, 0.3, (rows, depth // BLOCK)) / depth**0.5, "float16")
        low, high = rng.integers(-7, 8, (2, rows * depth // 2), np.int8) & 15
        tensor = graph.tensor((rows, depth), "int4", data=(low | high << 4).tobytes())
        graph.table.tensors[tensor.index].quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(scales.index, -1, BLOCK),
        )
        return tensor

    def op(self, name: str, x: TensorRef, *others: object, **options: object) -> TensorRef:
        result: TensorRef = self.graph.op(name, x, *others, **{"shape": x.shape, **options})
        return result

    def dense(self, x: TensorRef, depth: int, units: int) -> TensorRef:
        return self.op("FULLY_CONNECTED", x, self.weights(units, depth), None, shape=(1, units), version=12)

    def reshape(self, x: TensorRef, *shape: int) -> TensorRef:
        return self.op("RESHAPE", x, shape, shape=shape)

    def norm(self, x: TensorRef) -> TensorRef:
        power = self.op("MEAN", self.op("MUL", x, x), [1], keep_dims=True, shape=(1, 1))
        scaled = self.op("MUL", x, self.op("RSQRT", self.op("ADD", power, 1e-5)))
        return self.op("MUL", scaled, self.rng.uniform(0.5, 1.5, WIDTH))

    def attention(self, x: TensorRef, start: TensorRef) -> TensorRef:
        queries = self.reshape(self.dense(x, WIDTH, WIDTH), GROUPS, HEADS // GROUPS, HEAD)
        for _ in ("keys", "values"):
            row = self.reshape(self.dense(x, WIDTH, GROUPS * HEAD), GROUPS, 1, HEAD)
            cache = self.graph.input((GROUPS, self.context, HEAD))
            self.caches.append(self.op("DYNAMIC_UPDATE_SLICE", cache, row, start))
        keys, values = self.caches[-2:]
        scores = self.op(
            "BATCH_MATMUL", queries, keys, adj_y=True, shape=(GROUPS, HEADS // GROUPS, self.context)
        )
        mixed = self.op(
            "BATCH_MATMUL", self.op("SOFTMAX", scores, beta=HEAD**-0.5), values, shape=queries.shape
        )
        return self.dense(self.reshape(mixed, 1, WIDTH), WIDTH, WIDTH)

    def feed_forward(self, x: TensorRef) -> TensorRef:
        gate = self.dense(x, WIDTH, HIDDEN)
        gated = self.op("MUL", self.op("MUL", gate, self.op("LOGISTIC", gate)), self.dense(x, WIDTH, HIDDEN))
        return self.dense(gated, HIDDEN, WIDTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("models", nargs="*", type=Path)
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    models = {f"generated, a cache of {context}": Llama(context).build for context in (64, 512)}
    print(f"{device.name}, driver {device.driver}; XNNPACK on {device.compute_units} threads")
    print("| Model | File, MB | Weights over file | tflgpu, ms | XNNPACK, ms | Ratio | Logits apart |")
    for name, build in ({path.stem: path.read_bytes for path in arguments.models} or models).items():
        ours = compile_model(content := build(), device=device.index)
        cpu, inputs = CpuRunner(content, "xnnpack", device.compute_units), make_inputs(ours._plan, 0)
        found, expected = ours.run(inputs)[0], cpu.run(inputs)[0]
        sides = {"ours": partial(ours.run, inputs), "cpu": partial(cpu.run, inputs)}
        times = alternate({side: partial(take_turn, run) for side, run in sides.items()}, 6)
        mine, theirs = times["ours"].median_ms, times["cpu"].median_ms
        weights = ours._executable.info.constant_bytes / len(content)
        print(
            f"| {name} | {len(content) / 1e6:.1f} | {weights:.2f} "
            f"| {mine:.1f} | {theirs:.1f} | {mine / theirs:.2f} "
            f"| {np.linalg.norm(found - expected) / np.linalg.norm(expected):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
