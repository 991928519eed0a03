"""Seeded inputs that are valid for their dtype and for the ops that read them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tflgpu_core._errors import UsageError
from tflgpu_core.planning._plan import Plan
from tflgpu_core.tflite._model import DTYPES, PACKED_BITS, Subgraph, Tensor
from tflgpu_core.validation._dataflow import REARRANGING
from tflgpu_core.validation._input_spec import InputSpec
from tflgpu_kernels._formula import NDArray, Shape

# A wide integer of unknown meaning may be an index, a size or a divisor. These values suit most of each.
_SMALL = (1, 3)


def make_inputs(plan: Plan, seed: int, specs: Sequence[InputSpec] = ()) -> list[NDArray]:
    return make_steps(plan, seed, 1, specs)[0]


def make_steps(plan: Plan, seed: int, count: int, specs: Sequence[InputSpec] = ()) -> list[list[NDArray]]:
    """The inputs of `count` runs in a row. A larger count only adds steps."""
    rng, subgraph = np.random.default_rng(seed), plan.subgraph
    pairs = list(zip(subgraph.inputs, plan.input_shapes, strict=True))
    return [
        [_draw(rng, subgraph, subgraph.tensors[index], tuple(shape)) for index, shape in pairs]
        for _ in range(count)
    ]


def _draw(rng: np.random.Generator, subgraph: Subgraph, tensor: Tensor, shape: Shape) -> NDArray:
    if tensor.type not in DTYPES or tensor.type in PACKED_BITS:
        raise UsageError(f"cannot make up values for input {tensor}, which is {tensor.type}")
    dtype = DTYPES[tensor.type]
    if dtype.kind == "f" and not _is_cast_to_integer(subgraph, tensor.index):
        return np.asarray(rng.uniform(-1, 1, shape), dtype)
    if dtype.kind == "c":
        return np.asarray(rng.uniform(-1, 1, shape) + 1j * rng.uniform(-1, 1, shape), dtype)
    if dtype.kind == "b":
        low, high = 0, 1
    elif rows := _table_extent(subgraph, tensor.index):
        low, high = 0, min(rows - 1, np.iinfo(np.int32 if dtype.kind == "f" else dtype).max)
    elif dtype.kind != "f" and dtype.itemsize <= 2:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        low, high = _SMALL
    return np.asarray(rng.integers(low, high, shape, endpoint=True), dtype)


def _is_cast_to_integer(subgraph: Subgraph, index: int) -> bool:
    """Such a float is an index or a size, and a fraction would always become zero."""
    casts = (op for op in subgraph.operators if op.name == "CAST" and index in op.inputs)
    return any("INT" in subgraph.tensors[result].type for op in casts for result in op.outputs)


def _table_extent(subgraph: Subgraph, index: int) -> int | None:
    """The length of the shortest axis that the tensor indexes, if it is used as an index."""
    aliases = {index}
    extents: list[int] = []
    for operator in subgraph.operators:
        if operator.is_custom or aliases.isdisjoint(operator.inputs[:2]):
            continue
        if operator.name in REARRANGING and operator.inputs[0] in aliases:
            aliases.update(operator.outputs)
        elif len(operator.inputs) == 2:
            first, second = (subgraph.tensors[operand] for operand in operator.inputs)
            if operator.name == "EMBEDDING_LOOKUP" and first.index in aliases:
                extents += second.shape[:1]
            elif operator.name == "GATHER" and second.index in aliases:
                extents += first.shape[getattr(operator.options, "axis", 0) :][:1] or (1,)
            elif operator.name == "GATHER_ND" and second.index in aliases:
                extents += first.shape[: (1, *second.shape)[-1]] or (1,)
    return min(extents, default=None)
