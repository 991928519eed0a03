"""Ops that choose among boxes. Their lists have a fixed length, and zeros follow the last detection."""

from __future__ import annotations

import numpy as np

from tflgpu_core.errors import InvalidModelError, UnsafeModelError
from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Array, Expr, Iota, call, select
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import known, rule
from tflgpu_core.ops.suppression import Boxes, best_columns, best_of, repeat, suppress, suppress_by_class
from tflgpu_core.tflite.detection import (
    NMS_V4,
    NMS_V5,
    POST_PROCESS,
    PostProcessOptions,
    post_process_options,
)
from tflgpu_kernels.primitives.formula import FLOAT32, INT32


@lowers(NMS_V4, known(2, "length of the list"))
@lowers(NMS_V5, known(2, "length of the list"))
def non_max_suppression(op: Op) -> list[Expr]:
    """LiteRT strikes a chosen box only by its overlap with itself, so one without an area comes again."""
    builder, has_sigma = op.builder, op.operator.name == NMS_V5
    corners, scores, length = _nms_operands(op, count=5 + has_sigma)
    iou_threshold, floor = op.input(3, rank=0), op.input(4, rank=0)
    boxes, rate = _upright(builder, corners), _decay_rate(op) if has_sigma else None
    is_candidate = builder.compute(scores > floor)
    scores = builder.compute(select(is_candidate, scores, floor))

    def step(left: Array) -> tuple[list[Expr], list[Expr]]:
        # Decay raises a negative score, which LiteRT finds out only when the score as it was has its turn.
        best = best_of(builder, left if rate is None else call("min", left, scores))
        overlap = boxes.overlaps(best.position)
        if rate is None:
            return [select(overlap >= iou_threshold, floor, left)], [best.score, best.position]
        decayed = left * call("exp", rate * overlap * overlap)
        is_out = call("or", overlap >= iou_threshold, call("min", left, decayed) <= floor)
        return [select(is_out, floor, decayed)], [builder.gather(left, best.position, 0), best.position]

    chosen, positions = repeat(builder, step, [scores], min(length, boxes.count))
    candidates = builder.reduce("add", is_candidate.cast(INT32), [0])
    is_found = builder.compute(call("and", chosen > floor, Iota(chosen.shape) < candidates))
    lists = [_padded(builder, select(is_found, each, 0), length) for each in (positions, chosen)]
    return [*lists[: 1 + has_sigma], builder.reduce("add", is_found.cast(INT32), [0]).reshape()]


def _nms_operands(op: Op, count: int) -> tuple[Array, Array, int]:
    if len(op.operator.inputs) != count:
        raise InvalidModelError(f"it has {len(op.operator.inputs)} inputs, not {count}")
    for position in range(count):
        if (tensor := op.tensor(position)).type != (wanted := "INT32" if position == 2 else "FLOAT32"):
            raise InvalidModelError(f"its input {position} must be {wanted}, but {tensor} is {tensor.type}")
    corners, scores, (length,) = op.input(0, rank=2), op.input(1, rank=1), op.ints(2, count=1)
    if corners.shape != (scores.size, 4):
        raise InvalidModelError(f"{scores.size} scores need as many boxes of 4, not {list(corners.shape)}")
    if length < 0:
        raise InvalidModelError(f"it cannot choose {length} boxes")
    return corners, scores, length


def _decay_rate(op: Op) -> Expr | None:
    """The factor of the squared overlap in the exponent of soft suppression, unless it is known to be 0."""
    sigma = op.input(5, rank=0)
    op.forbid(sigma < 0, "the sigma of soft suppression is negative")
    if op.is_static(5) and not op.data(5) > 0:
        return None
    return op.builder.compute(select(sigma > 0, -0.5 / sigma, 0))


def _upright(builder: Builder, corners: Array) -> Boxes:
    """From any two opposite corners of each box."""
    first, second = _halves(builder, corners)
    ends = [builder.compute(call(end, first, second)) for end in ("min", "max")]
    return Boxes(builder, builder.concat(ends, 0))


def _halves(builder: Builder, table: Array) -> tuple[Array, Array]:
    """Columns 0 and 1, and columns 2 and 3, as rows."""
    rows = builder.transpose(table, (1, 0))
    return builder.slice_axis(rows, 0, range(2)), builder.slice_axis(rows, 0, range(2, 4))


def _padded(builder: Builder, rows: Expr, length: int, axis: int = 0) -> Array:
    widths = [(0, length - extent if at == axis else 0) for at, extent in enumerate(rows.shape)]
    return builder.pad(builder.compute(rows), widths)


@rule(
    "the inputs must be float32 or quantised uint8, the boxes and the anchors alike, and the results float32"
)
def post_process_types(op: Op) -> bool:
    inputs = [op.tensor(position) for position in range(3)]
    return (
        all(each.type == "FLOAT32" or (each.type == "UINT8" and each.quantization) for each in inputs)
        and inputs[0].type == inputs[2].type
        and all(op.output(at).type == "FLOAT32" for at in range(len(op.operator.outputs)))
    )


@lowers(POST_PROCESS, post_process_types, custom=True)
def post_process(op: Op) -> list[Expr]:
    builder, options = op.builder, _checked_options(op)
    boxes = _decoded(op, options)
    scores = _class_scores(op, options, boxes.count)
    floor = float(np.float32(2 * min(options.score_threshold, 0) - 1))
    passing = builder.compute(select(scores >= options.score_threshold, scores, floor))
    limits = floor, options.iou_threshold, options.max_detections
    if options.use_regular_nms:
        by_class = builder.transpose(passing, (1, 0))
        best, positions, labels = suppress_by_class(
            builder, boxes, by_class, *limits, options.detections_per_class
        )
        chosen, slots = best, 1
    else:
        tops = builder.reduce("max", passing, [1]).reshape(boxes.count)
        best, positions = suppress(builder, boxes, tops, *limits)
        if options.classes_per_box == 1:
            chosen, labels = best_of(builder, builder.gather(passing, positions, 0))
        else:
            rows = builder.gather(scores, positions, 0)
            labels = best_columns(builder, rows, options.classes_per_box)
            chosen = builder.gather(rows, labels, 1, batch_axes=1)
        slots = options.max_classes_per_detection
    steps, is_found = best.size, builder.compute(best > floor)

    def listed(values: Expr, *record: int) -> Array:
        """A box has `slots` rows, of which it fills one for each of its classes."""
        found = select(is_found.reshape(steps, 1, *[1] * len(record)), values, 0)
        filled = _padded(builder, builder.compute(found, (steps, options.classes_per_box, *record)), slots, 1)
        whole = _padded(builder, filled.reshape(steps * slots, *record), options.rows)
        return whole.reshape(1, *whole.shape)

    corners = builder.transpose(builder.gather(boxes.corners, positions, 1), (1, 0))
    return [
        listed(corners.reshape(steps, 1, 4), 4),
        listed(labels.reshape(steps, options.classes_per_box).cast(FLOAT32)),
        listed(chosen.reshape(steps, options.classes_per_box)),
        builder.reduce("add", is_found.cast(FLOAT32), [0]),
    ]


def _checked_options(op: Op) -> PostProcessOptions:
    options = post_process_options(op.operator)
    if len(op.operator.inputs) != 3:
        raise InvalidModelError(f"it has {len(op.operator.inputs)} inputs, not 3")
    if not 0 < options.iou_threshold <= 1:
        raise InvalidModelError(f"its nms_iou_threshold is {options.iou_threshold:g}, not in (0, 1]")
    least = {"num_classes": 1, "max_classes_per_detection": 1, "max_detections": 0}
    if options.use_regular_nms:
        least |= {"max_detections": 1, "detections_per_class": 1}
    for name, bound in least.items():
        if (value := getattr(options, name)) < bound:
            raise UnsafeModelError(f"its {name} is {value}, but must be at least {bound}")
    return options


def _decoded(op: Op, options: PostProcessOptions) -> Boxes:
    """Each encoding moves and scales its anchor. Any numbers after its first four are keypoints."""
    builder, encodings, anchors = op.builder, op.input(0, rank=3), op.input(2, rank=2)
    batch, count, width = encodings.shape
    if batch != 1 or width < 4:
        raise InvalidModelError(
            f"its boxes must be one batch of 4 or more columns, not {[batch, count, width]}"
        )
    if anchors.size < 4 * count:
        raise UnsafeModelError(f"{count} boxes need as many anchors of 4, not {list(anchors.shape)}")
    anchors = builder.slice(anchors.reshape(anchors.size), [range(4 * count)]).reshape(count, 4)
    (moves, growths), (origins, sizes), (move_scales, growth_scales) = (
        _halves(builder, table)
        for table in (encodings.reshape(count, width), anchors, builder.constant([options.scales], FLOAT32))
    )
    op.forbid(sizes < 0, "an anchor has a negative height or width")
    centres, reach = moves / move_scales * sizes + origins, call("exp", growths / growth_scales) * sizes * 0.5
    ends = [builder.compute(end) for end in (centres - reach, centres + reach)]
    return Boxes(builder, builder.concat(ends, 0))


def _class_scores(op: Op, options: PostProcessOptions, count: int) -> Array:
    """A row for each box, without the background that may come first."""
    scores, classes = op.input(1, rank=3), options.num_classes
    if scores.shape not in ((1, count, classes), (1, count, classes + 1)):
        raise InvalidModelError(
            f"{count} boxes and {classes} classes do not fit scores of the shape {list(scores.shape)}"
        )
    width = scores.shape[2]
    return op.builder.slice_axis(scores.reshape(count, width), 1, range(width - classes, width))
