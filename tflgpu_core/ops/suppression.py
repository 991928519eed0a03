"""Greedy suppression: each step of a loop takes the best box that is left and strikes those that it overlaps.

Ties go to the first position. A box is struck by lowering its score to a floor that no candidate has. Only
float maxima and small integers are used, so that the converter can write the steps as TFLite ops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Iota, Term, call, select
from tflgpu_core.graph.loops import scan
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, ceil_div

_FLAGS_PER_FLOAT = 11  # As many as a half holds, for a converted model that runs in fp16.


class Best(NamedTuple):
    score: Array
    position: Array


def best_of(builder: Builder, scores: Expr) -> Best:
    """Along the last axis, which stays with extent 1. No score may be NaN."""
    scores, axis = builder.compute(scores), scores.rank - 1
    top, extent = builder.reduce("max", scores, [axis]), scores.shape[axis]
    positions = select(scores < top, extent - 1, Iota((extent,)))
    return Best(top, builder.reduce("min", positions, [axis]))


def best_columns(builder: Builder, scores: Array, count: int) -> Array:
    """The positions of each row's `count` highest scores, in their order. A NaN loses."""
    lowest = float(np.finfo(FLOAT32).min)

    def step(carried: list[Array], _: list[Array]) -> tuple[list[Expr], list[Expr]]:
        position = best_of(builder, carried[0]).position
        return [select(call("eq", Iota(scores.shape[1:]), position), -np.inf, carried[0])], [position]

    numbers = builder.compute(select(scores >= lowest, scores, lowest))
    _, (positions,) = scan(builder, step, [numbers], [builder.compute(Iota((count,)))])
    return builder.transpose(positions.reshape(count, scores.shape[0]), (1, 0))


class Boxes:
    """Rows of the least y and x and the greatest y and x, with a column for each box."""

    def __init__(self, builder: Builder, corners: Array) -> None:
        self._builder, self.corners = builder, corners
        self.count = corners.shape[1]

    def overlaps(self, position: Array) -> Expr:
        """Each box's intersection over union with one of them. It is 0 where either has no area."""
        ours, theirs = self._sides(self.corners), self._sides(self._builder.gather(self.corners, position, 1))
        lows = [call("max", *pair) for pair in zip(ours[:2], theirs[:2], strict=True)]
        highs = [call("min", *pair) for pair in zip(ours[2:], theirs[2:], strict=True)]
        shared = call("max", highs[0] - lows[0], 0) * call("max", highs[1] - lows[1], 0)
        first, second = ((each[2] - each[0]) * (each[3] - each[1]) for each in (ours, theirs))
        # A device's quotient may be a little off, but equal boxes must reach a threshold of 1.
        ratio = select(shared >= call("max", first, second), 1, shared / (first + second - shared))
        return select(call("min", first, second) <= 0, 0, ratio)

    def _sides(self, corners: Array) -> list[Array]:
        rows = (self._builder.slice_axis(corners, 0, range(side, side + 1)) for side in range(4))
        return [row.reshape(row.size) for row in rows]


def repeat(
    builder: Builder,
    step: Callable[..., tuple[Sequence[Expr], Sequence[Expr]]],
    initial: Sequence[Expr],
    steps: int,
) -> list[Array]:
    """Gives the lists of the single values that each step emits."""
    ticks = builder.compute(Iota((steps,)))
    _, lists = scan(builder, lambda carried, _: step(*carried), [*map(builder.compute, initial)], [ticks])
    return [each.reshape(steps) for each in lists]


def suppress(
    builder: Builder, boxes: Boxes, scores: Expr, floor: Term, iou_threshold: float, most: int
) -> list[Array]:
    """Gives the scores and positions of the chosen boxes. Once none is left, the score is the floor."""

    def step(left: Array) -> tuple[list[Expr], Best]:
        best = best_of(builder, left)
        return [select(_is_struck(boxes, best.position, iou_threshold), floor, left)], best

    return repeat(builder, step, [scores], min(most, boxes.count))


def suppress_by_class(
    builder: Builder,
    boxes: Boxes,
    scores: Array,
    floor: float,
    iou_threshold: float,
    most: int,
    per_class: int,
) -> list[Array]:
    """As `suppress`, on a row of scores for each class, and with the classes as a third list.

    A step changes one class only. So the scores stay as they are, and the loop carries the best box of each
    class and a flag for each struck pair, packed as the binary digits of floats.
    """
    classes = np.arange(scores.shape[0])
    words = ceil_div(classes.size, _FLAGS_PER_FLOAT)
    word_of = builder.constant(classes // _FLAGS_PER_FLOAT, INT32)
    digit_of = builder.constant(2.0 ** (classes % _FLAGS_PER_FLOAT), FLOAT32)
    shift_of = builder.constant(0.5 ** (classes % _FLAGS_PER_FLOAT), FLOAT32)

    def step(tops: Array, leaders: Array, taken: Array, flags: Array) -> tuple[list[Expr], list[Expr]]:
        score, label = best_of(builder, tops)
        position, at, digit, shift, row = (
            builder.gather(table, label, 0) for table in (leaders, word_of, digit_of, shift_of, scores)
        )
        word = builder.gather(flags, at, 0)
        was_struck = call("eq", call("and", (word * shift).cast(INT32), 1), 1)
        is_struck = builder.compute(call("or", was_struck, _is_struck(boxes, position, iou_threshold)))
        following = best_of(builder, builder.compute(select(is_struck, floor, row)).reshape(boxes.count))
        changed = select(was_struck, word, select(is_struck, word + digit, word))
        is_chosen = call("eq", Iota(tops.shape), label)
        count = taken + is_chosen.cast(INT32)
        return [
            select(is_chosen, select(count < per_class, following.score, floor), tops),
            select(is_chosen, following.position, leaders),
            count,
            select(call("eq", Iota((words, 1)), at), changed, flags),
        ], [score, position, label]

    initial = [
        *(each.reshape(classes.size) for each in best_of(builder, scores)),
        builder.full(classes.shape, 0, INT32),
        builder.full((words, boxes.count), 0, FLOAT32),
    ]
    return repeat(builder, step, initial, min(most, classes.size * min(per_class, boxes.count)))


def _is_struck(boxes: Boxes, position: Array, iou_threshold: float) -> Expr:
    return call("or", boxes.overlaps(position) > iou_threshold, call("eq", Iota((boxes.count,)), position))
