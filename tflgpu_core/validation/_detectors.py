"""Finds the tensors that list what a detection op chose, and the rows of them that LiteRT writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from tflgpu_core.tflite.constants import dense_data
from tflgpu_core.tflite.dataflow import after_decisions, downstream
from tflgpu_core.tflite.detection import (
    NMS_V4,
    NMS_V5,
    POST_PROCESS,
    PostProcessOptions,
    is_detector,
    post_process_options,
)
from tflgpu_core.tflite.model import ABSENT, Model, Operator, Subgraph
from tflgpu_kernels.primitives.formula import NDArray

Kind = Literal["index", "box", "class", "score", "count", "gathered"]

_RESULTS: dict[str, tuple[Kind, ...]] = {
    POST_PROCESS: ("box", "class", "score", "count"),
    NMS_V4: ("index", "count"),
    NMS_V5: ("index", "score", "count"),
}
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


class Field(NamedTuple):
    kind: Kind
    table: int = ABSENT  # The tensor that it is gathered from.
    is_cut: bool = False  # Whether it ends with the last detection, and is not padded.

    @property
    def is_label(self) -> bool:
        return self.kind in ("index", "class", "count")


@dataclass(frozen=True)
class Detector:
    subgraph: Subgraph
    operator: Operator
    fields: Mapping[int, Field]  # By their positions among the tensors that are judged.

    @property
    def tells_boxes(self) -> bool:
        """Whether the fields show which candidate each detection is."""
        fields, tensors = self.fields.values(), self.subgraph.tensors
        if self.operator.is_custom:
            return {"box", "class"} <= {field.kind for field in fields}
        return any(
            field.kind == "index"
            or (field.kind == "gathered" and tensors[field.table].shape[1:][-1:] >= (4,))
            for field in fields
        )

    @property
    def sources(self) -> list[int]:
        """The tensors that the fields are chosen from."""
        tables = (field.table for field in self.fields.values() if field.kind == "gathered")
        return [*self.operator.inputs, *tables]

    @property
    def writes_padding(self) -> bool:
        return not self.operator.is_custom or self._options.use_regular_nms

    @property
    def may_hold_litter(self) -> bool:
        """Whether there are unwritten rows, and no count to find them by."""
        return not self.writes_padding and Field("count") not in self.fields.values()

    def rows(self, most: int) -> NDArray:
        """For each of the op's detections, the rows that it fills in a list."""
        if self.writes_padding:
            return np.arange(most)[:, None]
        firsts = np.arange(most)[:, None] * self._options.max_classes_per_detection
        return firsts + np.arange(self._options.classes_per_box)

    def without_unwritten(self, arrays: Mapping[int, NDArray]) -> dict[int, NDArray]:
        """The fields, with zeros where LiteRT leaves whatever was in its memory."""
        own = {at: arrays[at] for at in self.fields}
        if not self.operator.is_custom:
            return own
        rows, written = self.rows(self._options.max_detections), np.zeros(self._options.rows, bool)
        counts = [own[at] for at, field in self.fields.items() if field.kind == "count" and own[at].size == 1]
        if counts and not self.writes_padding:
            rows = rows[np.arange(len(rows)) < counts[0].item()]
        written[rows] = True
        for at, field in self.fields.items():
            kept = np.repeat(written, 4 if field.kind == "box" else 1)
            if field.kind != "count" and kept.size == own[at].size:
                own[at] = np.where(kept.reshape(own[at].shape), own[at], 0)
        return own

    @cached_property
    def _options(self) -> PostProcessOptions:
        return post_process_options(self.operator)


def results_of(subgraph: Subgraph, operator: Operator, indices: Sequence[int]) -> Detector:
    """For some of the op's own results."""
    kinds = dict(zip(operator.outputs, _RESULTS[operator.name], strict=False))
    return Detector(subgraph, operator, {at: Field(kinds[index]) for at, index in enumerate(indices)})


def detectors_of(model: Model, subgraph: Subgraph) -> list[Detector]:
    """Those that the subgraph's outputs list."""
    found = []
    for operator in filter(is_detector, subgraph.operators):
        fields = _fields(subgraph, operator, after_decisions(model, subgraph))
        if listed := {at: fields[index] for at, index in enumerate(subgraph.outputs) if index in fields}:
            found.append(Detector(subgraph, operator, listed))
    return found


def without_unwritten(detectors: Sequence[Detector], outputs: Sequence[NDArray]) -> list[NDArray]:
    arrays = dict(enumerate(outputs))
    for detector in detectors:
        arrays |= detector.without_unwritten(arrays)
    return list(arrays.values())


def after_unwritten_rows(subgraph: Subgraph) -> set[int]:
    return downstream(subgraph, [op for op in subgraph.operators if op.is_custom and is_detector(op)])


def _fields(subgraph: Subgraph, detector: Operator, jumpy: set[int]) -> dict[int, Field]:
    """By tensor. A table that a decision bears on cannot vouch for what is gathered from it."""
    fields = {
        index: Field(kind) for index, kind in zip(detector.outputs, _RESULTS[detector.name], strict=False)
    }
    for op in subgraph.operators[detector.index + 1 :]:
        if op.is_custom or len(op.outputs) != 1:
            continue
        first, second, third, *_ = (*map(fields.get, op.inputs), None, None, None)
        if first and _keeps_values(subgraph, op, first):
            fields[op.outputs[0]] = first
        elif first and third and third.kind == "count" and _slices_from_start(subgraph, op):
            fields[op.outputs[0]] = first._replace(is_cut=True)
        elif second and second.kind == "index" and _gathers_rows(op) and op.inputs[0] not in jumpy:
            fields[op.outputs[0]] = Field("gathered", op.inputs[0], second.is_cut)
    return fields


def _keeps_values(subgraph: Subgraph, op: Operator, field: Field) -> bool:
    if op.name == "CAST":
        return field.is_label and subgraph.tensors[op.outputs[0]].type in ("INT32", "INT64", "FLOAT32")
    return op.name in _RESHAPES or (op.name == "PACK" and len(op.inputs) == 1)


def _slices_from_start(subgraph: Subgraph, op: Operator) -> bool:
    start = subgraph.tensors[op.inputs[1]]
    return op.name == "SLICE" and start.raw is not None and dense_data(start).tolist() == [0]


def _gathers_rows(op: Operator) -> bool:
    return op.name == "GATHER" and not any(getattr(op.options, name, 0) for name in ("axis", "batchDims"))
