"""Detection ops are written in builtin ops, or stay on the CPU where that cannot be proved."""

import pytest

from conversion.converting import converted, names_of
from detectors import nms, on_inputs
from tflgpu_core.tflite.detection import NMS_V4

MODELS = {
    "fast": lambda m: on_inputs(m, max_classes_per_detection=2, nms_score_threshold=0.97),
    "regular": lambda m: on_inputs(m, of="uint8", classes=13, use_regular_nms=True, detections_per_class=1),
    "soft": lambda m: nms(m, m.input((30, 4)), m.input((30,)), iou=1, sigma=0.5),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_detector_is_cured(name, m):
    result = converted(m.build(*MODELS[name](m)))
    assert result.status == "converted", result.message


def test_ties_that_the_proof_cannot_see_past_leave_the_op_on_the_cpu(m):
    scores = m.op("MINIMUM", m.input((60,)), 0.2, shape=(60,))
    indices, _ = nms(m, m.input((60, 4)), scores)
    result = converted(m.build(m.op("ADD", indices, 1, shape=(6,))))
    assert result.status == "partial" and NMS_V4 in names_of(result.content)
    assert "could not be proved" in result.remaining[0].reason
