"""Reductions over a sliding window of any rank. JAX writes its pools and running sums this way."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ai_edge_litert.schema_py_generated import ReduceWindowFunction

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, call
from tflgpu_core.ops._padding import dilate
from tflgpu_core.ops._scattering import combiner_for
from tflgpu_core.ops.calls import ops_of_body
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import extents, listed, unscaled, unscaled_scalar
from tflgpu_core.ops.reduction import scan
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known
from tflgpu_kernels.primitives.formula import BOOL, INT32
from tflgpu_kernels.primitives.kinds import Combiner, Pair, Pool, Window, neutral_element

_COMBINERS: dict[int, Combiner] = {
    ReduceWindowFunction.ADD: "add",
    ReduceWindowFunction.MUL: "mul",
    ReduceWindowFunction.MINIMUM: "min",
    ReduceWindowFunction.MAXIMUM: "max",
    ReduceWindowFunction.ALL: "min",
    ReduceWindowFunction.ANY: "max",
}
_BODIES: dict[tuple[str, ...], int] = {
    (name,): function
    for names, function in (
        ("ADD STABLEHLO_ADD", ReduceWindowFunction.ADD),
        ("MUL STABLEHLO_MULTIPLY", ReduceWindowFunction.MUL),
        ("MINIMUM STABLEHLO_MINIMUM", ReduceWindowFunction.MINIMUM),
        ("MAXIMUM STABLEHLO_MAXIMUM", ReduceWindowFunction.MAXIMUM),
        ("LOGICAL_AND STABLEHLO_AND", ReduceWindowFunction.ALL),
        ("LOGICAL_OR", ReduceWindowFunction.ANY),
    )
    for name in names.split()
}


@dataclass(frozen=True)
class _Slide:
    """How the window moves along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: Pair = (0, 0)

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def outputs(self, extent: int) -> int:
        return max((extent + sum(self.padding) - self.reach) // self.stride + 1, 0)


@lowers("REDUCE_WINDOW", known(2, "window's shape"), known(3, "strides"), known(4, "dilations"))
def reduce_window(op: Op) -> Expr:
    x = unscaled(op, 0)
    settings = (extents(op, position, "window's sizes and steps", x.rank, least=1) for position in (2, 3, 4))
    slides = [_Slide(size, stride, dilation) for size, stride, dilation in zip(*settings, strict=True)]
    function = op.options("ReduceWindowOptions").reduceFunction
    return _reduce(op.builder, function, x, unscaled_scalar(op, 1, like=x), slides)


@lowers("STABLEHLO_REDUCE_WINDOW")
def reduce_padded_window(op: Op) -> Expr:
    """The initial value also fills the padding, and the gaps of a dilated operand."""
    x, options = unscaled(op, 0), op.options("StablehloReduceWindowOptions")
    initial, padding = unscaled_scalar(op, 1, like=x), listed(options.padding) or [0, 0] * x.rank
    fields = options.windowDimensions, options.windowStrides, options.windowDilations, options.baseDilations
    settings = [listed(field) or [1] * x.rank for field in fields]
    if len(padding) != 2 * x.rank or any(
        len(each) != x.rank or min(each, default=1) < 1 for each in settings
    ):
        raise InvalidModelError(f"its window needs a positive size and steps, and padding, for {x.rank} axes")
    sizes, strides, dilations, factors = settings
    slides = list(map(_Slide, sizes, strides, dilations, zip(padding[::2], padding[1::2], strict=True)))
    function = _BODIES.get(ops_of_body(op), ReduceWindowFunction.UNSUPPORTED)
    return _reduce(op.builder, function, dilate(op.builder, x, factors, initial), initial, slides)


def _reduce(builder: Builder, function: int, x: Array, initial: Array, slides: Sequence[_Slide]) -> Expr:
    if function not in _COMBINERS:
        raise InvalidModelError("it must reduce by one sum, product, minimum, maximum, and or or")
    dtype = x.dtype
    if function in (ReduceWindowFunction.ALL, ReduceWindowFunction.ANY):
        x, initial = (builder.compute(each.cast(BOOL)) for each in (x, initial))
    combiner = combiner_for(x.dtype, _COMBINERS[function])
    neutral = neutral_element(combiner, x.dtype)
    is_neutral = builder.is_static(initial) and builder.static_data(initial) == neutral
    is_marginal = all(0 <= width < slide.reach for slide in slides for width in slide.padding)
    if not (is_neutral and is_marginal and x.size):  # Else the taps in the padding are skipped.
        x = builder.pad(x, [slide.padding for slide in slides], initial)
        slides = [replace(slide, padding=(0, 0)) for slide in slides]
    shape = tuple(map(_Slide.outputs, slides, x.shape))
    if 0 in shape:
        return builder.full(shape, 0, dtype)
    if x.dtype.itemsize < 4:
        x = builder.compute(x.cast(INT32))
    result: Expr = _slide_all(builder, combiner, x, slides).cast(initial.dtype)
    return (result if is_neutral else call(combiner, initial, result)).cast(dtype)


def _slide_all(builder: Builder, combiner: Combiner, x: Array, slides: Sequence[_Slide]) -> Array:
    """A window is separable, so its axes are taken in turn: two neighbours at once, as a pool takes them."""
    pending = [axis for axis, slide in enumerate(slides) if slide != _Slide()]
    while pending:
        axis = pending.pop(0)
        slide, extent = slides[axis], x.shape[axis]
        lines = x.reshape(math.prod(x.shape[:axis]), extent, math.prod(x.shape[axis + 1 :]))
        running = [_Slide(extent, padding=pair) for pair in ((extent - 1, 0), (0, extent - 1))]
        if (slide.size, slide.dilation, slide.padding) == (extent, 1, (0, 0)):
            x = builder.reduce(combiner, x, [axis])
        elif combiner == "add" and slide in running:
            x = scan(builder, lines, exclusive=False, reverse=slide == running[1]).reshape(*x.shape)
        elif pending[:1] == [axis + 1]:
            x = _pool(builder, combiner, x, axis, slide, slides[pending.pop(0)])
        else:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            x = _pool(builder, combiner, x.reshape(*before, 1, extent, *after), axis, _Slide(), slide)
            x = x.reshape(*before, slide.outputs(extent), *after)
    return x


def _pool(builder: Builder, combiner: Combiner, x: Array, axis: int, down: _Slide, across: _Slide) -> Array:
    before, (height, width), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    window = Window(
        (down.size, across.size),
        (down.outputs(height), across.outputs(width)),
        (down.stride, across.stride),
        (down.dilation, across.dilation),
        (down.padding[0], across.padding[0]),
    )
    pool = Pool((math.prod(before), height, width, math.prod(after)), window, combiner)
    return builder.emit(pool, [x], x.dtype).reshape(*before, *window.output, *after)
