"""The schedules of attention. Both take the keys in blocks, with a running maximum and sum for each query."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

from tflgpu_kernels.primitives.formula import FLOAT32, Shape, View, ceil_div, row_major_strides
from tflgpu_kernels.primitives.kinds import Attention
from tflgpu_kernels.schedules import _c
from tflgpu_kernels.schedules._epilogue import Epilogue, row_address
from tflgpu_kernels.schedules._grid import ceil_power_of_two, choose_lanes, cpu_items, floor_power_of_two
from tflgpu_kernels.schedules.kernel import DeviceTraits, Kernel, KernelSpec
from tflgpu_kernels.schedules.render import Launch, render

_MAX_STRIP = 6
_MAX_PANEL = 8
# Floats on a work-item's stack: of packed keys and values, and of queries and their sums.
_BLOCK_FLOATS = (16384, 8192, 32768)
_MAX_BLOCK = 512
_TILE_FLOATS = (24576, 12288)
_ITEMS_PER_CORE = 3
_MIN_SHARED_TILE = 24  # With fewer queries, packing the keys once more costs more than an idle core.

_GPU_GROUPS_PER_CORE = 2


def _counts(op: Attention) -> tuple[int, int]:
    """How many sets of keys and values there are, and how many queries each has."""
    queries = math.prod(op.rows[axis] for axis in op.query_axes)
    return math.prod(op.rows) // queries, queries


def _render(
    template: str,
    op: Attention,
    spec: KernelSpec,
    launch: Launch,
    key_lanes: int,
    choices: int,
    **values: Hashable,
) -> Kernel:
    """The templates number the sets as `set`, and the queries within one as `query`."""
    others = tuple(axis for axis in range(len(op.rows)) if axis not in op.query_axes)

    def address(view: View) -> str:
        def along(axes: Shape, index: str) -> list[str]:
            shape, strides = (tuple(each[axis] for axis in axes) for each in (op.rows, view.strides))
            return row_address(shape, strides, index)

        return " + ".join([*along(others, "set"), *along(op.query_axes, "query"), str(view.offset)])

    operands = tuple(operand.dtype for operand in spec.operands)
    logits, weights = (
        Epilogue(formula, operands, key_lanes, op.keys % key_lanes == 0, prefix=prefix)
        for formula, prefix in ((op.logits, "v"), (op.weights, "w"))
    )
    return render(
        "attention",
        template,
        spec,
        launch,
        {"q": 0, "k": 1, "v": 2, **logits.pointers, **weights.pointers},
        in_half=False,
        choices=choices,
        keys=op.keys,
        depth=op.depth,
        width=op.width,
        queries=_counts(op)[1],
        scale=_c.literal(op.scale, FLOAT32),
        starts=tuple(map(address, op.views)),
        strides=(op.views[0].strides[-1], op.views[1].strides[-2:], op.views[2].strides[-2:]),
        row_of_query=address(View(0, row_major_strides(op.rows))),
        logit_steps=tuple(map(logits.definition, range(len(op.logits.steps)))),
        weight_steps=tuple(map(weights.definition, range(len(op.weights.steps)))),
        key_lanes=key_lanes,
        **values,
    )


def schedule_attention(op: Attention, spec: KernelSpec) -> Kernel:
    return (_in_work_groups if spec.traits.schedule == "gpu" else _in_work_items)(op, spec)


def _even(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return ceil_div(total, ceil_div(total, most))


def _cpu_tile(op: Attention, most: int, traits: DeviceTraits) -> int:
    """The queries of one work-item. Each tile packs all the keys and values anew."""
    sets, queries = _counts(op)
    cores = min(traits.compute_units, cpu_items(op.flops // (2 * max(traits.vector_width, 4)), traits))
    tiles = max(
        ceil_div(queries, most),
        min(ceil_div(_ITEMS_PER_CORE * cores, sets), queries // _MIN_SHARED_TILE) * (cores > 1),
        min(cores // sets, queries),
    )
    return ceil_div(queries, tiles)


def _in_work_items(op: Attention, spec: KernelSpec) -> Kernel:
    traits, (sets, queries) = spec.traits, _counts(op)
    key_lanes, lanes = choose_lanes(op.keys, traits), choose_lanes(op.width, traits)
    key_vectors, vectors = ceil_div(op.keys, key_lanes), ceil_div(op.width, lanes)
    floats = op.depth + op.width
    shrink = 1 if traits.is_cpu else 16  # Other devices have little private memory.
    tiles = [_cpu_tile(op, max(1, each // shrink // (floats + key_lanes)), traits) for each in _TILE_FLOATS]
    # Beside its sums, a register tile holds a row of one factor and an element of the other.
    tallest, registers = min(max(tiles), _MAX_STRIP), 32 if traits.vector_width >= 16 else 16
    in_registers = _MAX_PANEL if tallest == 1 else min(_MAX_PANEL, (registers - 1) // (tallest + 1))
    panel = _even(key_vectors, in_registers)

    def panels(block_floats: int) -> int:
        keys = min(block_floats // shrink // floats, _MAX_BLOCK)
        return _even(ceil_div(key_vectors, panel), max(1, keys // (panel * key_lanes)))

    candidates = list(dict.fromkeys(itertools.product(tiles, map(panels, _BLOCK_FLOATS))))
    tile, block = candidates[spec.choice]
    strip = _even(tile, _MAX_STRIP)
    tile = ceil_div(tile, strip) * strip
    launch = Launch((ceil_div(queries, tile), sets), (1, 1), lanes, aligned=op.width % lanes == 0)
    return _render(
        "attention_cpu.cl",
        op,
        spec,
        launch,
        key_lanes,
        len(candidates),
        tile=tile,
        strip=strip,
        key_panel=panel,
        block=block * panel,
        key_vectors=key_vectors,
        value_panel=_even(vectors, in_registers),
        vectors=vectors,
        depth_lanes=min(key_lanes, floor_power_of_two(op.depth)),
    )


class _GpuTile(NamedTuple):
    """A work-group is `down` × `across` work-items, and each has `queries` × `keys` scores."""

    down: int
    across: int
    queries: int
    keys: int

    @property
    def height(self) -> int:
        return self.down * self.queries

    @property
    def block(self) -> int:
        return self.across * self.keys


def _gpu_tiles(op: Attention, lanes: int, traits: DeviceTraits) -> list[_GpuTile]:
    """Those that fit. First come those that fill the chip, then those with the most scores."""
    sets, queries = _counts(op)

    def fits(tile: _GpuTile) -> bool:
        pitch = max(op.depth, op.width) + lanes
        floats = (tile.height + tile.block) * pitch + tile.height * (tile.block + 1 + tile.across)
        sums = tile.queries * ceil_div(op.width // lanes, tile.across) * lanes
        return (
            tile.down * tile.across <= min(traits.max_work_group, 256)
            and 4 * floats <= traits.local_memory
            and (2 * sums <= traits.family.max_sums or tile.queries == 1)
            and tile.height <= ceil_power_of_two(queries)
            and (tile.block <= ceil_power_of_two(op.keys))
        )

    def merit(tile: _GpuTile) -> tuple[int, ...]:
        groups = min(sets * ceil_div(queries, tile.height), _GPU_GROUPS_PER_CORE * traits.cores)
        busy = tile.down * min(tile.across, ceil_power_of_two(op.width // lanes))
        items = tile.down * tile.across
        return min(items, 64), groups, min(busy, 128), tile.height * tile.block, tile.queries

    sizes = itertools.product((1, 2, 4, 8, 16, 32), (1, 4, 8, 16, 32, 64), (1, 2, 4), (1, 2, 4))
    return sorted(filter(fits, itertools.starmap(_GpuTile, sizes)), key=merit, reverse=True)[:6]


def _in_work_groups(op: Attention, spec: KernelSpec) -> Kernel:
    sets, queries = _counts(op)
    lanes = choose_lanes(math.gcd(op.depth, op.width), spec.traits)
    candidates = _gpu_tiles(op, lanes, spec.traits)
    tile = candidates[spec.choice]
    items, tiles = tile.down * tile.across, ceil_div(queries, tile.height)
    launch = Launch((sets * tiles * items,), (items,), lanes, aligned=True)
    return _render("attention_gpu.cl", op, spec, launch, 1, len(candidates), tile=tile, tiles=tiles)
