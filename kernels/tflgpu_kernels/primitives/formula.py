"""Elementwise formulas: straight-line scalar programs whose leaves read operands through views."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
DType = np.dtype[Any]
NDArray = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
COMPLEX64: DType = np.dtype(np.complex64)

TABLE_SIZE = 256


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def row_major_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def whole_box(shape: Shape) -> Box:
    return tuple([(0, extent) for extent in shape])


class View(NamedTuple):
    """Maps a point to the flat address `offset + point · strides`.

    `box` holds a half-open range per axis. Outside it the view touches no memory and reads zero.
    """

    offset: int
    strides: Shape
    box: Box | None = None

    @classmethod
    def contiguous(cls, shape: Shape) -> View:
        return cls(0, row_major_strides(shape))

    def is_contiguous(self, shape: Shape) -> bool:
        """Whether the view visits addresses 0, 1, 2, ... in order."""
        if self.offset or self.box:
            return False
        axes = zip(shape, self.strides, row_major_strides(shape), strict=True)
        return all(extent == 1 or stride == wanted for extent, stride, wanted in axes)

    def span(self, shape: Shape) -> tuple[int, int] | None:
        """The lowest and highest address touched, or None if there is none."""
        lowest = highest = self.offset
        for (start, stop), stride in zip(self.box or whole_box(shape), self.strides, strict=True):
            if start >= stop:
                return None
            lowest += stride * (start if stride > 0 else stop - 1)
            highest += stride * (stop - 1 if stride > 0 else start)
        return lowest, highest


class Step(NamedTuple):
    """One assignment of a formula. `op` is a key of `FUNCTIONS`, `cast`, `lookup`, or a leaf.

    A `lookup` gives the entry of operand `slot`, a table of `TABLE_SIZE`, at the low byte of its argument.
    The leaves are:

    - `load`: the element of operand `slot` at the address that `view` gives
    - `index`: that address itself
    - `inside`: whether the point is in `view.box`
    - `literal`: `value`
    - `head`: the result, at this point, of the primitive to which the formula is attached
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    slot: int = -1
    view: View | None = None
    value: float = 0

    @property
    def reads_operand(self) -> bool:
        return self.op in ("load", "lookup")


class StepList:
    """Collects steps, and merges those that compute the same thing."""

    def __init__(self) -> None:
        self._positions: dict[Step, int] = {}

    def add(self, step: Step) -> int:
        return self._positions.setdefault(step, len(self._positions))

    def extend(self, steps: Iterable[Step], replaced: dict[int, int] | None = None) -> int:
        """Appends a formula, with the steps in `replaced` standing for ones already here."""
        positions: list[int] = []
        for index, step in enumerate(steps):
            if replaced and index in replaced:
                positions.append(replaced[index])
            else:
                positions.append(self.add(step._replace(args=tuple(positions[arg] for arg in step.args))))
        return positions[-1]

    def formula(self, result: int) -> tuple[Step, ...]:
        return tuple(self._positions)[: result + 1]


@dataclass(frozen=True)
class Map:
    """Evaluates `steps` at every point of `shape`; the last step is the result.

    A formula of one load is an index map: a slice, pad, transpose, reversal or broadcast.
    """

    shape: Shape
    steps: tuple[Step, ...]

    @property
    def dtype(self) -> DType:
        return self.steps[-1].dtype

    @property
    def flops(self) -> int:
        return math.prod(self.shape) * sum(1 for step in self.steps if step.args)

    def coalesced(self) -> Map:
        """The same map over as few axes as its views allow, and at least one."""
        views = [step.view for step in self.steps if step.view is not None]
        boxes = [view.box or whole_box(self.shape) for view in views]

        def merges(outer: int, inner: int) -> bool:
            extent = self.shape[inner]
            return all(
                view.strides[outer] == view.strides[inner] * extent and box[inner] == (0, extent)
                for view, box in zip(views, boxes, strict=True)
            )

        runs: list[list[int]] = []
        for axis, extent in enumerate(self.shape):
            if extent == 1:
                continue
            if runs and merges(runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        shape = tuple(math.prod(self.shape[axis] for axis in run) for run in runs) or (1,)
        steps = tuple(
            step._replace(view=_merge_axes(step.view, self.shape, runs)) if step.view is not None else step
            for step in self.steps
        )
        return Map(shape, steps)


def _merge_axes(view: View, shape: Shape, runs: Sequence[Sequence[int]]) -> View:
    strides = tuple(view.strides[run[-1]] for run in runs) or (0,)
    if view.span(shape) is None:
        return View(0, (0,) * len(strides), ((0, 0),) * len(strides))
    if view.box is None or view.box == whole_box(shape):
        return View(view.offset, strides)
    box = []
    for outermost, *others in runs:
        scale = math.prod(shape[axis] for axis in others)
        box.append((view.box[outermost][0] * scale, view.box[outermost][1] * scale))
    return View(view.offset, strides, tuple(box))
