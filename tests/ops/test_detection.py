import numpy as np
import pytest

from detectors import anchors_for, nms, on_inputs, post_process
from engines import HOST, transform_wholly
from host_tester import error_test, host_test, refusal_test
from models import ModelBuilder
from tester import Case, table_test
from tflgpu_core import OperandError
from tflgpu_core.errors import InterpreterError
from tflgpu_core.tflite.interpreter import CpuRunner


def scattered(rng, count):
    """Boxes that often overlap, given by any two opposite corners, and distinct scores that halves hold."""
    centres, reach = (
        rng.uniform(0, 1, (count, 2)),
        rng.uniform(0.1, 0.4, (count, 2)) * rng.choice([-1, 1], (count, 2)),
    )
    boxes = np.hstack([centres - reach, centres + reach])
    return [
        boxes.astype(np.float32),
        (rng.permutation(count) / 512 * (512 // max(count, 1)) * 2 - 1).astype(np.float32),
    ]


def suppressing(count=40, **settings):
    return Case(
        lambda m: nms(m, m.input((count, 4)), m.input((count,)), **settings),
        lambda rng: scattered(rng, count),
    )


def beside_another_op(case):
    """For results that are constants, which would leave nothing to run."""
    return Case(
        lambda m: [*case.build(m), m.op("NEG", m.input((1,)))],
        lambda rng: [*case.inputs(rng), np.ones(1, np.float32)],
    )


def of_boxes(boxes, scores, **settings):
    arrays = [np.array(boxes, np.float32), np.array(scores, np.float32)]
    return Case(lambda m: nms(m, *(m.input(each.shape) for each in arrays), **settings), lambda rng: arrays)


def with_settings(*settings):
    """The thresholds, and any sigma, arrive at run time."""
    return Case(
        lambda m: nms(m, m.input((40, 4)), m.input((40,)), 12, *(m.input(()) for _ in settings)),
        lambda rng: [*scattered(rng, 40), *(np.array(each, np.float32) for each in settings)],
    )


def detecting(inputs=None, **keywords):
    """The right lists are LiteRT's, with zeros in the rows that it does not write."""

    def expected(*arrays):
        m = ModelBuilder()
        *lists, count = CpuRunner(m.build(*on_inputs(m, **keywords)), "builtin", 1).run(arrays)
        rows, slots = np.arange(lists[1].size), keywords.get("max_classes_per_detection", 1)
        if keywords.get("use_regular_nms"):
            unwritten = rows >= rows.size // slots
        else:
            unwritten = (rows // slots >= count) | (rows % slots >= keywords.get("classes", 3))
        for each in lists:
            each[0, unwritten] = 0
        return [*lists, count]

    return Case(lambda m: on_inputs(m, **keywords), inputs, expected)


def all_scores(value, dtype="float32"):
    return lambda rng: [rng.uniform(0, 4, (1, 40, 4)).astype(dtype), np.full((1, 40, 4), value, dtype)]


def given_anchors(m):
    return post_process(
        m, m.input((1, 9, 4)), m.input((1, 9, 2)), m.input((9, 4)), num_classes=2, use_regular_nms=True
    )


def with_flat_anchors(rng):
    anchors = rng.uniform(0.3, 0.6, (9, 4)) * (rng.random((9, 4)) < 0.7)
    return [
        each.astype(np.float32) for each in (rng.uniform(-1, 1, (1, 9, 4)), rng.random((1, 9, 2)), anchors)
    ]


UNIT, HALF, FAR, FLAT = [0, 0, 1, 1], [0, 0, 1, 0.5], [5, 5, 6, 6], [2, 2, 2, 3]
REGULAR = {"use_regular_nms": True}

test_on_the_device = table_test(
    {
        "V4": suppressing(37, most=20),
        "V5, soft, with settings at run time": with_settings(1, 0.125, 0.5),
        "fast, uint8": detecting(of="uint8", max_detections=30),
        "fast, two classes to a box": detecting(max_classes_per_detection=2),
        "regular, with a limit for each class": detecting(
            classes=25, max_detections=30, detections_per_class=2, **REGULAR
        ),
    }
)

test_non_max_suppression = host_test(
    {
        "a full list": suppressing(),
        "a list longer than the boxes": suppressing(5, most=9, threshold=-2),
        "one box": suppressing(1, threshold=-2),
        "no boxes": beside_another_op(suppressing(0)),
        "a list of one": suppressing(most=1),
        "an empty list": beside_another_op(suppressing(most=0)),
        "nothing passes": suppressing(threshold=3),
        "no threshold": suppressing(most=40, threshold=-np.inf),
        "any overlap strikes": suppressing(iou=0),
        "many boxes": suppressing(500, most=50),
        "V5, hard": suppressing(most=20, sigma=0),
        "soft": suppressing(most=40, iou=1, sigma=0.3),
        "soft and hard": suppressing(most=40, iou=0.3, sigma=0.1),
        "soft, with negative scores": suppressing(most=40, iou=1, threshold=-0.8, sigma=0.3),
        "soft, with no threshold": suppressing(most=40, iou=0.5, threshold=-np.inf, sigma=0.3),
        "settings at run time": with_settings(0.25, 0.125),
        "a sigma of 0 at run time": with_settings(0.25, 0.125, 0),
        "a score at the threshold is out": of_boxes([UNIT, FAR], [0.5, 0.25], threshold=0.25),
        "an overlap at the threshold strikes": of_boxes([UNIT, HALF, FAR], [3, 2, 1], iou=0.5),
        "equal boxes, at a threshold of 1": of_boxes([[0.1, 0.2, 0.7, 0.9]] * 2 + [FAR], [3, 2, 1], iou=1),
        "a box without area comes again": of_boxes([UNIT, FLAT, FAR, HALF], [3, 2, 1, 0]),
        "above a threshold of 1 any box does": of_boxes([UNIT, FAR, HALF], [3, 2, 1], iou=2, sigma=0.5),
        "NaN and infinite scores": of_boxes([UNIT, FAR, HALF], [np.nan, np.inf, 1]),
    }
)

FORMS = {
    "plain": {},
    "uint8": {"of": "uint8", "count": 300, "max_detections": 25},
    "no background": {"background": 0},
    "keypoints": {"width": 10},
    "one class": {"classes": 1},
    "90 classes": {"classes": 90, "max_detections": 100, "detections_per_class": 3},
    "a short list": {"nms_score_threshold": 3.7, "max_detections": 20},
    "nothing passes": {"nms_score_threshold": 5.0},
    "a negative threshold": {"nms_score_threshold": -3.0, "max_detections": 200},
    "no threshold": {"nms_score_threshold": -np.inf, "max_detections": 200},
    "the threshold by default": {"nms_score_threshold": None, "max_detections": 200},
    "whole numbers as scales": {"y_scale": 10, "nms_iou_threshold": 1},
    "a scale as text": {"x_scale": "7.5"},
    "a list of one": {"max_detections": 1},
    "one box": {"count": 1, "nms_score_threshold": -5.0},
    "three rows to a box": {"max_classes_per_detection": 3, "classes": 5},
    "more rows to a box than classes": {"max_classes_per_detection": 5},
    "one box of each class": {"detections_per_class": 1},
    "ties go to the first": {"inputs": all_scores(0.5), "max_detections": 30},
    "a score at the threshold is in": {
        "inputs": all_scores(64, "uint8"),
        "of": "uint8",
        "nms_score_threshold": 0.25,
    },
}
test_post_process = host_test(
    {f"fast, {name}": detecting(**form) for name, form in FORMS.items()}
    | {f"regular, {name}": detecting(**form, **REGULAR) for name, form in FORMS.items()}
    | {"anchors at run time, some without area": Case(given_anchors, with_flat_anchors)}
)

test_errors = error_test(
    {
        "5 scores need as many boxes of 4, not [4, 4]": lambda m: nms(m, m.input((4, 4)), m.input((5,))),
        "must be FLOAT32": lambda m: nms(m, m.input((4, 4)), m.input((4,), "int32")),
        "it cannot choose -1 boxes": lambda m: nms(m, m.input((4, 4)), m.input((4,)), most=-1),
        "not a FlexBuffers map": lambda m: on_inputs(m, raw=b"\x01\x02\x03"),
        "custom options": lambda m: on_inputs(m, raw=b""),
        "nms_iou_threshold is 0, not in (0, 1]": lambda m: on_inputs(m, nms_iou_threshold=None),
        "max_classes_per_detection is 0": lambda m: on_inputs(m, max_classes_per_detection=None),
        "detections_per_class is 0": lambda m: on_inputs(m, detections_per_class=0, **REGULAR),
        "40 boxes and 3 classes do not fit scores of the shape [1, 40, 5]": lambda m: on_inputs(
            m, background=2
        ),
        "4 or more columns": lambda m: on_inputs(m, width=3),
        "9 boxes need as many anchors": lambda m: post_process(
            m, m.input((1, 9, 4)), m.input((1, 9, 2)), anchors_for(m, 8), num_classes=2
        ),
    }
)

test_refusals = refusal_test(
    {
        "the length of the list must be known": lambda m: nms(
            m, m.input((4, 4)), m.input((4,)), m.input((), "int32")
        ),
        "float32 or quantised uint8": lambda m: on_inputs(m, of="int8"),
        "sigma of soft suppression is negative": lambda m: nms(m, m.input((4, 4)), m.input((4,)), sigma=-1),
    }
)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (with_settings(0.5, 0, -1), "sigma of soft suppression is negative"),
        (
            Case(given_anchors, lambda rng: [-each for each in with_flat_anchors(rng)]),
            "negative height or width",
        ),
    ],
)
def test_it_raises_where_litert_does(case, cause, m, rng):
    content, inputs = m.build(*case.build(m)), case.inputs(rng)
    with pytest.raises(InterpreterError):
        CpuRunner(content, "builtin", 1).run(inputs)
    with pytest.raises(OperandError, match=cause):
        HOST.load(transform_wholly(content), None).run(inputs)
