"""The ops that choose among boxes, and the options of the custom one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tflgpu_core.tflite.custom_options import OptionMap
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
    options = OptionMap(operator.custom_options)
    return PostProcessOptions(
        options.integer("max_detections"),
        options.integer("max_classes_per_detection"),
        options.integer("detections_per_class", default=100),
        options.integer("num_classes"),
        bool(options.integer("use_regular_nms")),
        _single(options.number("nms_score_threshold")),
        _single(options.number("nms_iou_threshold")),
        tuple(_single(options.number(f"{name}_scale")) for name in "yxhw"),
    )


def _single(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))
