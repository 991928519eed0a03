"""The tile of pixels × filter vectors that a CPU holds in registers, and the weights' order for it."""

from __future__ import annotations

import numpy as np

from tflgpu_kernels.primitives.formula import NDArray, ceil_div
from tflgpu_kernels.schedules._product import Product
from tflgpu_kernels.schedules.kernel import DeviceTraits

_CANDIDATES = 4
_MAX_STRIP = 8
_MAX_VECTORS = 8
# Independent multiply-adds that it takes to keep two units of four cycles' latency busy.
_PIPELINE_DEPTH = 8


def rank_tiles(
    width: int, vectors: int, traits: DeviceTraits, spare: int = 0, per_pixel: int = 0
) -> list[tuple[int, int]]:
    """The (pixels, vectors) tiles that take the fewest issue slots, padding included.

    They leave `spare` registers, and `per_pixel` more for each pixel.
    """

    def cost(tile: tuple[int, int]) -> float:
        strip, block = tile
        slots = max(strip * block, strip + block, _PIPELINE_DEPTH) + 0.3 * (strip + block)
        return ceil_div(width, strip) * ceil_div(vectors, block) * slots

    registers = 32 if traits.vector_width >= 16 else 16
    tiles = [
        (strip, block)
        for strip in range(1, min(width, _MAX_STRIP) + 1)
        # At least two vectors, so that the overlapping pair belongs to one work-item.
        for block in range(min(vectors, 2), min(vectors, _MAX_VECTORS) + 1)
        if strip * (block + per_pixel) + (block if strip > 1 else 0) + 1 + spare <= registers
    ]
    return sorted(tiles, key=cost)[:_CANDIDATES]


def pack_weights(weights: NDArray, product: Product, lanes: int, block: int) -> NDArray:
    """Reorders weights to `[set, group, block, depth, vector, lane]`: the order in which they are read."""
    vectors = ceil_div(product.filters, lanes)
    padded = np.arange(ceil_div(vectors, block) * block)
    starts = np.clip(product.filters - (vectors - padded) * lanes, 0, product.filters - lanes)
    filters = (starts[:, None] + np.arange(lanes)).reshape(-1, block * lanes)
    grouped = weights.reshape(product.weight_sets, product.depth, product.groups, product.filters)
    return np.ascontiguousarray(grouped[..., filters].transpose(0, 2, 3, 1, 4))
