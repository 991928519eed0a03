"""The cpu schedule of a product: a tile of pixels × filter vectors held in registers."""

from __future__ import annotations

import numpy as np

from tflgpu_kernels._formula import NDArray, ceil_div
from tflgpu_kernels._grid import choose_lanes, cpu_items
from tflgpu_kernels._kernel import Kernel, Site
from tflgpu_kernels._product import Product
from tflgpu_kernels._render import Launch, render
from tflgpu_kernels._window import strip_starts

# The pixels of one work-item stay in the first-level cache while its weights stream past, or the reverse.
_CHUNK_BYTES = 48 * 1024
_CANDIDATES = 4
_MAX_STRIP = 8
_MAX_VECTORS = 8
# Independent multiply-adds that it takes to keep two units of four cycles' latency busy.
_PIPELINE_DEPTH = 8


def _rank_tiles(width: int, vectors: int, registers: int) -> list[tuple[int, int]]:
    """The (pixels, vectors) tiles that take the fewest issue slots, padding included."""

    def cost(tile: tuple[int, int]) -> float:
        strip, block = tile
        slots = max(strip * block, strip + block, _PIPELINE_DEPTH) + 0.3 * (strip + block)
        return ceil_div(width, strip) * ceil_div(vectors, block) * slots

    tiles = [
        (strip, block)
        for strip in range(1, min(width, _MAX_STRIP) + 1)
        # At least two vectors, so that the overlapping pair belongs to one work-item.
        for block in range(min(vectors, 2), min(vectors, _MAX_VECTORS) + 1)
        if strip * block + (block if strip > 1 else 0) + 1 <= registers
    ]
    return sorted(tiles, key=cost)[:_CANDIDATES]


def _pack(weights: NDArray, product: Product, lanes: int, block: int) -> NDArray:
    """Reorders weights to `[set, group, block, depth, vector, lane]`: the order in which they are read."""
    vectors = ceil_div(product.filters, lanes)
    padded = np.arange(ceil_div(vectors, block) * block)
    starts = np.clip(product.filters - (vectors - padded) * lanes, 0, product.filters - lanes)
    filters = (starts[:, None] + np.arange(lanes)).reshape(-1, block * lanes)
    grouped = weights.reshape(product.weight_sets, product.depth, product.groups, product.filters)
    return np.ascontiguousarray(grouped[..., filters].transpose(0, 2, 3, 1, 4))


def schedule_on_cpu(product: Product, site: Site) -> Kernel:
    window, target = product.window, site.target
    lanes = choose_lanes(product.filters, target)
    vectors = ceil_div(product.filters, lanes)
    candidates = _rank_tiles(window.output[1], vectors, registers=32 if target.vector_width >= 16 else 16)
    strip, block = candidates[site.choice]
    starts = strip_starts(window.output[1], strip)
    blocks = ceil_div(vectors, block)
    tiles = product.images * window.output[0] * len(starts)

    items = cpu_items(tiles * strip * vectors * product.depth, target)
    tile_bytes = 4 * strip * (product.depth + product.filters)
    tiles_per_item = max(1, min(ceil_div(tiles, ceil_div(items, blocks)), _CHUNK_BYTES // tile_bytes))
    chunks = ceil_div(tiles, tiles_per_item)
    # Each core takes a run of consecutive work-items, so the larger operand goes on the slower axis.
    chunk_axis = int(product.pixels * product.channels >= product.depth * product.filters)
    global_size = (blocks, chunks, product.groups) if chunk_axis else (chunks, blocks, product.groups)

    image, weights = site.operands[:2]
    pointers: dict[str, int | NDArray] = {"x": 0, "weights": 1}
    if weights.data is not None:
        pointers["weights"] = _pack(weights.data, product, lanes, block)
    guarded = {
        pixel
        for pixel in range(strip)
        if window.position(1, pixel, 0) < 0
        or window.position(1, starts[-1] + pixel, window.size[1] - 1) >= product.width
    }
    if guarded:
        pointers["zeros"] = np.zeros(product.channels, image.dtype)
    return render(
        product.kind,
        "product_cpu.cl",
        site,
        Launch(global_size, (1, 1, 1), lanes, aligned=product.filters % lanes == 0),
        pointers,
        choices=len(candidates),
        op=product,
        strip=strip,
        strips=len(starts),
        block=block,
        blocks=blocks,
        vectors=vectors,
        tiles=tiles,
        tiles_per_item=tiles_per_item,
        chunk_axis=chunk_axis,
        packed=weights.data is not None,
        guarded=guarded,
    )
