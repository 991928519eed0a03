"""Measures how far a model's outputs are from those of its float original. Nothing here can fail a model.

The original runs in LiteRT's fastest kernel set, on every step but the larger draw. It gets the real values
of a quantised input, so the input's own rounding is not counted. Labels have no part in the relative error;
the share of them that is equal is their top-1 agreement.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tflgpu_core.errors import UsageError
from tflgpu_core.inputs.steps import Steps
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import Plan, make_plan
from tflgpu_core.targets.base import Target
from tflgpu_core.tflite.dataflow import is_quantized, name_of
from tflgpu_core.tflite.detection import POST_PROCESS, is_detector
from tflgpu_core.tflite.model import DTYPES, Model, Subgraph, Tensor
from tflgpu_core.validation._detectors import detectors_of, without_unwritten
from tflgpu_core.validation._partners import input_names, output_names, pair, same_signature
from tflgpu_core.validation.compare import Comparison, Place, Subject, is_nearly_constant
from tflgpu_kernels.primitives.formula import NDArray

_KEEP_MEANING = ("CAST", "QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")
_NORMALISE = ("L2_NORMALIZATION", "RSQRT", "SQRT")
_POOL_OR_SCALE = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MEAN", "SUM", "SLICE", "STRIDED_SLICE", "GATHER")

# Only scores have a best class.
_Meaning = Literal["labels", "scores", "other reals"]


@dataclass(frozen=True)
class Deviation:
    """One output against the original's."""

    steps: Sequence[Comparison]  # No bound applies, so each passes.
    holds_labels: bool  # Then its values are equal or not, and only `top1_agreement` says how close it is.

    @property
    def name(self) -> str:
        return self.steps[0].place.tensor

    @property
    def worst(self) -> Comparison:
        return max(self.steps, key=lambda step: step.relative_l2)

    @property
    def top1_agreement(self) -> float | None:
        """The mean over the steps."""
        shares = [step.top1_agreement for step in self.steps if step.top1_agreement is not None]
        return sum(shares) / len(shares) if shares else None


def compare_with_baseline(
    plan: Plan, steps: Steps, outputs: Steps, baseline: Model, cpu: Target
) -> list[Deviation]:
    """Runs `baseline` on the real values of the inputs for which the model gave `outputs`.

    An output with no partner of its shape is left out. A `UsageError` says why the two models do not fit.
    """
    signature = same_signature(plan, baseline)
    ours, theirs = plan.subgraph, baseline.entry(signature)
    if len(ours.inputs) != len(theirs.inputs):
        raise UsageError(f"the baseline takes {len(theirs.inputs)} inputs, and the model {len(ours.inputs)}")
    sources = pair(input_names(baseline, theirs), input_names(plan.model, ours))
    partners = pair(output_names(plan.model, ours), output_names(baseline, theirs))
    if not partners:
        counts = f"the baseline gives {len(theirs.outputs)} outputs, and the model {len(ours.outputs)}"
        raise UsageError(f"{counts}, with no name in common")
    feeds = [(at, ours.tensors[ours.inputs[at]], theirs.tensors[theirs.inputs[to]]) for to, at in sources]
    for _, given, taken in feeds:
        _check_shapes(given, taken)

    shapes = [plan.input_shapes[at] for _, at in sources]
    runner = cpu.load(make_plan(baseline, PlanOptions(signature=signature, input_shapes=shapes)))
    expected: Steps = [
        runner.run([_stored(taken, _real(given, inputs[at])) for at, given, taken in feeds])
        for inputs in steps
    ]
    outputs, expected = _written(plan.model, ours, outputs), _written(baseline, theirs, expected)

    deviations, misfits = [], []
    for position, partner in partners:
        tensor, original = ours.tensors[ours.outputs[position]], theirs.tensors[theirs.outputs[partner]]
        place, meaning = Place("output", name_of(tensor), position, ours.index), _meaning(theirs, original)
        arrays = [
            (_real(tensor, got[position]), _real(original, due[partner]))
            for got, due in zip(outputs, expected, strict=True)
        ]
        if misfit := next(filter(None, (_misfit(*each) for each in arrays)), ""):
            misfits.append(f"the output {place.tensor!r} {misfit}")
            continue
        comparisons = [
            _compare(replace(place, step=step), *each, meaning) for step, each in enumerate(arrays)
        ]
        deviations.append(Deviation(comparisons, meaning == "labels"))
    if not deviations:
        raise UsageError(misfits[0])
    return deviations


def _written(model: Model, graph: Subgraph, outputs: Steps) -> Steps:
    detectors = detectors_of(model, graph)
    return [without_unwritten(detectors, arrays) for arrays in outputs]


def _misfit(actual: NDArray, expected: NDArray) -> str:
    if not all(each.dtype.kind in "biufc" for each in (actual, expected)):
        return "holds no numbers"
    if actual.squeeze().shape != expected.squeeze().shape:
        return f"has the shape {list(actual.shape)}, but the baseline's has {list(expected.shape)}"
    return ""


def _check_shapes(given: Tensor, taken: Tensor) -> None:
    """LiteRT would resize the baseline's input, and so might hide that it is another model."""
    is_open = {*given.dynamic_axes, *taken.dynamic_axes}
    first, second = (
        [None if axis in is_open else size for axis, size in enumerate(each.shape)] for each in (given, taken)
    )
    if first != second:
        raise UsageError(
            f"the input {name_of(given)!r} has the shape {list(given.shape)}, "
            f"but {name_of(taken)!r} of the baseline has {list(taken.shape)}"
        )


def _grid(tensor: Tensor, rank: int) -> tuple[NDArray, NDArray]:
    grid = tensor.quantization
    assert grid is not None
    along_axis = (-1, *(1,) * (rank - 1 - grid.axis))
    scale, zero_point = (
        part.astype(np.float64).reshape(along_axis if part.size > 1 else ())
        for part in (grid.scale, grid.zero_point)
    )
    return scale, zero_point


def _real(tensor: Tensor, stored: NDArray) -> NDArray:
    if not is_quantized(tensor):
        return stored
    scale, zero_point = _grid(tensor, stored.ndim)
    return np.asarray((stored - zero_point) * scale)


def _stored(tensor: Tensor, real: NDArray) -> NDArray:
    dtype = DTYPES.get(tensor.type, real.dtype)
    if is_quantized(tensor):
        scale, zero_point = _grid(tensor, real.ndim)
        real = real / scale + zero_point
    if dtype.kind in "iu" and real.dtype.kind == "f":
        real = np.clip(np.rint(real), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(real, dtype)


def _meaning(graph: Subgraph, tensor: Tensor) -> _Meaning:
    if _holds_labels(graph, tensor):
        return "labels"
    # An embedding is normalised, and no layer follows. A detector has chosen already.
    sources = {tensor.index}
    for operator in reversed(graph.operators):
        if not sources.isdisjoint(operator.outputs):
            if operator.name in _NORMALISE or is_detector(operator):
                return "other reals"
            if operator.name in (*_KEEP_MEANING, *_POOL_OR_SCALE):
                sources.update(operator.inputs)
    return "scores"


def _holds_labels(graph: Subgraph, tensor: Tensor) -> bool:
    """Plain integers are labels or indices, also once they are cast. Reals cast to bytes are pixels."""

    def is_real(tensor: Tensor) -> bool:
        return is_quantized(tensor) or "FLOAT" in tensor.type or "COMPLEX" in tensor.type

    for operator in reversed(graph.operators):
        if tensor.index in operator.outputs:
            if operator.name == POST_PROCESS:  # Its classes and its count are floats too.
                return tensor.index in operator.outputs[1::2]
            if operator.name not in _KEEP_MEANING or not (is_real(tensor) or tensor.type == "UINT8"):
                break
            tensor = graph.tensors[operator.inputs[0]]
    return not is_real(tensor)


def _compare(place: Place, actual: NDArray, expected: NDArray, meaning: _Meaning) -> Comparison:
    dtype, as_labels = np.result_type(actual, expected, np.float64), meaning == "labels"
    actual, expected = actual.astype(dtype).reshape(expected.shape), expected.astype(dtype)
    if as_labels:
        actual, expected = np.rint(actual), np.rint(expected)
    elif actual.ndim == 3 and actual.size:  # A row of scores for each token.
        actual, expected = (each.reshape(-1, each.shape[-1]) for each in (actual, expected))
    found = Subject(place, actual).within(expected, math.inf, as_labels=as_labels)
    if as_labels and actual.size:
        found = replace(found, top1_agreement=float(np.mean(actual == expected)))
    elif meaning != "scores":
        found = replace(found, top1_agreement=None, top5_agreement=None)
    elif found.top1_agreement is not None:
        found = replace(found, top1_agreement=_top1_agreement(actual, expected))
    return replace(found, nearly_constant=is_nearly_constant(expected), passed=True, fault="")


def _top1_agreement(actual: NDArray, expected: NDArray) -> float:
    """Quantised scores often tie, and the first of them counts, as in an app's argmax."""
    picked = np.take_along_axis(expected, actual.argmax(-1, keepdims=True), -1)
    return float(np.mean(picked == expected.max(-1, keepdims=True)))
