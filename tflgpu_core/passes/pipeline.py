"""The passes in their order, with the invariants checked after each."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass

from tflgpu_core.graph.invariants import check_graph
from tflgpu_core.graph.ir import Graph
from tflgpu_core.passes._fold_input_scale import fold_input_scale
from tflgpu_core.passes._fold_padding import fold_padding
from tflgpu_core.passes._fuse_attention import fuse_attention
from tflgpu_core.passes._fuse_maps import drop_copies, fuse_maps
from tflgpu_core.passes._fuse_rows import fuse_rows
from tflgpu_core.passes._keep_tables_narrow import keep_tables_narrow
from tflgpu_core.passes.attach_epilogues import attach_epilogues
from tflgpu_core.passes.fold_constants import fold_constants
from tflgpu_core.passes.rewrite import Rewrite, apply_rewrite

# Padding and scales are folded before fusion can merge them with the arithmetic in front of them.
_PASSES: tuple[Rewrite, ...] = (
    keep_tables_narrow,
    fold_constants,
    fold_padding,
    fold_input_scale,
    fuse_maps,
    drop_copies,
    fuse_attention,
    attach_epilogues,
    fuse_rows,
)
PASS_NAMES = tuple(rewrite.__name__ for rewrite in _PASSES)


@dataclass(frozen=True)
class PassReport:
    name: str
    rewrites: int
    nodes_before: int
    nodes_after: int
    seconds: float


def run_passes(graph: Graph, disabled: Collection[str] = ()) -> tuple[Graph, list[PassReport]]:
    check_graph(graph, after="lowering")
    reports = []
    for name, rewrite in zip(PASS_NAMES, _PASSES, strict=True):
        if name in disabled:
            continue
        started, before = time.perf_counter(), graph.count_nodes()
        graph, rewrites = apply_rewrite(graph, rewrite)
        if rewrites:
            check_graph(graph, after=f"the pass {name}")
        reports.append(PassReport(name, rewrites, before, graph.count_nodes(), time.perf_counter() - started))
    return graph, reports
