"""Follows a list of detections step by step, and asks if greedy suppression could have made each choice.

Scores and boxes are known only roughly. So a candidate is surely left, maybe left or gone, and a choice is
right if it is maybe left and none that is surely left beats it. This shares no code with the lowering.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tflgpu_kernels.primitives.formula import NDArray

_GONE = -np.inf


@dataclass(frozen=True)
class Rough:
    """Values of which a correct run may be off by the slack."""

    value: NDArray
    slack: NDArray

    @cached_property
    def low(self) -> NDArray:
        return np.where(np.isnan(self.value), _GONE, self.value - self.slack)

    @cached_property
    def high(self) -> NDArray:
        return np.where(np.isnan(self.value), _GONE, self.value + self.slack)

    def at(self, key: Any) -> Rough:
        return Rough(self.value[key], self.slack[key])

    def misfit(self, record: NDArray) -> NDArray:
        """For each row, how many times its slack the record is away."""
        alike = (self.value == record) | (np.isnan(self.value) & np.isnan(record))
        ratios = np.where(alike, 0, np.abs(self.value - record) / self.slack)
        return np.asarray(np.where(np.isnan(ratios), np.inf, ratios).max(axis=-1, initial=0))


@dataclass(frozen=True)
class Candidates:
    """What an op chooses from, and its rules."""

    boxes: Rough  # A row for each: the least y and x, then the greatest.
    scores: Rough  # A row for each box, with a column for each class.
    most: int
    score_threshold: float
    iou_threshold: float
    sigma: float = 0
    per_class: int | None = None  # If each class is suppressed by itself, the most boxes that it may have.
    may_repeat: bool = False  # Whether only its overlap with itself strikes a chosen box.


class Detection(NamedTuple):
    marks: Sequence[tuple[Rough, NDArray]]  # What tells its box: tables with a row for each, and its record.
    classes: NDArray  # The best first.
    scores: NDArray | None


class Choice(NamedTuple):
    box: int
    classes: NDArray
    decay: float  # The factor of its scores, in soft suppression.
    decay_slack: float


class Fault(Exception):
    """No correct run gives this list. The message says why."""


class Replay:
    def __init__(self, candidates: Candidates) -> None:
        self._candidates, scores, boxes = candidates, candidates.scores, candidates.boxes
        # A row for each group of candidates that strike each other.
        self._low, self._high = (
            each.T if candidates.per_class else each.max(axis=1, initial=_GONE)[None]
            for each in (scores.low, scores.high)
        )
        self._sure = np.where(self._low > candidates.score_threshold, self._low, _GONE)
        self._maybe = np.where(self._high >= candidates.score_threshold, self._high, _GONE)
        self._best_sure = self._sure.max(axis=1, initial=_GONE)
        self._sure_at_first = int(np.count_nonzero(self._sure > _GONE))
        self._taken = np.zeros(len(self._sure), int)
        self._decays = np.ones((2, len(boxes.value)))  # The least and the greatest.
        outward = boxes.slack * (-1, -1, 1, 1)
        self._inner, self._outer = (boxes.value - outward).T.copy(), (boxes.value + outward).T.copy()
        self.choices: list[Choice] = []

    def take(self, detection: Detection, later: Sequence[Detection]) -> None:
        """Raises a `Fault`, and then changes nothing, unless it may come next."""
        name, misfit = f"detection {len(self.choices)}", _misfit(detection, slice(None))
        if not (boxes := np.flatnonzero(misfit <= 1)).size:
            raise Fault(f"{name} has moved: no candidate on the CPU is at {_listed(detection.marks[-1][1])}")
        boxes = self._with_its_labels(name, detection, boxes)
        classes = detection.classes.astype(int)
        group = classes[0] if self._candidates.per_class else 0
        if not (left := boxes[self._maybe[group, boxes] > _GONE]).size:
            is_weak = self._high[group, boxes].max() < self._candidates.score_threshold
            cause = "its score is below the threshold" if is_weak else "the detections before it rule it out"
            raise Fault(f"{name} is an extra box: {cause}")
        if not (leading := left[self._maybe[group, left] >= self._best_sure.max()]).size:
            box, description = self._best_left()
            if any(_misfit(each, box) <= 1 for each in later):
                raise Fault(f"{name} is out of order: it comes before {description}")
            raise Fault(f"a box is lost: {description}, should come before {name}")
        box = int(leading[np.argmin(misfit[leading])])
        least, greatest = self._decays[:, box]
        self.choices.append(Choice(box, classes, (least + greatest) / 2, (greatest - least) / 2))
        self._strike(group, box)

    def end(self) -> None:
        """Raises a `Fault` unless the list may end here."""
        candidates, count = self._candidates, len(self.choices)
        longest = min(candidates.most, self._sure_at_first) if candidates.may_repeat else candidates.most
        if count < longest and self._best_sure.max() > _GONE:
            raise Fault(f"a box is lost: the list ends after {count}, without {self._best_left()[1]}")

    def _with_its_labels(self, name: str, detection: Detection, boxes: NDArray) -> NDArray:
        """Those of these boxes that have its classes and scores."""
        scores, claimed = self._candidates.scores, detection.classes
        low, high = scores.low[boxes], scores.high[boxes]
        relabelled = Fault(f"{name} is relabelled: on the CPU its box is not of class {_listed(claimed)}")
        if np.intersect1d(claimed, np.arange(low.shape[1])).size != claimed.size:
            raise relabelled
        classes = claimed.astype(int)
        fits = np.ones(boxes.size, bool)
        if not self._candidates.per_class:
            by_low, by_high = (-np.sort(-each)[:, : classes.size] for each in (low, high))
            fits &= ((high[:, classes] >= by_low) & (low[:, classes] <= by_high)).all(axis=1)
            if not fits.any():
                raise relabelled
        if detection.scores is not None:
            decays = self._decays[:, boxes, None]
            low, high = (low * decays).min(axis=0), (high * decays).max(axis=0)
            fits &= ((low[:, classes] <= detection.scores) & (detection.scores <= high[:, classes])).all(
                axis=1
            )
            if not fits.any():
                is_anothers = ((low <= detection.scores[0]) & (detection.scores[0] <= high)).any()
                if self._candidates.per_class and is_anothers:
                    raise relabelled
                right = scores.value[boxes[0], classes] * decays[:, 0].mean()
                raise Fault(f"{name} has the score {_listed(detection.scores)}, not {_listed(right)}")
        return np.asarray(boxes[fits])

    def _best_left(self) -> tuple[int, str]:
        group = int(self._best_sure.argmax())
        box, candidates = int(self._sure[group].argmax()), self._candidates
        scores = candidates.scores.value[box] * self._decays[:, box].mean()
        label = group if candidates.per_class else int(np.nanargmax(scores))
        of_class = f" of class {label}" * (scores.size > 1)
        place = _listed(candidates.boxes.value[box])
        return box, f"the box{of_class} at {place}, with the score {scores[label]:.4g}"

    def _strike(self, group: int, box: int) -> None:
        candidates, sure, maybe = self._candidates, self._sure[group], self._maybe[group]
        least, greatest = _overlaps(self._inner, self._outer, box), _overlaps(self._outer, self._inner, box)
        least, greatest = np.nan_to_num(least), np.nan_to_num(greatest, nan=1)
        if candidates.sigma > 0:
            self._decays *= np.exp(-0.5 * np.square([greatest, least]) / candidates.sigma)
            # A negative score rises as it decays, but keeps its turn.
            np.minimum(sure, self._low[0] * self._decays[0], out=sure)
            np.minimum(maybe, self._high[0] * self._decays[1], out=maybe)
        sure[(greatest >= candidates.iou_threshold) | ~(sure > candidates.score_threshold)] = _GONE
        maybe[(least > candidates.iou_threshold) | ~(maybe >= candidates.score_threshold)] = _GONE
        sure[box] = _GONE
        if not (candidates.may_repeat and (candidates.iou_threshold > 1 or least[box] == 0)):
            maybe[box] = _GONE
        self._taken[group] += 1
        if self._taken[group] == candidates.per_class:
            sure[:] = maybe[:] = _GONE
        self._best_sure[group] = sure.max()


def _misfit(detection: Detection, boxes: int | slice) -> NDArray:
    return np.asarray(np.max([table.at(boxes).misfit(record) for table, record in detection.marks], axis=0))


def _overlaps(shared_of: NDArray, areas_of: NDArray, box: int) -> NDArray:
    """Intersections in one version of the boxes, over unions in another: a bound on their ratio."""
    own = shared_of[:, box, None]
    sides = np.minimum(shared_of[2:], own[2:]) - np.maximum(shared_of[:2], own[:2])
    shared, areas = (np.maximum(each, 0).prod(axis=0) for each in (sides, areas_of[2:] - areas_of[:2]))
    return np.where(shared == 0, 0, shared / np.maximum(areas + areas[box] - shared, shared))


def _listed(values: NDArray) -> str:
    numbers = ", ".join(f"{value:.4g}" for value in values[:4])
    return numbers if values.size == 1 else f"[{numbers}]"
