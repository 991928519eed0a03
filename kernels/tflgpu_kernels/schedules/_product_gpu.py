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

_ITEMS_PER_CORE = 256  # Fewer cannot hide the latency of memory.
_MIN_TILED_DEPTH = 64
_MIN_FILLED = 0.7  # The share of the chip that tiles must fill, and of the tiles that the result must.


@dataclass(frozen=True)
class Direct:
    """Each work-item sums a share of the depth for `strip` pixels × `block` vectors, from global memory."""

    strip: int
    block: int
    across: int  # Work-items along the filters.
    down: int  # Work-items along the pixels.
    splits: int  # Work-items along the depth.
    unroll: int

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


# Those with the most sums for each load come first. 8×8 sums take about 130 registers, and an NVIDIA core
# has room for three such work-groups of 128, but for only one of 256.
_TILINGS = (
    Tiled(128, 64, 8, 8, 8),
    Tiled(128, 128, 8, 8, 8),
    Tiled(128, 64, 16, 8, 4),
    Tiled(64, 64, 16, 4, 4),
    Tiled(64, 32, 16, 4, 4),
    Tiled(32, 32, 8, 4, 4),
)


def _quad(product: Product) -> int:
    """How much of the depth a work-item of the direct form takes at a time."""
    return min(product.packing.per_word, 8) if product.packing else math.gcd(product.channels, 4)


def _fits(product: Product, tiling: Tiled, traits: DeviceTraits, max_sums: int) -> bool:
    return (
        product.channels % 4 == 0
        and product.filters >= 4
        and tiling.item_pixels * tiling.item_filters <= max_sums
        and tiling.work_group <= traits.max_work_group
        and tiling.local_bytes <= traits.local_memory
    )


def _pays(product: Product, tiling: Tiled, traits: DeviceTraits) -> bool:
    across, down = ceil_div(product.filters, tiling.filters), ceil_div(product.pixels, tiling.pixels)
    groups = product.weight_sets * product.groups * across * down
    return (
        traits.family.has_fast_local_memory
        and groups * tiling.work_group
        > _MIN_FILLED * min(_ITEMS_PER_CORE, traits.max_work_group) * traits.cores
        and product.pixels * product.filters > _MIN_FILLED * across * down * tiling.pixels * tiling.filters
        and product.depth >= _MIN_TILED_DEPTH
    )


def _direct(product: Product, traits: DeviceTraits, strip: int, block: int, splits: int) -> Direct:
    """With as many of the `splits` as the work-group and the depth allow."""
    lanes, quad = choose_lanes(product.filters, traits), _quad(product)
    work_group = floor_power_of_two(traits.plain_work_group)
    across = min(8, work_group, ceil_power_of_two(product.filters // lanes // block))
    splits = min(work_group // across, splits, floor_power_of_two(product.depth // quad // 2))
    loads = quad * (strip + block * lanes)  # Those of unrolled steps are all in registers at once.
    unroll = min(4, floor_power_of_two(traits.family.max_sums // loads))
    return Direct(strip, block, across, work_group // across // splits, splits, unroll)


def rank_tilings(product: Product, traits: DeviceTraits, max_sums: int) -> list[Direct | Tiled]:
    """The expected best, then the other tiles and a spread of splits for a tuner to try."""
    fitting = [each for each in _TILINGS if _fits(product, each, traits, max_sums)]
    lanes = choose_lanes(product.filters, traits)
    vectors, wanted = product.filters // lanes, _ITEMS_PER_CORE * traits.cores
    outputs = product.weight_sets * product.groups * product.pixels * vectors
    # A work-item takes more outputs only while that leaves enough work-items.
    share = floor_power_of_two(min(outputs // wanted, max_sums // lanes))
    strip = min(share, 4, floor_power_of_two(product.pixels))
    block = 2 if share > strip and vectors % 2 == 0 and not product.packing else 1
    splits = floor_power_of_two(wanted * strip * block // outputs)
    paying = [each for each in fitting if _pays(product, each, traits)]
    candidates: list[Direct | Tiled] = [*paying[:1], _direct(product, traits, strip, block, splits)]
    candidates += (each for each in fitting if each.pixels < 2 * product.pixels)
    candidates += (
        _direct(product, traits, strip, 1, splits)
        for strip in (1, 4)
        for splits in (1, 4, 16)
        if strip <= product.pixels
    )
    return list(dict.fromkeys(candidates))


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
    in_half = spec.traits.half_arithmetic and all(each.dtype == FLOAT16 for each in spec.operands[:2])
    # In half, a tile has a stage's partial sums beside its totals.
    candidates = rank_tilings(product, spec.traits, spec.traits.family.max_sums // (2 if in_half else 1))
    tiling = candidates[spec.choice]
    lanes = choose_lanes(product.filters, spec.traits)
    if isinstance(tiling, Tiled):
        template = "product_tiled.cl"
        group_pixels, group_filters = tiling.pixels, tiling.filters
        lanes = lanes if lanes == 4 else 1  # It still sums vectors of 4, but stores their lanes one by one.
    else:
        template = "product_direct.cl"
        group_pixels, group_filters = tiling.down * tiling.strip, tiling.across * tiling.block * lanes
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
        in_half=in_half,
        choices=len(candidates),
        op=product,
        tiling=tiling,
        groups_across=groups_across,
        groups_down=groups_down,
        quad=_quad(product),
    )
