"""Detections are judged as sets: near ties may turn, but no box may be lost, added, moved or relabelled."""

from dataclasses import replace

import numpy as np
import pytest

from detectors import anchors_for, nms, on_inputs, post_process
from engines import Evaluator, HostModel
from judging import case_of, failures, judge, replace_lowering
from loops import repeat
from models import ModelBuilder
from tflgpu_core.graph.expr import Iota, call, select
from tflgpu_core.ops import suppression
from tflgpu_core.options import BuildOptions
from tflgpu_core.planning.transform import transform
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.detection import POST_PROCESS
from tflgpu_core.validation.compare import failed
from tflgpu_core.validation.kernels import compare_kernels
from tflgpu_core.validation.outputs import OutputJudge
from tflgpu_core.validation.reference import Run
from tflgpu_core.validation.tolerances import TOLERANCES
from tflgpu_core.validation.verdict import validate
from tflgpu_kernels.primitives.functions import FUNCTIONS

# Boxes that do not touch, but for the last, which covers half of the first.
ANCHORS = np.float32(
    [[1, 1, 1, 1], [3, 1, 1, 1], [5, 1, 1, 1], [7, 1, 1, 1], [9, 1, 1, 1], [0.75, 1, 0.5, 1]]
)
NEAR = 1 + 1e-6


def scored(*scores, label=1):
    table = np.zeros((1, 6, 3), np.float32)
    table[0, : len(scores), label] = scores
    return table


def detector(**options):
    m = ModelBuilder()
    encodings, scores = (m.op("ABS", m.input(shape), shape=shape) for shape in ((1, 6, 4), (1, 6, 3)))
    options = {"num_classes": 3, "max_detections": 4, "nms_iou_threshold": 0.5} | options
    return m.build(*post_process(m, encodings, scores, m.constant(ANCHORS), **options))


def faults_of(content, right, ours, encodings=None, edit=None, precision="fp32"):
    """The CPU gets the `right` scores and the device `ours`."""
    zeros, case = np.zeros((1, 6, 4), np.float32), case_of(content)
    case = case.moved_to(case.plan, [[zeros, right]])
    outputs = HostModel(transform(case.plan)).run([zeros if encodings is None else encodings, ours])
    runs = [Run(0, False, edit(*outputs) if edit else outputs)]
    judging = OutputJudge(case.plan, runs, case.tolerances(precision).outputs)
    rows = judging.allowing_near_ties(judging.coarsely(case.references, case.steps, "builtin"))
    return "; ".join({row.fault for row in failed(rows)})


def moved(box, by, axis=0):
    encodings = np.zeros((1, 6, 4), np.float32)
    encodings[0, box, axis] = by
    return encodings


PLAIN = scored(0.9, 0.7, 0.5)
CHANGES = {
    "near ties change places": (scored(0.9, 0.5 * NEAR, 0.5), scored(0.9, 0.5, 0.5 * NEAR), None, ""),
    "a score at the threshold": (scored(0.9, 0.1 * NEAR), scored(0.9, 0.1 / NEAR), None, ""),
    "a tie for the last row": (
        scored(0.9, 0.8, 0.7, 0.5 * NEAR, 0.5),
        scored(0.9, 0.8, 0.7, 0.5, 0.5 * NEAR),
        None,
        "",
    ),
    "an overlap at the threshold": (
        scored(0.9, 0, 0, 0, 0, 0.5),
        scored(0.9, 0, 0, 0, 0, 0.5),
        moved(5, 1e-5, axis=2),
        "",
    ),
    "a box is lost": (
        PLAIN,
        scored(0.9, 0, 0.5),
        None,
        "a box is lost: the box of class 1 at [2.5, 0.5, 3.5, 1.5]",
    ),
    "the last box is lost": (PLAIN, scored(0.9, 0.7), None, "a box is lost: the list ends after 2"),
    "every box is lost": (PLAIN, scored(), None, "a box is lost"),
    "a box has moved": (PLAIN, PLAIN, moved(1, 3), "detection 1 has moved"),
    "a box is relabelled": (
        PLAIN,
        scored(0.9, 0.7) + scored(0, 0, 0.5, label=2),
        None,
        "detection 2 is relabelled",
    ),
    "a score is wrong": (PLAIN, scored(0.9, 0.6, 0.5), None, "detection 1 has the score 0.6, not 0.7"),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("regular", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_only_near_ties_may_change_a_list(change, regular, precision):
    right, ours, encodings, fault = CHANGES[change]
    found = faults_of(detector(use_regular_nms=regular), right, ours, encodings, precision=precision)
    assert fault in found and bool(found) == bool(fault)


def with_rows(order):
    return lambda *outputs: [*(each[:, order] for each in outputs[:3]), outputs[3]]


def test_scores_that_are_far_apart_keep_their_order():
    assert "detection 0 is out of order" in faults_of(detector(), PLAIN, PLAIN, edit=with_rows([1, 0, 2, 3]))


def test_a_box_may_not_come_twice():
    assert "detection 2 is an extra box" in faults_of(detector(), PLAIN, PLAIN, edit=with_rows([0, 1, 1, 3]))


@pytest.mark.parametrize("regular", [False, True])
def test_rows_after_the_count_matter_only_where_litert_writes_them(regular):
    def littered(*outputs):
        return [*(np.where(each == 0, np.nan, each) for each in outputs[:3]), outputs[3]]

    assert bool(faults_of(detector(use_regular_nms=regular), PLAIN, PLAIN, edit=littered)) == regular


def test_a_count_that_is_no_count_is_a_fault():
    assert "it counts 7 detections" in faults_of(detector(), PLAIN, PLAIN, edit=lambda *y: [*y[:3], y[3] + 4])


def tied(m, count=60):
    """Boxes, and scores of which the best are equal."""
    corners = m.input((count, 2))
    boxes = m.op(
        "CONCATENATION", corners, m.op("ADD", corners, 0.7, shape=(count, 2)), axis=1, shape=(count, 4)
    )
    scores = m.op("LOGISTIC", m.input((count,)), shape=(count,))
    return boxes, m.op("MINIMUM", scores, 0.55, shape=(count,))


def gathered(m, counted=True):
    boxes, scores = tied(m)
    indices, *_, count = nms(m, boxes, scores, 25)
    picked = m.op("GATHER", boxes, indices, shape=(25, 4))
    return [m.op("RESHAPE", picked, [1, 25, 4], shape=(1, 25, 4)), *[count] * counted]


def cut_to_its_count(m):
    boxes, scores = tied(m)
    indices, count = nms(m, boxes, scores, 25)
    found = m.op("SLICE", indices, [0], m.op("RESHAPE", count, [1], shape=(1,)), shape=())
    return [m.op("GATHER", boxes, found, shape=())]


def quantised_head(m, **options):
    x, heads = m.input((1, 50, 8), "uint8", quant=(1 / 128, 128)), []
    for width in (4, 3):
        weights = m.random((width, 8), "uint8", quant=(1 / 128, 128))
        bias, shape = m.random((width,), "int32", quant=(128.0**-2, 0)), (1, 50, width)
        heads.append(
            m.op("FULLY_CONNECTED", x, weights, bias, quant=(0.03, 128), shape=shape, keep_num_dims=True)
        )
    scores = m.op("LOGISTIC", heads[1], quant=(1 / 256, 0), shape=(1, 50, 3))
    anchors = anchors_for(m, 50, (1 / 255, 0))
    return post_process(m, heads[0], scores, anchors, num_classes=2, max_detections=40, **options)


# LiteRT's NMS takes equal scores in an order of its own, so the device's lists differ from the CPU's.
MODELS = {
    "indices": lambda m: nms(m, *tied(m), 25),
    "soft": lambda m: nms(m, *tied(m), 25, iou=1, threshold=0.2, sigma=0.5),
    "gathered": gathered,
    "gathered, without the count": lambda m: gathered(m, counted=False),
    "fast": lambda m: on_inputs(m, max_detections=30),
    "fast, without the count": lambda m: on_inputs(m, max_detections=30)[:3],
    "two classes to a box": lambda m: on_inputs(
        m, of="uint8", max_classes_per_detection=2, max_detections=30
    ),
    "regular": lambda m: on_inputs(m, use_regular_nms=True, detections_per_class=3, max_detections=30),
    "quantised": quantised_head,
}


def content_of(build):
    m = ModelBuilder()
    return m.build(*build(m))


@pytest.fixture
def last_of_equals(monkeypatch):
    """A correct device, which gives ties to the last position."""

    def best_of(builder, scores):
        scores, axis = builder.compute(scores), scores.rank - 1
        top = builder.reduce("max", scores, [axis])
        positions = select(scores < top, 0, Iota(scores.shape[-1:]))
        return suppression.Best(top, builder.reduce("max", positions, [axis]))

    for module in ("suppression", "_detection"):
        monkeypatch.setattr(f"tflgpu_core.ops.{module}.best_of", best_of)


def strike_too_many(monkeypatch):
    overlaps = suppression.Boxes.overlaps
    monkeypatch.setattr(suppression.Boxes, "overlaps", lambda *args: call("min", overlaps(*args) * 1.6, 1))


@pytest.mark.parametrize("name", MODELS)
def test_a_black_box_may_turn_ties(name, last_of_equals):
    for seed in range(3):
        verdict = validate(case_of(content_of(MODELS[name]), seed=seed), Evaluator())
        assert verdict.status == "passed", verdict.message


@pytest.mark.parametrize("name", MODELS)
def test_a_black_box_may_not_lose_a_box(name, monkeypatch):
    strike_too_many(monkeypatch)
    verdict = validate(case_of(content_of(MODELS[name])), Evaluator())
    assert verdict.status == "mismatch" and ("a box is lost" in verdict.message or name == "soft")


def test_a_box_that_should_be_struck_is_extra(monkeypatch):
    overlaps = suppression.Boxes.overlaps
    monkeypatch.setattr(suppression.Boxes, "overlaps", lambda *args: overlaps(*args) * 0.7)
    assert "is an extra box" in validate(case_of(content_of(MODELS["fast"])), Evaluator()).message


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["gathered", "quantised"])
def test_a_compiled_detector_passes(name, precision, device):
    verdict = judge(content_of(MODELS[name]), device, precision=precision)
    assert verdict.status == "passed", verdict.message
    assert all(np.isfinite(row.allowed_l2) for row in verdict.comparisons if row.place.role == "output")


def test_a_list_that_is_cut_to_its_count_is_a_set_too(device, monkeypatch):
    verdict = judge(content := content_of(cut_to_its_count), device)
    assert verdict.status == "passed", verdict.message
    strike_too_many(monkeypatch)
    assert {"op", "output"} <= {place.role for place in failures(judge(content, device))}


def test_the_op_that_loses_a_box_is_named(device, monkeypatch):
    def one_less(right, op):
        *lists, count = right(op)
        return [*lists, count - 1]

    replace_lowering(monkeypatch, POST_PROCESS, one_less)
    verdict = judge(content_of(quantised_head), device)
    assert (
        verdict.status == "mismatch"
        and POST_PROCESS in verdict.message
        and "a box is lost" in verdict.message
    )


@pytest.mark.parametrize(("factor", "fault"), [(1.00001, ""), (1.2, "a box is lost")])
def test_a_fused_program_may_turn_an_overlap_at_the_threshold_and_no_other(
    factor, fault, device, monkeypatch
):
    """The device's quotients are off by the factor, and NumPy's are not."""
    case = case_of(detector(nms_iou_threshold=0.55 if fault else 0.500002))
    case = case.moved_to(case.plan, [[np.zeros((1, 6, 4), np.float32), scored(0.9, 0, 0, 0, 0, 0.5)]])
    divide, target = FUNCTIONS["div"], OpenCl(device, BuildOptions())
    off = replace(divide, for_floats=f"{{0}} / {{1}} * {factor}f")
    monkeypatch.setitem(FUNCTIONS, "div", off)
    rows = compare_kernels(case.trace, target, target.load(case.plan), TOLERANCES["fp32"])
    assert any(row.error_l2 > 0.5 for row in rows)
    assert {fault in row.fault for row in failed(rows)} == ({True} if fault else set())


def test_ties_inside_a_loop_are_no_fault(device, m):
    boxes, scores = tied(m)

    def step(g, i, boxes, scores, total):
        return boxes, scores, g.op("ADD", total, nms(g, boxes, scores, 25)[0], shape=(25,))

    verdict = judge(
        m.build(repeat(m, 2, [boxes, scores, m.constant(np.zeros(25), "int32")], step)[2]), device
    )
    assert verdict.status == "passed", verdict.message


def test_drawn_settings_and_anchors_are_valid_and_leave_boxes_to_choose(m):
    settings = [m.input(()) for _ in range(3)]
    *_, count = nms(m, m.input((30, 4)), m.input((30,)), 30, *settings)
    *_, found = post_process(m, m.input((1, 30, 4)), m.input((1, 30, 2)), m.input((30, 4)), num_classes=2)
    content = m.build(count, found)
    for seed in range(10):
        (reference, *_) = case_of(content, seed=seed).references
        assert all(1 < each.item() < 30 for outputs in reference.outputs for each in outputs)
