"""Fills in the templates, and joins kernels into one program."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2

from tflgpu_kernels.primitives.formula import DType, NDArray, Shape
from tflgpu_kernels.primitives.functions import FUNCTIONS
from tflgpu_kernels.primitives.kinds import PANEL, Combiner, neutral_element
from tflgpu_kernels.schedules import _c
from tflgpu_kernels.schedules._epilogue import Epilogue
from tflgpu_kernels.schedules.kernel import NAME, DeviceTraits, Kernel, KernelSpec

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tflgpu_kernels"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)


_DOT = re.compile(r"dot_[a-z]+(\d+)\(")


@dataclass(frozen=True)
class Launch:
    """The ranges of a launch, and the vectors in which it writes each row of its result."""

    global_size: Shape
    local_size: Shape
    lanes: int
    aligned: bool  # Whether `lanes` divides the column at which each vector starts.


def fill(template: str, **values: Any) -> str:
    return TEMPLATES.get_template(template).render(**values)


def render(
    kind: str,
    template: str,
    spec: KernelSpec,
    launch: Launch,
    pointers: Mapping[str, int | NDArray],
    *,
    in_half: bool = False,
    choices: int = 1,
    **values: Hashable,
) -> Kernel:
    """Makes a kernel. `pointers` names the operands and constants that the template itself reads.

    A product multiplies in the type `factor`: that of its sums, or half if `in_half`.
    """
    operands = tuple(operand.dtype for operand in spec.operands)
    epilogue = Epilogue(spec.tail, operands, launch.lanes, launch.aligned, spec.store)
    arguments: dict[str, int | NDArray] = {**pointers, **epilogue.pointers}
    dtypes = {
        name: operands[each] if isinstance(each, int) else each.dtype for name, each in arguments.items()
    }
    frame = _Frame(
        epilogue,
        tuple(math.copysign(1, step.value) for step in spec.tail.steps),
        tuple(dtypes.items()),
        dtypes[next(iter(pointers))] if pointers else spec.tail.dtype,
        spec.result,
        spec.traits,
        launch,
        in_half,
    )
    source = _source(template, frame, **values)
    return Kernel(
        kind, source, launch.global_size, launch.local_size, tuple(arguments.values()), in_half, choices
    )


class _Frame(NamedTuple):
    """All that a kernel's text depends on, besides its template's own values."""

    epilogue: Epilogue
    signs: tuple[float, ...]  # Of the literals, since formulas that differ in the sign of a zero are equal.
    pointers: tuple[tuple[str, DType], ...]
    computed: DType
    result: DType
    traits: DeviceTraits
    launch: Launch
    in_half: bool


@functools.lru_cache(maxsize=512)  # Models repeat their layers.
def _source(template: str, frame: _Frame, /, **values: Hashable) -> str:
    epilogue, _, pointers, computed, result, traits, launch, in_half = frame
    dtypes = dict(pointers)

    def load(
        pointer: str,
        address: object,
        lanes: int = launch.lanes,
        aligned: bool = launch.aligned,
        via: str = "",
    ) -> str:
        """`via` names another pointer into the same buffer."""
        return _c.load(via or pointer, str(address), dtypes[pointer], lanes, aligned)

    def load_factor(
        pointer: str,
        address: object,
        lanes: int = launch.lanes,
        aligned: bool = launch.aligned,
        via: str = "",
    ) -> str:
        """An operand of a product, less the zero point that the pointer `<name>_zero` may give it."""
        if in_half:
            return _c.read(via or pointer, str(address), "half", lanes, aligned)
        text = load(pointer, address, lanes, aligned, via)
        if f"{pointer}_zero" in dtypes:
            return f"({text} - (int){pointer}_zero[0])"
        return _c.convert(text, _c.register(dtypes[pointer]), _c.register(computed), lanes)

    def combine(combiner: Combiner, left: str, right: str, lanes: int = launch.lanes) -> str:
        return FUNCTIONS[combiner].spell((left, right), _c.vector(_c.register(computed), lanes))

    def finish(row: str, col: str, head: str | None = None) -> str:
        return (
            f"{NAME}_finish({', '.join([*epilogue.pointers, 'out', row, col, *([head] if head else [])])});"
        )

    return fill(
        template,
        staged=traits.staged,
        is_cpu=traits.is_cpu,
        global_id=("id{}" if traits.staged else "GLOBAL_ID({})").format,
        name=NAME,
        storage={name: _c.storage(dtype) for name, dtype in {**dtypes, "out": result}.items()},
        epilogue=epilogue,
        statements=epilogue.statements(result),
        local_size=launch.local_size,
        lanes=launch.lanes,
        panel=PANEL,
        scalar=_c.register(computed),
        vector=_c.vector(_c.register(computed), launch.lanes),
        vector_of=_c.vector,
        lane=_c.lane,
        load=load,
        load_factor=load_factor,
        factor="half" if in_half else _c.register(computed),
        convert=_c.convert,
        finish=finish,
        combine=combine,
        neutral=lambda combiner: _c.literal(neutral_element(combiner, computed), computed),
        **values,
    )


def link(kernels: Sequence[Kernel], traits: DeviceTraits, dispatched: bool = False) -> tuple[str, list[str]]:
    """Gives one program in which equal kernels appear once, and the name of each kernel in it."""
    names: dict[str, str] = {}
    for kernel in kernels:
        names.setdefault(kernel.source, f"{kernel.kind}_{len(names)}")
    prelude = fill(
        "prelude.cl",
        is_cpu=traits.is_cpu,
        has_avx512=traits.has_avx512,
        dispatched=dispatched,
        in_half=any(kernel.computes_in_half for kernel in kernels),
        half_roundings=[
            n for n in (1, 2, 4, 8, 16) if any(f"nearest_half{n}(" in source for source in names)
        ],
    )
    dots = {int(lanes) for source in names for lanes in _DOT.findall(source)}
    if dots:
        prelude += fill("dots.cl", is_cpu=traits.is_cpu, byte_dot=traits.byte_dot, lanes=dots)
    definitions = [source.replace(NAME, name) for source, name in names.items()]
    return "\n".join([prelude, *definitions]), [names[kernel.source] for kernel in kernels]
