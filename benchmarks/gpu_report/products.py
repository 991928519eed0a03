"""Models of one large product, which show how near the kernels come to the device's peak."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from gpu_report.findings import Row
from tflgpu_core.tflite.editor import GraphEditor

# The op, its input and its weights, the cheapest first.
PRODUCTS = {
    "matmul_1024": ("FULLY_CONNECTED", (1024, 1024), (1024, 1024)),
    "conv3x3_128x128x256": ("CONV_2D", (1, 128, 128, 256), (256, 3, 3, 256)),
    "matmul_4096": ("FULLY_CONNECTED", (4096, 4096), (4096, 4096)),
}


def write_product(name: str, folder: Path) -> Row:
    op, shape, weights_shape = PRODUCTS[name]
    filters, depth = weights_shape[0], math.prod(weights_shape[1:])
    weights = np.random.default_rng(0).standard_normal(weights_shape, np.float32) / math.sqrt(depth)
    graph, result_shape = GraphEditor(), (*shape[:-1], filters)
    result = graph.op(op, graph.input(shape), weights, np.zeros(filters, np.float32), shape=result_shape)
    (path := folder / f"{name}.tflite").write_bytes(graph.build(result))
    return Row(name, "fp32", path, 2 * depth * math.prod(result_shape))
