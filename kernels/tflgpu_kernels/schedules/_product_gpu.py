"""The gpu schedule of a product: local-memory tiles if they fill the chip, else split sums."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from tflgpu_kernels.primitives.formula import FLOAT16, INT32, NDArray, ceil_div
from tflgpu_kernels.primitives.kinds import Pair
from tflgpu_kernels.schedules._grid import ceil_power_of_two, choose_lanes, floor_power_of_two, make_grid
from tflgpu_kernels.schedules._integers import SignedWeights, zero_point_rows
from tflgpu_kernels.schedules._product import Product
from tflgpu_kernels.schedules.kernel import DeviceTraits, Kernel, KernelSpec
from tflgpu_kernels.schedules.render import Launch, render


@dataclass(frozen=True)
class Direct:
    """Each work-item reads global memory, and sums a share of the depth for `strip` pixels × one vector."""

    strip: int
    across: int  # Work-items along the filters.
    down: int  # Work-items along the pixels.
    splits: int  # Work-items along the depth.
    unroll: int = 4

    @property
    def work_group(self) -> int:
        return self.across * self.down * self.splits


@dataclass(frozen=True)
class Tiled:
    """A work-group stages `step` of the depth in local memory, for `pixels` × `filters` outputs."""

    pixels: int
    filters: int
    step: int
    item_pixels: int
    item_filters: int

    @property
    def work_group(self) -> int:
        return (self.pixels // self.item_pixels) * (self.filters // self.item_filters)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.step * (self.pixels + 4 + self.filters)


_TILINGS = (Tiled(128, 128, 8, 8, 8), Tiled(128, 64, 16, 8, 4), Tiled(64, 64, 16, 4, 4))


def _quad(product: Product) -> int:
    """How much of the depth a work-item of the direct form takes at a time."""
    return min(product.packing.per_word, 8) if product.packing else math.gcd(product.channels, 4)


def can_tile(product: Product, tiling: Tiled, traits: DeviceTraits) -> bool:
    return (
        product.channels % 4 == 0
        and product.filters % 4 == 0
        and tiling.work_group <= traits.max_work_group
        and tiling.local_bytes <= traits.local_memory
    )


def choose_tiling(product: Product, traits: DeviceTraits) -> Direct | Tiled:
    problems = product.weight_sets * product.groups
    for tiling in _TILINGS:
        groups = (
            problems * ceil_div(product.pixels, tiling.pixels) * ceil_div(product.filters, tiling.filters)
        )
        filled = problems * product.pixels * product.filters / (groups * tiling.pixels * tiling.filters)
        if (
            can_tile(product, tiling, traits)
            and groups >= traits.compute_units
            and filled > 0.7
            and product.depth >= 64
        ):
            return tiling
    vectors = product.filters // choose_lanes(product.filters, traits)
    steps = product.depth // _quad(product)
    wanted = 256 * traits.compute_units
    strip = min(4, floor_power_of_two(problems * product.pixels * vectors // wanted))
    work_group = floor_power_of_two(min(128, traits.max_work_group))
    items = problems * ceil_div(product.pixels, strip) * vectors
    across = min(8, work_group, ceil_power_of_two(vectors))
    splits = min(work_group // across, floor_power_of_two(wanted // items), floor_power_of_two(steps // 2))
    return Direct(strip, across, work_group // across // splits, splits)


def rank_tilings(product: Product, traits: DeviceTraits) -> list[Direct | Tiled]:
    """The expected best, then the other tiles and a spread of splits for a tuner to try."""
    work_group = floor_power_of_two(min(128, traits.max_work_group))
    across = min(8, work_group, ceil_power_of_two(product.filters // choose_lanes(product.filters, traits)))
    direct = [
        Direct(strip, across, work_group // across // splits, splits)
        for strip in (1, 4)
        for splits in (1, 4, 16)
        if strip <= product.pixels and splits <= min(work_group // across, max(product.depth // 8, 1))
    ]
    tiled = [
        tiling
        for tiling in _TILINGS
        if can_tile(product, tiling, traits) and tiling.pixels < 2 * product.pixels
    ]
    return list(dict.fromkeys([choose_tiling(product, traits), *tiled, *direct]))


def _takes_words(product: Product, spec: KernelSpec) -> bool:
    """Whether four channels of 8 bits can count as one, whose product is a dot product."""
    return product.channels % 4 == 0 and spec.operands[1].data is not None and not spec.traits.staged


def _words(product: Product, zero_points: Pair, spec: KernelSpec) -> dict[str, int | NDArray]:
    """Both operands become signed. Taps outside read the input's zero point, which `starts` takes off."""
    image, weights = spec.operands[:2]
    assert weights.data is not None
    signed = SignedWeights.of(weights.data, zero_points[1], product.weight_sets, product.depth)
    input_zero = zero_points[0] - 128 * (image.dtype.kind == "u")
    zero_words = np.repeat(np.array([input_zero, signed.zero_point], np.int8), 4).view(INT32)
    pointers: dict[str, int | NDArray] = {
        "weights": signed.words(4),
        "starts": signed.starts(input_zero),
        "outside_word": zero_words[:1],
    }
    return pointers | ({"zero_word": zero_words[1:]} if signed.zero_point else {})


def schedule_on_gpu(product: Product, spec: KernelSpec) -> Kernel:
    pointers = dict[str, int | NDArray](product.pointers)
    in_words = bool(product.zero_points) and _takes_words(product, spec)
    if product.zero_points and in_words:
        pointers |= _words(product, product.zero_points, spec)
        product = replace(product, channels=product.channels // 4)
    elif product.zero_points:
        pointers |= zero_point_rows(product.zero_points, spec)
    if spec.traits.staged:
        grid = make_grid(product.images * product.width, product.filters, spec.traits)
        return render(product.kind, "product_staged.cl", spec, grid.launch, pointers, op=product, grid=grid)
    candidates = rank_tilings(product, spec.traits)
    tiling = candidates[spec.choice]
    lanes = choose_lanes(product.filters, spec.traits)
    if isinstance(tiling, Tiled):
        template = "product_tiled.cl"
        group_pixels, group_filters = tiling.pixels, tiling.filters
    else:
        template = "product_direct.cl"
        group_pixels, group_filters = tiling.down * tiling.strip, tiling.across * lanes
    # Work-groups are numbered along the first axis alone, because drivers limit the other two.
    groups_across = ceil_div(product.filters, group_filters)
    groups_down = ceil_div(product.pixels, group_pixels)
    groups = groups_across * groups_down * product.groups * product.weight_sets
    return render(
        product.kind,
        template,
        spec,
        Launch((groups * tiling.work_group,), (tiling.work_group,), lanes, aligned=True),
        pointers,
        in_words=in_words,
        in_half=spec.traits.half_arithmetic and all(each.dtype == FLOAT16 for each in spec.operands[:2]),
        choices=len(candidates),
        op=product,
        tiling=tiling,
        groups_across=groups_across,
        groups_down=groups_down,
        quad=_quad(product),
    )
