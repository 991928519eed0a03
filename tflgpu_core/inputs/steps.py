"""A model's inputs: the user's files, a reproducer's own, or seeded values that suit their readers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflgpu_core.errors import UsageError
from tflgpu_core.inputs._files import array_names, read_items
from tflgpu_core.inputs._limits import LimitFinder, Limits
from tflgpu_core.inputs._slot import Slot
from tflgpu_core.inputs.embedded import embedded_items
from tflgpu_core.inputs.spec import InputSpec, file_kind
from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.model import Model, Subgraph
from tflgpu_kernels.primitives.formula import NDArray, Shape

# A wide integer of unknown meaning may be an index, a size or a divisor. These values suit most of each.
_SMALL = (1, 3)
_MARGIN = 0.25  # Kept between a real divisor and zero, so that no quotient dwarfs the others.
LARGER = 8  # How far the floats of a larger draw go: past where clamps and sigmoids saturate.

_Stream = Iterator[NDArray]
Steps = Sequence[Sequence[NDArray]]  # The inputs, or the outputs, of each run in a row.

_STATEFUL_STEPS = 8


class LargerDraw(list[NDArray]):
    """The inputs of a last step, drawn larger than the others. The model may not be meant for them."""


def step_count(plan: Plan) -> int:
    """How many runs in a row a validation needs, before the one on a larger draw."""
    return _STATEFUL_STEPS if plan.is_stateful else 1


def ordinary(steps: Steps) -> Steps:
    return [inputs for inputs in steps if not isinstance(inputs, LargerDraw)]


def make_inputs(plan: Plan, seed: int, specs: Sequence[InputSpec] = ()) -> list[NDArray]:
    return make_steps(plan, seed, 1, specs)[0]


def make_steps(plan: Plan, seed: int, count: int, specs: Sequence[InputSpec] = ()) -> list[list[NDArray]]:
    """The inputs of `count` runs in a row. A larger count only adds steps; files that run out start again."""
    streams = [stream for stream, _ in _streams(plan, seed, specs)]
    return [[next(stream) for stream in streams] for _ in range(count)]


def validation_steps(
    plan: Plan, seed: int, specs: Sequence[InputSpec] = (), count: int | None = None
) -> list[list[NDArray]]:
    """The steps that a model is judged on. Where the values are ours to choose, the last is a larger draw."""
    streams = _streams(plan, seed, specs)
    steps = [[next(stream) for stream, _ in streams] for _ in range(count or step_count(plan))]
    if any(larger for _, larger in streams):
        steps.append(LargerDraw(next(larger or stream) for stream, larger in streams))
    elif plan.is_stateful:  # A reproducer has that many steps of its own.
        steps.append([next(stream) for stream, _ in streams])
    return steps


def _streams(plan: Plan, seed: int, specs: Sequence[InputSpec]) -> list[tuple[_Stream, _Stream | None]]:
    """For each input its values and, if it has any, those of a larger draw."""
    rng, finder = np.random.default_rng(seed), LimitFinder(plan)
    slots = _slots(plan.model, plan.subgraph, plan.input_shapes)
    chosen = _assign(specs, slots)
    streams: list[tuple[_Stream, _Stream | None]] = []
    for position, slot in enumerate(slots):
        spec = chosen.get(position, InputSpec())
        if spec.files:
            streams.append((itertools.cycle(_from_files(slot, spec)), None))
        elif spec.range:
            streams.append((_drawn(rng, slot, _asked_limits(slot, *spec.range)), None))
        elif items := embedded_items(plan.model, position, slot):
            streams.append((itertools.cycle(items), None))
        else:
            needed = finder.limits(slot.tensor.index)
            usual, larger = _default_limits(slot, needed), _default_limits(slot, needed, LARGER)
            if needed.padding is not None:
                streams.append((_padded(rng, slot, usual, False), _padded(rng, slot, larger, True)))
            else:
                streams.append(
                    (_drawn(rng, slot, usual), _drawn(rng, slot, larger) if larger != usual else None)
                )
    return streams


def check_specs(
    model: Model, subgraph: Subgraph, input_shapes: Mapping[str, Sequence[int]], specs: Sequence[InputSpec]
) -> None:
    """Raises what `make_steps` would, without planning the model and from the first item of each file."""
    shapes = {
        index: input_shapes[name]
        for name, index in model.input_names(subgraph).items()
        if name in input_shapes
    }
    bound = [tuple(shapes.get(index, subgraph.tensors[index].shape)) for index in subgraph.inputs]
    slots = _slots(model, subgraph, bound)
    for position, spec in _assign(specs, slots).items():
        for path in spec.files:
            next(read_items(path, slots[position], spec))
        if spec.range and not spec.files:
            _asked_limits(slots[position], *spec.range)


def fed_with(kind: str, model: Model, graph: Subgraph, specs: Sequence[InputSpec]) -> set[int]:
    """The positions of the inputs that get a file of that kind. A reproducer's own values count as arrays."""
    keys = [spec.input for spec in specs if any(file_kind(path) == kind for path in spec.files)]
    slots = _slots(model, graph, [graph.tensors[index].shape for index in graph.inputs])
    return {
        position
        for position, slot in enumerate(slots)
        if any(key in (None, str(position)) or key == position or str(key) in slot.names for key in keys)
        or (kind == "array" and embedded_items(model, position, slot))
    }


def _slots(model: Model, subgraph: Subgraph, shapes: Sequence[Shape]) -> list[Slot]:
    names: dict[int, list[str]] = {}
    for name, index in model.input_names(subgraph).items():
        names.setdefault(index, []).append(name)
    pairs = zip(subgraph.inputs, shapes, strict=True)
    return [
        Slot(subgraph.tensors[index], tuple(shape), tuple(names.get(index, ()))) for index, shape in pairs
    ]


def _assign(specs: Sequence[InputSpec], slots: Sequence[Slot]) -> dict[int, InputSpec]:
    """By the input's position."""
    chosen: dict[int, InputSpec] = {}
    for spec in specs:
        if spec.input is not None:
            keys = [spec.input]
        elif len(slots) == 1:
            keys = [0]
        elif spec.files and all(path.suffix.lower() == ".npz" for path in spec.files):
            keys = [*array_names(spec.files[0])]
        else:
            keys = []
        if not keys:
            raise UsageError(f"say which input is meant, or give a .npz file that does: {_listed(slots)}")
        for key in keys:
            if (position := _position(key, slots)) in chosen:
                raise UsageError(f"{slots[position]} is described twice")
            chosen[position] = replace(spec, input=position)
    return chosen


def _position(key: str | int, slots: Sequence[Slot]) -> int:
    for position, slot in enumerate(slots):
        if key in slot.names:
            return position
    number = str(key).removeprefix("arr_")  # As `numpy.savez` names the arrays that have no name.
    if number.isdecimal() and int(number) < len(slots):
        return int(number)
    raise UsageError(f"there is no input {key!r}: {_listed(slots)}")


def _listed(slots: Sequence[Slot]) -> str:
    each = (f"{position} ({' or '.join(map(repr, slot.names))})" for position, slot in enumerate(slots))
    return f"the model's inputs are {', '.join(each) or 'none'}"


def _from_files(slot: Slot, spec: InputSpec) -> Iterator[NDArray]:
    for path in spec.files:
        yield from read_items(path, slot, spec)


def _asked_limits(slot: Slot, low: float, high: float) -> Limits:
    least, most = slot.real_span
    whole = slot.dtype.kind not in "fc" and not slot.is_quantized
    # A grid seldom ends on a round number, so a range need only overlap it.
    fits = low <= most and least <= high if slot.is_quantized else least <= low and high <= most
    if not fits or (whole and math.ceil(low) > high):
        kind = "whole numbers" if whole else "values"
        raise UsageError(
            f"{slot} holds {kind} from {least:g} to {most:g}, so its range cannot be {[low, high]}"
        )
    return Limits(low, high, whole=whole)


def _default_limits(slot: Slot, needed: Limits, magnitude: float = 1) -> Limits:
    """Finite limits: the usual ones for the dtype, as far as the readers allow."""
    least, most = slot.real_span
    is_real = slot.dtype.kind in "fc" or slot.is_quantized
    if needed.whole or not is_real:
        usual = (least, most) if not is_real and slot.dtype.itemsize <= 2 else _SMALL
        low = max(needed.low, float(np.floor(needed.above)) + 1)
        if needed.high < math.inf:
            high = needed.high
        else:
            low = max(low, usual[0])
            high = max(usual[1], low + 2)
    elif math.isfinite(needed.high - needed.low):
        low, high = max(needed.low, needed.above + _MARGIN), needed.high
    elif slot.is_quantized:
        low, high = max(least, needed.above + min(_MARGIN, (most - least) / 8)), most
    else:
        low = max(-magnitude, needed.above + _MARGIN)
        high = max(magnitude, low + magnitude - _MARGIN)
    high = min(max(high, least), most)
    return replace(needed, low=min(max(low, least), high), high=high, whole=needed.whole or not is_real)


def _wide(highest: float) -> type[np.integer[Any]]:
    return np.uint64 if highest >= 2**63 else np.int64


def _drawn(rng: np.random.Generator, slot: Slot, limits: Limits) -> Iterator[NDArray]:
    low, high, shape = limits.low, limits.high, slot.shape
    favoured = np.floor(limits.favoured) if limits.whole else np.array(limits.favoured)
    favoured = favoured[(low <= favoured) & (favoured <= high)]
    while True:
        if slot.is_quantized and not limits.whole and (low, high) == slot.real_span:
            least, most = slot.stored_span
            values = np.asarray(rng.integers(least, most, shape, _wide(most), endpoint=True), slot.dtype)
        elif limits.whole:
            last = math.floor(high)
            drawn = np.asarray(
                rng.integers(min(math.ceil(low), last), last, shape, _wide(high), endpoint=True)
            )
            if limits.covered:
                each = np.arange(math.ceil(low), last + 1)[: drawn.size]
                drawn.flat[: each.size] = each
            if limits.ascending:  # Segment ids start at the lowest, and skip none.
                drawn = np.searchsorted(np.unique(drawn), drawn) + min(math.ceil(low), last)
            values = slot.from_real(drawn) if slot.is_quantized else np.asarray(drawn).astype(slot.dtype)
        elif slot.dtype.kind == "c":
            values = slot.from_real(rng.uniform(low, high, shape) + 1j * rng.uniform(low, high, shape))
        else:
            values = slot.from_real(rng.uniform(low, high, shape))
        if favoured.size and not limits.ascending:
            others = slot.from_real(rng.choice(favoured, shape))
            values = np.where(np.arange(values.size).reshape(shape) % 2, values, others)
        yield np.sort(values, axis=None).reshape(shape) if limits.ascending else values


def _padded(
    rng: np.random.Generator, slot: Slot, limits: Limits, first_is_padding: bool
) -> Iterator[NDArray]:
    """Each sequence has some items, and then some padding. A single value is one or the other in turn."""
    assert limits.padding is not None
    padding = slot.from_real(np.full(slot.shape, limits.padding))
    other = slot.from_real(np.full(slot.shape, limits.low if limits.padding == limits.high else limits.high))
    # The last axis of a sequence of feature vectors is not the one that is padded.
    has_features = len(slot.shape) > 2 and not limits.whole and limits.padding >= -1
    axes = [axis for axis, extent in enumerate(slot.shape[: -1 if has_features else None]) if extent > 1]
    for step, values in enumerate(_drawn(rng, slot, limits)):
        is_padding = np.asarray(step % 2 != first_is_padding)
        if axes:
            before, (extent, *after) = slot.shape[: axes[-1]], slot.shape[axes[-1] :]
            is_padding = np.arange(extent) >= rng.integers(1, extent, (*before, 1))
            is_padding = is_padding.reshape(*before, extent, *[1] * len(after))
        yield np.asarray(np.where(is_padding, padding, np.where(values == padding, other, values)))
