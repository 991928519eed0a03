"""The primitives that every op lowers to.

A primitive carries its own geometry and sees its operands as flat, row-major buffers. That is why the
IR has no reshape. Each one gives the `shape` of its result, its `operand_sizes` and its `flops`.

A product that has `zero_points` takes two 8-bit operands, subtracts a zero point from each, and gives
int32 sums. A `Pool` or a `Reduce` may also add 8-bit values up as int32.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tflgpu_kernels.primitives.formula import DType, Map, Shape, View

Pair = tuple[int, int]
Image = tuple[int, int, int, int]  # batch, height, width, channels
Combiner = Literal["add", "mul", "max", "min"]

PANEL = 16  # Columns of packed weights that lie side by side.
POSITION_BITS = 11  # After the point, in the positions at which integers are resampled.


def neutral_element(combiner: Combiner, dtype: DType) -> float:
    if combiner in ("add", "mul"):
        return int(combiner == "mul")
    if dtype.kind == "f":
        lowest, highest = -math.inf, math.inf
    elif dtype.kind == "b":
        lowest, highest = 0, 1
    else:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return lowest if combiner == "max" else highest


@dataclass(frozen=True)
class Window:
    """Output `o`, tap `t` reads input `o * stride + t * dilation - before`. Taps outside are skipped."""

    size: Pair
    output: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def position(self, axis: int, output: int, tap: int) -> int:
        return output * self.stride[axis] + tap * self.dilation[axis] - self.before[axis]

    def leaves(self, axis: int, extent: int) -> bool:
        """Whether any tap falls outside an input of that extent."""
        return (
            self.before[axis] > 0 or self.position(axis, self.output[axis] - 1, self.size[axis] - 1) >= extent
        )


@dataclass(frozen=True)
class Conv:
    """An image times weights `[height, width, channels / groups, filters]`."""

    image: Image
    window: Window
    filters: int
    groups: int = 1
    zero_points: Pair | None = None

    @property
    def depth(self) -> int:
        """The number of products in each output."""
        return self.window.taps * self.image[3] // self.groups

    @property
    def shape(self) -> Shape:
        return (self.image[0], *self.window.output, self.filters)

    @property
    def operand_sizes(self) -> Shape:
        return math.prod(self.image), self.depth * self.filters

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.depth


@dataclass(frozen=True)
class MatMul:
    """`[batch, rows, depth]` times `[batch, depth, columns]`."""

    batch: int
    rows: int
    depth: int
    columns: int
    zero_points: Pair | None = None

    @property
    def shape(self) -> Shape:
        return self.batch, self.rows, self.columns

    @property
    def operand_sizes(self) -> Shape:
        return self.batch * self.rows * self.depth, self.batch * self.depth * self.columns

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.depth


@dataclass(frozen=True)
class PackedMatMul:
    """A `MatMul` whose right side is `(steps - zero_point) * scale`, with steps of a few signed `bits`.

    An int32 word holds neighbours along the depth, the first in its low bits. Each `block` of the depth is
    whole words, and has its own scale. The words, the scales and any zero points are each laid out as
    `[batch, columns / PANEL, count, PANEL]`, so that a vector of columns is one load on any device.
    """

    batch: int
    rows: int
    depth: int
    columns: int
    bits: int
    block: int
    has_zero_points: bool

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def words(self) -> int:
        return self.depth // self.per_word

    @property
    def blocks(self) -> int:
        return self.depth // self.block

    @property
    def shape(self) -> Shape:
        return self.batch, self.rows, self.columns

    @property
    def operand_sizes(self) -> Shape:
        counts = self.words, *[self.blocks] * (1 + self.has_zero_points)
        return self.batch * self.rows * self.depth, *(self.batch * self.columns * count for count in counts)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.depth


@dataclass(frozen=True)
class _PerChannel:
    image: Image
    window: Window

    @property
    def shape(self) -> Shape:
        return (self.image[0], *self.window.output, self.image[3])


@dataclass(frozen=True)
class Depthwise(_PerChannel):
    """Each channel of an image times its own weights, `[height, width, channels]`."""

    zero_points: Pair | None = None

    @property
    def operand_sizes(self) -> Shape:
        return math.prod(self.image), self.window.taps * self.image[3]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.window.taps


@dataclass(frozen=True)
class Pool(_PerChannel):
    """Combines the taps of each window."""

    combiner: Combiner

    @property
    def operand_sizes(self) -> Shape:
        return (math.prod(self.image),)

    @property
    def flops(self) -> int:
        return math.prod(self.shape) * self.window.taps


@dataclass(frozen=True)
class Resample:
    """Bilinear samples of an image, at one position per output row and one per output column.

    The four neighbours of a position are clamped to the image. An image of 8-bit integers takes int32
    positions in fixed point, and gives int32 samples with twice their `POSITION_BITS` after the point.
    """

    image: Image
    output: Pair

    @property
    def shape(self) -> Shape:
        return (self.image[0], *self.output, self.image[3])

    @property
    def operand_sizes(self) -> Shape:
        return (math.prod(self.image), *self.output)

    @property
    def flops(self) -> int:
        return 9 * math.prod(self.shape)


@dataclass(frozen=True)
class Reduce:
    """Combines `[outer, extent, inner]` along its middle axis."""

    outer: int
    extent: int
    inner: int
    combiner: Combiner

    @property
    def shape(self) -> Shape:
        return self.outer, self.inner

    @property
    def operand_sizes(self) -> Shape:
        return (self.outer * self.extent * self.inner,)

    @property
    def flops(self) -> int:
        return self.outer * self.extent * self.inner


@dataclass(frozen=True)
class Softmax:
    """The exponentials of each row of `[rows, extent]`, scaled so that they add up to 1."""

    rows: int
    extent: int

    @property
    def shape(self) -> Shape:
        return self.rows, self.extent

    @property
    def operand_sizes(self) -> Shape:
        return (self.rows * self.extent,)

    @property
    def flops(self) -> int:
        return 5 * self.rows * self.extent


@dataclass(frozen=True)
class Attention:
    """For each point of `rows`, the values weighted by the softmax of a query's logits over the keys.

    The first three operands hold the queries, keys and values, and `views` finds them there, each over its
    entry of `spaces`. Rows that differ only in axes along which neither keys nor values move share them, as
    grouped heads do. `logits` is a formula whose head is `scale` times the product of a query and a key.
    `weights` is one whose head is the softmax, which it gives as it is or times a factor, such as a mask.
    """

    logits: Map
    weights: Map
    depth: int
    width: int
    views: tuple[View, View, View]
    scale: float
    operand_sizes: Shape

    @property
    def rows(self) -> Shape:
        return self.logits.shape[:-1]

    @property
    def keys(self) -> int:
        return self.logits.shape[-1]

    @property
    def spaces(self) -> tuple[Shape, Shape, Shape]:
        return (*self.rows, self.depth), (*self.logits.shape, self.depth), (*self.logits.shape, self.width)

    @property
    def query_axes(self) -> Shape:
        """The axes of `rows` that share keys and values."""
        _, keys, values = self.views
        return tuple(at for at in range(len(self.rows)) if not keys.strides[at] and not values.strides[at])

    @property
    def shape(self) -> Shape:
        return *self.rows, self.width

    @property
    def flops(self) -> int:
        formulas = self.logits.flops + self.weights.flops
        return math.prod(self.logits.shape) * (2 * self.depth + 2 * self.width + 5) + formulas


ROW_REDUCTIONS: dict[str, Combiner] = {"row_add": "add", "row_max": "max", "row_min": "min"}


def varies_along_rows(formula: Map) -> list[bool]:
    """For each step, whether it may differ between the points of a row."""
    varies: list[bool] = []
    for step in formula.steps:
        if step.view is not None:
            varies.append(bool(step.view.box or any(step.view.strides[-1:])))
        else:
            varies.append(step.op not in ROW_REDUCTIONS and any(varies[arg] for arg in step.args))
    return varies


@dataclass(frozen=True)
class RowMap:
    """A formula with steps of `ROW_REDUCTIONS`, which combine floats along the last axis, as a norm does."""

    formula: Map
    operand_sizes: Shape

    @property
    def shape(self) -> Shape:
        return self.formula.shape

    @property
    def flops(self) -> int:
        return self.formula.flops


@dataclass(frozen=True)
class Gather:
    """Picks from `[batch, outer, extent, inner]` by indices `[batch, count]`. A bad index gives zeros."""

    batch: int
    outer: int
    extent: int
    inner: int
    count: int
    flops = 0

    @property
    def shape(self) -> Shape:
        return self.batch, self.outer, self.count, self.inner

    @property
    def operand_sizes(self) -> Shape:
        return self.batch * self.outer * self.extent * self.inner, self.batch * self.count


@dataclass(frozen=True)
class Scatter:
    """Combines `[outer, extent, inner]` with updates `[outer, count, inner]`, at int32 indices `[count]`.

    The updates of a row are taken in their order; with no combiner the last one stands. A bad index is
    skipped. Each row looks through all the indices, unless they are promised to be `ascending`.
    """

    outer: int
    extent: int
    inner: int
    count: int
    combiner: Combiner | None
    ascending: bool

    @property
    def shape(self) -> Shape:
        return self.outer, self.extent, self.inner

    @property
    def operand_sizes(self) -> Shape:
        return math.prod(self.shape), self.count, self.outer * self.count * self.inner

    @property
    def flops(self) -> int:
        return self.outer * self.count * self.inner * bool(self.combiner)


@dataclass(frozen=True)
class Concat:
    """Joins operands `[rows, widths[i]]` side by side."""

    rows: int
    widths: Shape
    flops = 0

    @property
    def shape(self) -> Shape:
        return self.rows, sum(self.widths)

    @property
    def operand_sizes(self) -> Shape:
        return tuple(self.rows * width for width in self.widths)


@dataclass(frozen=True)
class Scan:
    """Running sums of `[outer, extent, inner]` along its middle axis. Each one is computed serially."""

    outer: int
    extent: int
    inner: int
    exclusive: bool
    reverse: bool

    @property
    def shape(self) -> Shape:
        return self.outer, self.extent, self.inner

    @property
    def operand_sizes(self) -> Shape:
        return (math.prod(self.shape),)

    @property
    def flops(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Merge:
    """One round of a merge sort of `[rows, extent]`, whose keys are distinct within a row.

    A row is made of descending runs of length `run`. Every `ways` of them are merged, and the first
    `keep` keys of the merged run are kept. The last run of a row may be short, before and after.
    """

    rows: int
    extent: int
    run: int
    ways: int
    keep: int

    @property
    def shape(self) -> Shape:
        whole, rest = divmod(self.extent, self.run * self.ways)
        return self.rows, whole * self.keep + min(rest, self.keep)

    @property
    def operand_sizes(self) -> Shape:
        return (self.rows * self.extent,)

    @property
    def flops(self) -> int:
        return self.rows * self.extent * self.ways * self.run.bit_length()


@dataclass(frozen=True)
class TopK:
    """Cuts each row of `[rows, extent]` into `parts`, and gives the `count` highest keys of each, in order.

    The operand is float32 or int32. An int64 key has an element's order in its high half, where a NaN is
    lowest and the two zeros are equal, and the complement of its position in its low half.
    """

    rows: int
    extent: int
    parts: int
    count: int

    @property
    def span(self) -> int:
        """The length of a part. The last may be shorter, but has at least `count` elements."""
        return -(-self.extent // self.parts)

    @property
    def shape(self) -> Shape:
        return self.rows, self.parts * self.count

    @property
    def operand_sizes(self) -> Shape:
        return (self.rows * self.extent,)

    @property
    def flops(self) -> int:
        return self.rows * self.extent


Head = (
    Conv
    | MatMul
    | PackedMatMul
    | Depthwise
    | Pool
    | Resample
    | Reduce
    | Softmax
    | Attention
    | RowMap
    | Gather
    | Scatter
    | Concat
    | Scan
    | Merge
    | TopK
)


@dataclass(frozen=True)
class Fused:
    """A primitive whose results pass through the formula `tail` before they are stored.

    The head's operands come first. Head and tail have the same size and the same last axis.
    """

    head: Head
    tail: Map

    @property
    def shape(self) -> Shape:
        return self.tail.shape

    @property
    def flops(self) -> int:
        return self.head.flops + self.tail.flops


Primitive = Map | Head | Fused


def inner_formulas(head: Primitive) -> tuple[Map, ...]:
    """The formulas that are part of a head. Their slots count the head's own operands."""
    if isinstance(head, Attention):
        return head.logits, head.weights
    return (head.formula,) if isinstance(head, RowMap) else ()


# OpenCL promises 1,024 bytes of kernel arguments, and an operand takes up to 16.
MAX_OPERANDS = 48
