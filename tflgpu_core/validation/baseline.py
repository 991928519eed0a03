"""Measures how far a model's outputs are from those of its float original. Nothing here can fail a model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflgpu_core.errors import UsageError
from tflgpu_core.inputs.steps import Steps
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import Plan, make_plan
from tflgpu_core.targets.base import Target
from tflgpu_core.tflite.dataflow import is_quantized, name_of
from tflgpu_core.tflite.model import DTYPES, Model, Signature, Subgraph, Tensor
from tflgpu_core.validation.compare import Comparison, Place, Subject, is_nearly_constant
from tflgpu_kernels.primitives.formula import NDArray

_KEEP_MEANING = ("CAST", "QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")
_DETECTION = "TFLite_Detection_PostProcess"  # Gives boxes, classes, scores and a count, all as floats.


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

    An output that has no partner there is left out. A `UsageError` says why the two models do not fit.
    """
    signature = _same_signature(plan, baseline)
    ours, theirs = plan.subgraph, baseline.entry(signature)
    if len(ours.inputs) != len(theirs.inputs):
        raise UsageError(f"the baseline takes {len(theirs.inputs)} inputs, and the model {len(ours.inputs)}")
    sources = _pair(_inputs(baseline, theirs), _inputs(plan.model, ours))
    partners = _pair(_outputs(plan.model, ours), _outputs(baseline, theirs))
    if not partners:
        counts = f"the baseline gives {len(theirs.outputs)} outputs, and the model {len(ours.outputs)}"
        raise UsageError(f"{counts}, with no name in common")
    feeds = [(at, ours.tensors[ours.inputs[at]], theirs.tensors[theirs.inputs[to]]) for to, at in sources]
    for _, given, taken in feeds:
        _check_shapes(given, taken)

    shapes = [plan.input_shapes[at] for _, at in sources]
    runner = cpu.load(make_plan(baseline, PlanOptions(signature=signature, input_shapes=shapes)))
    expected = [
        runner.run([_stored(taken, _real(given, inputs[at])) for at, given, taken in feeds])
        for inputs in steps
    ]

    deviations = []
    for position, partner in partners:
        tensor, original = ours.tensors[ours.outputs[position]], theirs.tensors[theirs.outputs[partner]]
        place, as_labels = (
            Place("output", name_of(tensor), position, ours.index),
            _holds_labels(theirs, original),
        )
        comparisons = [
            _compare(
                replace(place, step=step),
                _real(tensor, got[position]),
                _real(original, due[partner]),
                as_labels,
            )
            for step, (got, due) in enumerate(zip(outputs, expected, strict=True))
        ]
        deviations.append(Deviation(comparisons, as_labels))
    return deviations


def _same_signature(plan: Plan, baseline: Model) -> str | None:
    """The baseline's signature of the same name. Where neither file has a choice, names do not matter."""
    own = [name for name, each in plan.model.signatures.items() if each.subgraph == plan.subgraph.index]
    names = [plan.options.signature] if plan.options.signature else own
    if shared := [name for name in names if name in baseline.signatures]:
        return shared[0]
    if names and max(len(plan.model.signatures), len(baseline.signatures)) > 1:
        known = ", ".join(map(repr, baseline.signatures)) or "none"
        raise UsageError(f"the baseline has no signature {names[0]!r}; it has {known}")
    return None


@dataclass(frozen=True)
class _Names:
    """Of an input or an output."""

    in_signatures: set[str]
    of_tensor: str

    @property
    def all(self) -> set[str]:
        return {*self.in_signatures, self.of_tensor} - {""}


def _inputs(model: Model, graph: Subgraph) -> list[_Names]:
    return list(_names(model, graph, graph.inputs, lambda signature: signature.inputs))


def _outputs(model: Model, graph: Subgraph) -> list[_Names]:
    return list(_names(model, graph, graph.outputs, lambda signature: signature.outputs))


def _names(
    model: Model, graph: Subgraph, indices: Sequence[int], side: Callable[[Signature], dict[str, int]]
) -> Iterator[_Names]:
    tables = [side(each) for each in model.signatures.values() if each.subgraph == graph.index]
    for index in indices:
        given = {name for table in tables for name, named in table.items() if named == index}
        yield _Names(given, graph.tensors[index].name)


def _pair(first: Sequence[_Names], second: Sequence[_Names]) -> list[tuple[int, int]]:
    """Positions in both, in the order of the first.

    Signatures go first, since converters number tensors such as `StatefulPartitionedCall:1` anew each time.
    """
    rules: list[Callable[[_Names, _Names], bool]] = [
        lambda one, other: bool(one.in_signatures & other.in_signatures),
        lambda one, other: bool(one.all & other.all),
        lambda one, other: len(first) == len(second),
    ]
    pairs: dict[int, int] = {}
    free = dict(enumerate(second))
    for rule in rules:
        for position, one in enumerate(first):
            partner = next((at for at, other in free.items() if rule(one, other)), None)
            if position not in pairs and partner is not None:
                pairs[position] = partner
                del free[partner]
    return sorted(pairs.items())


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


def _holds_labels(graph: Subgraph, tensor: Tensor) -> bool:
    """Plain integers are labels or indices, also once they are cast. Reals cast to bytes are pixels."""

    def is_real(tensor: Tensor) -> bool:
        return is_quantized(tensor) or "FLOAT" in tensor.type or "COMPLEX" in tensor.type

    for operator in reversed(graph.operators):
        if tensor.index in operator.outputs:
            if operator.name == _DETECTION:
                return tensor.index in operator.outputs[1::2]
            if operator.name not in _KEEP_MEANING or not (is_real(tensor) or tensor.type == "UINT8"):
                break
            tensor = graph.tensors[operator.inputs[0]]
    return not is_real(tensor)


def _compare(place: Place, actual: NDArray, expected: NDArray, as_labels: bool) -> Comparison:
    if actual.shape != expected.shape:
        shapes = f"{list(actual.shape)}, but the baseline's has {list(expected.shape)}"
        raise UsageError(f"the output {place.tensor!r} has the shape {shapes}")
    dtype = np.result_type(actual, expected, np.float64)
    actual, expected = actual.astype(dtype), expected.astype(dtype)
    if as_labels:
        actual, expected = np.rint(actual), np.rint(expected)
    elif actual.ndim == 3 and actual.size:  # A row of scores for each token.
        actual, expected = (each.reshape(-1, each.shape[-1]) for each in (actual, expected))
    found = Subject(place, actual).within(expected, math.inf, as_labels=as_labels)
    if as_labels and actual.size:
        found = replace(found, top1_agreement=float(np.mean(actual == expected)))
    elif found.top1_agreement is not None:
        found = replace(found, top1_agreement=_top1_agreement(actual, expected))
    return replace(found, nearly_constant=is_nearly_constant(expected), passed=True, fault="")


def _top1_agreement(actual: NDArray, expected: NDArray) -> float:
    """Quantised scores often tie, and the first of them counts, as in an app's argmax."""
    picked = np.take_along_axis(expected, actual.argmax(-1, keepdims=True), -1)
    return float(np.mean(picked == expected.max(-1, keepdims=True)))
