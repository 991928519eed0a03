"""Works out from a detection op's operands what it chooses from."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tflgpu_core.planning.plan import Plan
from tflgpu_core.tflite.constants import dense_data
from tflgpu_core.tflite.detection import PostProcessOptions, post_process_options
from tflgpu_core.tflite.model import Operator, Subgraph, Tensor
from tflgpu_core.validation._replay import Candidates, Rough
from tflgpu_core.validation.tolerances import TOLERANCES
from tflgpu_kernels.primitives.formula import NDArray

# From a tensor's index to its values, stored or real. It raises a KeyError for one that it does not know.
Reader = Callable[[int], Rough]

_ROUNDING = TOLERANCES["fp32"].rounding  # These ops compute in float at any precision.


def exact_reader(plan: Plan, subgraph: Subgraph, values: Mapping[int, NDArray]) -> Reader:
    """Of these values, and of constants."""

    def read(index: int) -> Rough:
        if index in values:
            data = values[index]
        elif subgraph is plan.subgraph and plan.scope.is_static(index):
            data = plan.scope.builder.static_data(plan.scope.stored(index))
        elif subgraph.tensors[index].raw is not None:
            data = dense_data(subgraph.tensors[index])
        else:
            raise KeyError(index)
        return Rough(data, np.zeros(data.shape))

    return read


def candidates_of(subgraph: Subgraph, operator: Operator, read: Reader) -> Candidates:
    operands = [_real(subgraph.tensors[index], read(index)) for index in operator.inputs]
    if operator.is_custom:
        return _of_post_process(post_process_options(operator), *operands)
    corners, scores, most, iou_threshold, score_threshold, *sigma = operands
    first, second = corners.at(np.s_[:, :2]), corners.at(np.s_[:, 2:])
    upright = np.hstack([np.minimum(first.value, second.value), np.maximum(first.value, second.value)])
    return Candidates(
        Rough(upright, np.tile(np.maximum(first.slack, second.slack), 2)),
        scores.at(np.s_[:, None]),
        int(most.value.item()),
        score_threshold.value.item(),
        iou_threshold.value.item(),
        sigma[0].value.item() if sigma else 0,
        may_repeat=True,
    )


def _real(tensor: Tensor, stored: Rough) -> Rough:
    value, slack = stored.value.astype(np.float64), stored.slack
    if stored.value.dtype.kind != "f" and (grid := tensor.quantization):
        value, slack = (value - grid.zero_point[0]) * grid.scale[0], slack * grid.scale[0]
    return Rough(value, np.where(np.isfinite(value), slack + _ROUNDING * np.abs(value), 0))


def _of_post_process(
    options: PostProcessOptions, encodings: Rough, scores: Rough, anchors: Rough
) -> Candidates:
    steps = encodings.at(np.s_[0, :, :4])
    value, slack = steps.value / options.scales, steps.slack / np.abs(options.scales)
    frames, frame_slack = (
        each.ravel()[: value.size].reshape(-1, 4) for each in (anchors.value, anchors.slack)
    )
    sizes, size_slack = frames[:, 2:], frame_slack[:, 2:]
    centres, reach = frames[:, :2] + value[:, :2] * sizes, np.exp(value[:, 2:]) * sizes / 2
    centre_slack = frame_slack[:, :2] + slack[:, :2] * sizes + np.abs(value[:, :2]) * size_slack
    reach_slack = np.exp(value[:, 2:] + slack[:, 2:]) * (sizes + size_slack) / 2 - reach
    return Candidates(
        Rough(np.hstack([centres - reach, centres + reach]), np.tile(centre_slack + reach_slack, 2)),
        scores.at(np.s_[0, :, -options.num_classes :]),
        options.max_detections,
        options.score_threshold,
        options.iou_threshold,
        per_class=options.detections_per_class if options.use_regular_nms else None,
    )
