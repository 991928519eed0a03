"""Reads and checks the operands of ops that move data."""

from __future__ import annotations

from collections.abc import Iterable

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Iota, Term, call
from tflgpu_core.ops._quantization import dequantize
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.rules import is_float
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, INT64, Shape
from tflgpu_kernels.primitives.kinds import Pair


def stays_in_8_bits(op: Op, position: int = 0) -> bool:
    """Whether the op is to pass on this input's stored values, with no float in between."""
    output = op.output()
    return (
        op.builder.in_integers
        and op.tensor(position).type == output.type
        and output.type in ("INT8", "UINT8")
        and (output.quantization is None or output.quantization.scale.size == 1)
    )


def carried(op: Op, position: int = 0) -> Array:
    """An input whose elements the op picks from, and does not rescale."""
    return op.stored(position) if stays_in_8_bits(op, position) else unrescaled(op, position)


def padding_for(op: Op, x: Array) -> Array | None:
    """What stands for a real zero among these values of the output, unless that is zero itself."""
    grid = op.output().quantization
    if grid is None or x.dtype.itemsize > 1 or not grid.zero_point.any():
        return None
    return op.builder.constant(grid.zero_point[0].astype(x.dtype))


def moved(op: Op, position: int = 0, rank: int | None = None) -> Array:
    """An input whose elements are copied to the output.

    The CPU copies bytes, so where the two are quantised differently the stored values are what moves.
    """
    if stays_in_8_bits(op, position):
        return op.stored(position, rank)
    real, grid, output = op.input(position, rank), op.tensor(position).quantization, op.output()
    same_grid = grid is not None and grid.scale.size == 1 and grid.matches(output.quantization)
    return real if same_grid or output.type == "FLOAT32" else op.stored(position)


def unrescaled(op: Op, position: int = 0, rank: int | None = None) -> Array:
    """Real values for an op whose CPU kernel takes stored ones to be quantised like its output."""
    real, tensor, output = op.input(position, rank), op.tensor(position), op.output()
    grid = output.quantization
    if tensor.quantization is None or real.dtype != FLOAT32 or tensor.type != output.type:
        return real
    if grid is None:
        return op.stored(position)
    if grid.scale.size > 1 or grid.matches(tensor.quantization):
        return real
    return op.builder.compute(dequantize(op.builder, op.stored(position), grid))


def scalar(op: Op, position: int, like: Array | None = None) -> Array:
    """An input of one element, in the form (real or stored) of the array that it goes into."""
    is_real = like is not None and like.dtype == FLOAT32
    return _one_value(op, position, unrescaled(op, position) if is_real else op.stored(position), like)


def _one_value(op: Op, position: int, value: Array, like: Array | None) -> Array:
    stored = op.stored(position)
    if value.size != 1 or (like is not None and value.dtype != like.dtype):
        wanted = "one value" if like is None else f"one {like.dtype} value"
        raise InvalidModelError(
            f"its input {position} must be {wanted}, not {stored.dtype}{list(stored.shape)}"
        )
    return value.reshape()


def unscaled(op: Op, position: int) -> Array:
    """An input of an op whose CPU kernel computes on stored integers, whatever their quantisation."""
    return op.input(position) if is_float(op.tensor(position)) else op.stored(position)


def unscaled_scalar(op: Op, position: int, like: Array) -> Array:
    return _one_value(op, position, unscaled(op, position), like)


def indices(op: Op, position: int, shape: Shape | None = None) -> Array:
    """Integers that may arrive at run time."""
    array = op.stored(position)
    if array.dtype.kind != "i" or shape not in (None, array.shape):
        wanted = "integers" if shape is None else f"integers of shape {list(shape)}"
        raise InvalidModelError(
            f"its input {position} must be {wanted}, not {array.dtype}{list(array.shape)}"
        )
    return array


def columns(builder: Builder, points: Array) -> list[Array]:
    """Takes the last axis apart."""
    outer, depth = points.shape[:-1], points.shape[-1]
    return [builder.slice_axis(points, len(outer), range(i, i + 1)).reshape(*outer) for i in range(depth)]


def outside(positions: Expr, last: Term) -> Expr:
    """Whether each position is negative or beyond `last`."""
    wide = positions if positions.dtype == INT64 else positions.cast(INT32)
    return call("or", wide < 0, wide > (last.cast(wide.dtype) if isinstance(last, Expr) else last))


def extents(op: Op, position: int, role: str, count: int | None = None, least: int = 0) -> Shape:
    """Known sizes or counts."""
    values = op.ints(position, count)
    if min(values, default=least) < least:
        raise InvalidModelError(f"its {role} must be at least {least}, not {values}")
    return tuple(values)


def listed(field: Iterable[int] | None) -> list[int]:
    """A vector among an op's options, which a file may leave out."""
    return [] if field is None else list(map(int, field))


def pairs(op: Op, position: int, role: str, count: int) -> list[Pair]:
    """Known widths, in front of and behind each of `count` axes."""
    widths = extents(op, position, role, 2 * count)
    return list(zip(widths[::2], widths[1::2], strict=True))


def along(axis: int, shape: Shape) -> Iota:
    """Each point's coordinate on one axis, to be broadcast over `shape`."""
    return Iota((shape[axis], *(1,) * (len(shape) - 1 - axis)))


def declared_segments(op: Op) -> int | None:
    """How many segments the run-time ids of a SEGMENT_SUM make, if the file's word can be taken.

    Converters write 1 for an extent that they do not know.
    """
    data, result = op.tensor(0), op.output()
    if op.is_static(1) or op.scope.is_nested or result.dynamic_axes or not (data.shape and result.shape):
        return None
    count = result.shape[0]
    fits = op.shape(0) == data.shape and result.shape[1:] == data.shape[1:] and 1 < count <= data.shape[0]
    return count if fits else None
