"""The cpu schedule of a large product with packed weights, in 16-bit integers: twice the rate of floats.

Each slab of a row is rounded to 1 / 32767 of its largest value, which costs a sum about 2e-5 of its size.
One with an outlier, an infinity or a NaN is summed in float.
"""

from __future__ import annotations

from tflgpu_kernels.primitives.formula import ceil_div
from tflgpu_kernels.primitives.kinds import PANEL, PackedMatMul
from tflgpu_kernels.schedules._grid import choose_lanes, cpu_items
from tflgpu_kernels.schedules._product import as_product
from tflgpu_kernels.schedules._register_tiles import rank_tiles
from tflgpu_kernels.schedules.kernel import Kernel, KernelSpec
from tflgpu_kernels.schedules.render import Launch, render

_SLABS = range(64, 31, -8)  # In a longer one, an outlier would coarsen more values.
_MAX_DEPTH = 1 << 15  # The rows are on the stack.
_CHUNK_BYTES = 192 * 1024
_MAX_CHUNK = 72
# Rounding a row is repaid over the columns of a work-item, and unpacking the weights over its rows.
_MIN_ROWS = 8
_MIN_COLUMNS = 96


def _slab(op: PackedMatMul) -> int:
    return next((size for size in _SLABS if op.block % size == 0 and size % op.per_word == 0), 0)


def pairs_pay(op: PackedMatMul, spec: KernelSpec) -> bool:
    return (
        spec.traits.has_pair_dot
        and spec.result.kind == "f"  # In a quantised result, that error would show as whole steps.
        and op.rows >= _MIN_ROWS
        and op.columns >= _MIN_COLUMNS
        and op.depth <= _MAX_DEPTH
        and _slab(op) > 0
        and not (op.has_zero_points and spec.operands[3].dtype.kind == "f")
    )


def schedule_packed_pairs(op: PackedMatMul, spec: KernelSpec) -> Kernel:
    traits = spec.traits
    lanes = max(choose_lanes(PANEL, traits), 8)
    vectors = op.columns // lanes
    candidates = rank_tiles(op.rows, vectors, traits, spare=int(not traits.has_vnni))
    strip, width = candidates[spec.choice]
    strips, bands = ceil_div(op.rows, strip), ceil_div(vectors, width)
    chunks = ceil_div(strips, max(1, min(_CHUNK_BYTES // (2 * op.depth), _MAX_CHUNK) // strip))
    if chunks > traits.compute_units:  # So that no core is left with the last one alone.
        chunks += -chunks % traits.compute_units
    chunk = strip * ceil_div(strips, chunks)
    items = min(cpu_items(op.batch * op.rows * vectors * op.depth, traits), 2 * traits.compute_units)
    shares = min(ceil_div(items, op.batch * chunks), op.columns // _MIN_COLUMNS)
    bands_per_item = ceil_div(bands, shares)
    global_size = ceil_div(bands, bands_per_item), ceil_div(op.rows, chunk), op.batch
    product = as_product(op)
    return render(
        product.kind,
        "packed_pairs_cpu.cl",
        spec,
        Launch(global_size, (1, 1, 1), lanes, aligned=True),
        product.pointers,
        choices=len(candidates),
        op=op,
        slab=_slab(op),
        strip=strip,
        chunk=chunk,
        width=width,
        bands=bands,
        bands_per_item=bands_per_item,
    )
