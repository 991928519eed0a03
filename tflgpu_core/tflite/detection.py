"""The ops that choose among boxes, and the options of the custom one."""

from __future__ import annotations

import struct
from dataclasses import dataclass

import numpy as np
from flatbuffers import flexbuffers

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.tflite.model import Operator

POST_PROCESS = "TFLite_Detection_PostProcess"
NMS_V4, NMS_V5 = "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"


def is_detector(operator: Operator) -> bool:
    return operator.name in ((POST_PROCESS,) if operator.is_custom else (NMS_V4, NMS_V5))


@dataclass(frozen=True)
class PostProcessOptions:
    max_detections: int
    max_classes_per_detection: int
    detections_per_class: int
    num_classes: int
    use_regular_nms: bool
    score_threshold: float
    iou_threshold: float
    scales: tuple[float, ...]  # Of y, x, height and width.

    @property
    def rows(self) -> int:
        """The length of the op's lists."""
        return self.max_detections * self.max_classes_per_detection

    @property
    def classes_per_box(self) -> int:
        """How many rows a chosen box fills."""
        return 1 if self.use_regular_nms else min(self.max_classes_per_detection, self.num_classes)


def post_process_options(operator: Operator) -> PostProcessOptions:
    try:
        table = flexbuffers.GetRoot(bytes(operator.custom_options)).AsMap
        return PostProcessOptions(
            int(_number(table, "max_detections")),
            int(_number(table, "max_classes_per_detection")),
            int(_number(table, "detections_per_class", default=100)),
            int(_number(table, "num_classes")),
            bool(int(_number(table, "use_regular_nms"))),
            _single(_number(table, "nms_score_threshold")),
            _single(_number(table, "nms_iou_threshold")),
            tuple(_single(_number(table, f"{name}_scale")) for name in "yxhw"),
        )
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error) as error:
        raise InvalidModelError("its custom options are not a flexbuffer map of numbers") from error


def _number(table: flexbuffers.Map, key: str, default: float = 0) -> float:
    try:
        entry = table[key]
    except KeyError:
        return default
    if entry.IsNull:
        return default
    return float(entry.AsBool if entry.IsBool else entry.AsInt if entry.IsInt else entry.AsFloat)


def _single(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))
