"""The cpu schedule of a product of 8-bit operands, by dot products of pairs or, with VNNI, of quads."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tflgpu_kernels.primitives.formula import ceil_div
from tflgpu_kernels.primitives.kinds import Pair, Window
from tflgpu_kernels.schedules._grid import choose_lanes, cpu_items
from tflgpu_kernels.schedules._integers import SignedWeights, zero_point_rows
from tflgpu_kernels.schedules._product import Product
from tflgpu_kernels.schedules._register_tiles import pack_weights, rank_tiles
from tflgpu_kernels.schedules.kernel import Kernel, KernelSpec
from tflgpu_kernels.schedules.render import Launch, render

_MAX_DEPTH = 1 << 15  # The patches are on the stack.
_MIN_FILTERS = 4
# A chunk's patches and sums stay in the first-level cache, unless its weights would then be read too often.
_CHUNK_BYTES = 16 * 1024
_DEEP_CHUNK_BYTES = 128 * 1024
_CACHED_WEIGHTS = 128 * 1024
_MIN_BLOCKS_PER_ITEM = 4  # Work-items that share pixels each copy their patches.


def has_dot_products(product: Product, spec: KernelSpec) -> bool:
    return spec.traits.is_cpu and product.filters >= _MIN_FILTERS and product.depth <= _MAX_DEPTH


def schedule_integer_product(product: Product, zero_points: Pair, spec: KernelSpec) -> Kernel:
    traits, (image, weights) = spec.traits, spec.operands[:2]
    quads = traits.has_vnni and weights.data is not None
    per_word = 4 if quads else 2
    words = ceil_div(product.depth, per_word)
    rows = zero_point_rows(zero_points, spec, product.channels)
    signed = None
    if weights.data is not None:
        signed = SignedWeights.of(weights.data, zero_points[1], product.weight_sets, product.depth)
        rows = {"x_zero": rows["x_zero"], **signed.pointers}
    off_centre = "weights_zero" in rows

    width = choose_lanes(product.filters, traits)
    vectors = ceil_div(product.filters, width)
    # Without VNNI a product needs a register before it is added.
    per_pixel = int(quads and off_centre)
    spare = int(not traits.has_vnni or off_centre) + per_pixel
    candidates = rank_tiles(product.pixels, vectors, traits, spare, per_pixel)
    strip, block = candidates[spec.choice]
    blocks = ceil_div(vectors, block)
    chunk, blocks_per_item = _share(product, 4 * words, strip, block * width, blocks, spec)

    pointers = {"x": 0, "weights": 1, **rows}
    if signed:
        by_word = replace(product, window=Window((1, 1), (1, 1)), channels=words)
        panel = 1 if traits.shares_weights else block
        pointers["weights"] = pack_weights(signed.words(per_word), by_word, width, panel)
        if quads:
            pointers["starts"] = signed.starts(zero_points[0] - np.iinfo(image.dtype).min)
    # Two vectors become bytes in fewer steps together than apart.
    lanes = 2 * width if width == 8 and block % 2 == 0 and product.filters % 16 == 0 else width
    shares = ceil_div(product.pixels, chunk), ceil_div(blocks, blocks_per_item)
    # Each core takes a run of consecutive work-items, so the larger operand goes on the slower axis.
    chunk_axis = int(product.pixels * product.channels >= product.depth * product.filters)
    global_size = *(shares[::-1] if chunk_axis else shares), product.groups * product.weight_sets
    return render(
        product.kind,
        "integer_product_cpu.cl",
        spec,
        Launch(global_size, (1, 1, 1), lanes, aligned=product.filters % lanes == 0),
        pointers,
        choices=len(candidates),
        op=product,
        quads=quads,
        off_centre=off_centre,
        packed=signed is not None,
        by_vector=traits.shares_weights,
        words=words,
        width=width,
        vectors=vectors,
        strip=strip,
        block=block,
        blocks=blocks,
        chunk=chunk,
        chunk_axis=chunk_axis,
        blocks_per_item=blocks_per_item,
    )


def _share(
    product: Product, patch_bytes: int, strip: int, filters: int, blocks: int, spec: KernelSpec
) -> Pair:
    """The pixels and the blocks of filters that one work-item takes."""
    strips = ceil_div(product.pixels, strip)
    work = product.pixels * product.filters * (product.depth + 16) // 16
    problems = product.groups * product.weight_sets
    items = ceil_div(cpu_items(problems * work, spec.traits), problems)
    if product.depth * product.filters <= _CACHED_WEIGHTS:
        most = min(_CHUNK_BYTES // (strip * (patch_bytes + 4 * filters)), ceil_div(strips, items))
    else:
        most = _DEEP_CHUNK_BYTES // (strip * (patch_bytes + 4 * filters))
    chunks = ceil_div(strips, max(most, 1))
    return strip * ceil_div(strips, chunks), max(
        ceil_div(blocks, ceil_div(items, chunks)), _MIN_BLOCKS_PER_ITEM
    )
