"""Builds detection ops."""

import numpy as np
from flatbuffers import flexbuffers

from tflgpu_core.tflite.detection import NMS_V4, NMS_V5, POST_PROCESS

OPTIONS = {
    "max_detections": 6,
    "max_classes_per_detection": 1,
    "nms_score_threshold": 0.1,
    "nms_iou_threshold": 0.4,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 6.0,
}


def nms(m, boxes, scores, most=6, iou=0.4, threshold=0.1, sigma=None):
    """V5 if there is a sigma. Gives the indices, in V5 the scores, and the count."""
    settings = [iou, threshold, *[sigma] * (sigma is not None)]
    settings = [m.constant(each, "float32") if isinstance(each, int | float) else each for each in settings]
    shape = (max(most, 0),) if isinstance(most, int) else ()
    outputs = [m.tensor(shape, "int32"), *(m.tensor(shape) for _ in settings[2:]), m.tensor((), "int32")]
    return m.op(NMS_V4 if sigma is None else NMS_V5, boxes, scores, most, *settings, outputs=outputs)


def anchors_for(m, count, quant=None):
    values = np.hstack([m.rng.uniform(0.2, 0.8, (count, 2)), m.rng.uniform(0.2, 0.5, (count, 2))])
    return (
        m.constant(np.rint(values / quant[0]), "uint8", quant=quant)
        if quant
        else m.constant(values, "float32")
    )


def post_process(m, encodings, scores, anchors, raw=None, **options):
    """Gives boxes, classes, scores and the count, declared without shapes as in real files."""
    options = {name: value for name, value in (OPTIONS | options).items() if value is not None}
    raw = bytes(flexbuffers.Dumps(options)) if raw is None else raw
    outputs = [m.tensor(()) for _ in range(4)]
    return m.custom(POST_PROCESS, encodings, scores, anchors, options=raw, outputs=outputs)


def on_inputs(m, count=40, classes=3, background=1, width=4, of="float32", **options):
    """A post-process op on the model's inputs."""
    grids = [(0.03, 120), (1 / 256, 0), (1 / 255, 0)] if of != "float32" else [None] * 3
    encodings = m.input((1, count, width), of, quant=grids[0])
    scores = m.input((1, count, classes + background), of, quant=grids[1])
    return post_process(
        m, encodings, scores, anchors_for(m, count, grids[2]), **{"num_classes": classes} | options
    )
