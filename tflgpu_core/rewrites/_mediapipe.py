"""Version 2 of MediaPipe's three ops for attention, in builtin ops and in the steps that define them."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.tflite.custom_options import OptionMap
from tflgpu_core.tflite.editor import GraphEditor, Node, TensorRef
from tflgpu_kernels.primitives.formula import Shape


class _Ops:
    """Adds builtin ops, each with the shape of its result."""

    def __init__(self, graph: GraphEditor) -> None:
        self._graph = graph

    def __call__(self, name: str, shape: Shape, *inputs: object, **options: Any) -> TensorRef:
        result: TensorRef = self._graph.op(name, *inputs, shape=shape, **options)
        return result

    def each(self, name: str, *inputs: Any, **options: Any) -> TensorRef:
        """An elementwise op."""
        shapes = ((x.shape or ()) if isinstance(x, TensorRef) else np.shape(x) for x in inputs)
        return self(name, np.broadcast_shapes(*shapes), *inputs, **options)

    def reshape(self, x: TensorRef, *shape: int) -> TensorRef:
        return self("RESHAPE", shape, x, shape)

    def take(self, x: TensorRef, indices: list[int], axis: int) -> TensorRef:
        shape = list(x.shape or ())
        shape[axis] = len(indices)
        return self("GATHER", tuple(shape), x, indices, axis=axis)

    def product(self, left: TensorRef, right: TensorRef) -> TensorRef:
        assert left.shape and right.shape
        return self("BATCH_MATMUL", (left.shape[0], right.shape[1]), left, right)

    def matrix(self, entries: dict[tuple[int, int], TensorRef]) -> TensorRef:
        """The 4×4 identity, but for these entries of shape [1, 1]."""
        zero, one = (self._graph.constant([[value]]) for value in (0.0, 1.0))
        cells = [entries.get((i, j), one if i == j else zero) for i, j in np.ndindex(4, 4)]
        return self.reshape(self("CONCATENATION", (1, 16), *cells, axis=1), 4, 4)

    def rotation(self, angle: TensorRef) -> TensorRef:
        cos, sin = self.each("COS", angle), self.each("SIN", angle)
        return self.matrix({(0, 0): cos, (0, 1): self.each("NEG", sin), (1, 0): sin, (1, 1): cos})

    def apply(self, matrix: TensorRef, points: TensorRef) -> TensorRef:
        """To rows of (x, y), each taken as (x, y, 0, 1)."""
        assert points.shape
        count = points.shape[0]
        padded = self("PAD", (count, 4), points, [[0, 0], [0, 2]])
        rows = self.take(self.reshape(matrix, 4, 4), [0, 1], 0)
        full = self.each("ADD", padded, [0.0, 0.0, 0.0, 1.0])
        return self("BATCH_MATMUL", (count, 2), full, rows, adj_y=True)

    def xy(self, points: TensorRef) -> tuple[TensorRef, TensorRef]:
        return self.take(points, [0], 1), self.take(points, [1], 1)


def landmarks_to_transform_matrix(graph: GraphEditor, node: Node, shapes: list[Shape]) -> None:
    """shift(centre) · rotation · scale · shift(−size / 2)"""
    (landmarks,), ops = _operands(graph, node, shapes, rank=3, count=1), _Ops(graph)
    options = OptionMap(b"" if node.customOptions is None else bytes(node.customOptions))
    left, right = options.integer("left_rotation_idx"), options.integer("right_rotation_idx")
    subset, (count, rest) = options.integers("subset_idxs"), divmod(math.prod(shapes[0]), 3)
    size = np.array([options.integer("output_width"), options.integer("output_height")], float)
    scale = np.array([options.real("scale_x"), options.real("scale_y")])
    are_valid = subset and all(0 <= index < count for index in (left, right, *subset))
    if rest or not are_valid or min(*size, *scale) <= 0:
        raise InvalidModelError("it needs landmarks of 3 coordinates, indices of them, and positive sizes")

    points = ops.take(ops.reshape(landmarks, count, 3), [0, 1], 1)
    run, rise = ops.xy(ops.each("SUB", ops.take(points, [right], 0), ops.take(points, [left], 0)))
    angle = ops.each("SUB", ops.each("ATAN2", rise, run), options.real("target_rotation_radians"))
    upright = ops.apply(ops.rotation(ops.each("NEG", angle)), ops.take(points, subset, 0))
    low, high = (ops(name, (1, 2), upright, [0], keep_dims=True) for name in ("REDUCE_MIN", "REDUCE_MAX"))
    rotation = ops.rotation(angle)
    centre = ops.xy(ops.apply(rotation, ops.each("DIV", ops.each("ADD", low, high), 2.0)))
    factors = ops.xy(ops.each("MUL", ops.each("SUB", high, low), scale / size))
    to_centre = np.eye(4)
    to_centre[:2, 3] = -size / 2
    matrix = ops.product(ops.matrix({(0, 3): centre[0], (1, 3): centre[1]}), rotation)
    matrix = ops.product(matrix, ops.matrix({(0, 0): factors[0], (1, 1): factors[1]}))
    _finish(graph, node, ops.product(matrix, graph.constant(to_centre)), (1, 4, 4))


def transform_landmarks(graph: GraphEditor, node: Node, shapes: list[Shape]) -> None:
    (landmarks, matrix), ops = _operands(graph, node, shapes, rank=3, count=2), _Ops(graph)
    _, count, dimensions = shapes[0]
    if dimensions not in (2, 3):
        raise InvalidModelError("it needs landmarks of 2 or 3 coordinates")
    points = ops.reshape(landmarks, count, dimensions)
    moved = ops.apply(matrix, ops.take(points, [0, 1], 1))
    if dimensions == 3:
        moved = ops("CONCATENATION", (count, 3), moved, ops.take(points, [2], 1), axis=1)
    _finish(graph, node, moved, shapes[0])


def transform_tensor_bilinear(graph: GraphEditor, node: Node, shapes: list[Shape]) -> None:
    """The weighted sum of the four pixels around each point, or zero if the point is outside."""
    (image, matrix), ops = _operands(graph, node, shapes, rank=4, count=2), _Ops(graph)
    (_, height, width, channels), declared = shapes[0], graph[node.outputs[0]].shape or ()
    if len(declared) != 4:
        raise InvalidModelError("it needs an output of rank 4")
    count, last = declared[1] * declared[2], np.array([width - 1, height - 1], float)
    graph.file.budget.spend("constant_bytes", 40 * count, "the bytes of constants, once worked out")
    centres = np.indices(declared[1:3])[::-1].reshape(2, count).T + 0.5
    points = ops.each("SUB", ops.apply(matrix, graph.constant(centres)), 0.5)
    nearest = ops.each("MINIMUM", ops.each("MAXIMUM", points, 0.0), last)
    whole = ops.each("FLOOR", nearest)
    fraction = ops.each("SUB", nearest, whole)
    shares = ops.xy(ops.each("SUB", graph.constant(1.0), fraction)), ops.xy(fraction)
    # LiteRT's GATHER_ND raises on a bad index, which a NaN would give.
    cells = ops.each("MAXIMUM", ops.each("CAST", ops.take(whole, [1, 0], 1), dtype="int32"), 0)
    cells = ops.each("MINIMUM", cells, [height - 1, width - 1])
    pixels = ops.reshape(image, height, width, channels)
    padded = ops("PAD", (height + 1, width + 1, channels), pixels, [[0, 1], [0, 1], [0, 0]])
    terms = []
    for down, across in itertools.product(range(2), repeat=2):
        corner = ops("GATHER_ND", (count, channels), padded, ops.each("ADD", cells, [down, across]))
        terms.append(ops.each("MUL", corner, ops.each("MUL", shares[across][0], shares[down][1])))
    is_outside = ops.each("LOGICAL_OR", *ops.xy(ops.each("NOT_EQUAL", points, nearest, dtype="bool")))
    samples = ops.each("SELECT_V2", is_outside, 0.0, ops.each("ADD_N", *terms), dtype="float32")
    _finish(graph, node, samples, (1, *declared[1:3], channels))


def _operands(graph: GraphEditor, node: Node, shapes: list[Shape], rank: int, count: int) -> list[TensorRef]:
    if (len(node.inputs), len(shapes), len(node.outputs)) != (count, count, 1):
        raise InvalidModelError(f"it needs {count} inputs and 1 output")
    if any(graph[index].dtype != "float32" for index in (*node.inputs, *node.outputs)):
        raise InvalidModelError("it needs float32 tensors")
    if (len(shapes[0]), *shapes[0][:1]) != (rank, 1) or any(math.prod(shape) != 16 for shape in shapes[1:]):
        raise InvalidModelError(f"it needs a batch of 1 at rank {rank}, and a transform must be 4×4")
    return [graph[index] for index in node.inputs]


def _finish(graph: GraphEditor, node: Node, result: TensorRef, shape: Shape) -> None:
    graph.op("RESHAPE", result, shape, into=graph[node.outputs[0]])
