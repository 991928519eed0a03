"""MediaPipe's ops for attention: find a rotated crop around landmarks, cut it out, and map points back.

A transform is a 4×4 matrix, of which only the affine map of (x, y) in the first two rows counts.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Iota, call, select
from tflgpu_core.ops._resampler import bilinear_samples
from tflgpu_core.ops._windows import real_input
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import rule
from tflgpu_core.tflite.custom_options import OptionMap
from tflgpu_kernels.primitives.formula import FLOAT32, INT32


@rule("its version must be 2, its tensors float32 and its batch 1")
def as_in_mediapipe(op: Op) -> bool:
    """MediaPipe registers no other version, and computes only the first item of a batch."""
    is_plain = all(tensor.type == "FLOAT32" for tensor in op.tensors)
    return op.operator.version == 2 and is_plain and op.shape(0)[:1] == (1,)


@lowers("Landmarks2TransformMatrix", as_in_mediapipe, custom=True)
def landmarks_to_transform_matrix(op: Op) -> Expr:
    """From a crop's pixels to the landmarks' coordinates. The crop is a scaled box around some of them."""
    landmarks, builder, options = real_input(op, 0, rank=3), op.builder, OptionMap(op.operator.custom_options)
    ends = [options.integer(f"{end}_rotation_idx") for end in ("left", "right")]
    subset, count = options.integers("subset_idxs"), landmarks.size // 3
    if not subset:
        raise InvalidModelError("its subset_idxs are empty")
    if missing := [index for index in (*ends, *subset) if not 0 <= index < count]:
        raise InvalidModelError(f"it names landmark {missing[0]}, but there are {count}")
    points = builder.slice_axis(landmarks.reshape(count, 3), 1, range(2))
    left, right = (builder.slice_axis(points, 0, range(index, index + 1)) for index in ends)
    axes = _crop_axes(builder, right - left, options.real("target_rotation_radians"))

    # The subset's box, along the crop's own axes.
    turned = builder.matmul(builder.gather(points, builder.constant(subset, INT32), 0), axes)
    low, high = (builder.reduce(end, turned, [0]).reshape(2, 1) for end in ("min", "max"))
    scales = [_positive(options.real, f"scale_{axis}") for axis in "xy"]
    pixels = [_positive(options.integer, f"output_{side}") for side in ("width", "height")]
    size = (high - low) * builder.constant(np.reshape(scales, (2, 1)), FLOAT32)
    stretch = size * builder.constant(np.eye(2, 4) / np.reshape(pixels, (2, 1)), FLOAT32)
    shift = (low + high - size) * builder.constant([0, 0, 0, 0.5], FLOAT32)
    rows = builder.matmul(axes, builder.compute(stretch + shift))
    return builder.concat([rows, builder.constant(np.eye(4)[2:], FLOAT32)], 0).reshape(1, 4, 4)


def _positive(read: Callable[[str], float], name: str) -> float:
    if (value := read(name)) <= 0:
        raise InvalidModelError(f"its {name} must be positive, not {value}")
    return float(value)


def _crop_axes(builder: Builder, line: Expr, angle: float) -> Array:
    """The unit vectors, as columns, of a crop in which the line has this angle."""
    length = call("sqrt", builder.reduce("add", line * line, [1]))
    direction = builder.compute(
        select(call("eq", length, 0), builder.constant([1, 0], FLOAT32), line / length)
    )
    cos, sin = math.cos(angle), math.sin(angle)
    turns = builder.constant([[cos, sin, -sin, cos], [sin, -cos, cos, sin]], FLOAT32)
    return builder.matmul(direction, turns).reshape(2, 2)


@lowers("TransformLandmarks", as_in_mediapipe, custom=True)
def transform_landmarks(op: Op) -> Expr:
    """A third coordinate passes through."""
    landmarks, builder = real_input(op, 0, rank=3), op.builder
    if (dimensions := landmarks.shape[2]) not in (2, 3):
        raise InvalidModelError(f"its landmarks must have 2 or 3 coordinates, not {dimensions}")
    x, y = (builder.slice_axis(landmarks, 2, range(axis, axis + 1)) for axis in range(2))
    moved = builder.compute(_transformed(op, x, y))
    return builder.concat([moved, builder.slice_axis(landmarks, 2, range(2, dimensions))], 2)


@lowers("TransformTensorBilinear", as_in_mediapipe, custom=True)
def transform_tensor_bilinear(op: Op) -> Expr:
    """Maps the centres of pixels. What falls outside the centres of the image's pixels is zero."""
    image, builder, declared = real_input(op, 0, rank=4), op.builder, op.output().shape
    if len(declared) != 4:  # MediaPipe's kernel goes by the file's shape, not by its options.
        raise InvalidModelError(f"its output must declare a shape of rank 4, not {list(declared)}")
    column, row = (Iota(shape).cast(FLOAT32) + 0.5 for shape in ((declared[2], 1), (1, declared[1], 1, 1)))
    points = builder.compute(_transformed(op, column, row) - 0.5)
    x, y = (builder.slice_axis(points, 3, range(axis, axis + 1)) for axis in range(2))
    beyond = call("or", x > image.shape[2] - 1, y > image.shape[1] - 1)
    is_outside = call("or", call("or", x < 0, y < 0), beyond)
    return select(is_outside, 0, bilinear_samples(builder, image, points))


def _transformed(op: Op, x: Expr, y: Expr) -> Expr:
    """Applies the op's second input. The coordinates have a last axis of 1, and the result one of 2."""
    matrix = real_input(op, 1)
    if matrix.size != 16:
        raise InvalidModelError(f"its transform must be one 4×4 matrix, not {list(matrix.shape)}")
    of_x, of_y, shift = (op.builder.slice(matrix.reshape(16), [range(at, 8, 4)]) for at in (0, 1, 3))
    return x * of_x + y * of_y + shift
