"""The cpu schedule of a product with packed weights, which are unpacked in registers."""

from __future__ import annotations

from tflgpu_kernels.primitives.formula import ceil_div
from tflgpu_kernels.primitives.kinds import PANEL, PackedMatMul, Pair
from tflgpu_kernels.schedules._grid import choose_lanes, cpu_items
from tflgpu_kernels.schedules._packed_pairs_cpu import pairs_pay, schedule_packed_pairs
from tflgpu_kernels.schedules._product import as_product
from tflgpu_kernels.schedules.kernel import Kernel, KernelSpec
from tflgpu_kernels.schedules.render import Launch, render

# Rows × vectors, for 16 and for 32 registers. They are tall, since each tile unpacks its weights anew.
_TILES = {16: ((6, 2), (12, 1), (4, 2)), 32: ((8, 3), (12, 2), (6, 4))}
_CHUNK_BYTES = 128 * 1024  # Of the rows that one work-item takes. They stay in the second-level cache.


def _rank_tiles(rows: int, vectors: int, registers: int) -> list[Pair]:
    """With few rows, the tile is as wide as there are registers for two sums each."""
    widest = registers // 4 // rows
    tiles = [(rows, widest), (rows, widest // 2 or 1)] if rows <= 2 else _TILES[registers]
    return list(
        dict.fromkeys((ceil_div(rows, ceil_div(rows, strip)), min(width, vectors)) for strip, width in tiles)
    )


def schedule_packed(op: PackedMatMul, spec: KernelSpec) -> Kernel:
    if pairs_pay(op, spec):
        return schedule_packed_pairs(op, spec)
    traits = spec.traits
    lanes = choose_lanes(PANEL, traits)
    vectors = op.columns // lanes
    candidates = _rank_tiles(op.rows, vectors, 32 if traits.vector_width >= 16 else 16)
    strip, width = candidates[spec.choice]
    strips, bands = ceil_div(op.rows, strip), ceil_div(vectors, width)
    items = ceil_div(cpu_items(op.batch * op.rows * vectors * op.depth, traits), op.batch)
    strips_per_item = max(
        1, min(ceil_div(strips, ceil_div(items, bands)), _CHUNK_BYTES // (4 * strip * op.depth))
    )
    bands_per_item = ceil_div(bands, 4 * items)
    global_size = ceil_div(bands, bands_per_item), ceil_div(strips, strips_per_item), op.batch
    product = as_product(op)
    return render(
        product.kind,
        "packed_cpu.cl",
        spec,
        Launch(global_size, (1, 1, 1), lanes, aligned=True),
        product.pointers,
        choices=len(candidates),
        op=op,
        strip=strip,
        strips=strips,
        strips_per_item=strips_per_item,
        width=width,
        bands=bands,
        bands_per_item=bands_per_item,
    )
