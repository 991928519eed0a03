"""Judges lists of detections: in the CPU's order or, since near ties may change that, as sets.

As a set, each detection must be a candidate, with its class and score, that the earlier ones may have left.
Candidates get a slack: 1e-5 of each value for an op or a kernel, and 3·(relative·size + absolute + gap) +
step for an output. `gap` is the spread of the CPU's runs. It is wide in a quantised model, so there the op's
own check is the one that finds a lost box.

LiteRT's fast post-processing does not write the rows after the count, so they are ignored. Its NMS takes
equal scores in the order of its heap, and the device takes the first. Both are right.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tflgpu_core.validation._candidates import Reader, candidates_of
from tflgpu_core.validation._detectors import Detector, Field
from tflgpu_core.validation._replay import Choice, Detection, Fault, Replay, Rough
from tflgpu_core.validation.compare import Comparison, Subject, disagreement_of, norm
from tflgpu_core.validation.tolerances import Tolerance
from tflgpu_kernels.primitives.formula import NDArray

# A tolerance bounds the typical error in a tensor. That of one value may be so many times as large.
PEAK = 3.0


def compare_in_order(
    field: Field, subject: Subject, expected: NDArray, tolerance: Tolerance, disagreement: float = 0.0
) -> Comparison:
    """Value by value, since one wrong box hardly changes the norm of a long list."""
    if field.is_label or (expected.dtype.kind != "f" and not subject.quantum):
        return subject.against_labels(expected, 0, disagreement)
    row = subject.against_floats(expected, tolerance, disagreement)
    typical = tolerance.relative * row.reference_l2 / math.sqrt(expected.size or 1) + tolerance.absolute
    if row.passed and row.max_abs_error > PEAK * typical:
        fault = f"a value is off by {row.max_abs_error:.3g}, where {PEAK * typical:.3g} is allowed"
        return replace(row, passed=False, fault=fault)
    return row


def compare_as_sets(
    detector: Detector,
    subjects: Mapping[int, Subject],
    expected: Mapping[int, NDArray],
    read: Reader,
    peers: Sequence[Reader] = (),
    binding: Mapping[int, Tolerance] | None = None,
) -> dict[int, Comparison] | None:
    """If the list is right, each field is compared with the CPU's values for the same boxes.

    Gives None where a replay cannot tell, as when it would not accept the CPU's own list.
    """
    actual = {at: subject.actual for at, subject in subjects.items()}
    if not all(_is_alike(field, actual[at], expected[at]) for at, field in detector.fields.items()):
        return None
    with np.errstate(all="ignore"):
        if find_fault(detector, expected, read) != "":
            return None
        lists = _Lists(detector, read)
        try:
            choices = lists.replay(actual)
        except Fault as fault:
            rows = {at: subject.within(expected[at], 0.0) for at, subject in subjects.items()}
            return {at: row if row.passed else replace(row, fault=str(fault)) for at, row in rows.items()}
        others = [_Lists(detector, peer) for peer in peers]
        rows = {}
        for at, field in detector.fields.items():
            right = lists.listing(field, choices, actual[at])
            spread = disagreement_of([each.listing(field, choices, actual[at]).value for each in others])
            subject = replace(subjects[at], actual=lists.written(field, choices, actual[at]))
            if binding and at in binding and not field.is_label:
                rows[at] = subject.against_floats(right.value, binding[at])
            else:
                rows[at] = subject.within(right.value, norm(right.slack), spread, as_labels=field.is_label)
    return rows


def find_fault(detector: Detector, arrays: Mapping[int, NDArray], read: Reader) -> str | None:
    """Why no correct run gives these lists. It is empty if one may, and None if that cannot be told."""
    if not detector.tells_boxes:
        return None
    with np.errstate(all="ignore"):
        try:
            lists = _Lists(detector, read)
        except KeyError:
            return None
        try:
            lists.replay(arrays)
        except Fault as fault:
            return str(fault)
    return ""


def _is_alike(field: Field, actual: NDArray, expected: NDArray) -> bool:
    return actual.dtype == expected.dtype and (field.is_cut or actual.shape == expected.shape)


class _Lists:
    """Reads a detector's fields as detections, and writes the fields that choices lead to."""

    def __init__(self, detector: Detector, read: Reader) -> None:
        self._detector = detector
        self._candidates = candidates = candidates_of(detector.subgraph, detector.operator, read)
        self._rows, count = detector.rows(candidates.most), len(candidates.boxes.value)
        self._tables: dict[Field, Rough] = {}
        for field in detector.fields.values():
            if field.kind == "box":
                self._tables[field] = candidates.boxes
            elif field.kind == "index":
                self._tables[field] = Rough(np.arange(count, dtype=float)[:, None], np.zeros((count, 1)))
            elif field.kind == "gathered":
                table = read(field.table)
                shape = len(table.value), math.prod(table.value.shape[1:])
                if shape[0] < max(count, 1) or not shape[1]:
                    raise KeyError(field.table)
                self._tables[field] = Rough(table.value.reshape(shape) * 1.0, table.slack.reshape(shape)).at(
                    np.s_[:count]
                )

    def replay(self, arrays: Mapping[int, NDArray]) -> list[Choice]:
        """Without a count, the list ends at the first row that cannot be a detection."""
        records = {field: self._records(field, arrays[at]) for at, field in self._detector.fields.items()}
        replay, count = Replay(self._candidates), self._count(records)
        detections = [self._detection(records, rows) for rows in self._rows[:count]]
        for number, detection in enumerate(detections):
            try:
                replay.take(detection, detections[number + 1 :])
            except Fault:
                if count is not None or not self._is_padding(records, replay.choices):
                    raise
                break
        replay.end()
        if not self._is_padding(records, replay.choices):
            raise Fault(f"there is an extra box after the {len(replay.choices)} that the list counts")
        return replay.choices

    def listing(self, field: Field, choices: Sequence[Choice], like: NDArray) -> Rough:
        """A field as the CPU would give it for these choices."""
        value, slack = (each.reshape(like.shape) for each in self._listing(field, choices, like.size))
        return Rough(value.astype(like.dtype), slack)

    def written(self, field: Field, choices: Sequence[Choice], array: NDArray) -> NDArray:
        if self._detector.writes_padding or field.kind == "count":
            return array
        records = self._records(field, array)
        kept, rows = np.zeros(records.shape, array.dtype), self._rows[: len(choices)]
        kept[rows] = records[rows]
        return kept.reshape(array.shape)

    def _listing(self, field: Field, choices: Sequence[Choice], size: int) -> NDArray:
        """The values and their slack, as records."""
        both = np.zeros((2, size // self._width(field), self._width(field)))
        if field.kind == "count":
            both[0] = len(choices)
            return both
        table = self._tables.get(field)
        if table and field.kind == "gathered":  # The indices are padded with zeros.
            both[0], both[1] = table.value[0], table.slack[0]
        for rows, choice in zip(self._rows, choices, strict=False):
            if table:
                both[0, rows], both[1, rows] = table.value[choice.box], table.slack[choice.box]
            elif field.kind == "class":
                both[0, rows, 0] = choice.classes
            else:
                scores = self._candidates.scores.at((choice.box, choice.classes))
                both[0, rows, 0] = scores.value * choice.decay
                both[1, rows, 0] = scores.slack + np.nan_to_num(np.abs(scores.value) * choice.decay_slack)
        return both

    def _width(self, field: Field) -> int:
        return int(self._tables[field].value.shape[1]) if field in self._tables else 1

    def _records(self, field: Field, array: NDArray) -> NDArray:
        return array.reshape(-1, self._width(field)).astype(np.float64)

    def _count(self, records: Mapping[Field, NDArray]) -> int | None:
        counts = {len(each) for field, each in records.items() if field.is_cut}
        counts |= {each.item() for field, each in records.items() if field.kind == "count"}
        if len(counts) > 1 or not counts <= set(range(len(self._rows) + 1)):
            claims = " and ".join(f"{count:g}" for count in counts)
            raise Fault(f"it counts {claims} detections, in a list for {len(self._rows)}")
        return int(counts.pop()) if counts else None

    def _detection(self, records: Mapping[Field, NDArray], rows: NDArray) -> Detection:
        labels = {
            field.kind: each[rows, 0] for field, each in records.items() if field.kind in ("class", "score")
        }
        marks = [(table, records[field][row]) for field, table in self._tables.items() for row in rows]
        return Detection(marks, labels.get("class", np.zeros(1)), labels.get("score"))

    def _is_padding(self, records: Mapping[Field, NDArray], choices: Sequence[Choice]) -> bool:
        """Whether the rows after these choices are."""
        rest = np.s_[len(choices) : len(self._rows)]
        return not self._detector.writes_padding or all(
            (Rough(*self._listing(field, (), each.size)).at(rest).misfit(each[rest]) <= 1).all()
            for field, each in records.items()
            if field.kind != "count"
        )
