"""The schedule of depthwise convolution and pooling: a strip of neighbouring outputs per step."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tflgpu_kernels.primitives.formula import NDArray, ceil_div
from tflgpu_kernels.primitives.kinds import Depthwise, Pair, Pool, Window
from tflgpu_kernels.schedules._grid import choose_lanes, make_grid
from tflgpu_kernels.schedules._integers import SignedWeights, zero_point_rows
from tflgpu_kernels.schedules.kernel import DeviceTraits, Kernel, KernelSpec
from tflgpu_kernels.schedules.render import render

# Wider windows are looped over, not unrolled.
_MAX_UNROLLED_WIDTH = 9
_GPU_ITEMS_PER_CORE = 512
# A compiler issues all loads of an unrolled window first, and holds them in registers.
_GPU_LOADS_PER_SUM = 2


def strip_starts(width: int, strip: int) -> list[int]:
    """The first output of each strip in a line. The last strip moves back to end with the line."""
    return [min(first, width - strip) for first in range(0, width, strip)]


def _rank_strips(primitive: Depthwise | Pool, traits: DeviceTraits) -> list[int]:
    others = (strip for strip in (1, 2, 4, 8) if strip <= primitive.window.output[1])
    return list(dict.fromkeys([_choose_strip(primitive, traits), *others]))


def _choose_strip(primitive: Depthwise | Pool, traits: DeviceTraits) -> int:
    window = primitive.window
    width = window.output[1]
    if traits.schedule == "gpu":
        vectors = math.prod(primitive.shape) // choose_lanes(primitive.image[3], traits)
        spare = vectors // (_GPU_ITEMS_PER_CORE * traits.cores)
        return min(width, 4 if spare >= 4 else 2 if spare >= 2 else 1)
    if isinstance(primitive, Pool):
        return min(width, 2)
    # Each strip also loads its weights and a margin, which costs about two outputs.
    return min(range(1, min(width, 8) + 1), key=lambda strip: ceil_div(width, strip) * (strip + 2))


def _columns(window: Window, strip: int, taps: int) -> dict[int, list[tuple[int, int]]]:
    """For each input column of a strip, the (output, tap) pairs that read it."""
    readers: dict[int, list[tuple[int, int]]] = {}
    for output in range(strip):
        for tap in range(taps):
            readers.setdefault(output * window.stride[1] + tap * window.dilation[1], []).append((output, tap))
    return dict(sorted(readers.items()))


def _unrolling(primitive: Depthwise | Pool, strip: int, traits: DeviceTraits) -> Pair:
    """How many lines of the window, and how many taps of a line, are written out: all or one."""
    window = primitive.window
    height, width = window.size
    if width > _MAX_UNROLLED_WIDTH:
        return 1, 1
    if traits.schedule == "cpu":
        return 1, width
    vectors = len(_columns(window, strip, width)) + width * isinstance(primitive, Depthwise)
    lines = (
        _GPU_LOADS_PER_SUM * traits.family.max_sums // (vectors * choose_lanes(primitive.image[3], traits))
    )
    return height if lines >= height else 1, width if lines else 1


def _pairs_lines(primitive: Depthwise, spec: KernelSpec) -> bool:
    return (
        spec.traits.schedule == "cpu"
        and spec.operands[1].data is not None
        and primitive.image[3] >= 4
        and primitive.window.size[1] <= _MAX_UNROLLED_WIDTH
        and 1 < primitive.window.size[0] <= _MAX_UNROLLED_WIDTH
    )


def _paired_weights(primitive: Depthwise, zero_points: Pair, spec: KernelSpec) -> dict[str, int | NDArray]:
    (image, weights), window = spec.operands[:2], primitive.window
    assert weights.data is not None
    by_tap = SignedWeights.of(weights.data, zero_points[1], 1, window.taps)
    by_line = SignedWeights.of(weights.data, zero_points[1], 1, window.size[0])
    return {
        "weights": by_line.words(2),
        "starts": by_tap.starts(zero_points[0]),
        "x_zero": np.full(math.prod(primitive.image[2:]), zero_points[0], image.dtype),
        **by_tap.pointers,
    }


def schedule_window(primitive: Depthwise | Pool, spec: KernelSpec) -> Kernel:
    window = primitive.window
    batch, _, width, channels = primitive.image
    candidates = _rank_strips(primitive, spec.traits)
    strip = candidates[spec.choice]
    starts = strip_starts(window.output[1], strip)
    lines, unrolled = _unrolling(primitive, strip, spec.traits)
    columns = _columns(window, strip, unrolled)
    leftmost = window.position(1, 0, 0)
    rightmost = window.position(1, starts[-1], window.size[1] - unrolled)
    grid = make_grid(batch * window.output[0] * len(starts), channels, spec.traits, cost=strip * window.taps)
    if spec.by_line:
        grid = replace(grid, rows_per_item=len(starts), vectors_per_item=grid.vectors)
    weighted = isinstance(primitive, Depthwise)
    template, pointers = "window.cl", dict[str, int | NDArray](x=0)
    if isinstance(primitive, Depthwise):
        pointers["weights"] = 1
        if primitive.zero_points and _pairs_lines(primitive, spec):
            template = "integer_depthwise_cpu.cl"
            pointers |= _paired_weights(primitive, primitive.zero_points, spec)
        elif primitive.zero_points:
            pointers |= zero_point_rows(primitive.zero_points, spec)
    return render(
        "depthwise" if weighted else "pool",
        template,
        spec,
        grid.launch,
        pointers,
        choices=len(candidates),
        grid=grid,
        ring=spec.ring,
        op=primitive,
        combiner=primitive.combiner if isinstance(primitive, Pool) else "add",
        weighted=weighted,
        strip=strip,
        strips=len(starts),
        unrolled_lines=lines,
        unrolled=unrolled,
        columns=tuple((column, tuple(readers)) for column, readers in columns.items()),
        guarded=frozenset(each for each in columns if leftmost + each < 0 or rightmost + each >= width),
    )
