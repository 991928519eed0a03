"""Runs every kernel template on odd shapes against the IR's NumPy semantics."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
from integer_products import integer_products, packed_products

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import call
from tflgpu_core.graph.interpret import interpret
from tflgpu_core.graph.loops import scan
from tflgpu_core.passes.pipeline import run_passes
from tflgpu_core.targets.opencl.runtime.program import Program, traits_of
from tflgpu_core.targets.opencl.runtime.residents import Residents
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, INT64
from tflgpu_kernels.primitives.kinds import (
    Conv,
    Depthwise,
    MatMul,
    Merge,
    PackedMatMul,
    Pool,
    Resample,
    Scan,
    Softmax,
    TopK,
    Window,
)
from tflgpu_kernels.schedules import chain
from tflgpu_kernels.schedules.families import FAMILIES


def _gpu(family, units, work_group):
    sizes = {"compute_units": units, "max_work_group": work_group, "local_memory": 32768}
    return {"schedule": "gpu", "family": FAMILIES[family], **sizes}


# What each one changes of the device's description, and so which tiles the schedules choose.
TARGETS = {
    "avx2": {"schedule": "cpu", "vector_width": 8, "compute_units": 4},
    "avx2, launched": {
        "schedule": "cpu",
        "vector_width": 8,
        "compute_units": 2,
        "is_cpu": True,
        "dispatched": False,
    },
    "avx512": {"schedule": "cpu", "vector_width": 16, "compute_units": 4},
    "small gpu": _gpu("nvidia", 1, 256),
    "large gpu": _gpu("nvidia", 128, 256),
    "narrow gpu": _gpu("intel", 16, 64) | {"local_memory": 16384},
    "phone gpu": _gpu("adreno", 1, 32),
}


def sample_graph(inner=False):
    """`inner` makes the operands of the heavy primitives results, which fp16 stores as halves."""
    b, rng = Builder(), np.random.default_rng(0)
    data = {}

    def given(values):
        array = b.input(values.shape, values.dtype)
        data[array] = values
        return array

    def random(*shape):
        return rng.uniform(-1, 1, shape).astype(FLOAT32)

    def head(primitive, *constants):
        """With a bias, a residual that has padded channels, and an activation."""
        operands = [
            b.compute(-given(random(size))) if inner else given(random(size))
            for size in primitive.operand_sizes[: len(primitive.operand_sizes) - len(constants)]
        ]
        y = b.emit(primitive, [*operands, *map(b.constant, constants)], FLOAT32)
        residual = b.pad(given(random(*y.shape[:-1], y.shape[-1] - 3)), [(0, 0)] * (y.rank - 1) + [(1, 2)])
        return b.compute(call("max", y + b.constant(random(y.shape[-1])) + residual, -1))

    def recurrence(batch, cells):
        weights = b.constant(random(cells, cells) / cells)

        def step(carried, rows):
            h = b.compute(b.matmul(carried[0], weights) + rows[0] - b.reduce("max", carried[1], [1]))
            return [h, carried[0]], [h, h * 2]

        state = [given(random(batch, cells)), b.constant(random(batch, cells))]
        finals, stacks = scan(b, step, state, [given(random(3, batch, cells))])
        return *finals, *stacks

    def block(window):
        """Three convolutions that the cpu schedule runs line by line."""
        x = head(Conv((2, 25, 9, 3), Window((1, 1), (25, 9)), 11), random(3 * 11))
        x = b.emit(Depthwise(x.shape, window), [x, b.constant(random(9 * 11))], FLOAT32)
        return b.emit(
            Conv(x.shape, Window((1, 1), window.output), 5), [x, b.constant(random(11 * 5))], FLOAT32
        )

    def packed(primitive):
        _, words, blocks, *_ = primitive.operand_sizes
        scales = (random(blocks) / 2**primitive.bits).astype(np.float16)
        zero_points = [rng.integers(-2, 2, blocks, np.int8)] * primitive.has_zero_points
        return head(primitive, rng.integers(-(2**31), 2**31, words, np.int32), scales, *zero_points)

    def scatters(rows, combiner, ascending):
        """The second may overwrite its operand, and the first may not."""
        x, at = given(random(2, 7, 11)), given(np.array(rows, INT32))
        return [b.scatter(x, at, given(random(2, 6, 11)), 1, combiner, ascending=ascending) for _ in range(2)]

    def attention(heads, group, queries, keys, depth, width, turned=False):
        """With grouped heads and a mask. `turned` stores keys and values transposed, and scales weights."""

        def cache(size):
            shape, order = (keys, heads, 1, size), (1, 2, 0, 3)
            if turned:
                shape, order = (heads, 1, size, keys), (0, 1, 3, 2)
            stored = b.emit(Scan(1, 1, math.prod(shape), False, False), [given(random(*shape))], FLOAT32)
            return b.transpose(stored.reshape(*shape), order)

        scores = b.matmul(
            given(random(heads, group, queries, depth)), b.transpose(cache(depth), (0, 1, 3, 2))
        )
        logits = b.compute(scores * 0.5 + given(random(queries, keys)))
        weights = b.emit(Softmax(heads * group * queries, keys), [logits], FLOAT32).reshape(*logits.shape)
        if turned:
            weights = b.compute(weights * given(random(queries, keys)))
        return b.transpose(b.matmul(weights, cache(width)), (2, 0, 1, 3))

    def norm(rows, extent):
        x = given(random(rows, extent))
        centred = b.compute(x - b.reduce("add", x, [1]) / extent)
        return b.compute(centred / b.reduce("max", centred * centred, [1]) * b.constant(random(extent)))

    def bytes_(*shape):
        return b.constant(rng.integers(-127, 128, shape, np.int8))

    strided = Window((3, 3), (3, 7), stride=(2, 2), before=(1, 1))
    same = Window((3, 3), (11, 11), before=(1, 1))
    indices = np.array([[0, 4, -1, 5], [2**40, 3, 3, -(2**40)]], INT64)
    outputs = [
        head(Conv((2, 5, 13, 6), strided, 38, groups=2), random(27 * 38)),
        head(Conv((1, 11, 11, 12), same, 60), random(108 * 60)),
        head(Conv((2, 7, 9, 19), Window((3, 3), (7, 9), before=(1, 1)), 37), random(171 * 37)),
        head(MatMul(2, 11, 37, 21)),
        head(MatMul(1, 123, 68, 124)),
        head(MatMul(1, 59, 64, 61)),
        head(MatMul(1, 131, 12, 72)),
        head(MatMul(1, 1, 261, 35), random(261 * 35)),
        head(Depthwise((2, 5, 13, 19), strided), random(9 * 19)),
        head(Depthwise((1, 11, 11, 36), same)),
        head(Depthwise((1, 9, 8, 8), Window((7, 7), (9, 8), before=(3, 3))), random(49 * 8)),
        head(Pool((1, 5, 13, 10), strided, "max")),
        head(Softmax(5, 21)),
        head(Softmax(2, 1100)),
        head(Resample((2, 3, 4, 9), (5, 3)), random(5) * 4, random(3) * 5),
        b.reduce("add", given(random(3, 45, 19)), [1]),
        b.reduce("max", given(random(7, 133)), [1]),
        b.reduce("min", given(rng.integers(-999, 999, (2, 4200), INT32)), [1]),
        b.gather(given(random(2, 3, 5, 11)), given(indices), axis=2, batch_axes=1),
        b.concat([given(random(5, 6)), given(random(5, 2)), given(random(5, 10))], axis=1),
        b.compute(b.transpose(given(random(21, 5, 3)), (2, 1, 0)) * given(random(5, 1))),
        b.compute(-given(random(70_003))),
        b.matmul(given(rng.integers(-255, 256, (5, 19), INT32)), bytes_(19, 13)),
        b.matmul(given(random(60, 64)), bytes_(64, 60)),
        b.emit(Scan(3, 7, 11, exclusive=True, reverse=True), [given(random(3, 7, 11))], FLOAT32),
        b.emit(Merge(2, 13, 1, 4, 3), [given(rng.permutation(26).astype(INT64))], INT64),
        b.emit(TopK(2, 2301, 2, 7), [given(random(2, 2301).round(2))], INT64),
        b.emit(TopK(3, 5, 1, 4), [given(rng.integers(-2, 2, 15, INT32))], INT64),
        attention(2, 2, 7, 37, 20, 12),
        attention(1, 4, 1, 531, 17, 19, turned=True),
        norm(5, 21),
        norm(2, 300),
        packed(PackedMatMul(1, 1, 96, 80, 4, 32, has_zero_points=False)),
        packed(PackedMatMul(2, 13, 24, 48, 8, 8, has_zero_points=True)),
        packed(PackedMatMul(1, 61, 80, 64, 2, 16, has_zero_points=True)),
        *scatters([3, -1, 0, 3, 7, 3], "add", ascending=False),
        *scatters([-4, 0, 2, 2, 6, 9], None, ascending=True),
        *recurrence(3, 19),
        block(Window((3, 3), (25, 9), before=(1, 1))),
        block(Window((3, 3), (13, 5), stride=(2, 2), before=(1, 1))),
        b.concat(
            [head(MatMul(1, 5, 3, 11)), given(random(1, 5, 3)), b.compute(-given(random(1, 5, 1)))], axis=2
        ),
    ]
    return run_passes(b.graph(list(data), outputs))[0], list(data.values())


def describe(device, target, **changes):
    return replace(traits_of(device, TARGETS[target]["schedule"]), **TARGETS[target] | changes)


def chaining_small_tensors():
    return mock.patch.object(chain, "_MIN_TENSOR_BYTES", 0)


def integer_graph():
    b, rng, data = Builder(), np.random.default_rng(0), {}

    def given(values):
        data[array := b.input(values.shape, values.dtype)] = values
        return array

    outputs = [*integer_products(b, given, rng), *packed_products(b, given, rng)]
    return run_passes(b.graph(list(data), outputs))[0], list(data.values())


def check(device, target, precision="fp32", choice=0, sample=None, **changes):
    """Gives the program's source. `choice` picks among each schedule's candidates."""

    def pick(problem):
        return problem.kernel(choice % problem.kernel().choices)

    graph, inputs = sample or sample_graph(inner=precision == "fp16")
    described = describe(device, target, **changes)
    share = described.dispatched and device.platform.name != "Oclgrind"  # It sees overruns of whole buffers.
    with chaining_small_tensors():
        program = Program(
            [graph], device, described, precision, Residents(device, described, share), choose=pick
        )
    # A half has 11 bits, and the errors of up to 261 weights add up.
    tolerance = 2e-3 if precision == "fp16" else 1e-5
    for actual, expected in zip(program.executors[0].run(inputs), interpret(graph, inputs), strict=True):
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=tolerance * np.abs(expected).max() * (actual.dtype == FLOAT32)
        )
    return program.source
