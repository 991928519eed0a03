"""Turns a formula into the statements of a kernel's `finish` function.

That function receives a `row` (every axis but the last, flattened), the first `col` of a vector, and
the `head` primitive's result there.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from tflgpu_kernels.primitives.formula import (
    BOOL,
    FLOAT16,
    DType,
    Map,
    Shape,
    Step,
    View,
    row_major_strides,
    whole_box,
)
from tflgpu_kernels.primitives.functions import FUNCTIONS, convertible
from tflgpu_kernels.schedules import _c


@dataclass(frozen=True)
class Epilogue:
    tail: Map
    operands: tuple[DType, ...]  # As they are stored.
    lanes: int
    aligned: bool  # Whether `lanes` divides every `col`.
    store: View | None = None
    prefix: str = "v"  # Of the variables that hold the steps.

    @property
    def pointers(self) -> dict[str, int]:
        """The operands that the formula reads, by the names it gives them."""
        return {f"in{step.slot}": step.slot for step in self.tail.steps if step.reads_operand}

    @property
    def head_type(self) -> str | None:
        return next((self._type(step.dtype) for step in self.tail.steps if step.op == "head"), None)

    def statements(self, result: DType) -> list[str]:
        steps = self.tail.steps
        lines = [self.definition(position) for position in range(len(steps))]
        view = self.store or View.contiguous(self.tail.shape)
        address, value = self._address(view, 0), f"{self.prefix}{len(steps) - 1}"
        store = _c.store("out", address, value, result, self.lanes, self._is_aligned(view))
        return [*lines, f"{store};"]

    def definition(self, position: int, value: str | None = None) -> str:
        """Declares a step's variable. A scalar `value` takes the place of its own."""
        step = self.tail.steps[position]
        kind = self._type(step.dtype)
        return (
            f"const {kind} {self.prefix}{position} = {f'({kind})({value})' if value else self._value(step)};"
        )

    def _type(self, dtype: DType) -> str:
        return _c.vector(_c.register(dtype), self.lanes)

    def _value(self, step: Step) -> str:
        if step.op == "head":
            return "head"
        if step.op == "literal":
            return f"({self._type(step.dtype)})({_c.literal(step.value, step.dtype)})"
        if step.view is not None:
            return self._leaf(step, step.view)
        arguments = [f"{self.prefix}{arg}" for arg in step.args]
        source = self.tail.steps[step.args[-1]].dtype
        if step.op == "lookup":
            indices = (f"{_c.lane(arguments[0], lane, self.lanes)} & 255" for lane in range(self.lanes))
            entries = (_c.load(f"in{step.slot}", at, self.operands[step.slot], 1, False) for at in indices)
            return f"({self._type(step.dtype)})({', '.join(entries)})"
        if step.op == "cast":
            if step.dtype == BOOL:
                return self._boolean(f"{arguments[0]} != ({self._type(source)})0", source)
            if source.kind == "f" and step.dtype.kind != "f":
                arguments[0] = self._saturated(arguments[0], source, step.dtype)
            text = _c.convert(arguments[0], _c.register(source), _c.register(step.dtype), self.lanes)
            return (
                f"nearest_half{self.lanes}({text})"
                if step.dtype == FLOAT16
                else self._wrapped(text, step.dtype)
            )
        if step.op == "select":
            # A vector condition must be as wide as the values it chooses between.
            mask = "long" if source.itemsize == 8 else "int"
            arguments[0] = f"{_c.convert(arguments[0], 'int', mask, self.lanes)} != 0"
        function = FUNCTIONS[step.op]
        text = function.spell(arguments, self._type(source))
        return self._boolean(text, source) if function.compares else self._wrapped(text, step.dtype)

    def _saturated(self, value: str, source: DType, result: DType) -> str:
        """Converting a NaN, or a float that is out of range, is undefined."""
        lowest, highest = (
            f"({self._type(source)})({_c.literal(end, source)})" for end in convertible(result)
        )
        return f"MIN(MAX({value}, {lowest}), {highest})"

    def _boolean(self, comparison: str, compared: DType) -> str:
        """A true comparison is 1 for scalars, but -1 at the operands' width for vectors."""
        return (
            _c.convert(f"({comparison})", "long" if compared.itemsize == 8 else "int", "int", self.lanes)
            + " & 1"
        )

    def _wrapped(self, text: str, dtype: DType) -> str:
        """Narrow integers are computed as ints, and overflow as their own type would."""
        if dtype.kind not in "iu" or dtype.itemsize >= 4:
            return text
        narrow = _c.storage(dtype)
        return _c.convert(_c.convert(text, "int", narrow, self.lanes), narrow, "int", self.lanes)

    def _leaf(self, step: Step, view: View) -> str:
        kind = self._type(step.dtype)
        shape = self.tail.shape
        if view.span(shape) is None:
            return f"({kind})0"
        start, stop = (view.box or whole_box(shape))[-1]
        text = self._unguarded(step, view)
        guards = self._row_guards(view)
        if (start, stop) != (0, shape[-1]):
            covered = f"col >= {start} && col <= {stop - self.lanes}"
            if self.lanes == 1 or (self.aligned and start % self.lanes == stop % self.lanes == 0):
                guards.append(covered)
            else:
                one_by_one = ", ".join(
                    f"col >= {start - lane} && col < {stop - lane} ? {self._scalar(step, view, lane)} : 0"
                    for lane in range(self.lanes)
                )
                guards.append(f"col > {start - self.lanes} && col < {stop}")
                text = f"({covered} ? {text} : ({kind})({one_by_one}))"
        return f"{' && '.join(guards)} ? {text} : ({kind})0" if guards else text

    def _unguarded(self, step: Step, view: View) -> str:
        stride = view.strides[-1]
        if step.op == "load" and stride == 1:
            dtype = self.operands[step.slot]
            return _c.load(
                f"in{step.slot}", self._address(view, 0), dtype, self.lanes, self._is_aligned(view)
            )
        lanes = range(self.lanes if stride else 1)
        return f"({self._type(step.dtype)})({', '.join(self._scalar(step, view, lane) for lane in lanes)})"

    def _is_aligned(self, view: View) -> bool:
        return self.aligned and all(term % self.lanes == 0 for term in (view.offset, *view.strides[:-1]))

    def _scalar(self, step: Step, view: View, lane: int) -> str:
        if step.op == "inside":
            return "1"
        address = self._address(view, lane)
        if step.op == "index":
            return f"({address})"
        return _c.load(f"in{step.slot}", address, self.operands[step.slot], 1, False)

    def _address(self, view: View, lane: int) -> str:
        terms = [*_row_terms(self.tail.shape[:-1], view.strides[:-1])]
        if view.strides[-1]:
            terms.append(_scaled("col", view.strides[-1]))
        offset = view.offset + lane * view.strides[-1]
        if offset or not terms:
            terms.append(str(offset))
        return " + ".join(terms)

    def _row_guards(self, view: View) -> list[str]:
        rows = self.tail.shape[:-1]
        guards = []
        for axis, (start, stop) in enumerate((view.box or ())[:-1]):
            if start > 0:
                guards.append(f"{_coordinate(rows, axis)} >= {start}")
            if stop < rows[axis]:
                guards.append(f"{_coordinate(rows, axis)} < {stop}")
        return guards


def row_address(shape: Shape, strides: Shape, index: str) -> list[str]:
    """The terms of the address of a point whose flat position in `shape` is the variable `index`."""
    return [term.replace("row", index) for term in _row_terms(shape, strides)]


@functools.lru_cache(maxsize=256)
def _row_terms(shape: Shape, strides: Shape) -> tuple[str, ...]:
    rows = Map(shape, (Step("index", BOOL, view=View(0, strides)),)).coalesced()
    merged = rows.steps[0].view
    assert merged is not None
    return tuple(
        _scaled(_coordinate(rows.shape, axis), step) for axis, step in enumerate(merged.strides) if step
    )


def _coordinate(shape: Shape, axis: int) -> str:
    divisor = row_major_strides(shape)[axis]
    text = "(uint)row" if divisor == 1 else f"(uint)row / {divisor}"
    if math.prod(shape[:axis]) > 1:
        return f"(int)({text} % {shape[axis]})"
    return "row" if divisor == 1 else f"(int)({text})"


def _scaled(term: str, factor: int) -> str:
    return term if factor == 1 else f"{term} * {factor}"
