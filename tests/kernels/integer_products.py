"""Products of 8-bit operands, on the shapes that each schedule treats apart."""

from dataclasses import replace

import numpy as np

from tflgpu_kernels.primitives.formula import FLOAT32, INT32
from tflgpu_kernels.primitives.kinds import Conv, Depthwise, MatMul, PackedMatMul, Pool, Resample, Window

_STRIDED = Window((3, 3), (3, 7), stride=(2, 2), before=(1, 1))
_DILATED = Window((2, 5), (6, 9), dilation=(3, 2), before=(1, 4))
# The primitive, the operands' type, their zero points, and whether the weights are constant.
_PRODUCTS = [
    (Conv((2, 5, 13, 3), _STRIDED, 32), "int8", (-128, 0), True),
    (Conv((1, 6, 9, 24), _DILATED, 38, groups=2), "uint8", (3, 171), True),
    (Conv((1, 7, 9, 64), Window((2, 2), (7, 9), before=(1, 0)), 52), "uint8", (255, 0), True),
    (Conv((1, 5, 13, 5), _STRIDED, 3), "int8", (127, -7), True),
    (MatMul(2, 11, 37, 21), "uint8", (130, 9), False),
    (MatMul(1, 59, 256, 61), "uint8", (7, 120), True),
    (MatMul(1, 131, 16, 72), "uint8", (250, 3), True),
    (MatMul(2, 1, 260, 5), "int8", (-3, 0), True),
    (Depthwise((2, 5, 13, 19), _STRIDED), "int8", (-128, 0), True),
    (Depthwise((1, 6, 9, 5), _DILATED), "uint8", (200, 255), True),
    (Depthwise((1, 5, 13, 8), _STRIDED), "int8", (5, -6), False),
]


def integer_products(b, given, rng):
    """A quarter of the values are the extremes, at which an instruction that saturates would show."""

    def draw(size, dtype):
        limits = np.iinfo(dtype)
        return rng.integers(limits.min - 43, limits.max + 43, size).clip(limits.min, limits.max).astype(dtype)

    for primitive, dtype, zero_points, is_constant in _PRODUCTS:
        x, weights = (draw(size, dtype) for size in primitive.operand_sizes)
        operands = [given(x), (b.constant if is_constant else given)(weights)]
        sums = b.emit(replace(primitive, zero_points=zero_points), operands, INT32)
        yield b.compute(sums + b.constant(rng.integers(-99, 99, sums.shape[-1], INT32)))
    yield b.emit(Pool((1, 5, 13, 10), _STRIDED, "add"), [given(draw(650, "uint8"))], INT32)
    positions = [b.constant(rng.integers(-999, 9999, count, INT32)) for count in (5, 3)]
    yield b.emit(Resample((2, 3, 4, 9), (5, 3)), [given(draw(216, "int8")), *positions], INT32)


def packed_products(b, given, rng):
    """Large enough for 16-bit sums. The inputs lie on their slabs' grids, so nothing is rounded."""
    for op in (
        PackedMatMul(1, 13, 128, 112, 8, 128, has_zero_points=False),
        PackedMatMul(2, 8, 64, 96, 4, 32, has_zero_points=True),
        PackedMatMul(1, 9, 48, 96, 2, 48, has_zero_points=False),
    ):
        count, words, blocks, *_ = op.operand_sizes
        steps = rng.integers(-32767, 32768, (count // 16, 16))
        steps[:, 5] = rng.choice([-32767, 32767], len(steps))
        x = steps.reshape(-1, min(op.block, 64)) * 2.0 ** rng.integers(
            -18, -14, (count // min(op.block, 64), 1)
        )
        x[-1, np.arange(x.shape[1]) != 5] /= 1024  # An outlier, whose slab is summed in float.
        constants = [
            rng.integers(-(2**31), 2**31, words, np.int32),
            rng.uniform(-1, 1, blocks).astype(FLOAT32),
        ]
        constants += [rng.integers(-8, 8, blocks, np.int8)] * op.has_zero_points
        yield b.emit(op, [given(x.astype(FLOAT32)), *map(b.constant, constants)], FLOAT32)
