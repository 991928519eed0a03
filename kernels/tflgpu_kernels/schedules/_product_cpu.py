"""The cpu schedule of a product: a tile of pixels × filter vectors held in registers."""

from __future__ import annotations

import math

import numpy as np

from tflgpu_kernels.primitives.formula import NDArray, ceil_div
from tflgpu_kernels.primitives.kinds import Pair
from tflgpu_kernels.schedules._grid import choose_lanes, cpu_items
from tflgpu_kernels.schedules._integer_product_cpu import has_dot_products, schedule_integer_product
from tflgpu_kernels.schedules._integers import zero_point_rows
from tflgpu_kernels.schedules._product import Product
from tflgpu_kernels.schedules._register_tiles import pack_weights, rank_tiles
from tflgpu_kernels.schedules._window import strip_starts
from tflgpu_kernels.schedules._winograd import schedule_winograd, winograd_pays
from tflgpu_kernels.schedules.kernel import Kernel, KernelSpec
from tflgpu_kernels.schedules.render import Launch, render

# The pixels of one work-item stay in the first-level cache while its weights stream past, or the reverse.
_CHUNK_BYTES = 24 * 1024
# Where the weights outgrow the second-level cache, a larger chunk of pixels stays there for all their blocks.
_LARGE_BYTES, _MANY_PIXELS, _LARGE_CHUNK_BYTES = 256 * 1024, 192, 128 * 1024


def _unroll(channels: int) -> int:
    """A divisor, so that no remainder has to be compiled too."""
    return channels if channels <= 3 else math.gcd(channels, 4)


def schedule_on_cpu(product: Product, spec: KernelSpec) -> Kernel:
    if product.zero_points and has_dot_products(product, spec):
        return schedule_integer_product(product, product.zero_points, spec)
    window, traits = product.window, spec.traits
    lanes = choose_lanes(product.filters, traits)
    vectors = ceil_div(product.filters, lanes)
    candidates: list[Pair | None] = [*rank_tiles(window.output[1], vectors, traits)]
    if winograd_pays(product, spec):
        candidates.insert(0, None)
    if (tile := candidates[spec.choice]) is None:
        return schedule_winograd(product, spec, len(candidates))
    strip, block = tile
    starts = strip_starts(window.output[1], strip)
    blocks = ceil_div(vectors, block)
    tiles = product.images * window.output[0] * len(starts)

    items = cpu_items(tiles * strip * vectors * product.depth, traits)
    tile_bytes = 4 * strip * (product.depth + product.filters)
    tiles_per_item = max(1, min(ceil_div(tiles, ceil_div(items, blocks)), _CHUNK_BYTES // tile_bytes))
    is_large = 4 * product.depth * product.filters > _LARGE_BYTES and product.pixels >= _MANY_PIXELS
    if is_large:
        tiles_per_item = max(1, min(_LARGE_CHUNK_BYTES // (4 * strip * product.depth), tiles // 4))
    if spec.by_line:
        tiles_per_item = len(starts)
    chunks = ceil_div(tiles, tiles_per_item)
    # Each core takes a run of consecutive work-items, so the larger operand goes on the slower axis.
    chunk_axis = int(
        spec.by_line or is_large or product.pixels * product.channels >= product.depth * product.filters
    )
    global_size = (blocks, chunks, product.groups) if chunk_axis else (chunks, blocks, product.groups)

    image, weights = spec.operands[:2]
    pointers: dict[str, int | NDArray] = {"x": 0, "weights": 1}
    if weights.data is not None:
        pointers["weights"] = pack_weights(
            weights.data, product, lanes, 1 if traits.shares_weights else block
        )
    # Weights that are read once come from memory, so each tile asks for its share of the next block's.
    prefetches = weights.data is not None and not (chunk_axis or traits.shares_weights) and tiles >= 4
    guarded = {
        pixel
        for pixel in range(strip)
        if window.position(1, pixel, 0) < 0
        or window.position(1, starts[-1] + pixel, window.size[1] - 1) >= product.width
    }
    if product.zero_points:
        pointers |= zero_point_rows(product.zero_points, spec, product.channels)
    elif guarded:
        pointers["zeros"] = np.zeros(product.channels, image.dtype)
    return render(
        product.kind,
        "product_cpu.cl",
        spec,
        Launch(global_size, (1, 1, 1), lanes, aligned=product.filters % lanes == 0),
        pointers,
        choices=len(candidates),
        op=product,
        ahead=ceil_div(block * lanes, tiles) * prefetches,
        unroll=_unroll(product.channels),
        strip=strip,
        strips=len(starts),
        block=block,
        blocks=blocks,
        vectors=vectors,
        tiles=tiles,
        tiles_per_item=tiles_per_item,
        chunk_axis=chunk_axis,
        packed=weights.data is not None,
        by_vector=weights.data is not None and traits.shares_weights,
        guarded=frozenset(guarded),
    )
