"""A 3×3 convolution on a CPU by Winograd's F(2×2, 3×3): 16 products for 4 outputs, in place of 36.

Larger tiles would save more, but lose about a decimal digit.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tflgpu_kernels.primitives.formula import NDArray, ceil_div
from tflgpu_kernels.primitives.kinds import Window
from tflgpu_kernels.schedules._grid import choose_lanes, cpu_items
from tflgpu_kernels.schedules._product import Product
from tflgpu_kernels.schedules._register_tiles import pack_weights, rank_tiles
from tflgpu_kernels.schedules.kernel import Kernel, KernelSpec
from tflgpu_kernels.schedules.render import Launch, render

# The transforms along one axis. The template has that of the sums.
_OF_WEIGHTS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_OF_INPUTS = ((0, "-", 2), (1, "+", 2), (2, "-", 1), (1, "-", 3))
_PATCH_BYTES = 128 * 1024
_MAX_CHANNELS = 1024  # The patches are on the stack.
# With fewer channels or filters the transforms cost what the products save.
_MIN_CHANNELS = 16
_MIN_TILES = 16  # With fewer, reading the larger weights does.


def winograd_pays(product: Product, spec: KernelSpec) -> bool:
    window = product.window
    return (
        spec.traits.is_cpu
        and not product.zero_points
        and spec.operands[1].data is not None
        and (window.size, window.stride, window.dilation, product.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and _MIN_CHANNELS <= product.channels <= _MAX_CHANNELS
        and product.filters >= _MIN_CHANNELS
        and min(window.output) > 2
        and product.pixels >= 4 * _MIN_TILES
    )


def schedule_winograd(product: Product, spec: KernelSpec, choices: int) -> Kernel:
    traits, (image, weights) = spec.traits, spec.operands[:2]
    assert weights.data is not None
    lanes, channel_lanes = choose_lanes(product.filters, traits), choose_lanes(product.channels, traits)
    vectors, channel_vectors = ceil_div(product.filters, lanes), ceil_div(product.channels, channel_lanes)
    down, across = (ceil_div(extent, 2) for extent in product.window.output)
    tiles = product.images * down * across
    strip, block = rank_tiles(tiles, vectors, traits)[0]
    blocks = ceil_div(vectors, block)
    items = cpu_items(16 * tiles * vectors * product.channels, traits)
    strips = min(_PATCH_BYTES // (64 * product.channels * strip), ceil_div(tiles, items * strip))
    chunk = strip * max(strips, 2)
    chunks = ceil_div(tiles, chunk)
    # Work-items that share tiles each transform them, so the filters are split only to occupy every core.
    blocks_per_item = ceil_div(blocks, ceil_div(min(items, 2 * traits.compute_units), chunks))
    pointers: dict[str, int | NDArray] = {
        "x": 0,
        "weights": _transform(weights.data, product, lanes, block, channel_lanes),
        "zeros": np.zeros(product.channels, image.dtype),
    }
    return render(
        "conv",
        "winograd.cl",
        spec,
        Launch(
            (chunks, ceil_div(blocks, blocks_per_item)), (1, 1), lanes, aligned=product.filters % lanes == 0
        ),
        pointers,
        choices=choices,
        op=product,
        differences=_OF_INPUTS,
        channel_lanes=channel_lanes,
        channel_vectors=channel_vectors,
        down=down,
        across=across,
        tiles=tiles,
        chunk=chunk,
        strip=strip,
        block=block,
        blocks=blocks,
        blocks_per_item=blocks_per_item,
    )


def _transform(weights: NDArray, product: Product, lanes: int, block: int, channel_lanes: int) -> NDArray:
    """The last vector of channels overlaps the one before, so the weights of the repeated ones are zero."""
    points = np.kron(_OF_WEIGHTS, _OF_WEIGHTS) @ weights.reshape(9, -1)
    points = points.reshape(16, product.channels, product.filters).astype(weights.dtype)
    repeated = -product.channels % channel_lanes
    points = np.insert(points, [product.channels + repeated - channel_lanes] * repeated, 0, axis=1)
    as_pointwise = replace(product, window=Window((1, 1), (1, 1)), channels=16 * points.shape[1])
    return pack_weights(points, as_pointwise, lanes, block)
