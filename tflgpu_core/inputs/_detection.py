"""The operands of detection ops that most values would make invalid, or leave with nothing to choose."""

from __future__ import annotations

from tflgpu_core.tflite.detection import NMS_V4, NMS_V5, POST_PROCESS

_OVERLAP, _SCORE_THRESHOLD, _SIGMA, _ANCHOR = (0.2, 0.6), (0.0, 0.3), (0.1, 1.0), (0.05, 1.0)

# The least and the greatest value to draw, by the op's name and the operand's position.
DETECTION_RANGES: dict[tuple[str, int], tuple[float, float]] = {
    (NMS_V4, 3): _OVERLAP,
    (NMS_V5, 3): _OVERLAP,
    (NMS_V4, 4): _SCORE_THRESHOLD,
    (NMS_V5, 4): _SCORE_THRESHOLD,
    (NMS_V5, 5): _SIGMA,
    (POST_PROCESS, 2): _ANCHOR,
}
