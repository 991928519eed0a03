"""Arrays of any rank, and the tensors of rank 4 that hold them.

A reshape of a term costs nothing, and a quantised one stays so until arithmetic needs floats. A result that
only cured ops read never gets its old type or rank back.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tflgpu_core.graph.builder import Unsupported
from tflgpu_core.options import LITERT_PROFILE, ConvertOptions
from tflgpu_core.tflite.editor import GraphEditor, TensorRef
from tflgpu_kernels.primitives.formula import NDArray, Shape

Kind = Literal["float32", "int32", "bool"]
Range = tuple[float, float]
RANGES: dict[Kind, Range] = {"float32": (-math.inf, math.inf), "int32": (-(2**31), 2**31 - 1), "bool": (0, 1)}
_KINDS: dict[str, Kind] = {"f": "float32", "b": "bool"}
_WRITTEN_FOR_EACH_KEPT = 2
_SMALL_BYTES = 4096  # A larger constant is known again by its address, since hashing it at each step is slow.


@dataclass(frozen=True, eq=False)
class Term:
    """A constant, or a row-major tensor of the same size under any shape.

    A quantised tensor stands for its real values if the kind is float32, and for its stored ones if it is
    int32. Ops that move data leave it quantised.
    """

    shape: Shape
    kind: Kind
    range: Range
    data: NDArray | None = None
    held: tuple[Writer, TensorRef] | None = None
    # The op that computed it, for patterns that have an op of their own.
    formula: tuple[str, tuple[Term, ...]] = field(default=("", ()), repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def writer(self) -> Writer:
        assert self.held
        return self.held[0]

    @property
    def ref(self) -> TensorRef:
        assert self.held
        return self.held[1]

    @property
    def layout(self) -> Shape:
        """The shape of the tensor that holds it."""
        return (self.ref.shape or ()) if self.held else self.shape

    @property
    def grid(self) -> tuple[str, float, int] | None:
        return grid_of(self.ref) if self.held else None

    def equals(self, number: float) -> bool:
        return self.data is not None and self.range == (number, number)

    def reshape(self, *shape: int) -> Term:
        assert math.prod(shape) == self.size, (shape, self.shape)
        if shape == self.shape:
            return self
        return Term(
            shape, self.kind, self.range, None if self.data is None else self.data.reshape(shape), self.held
        )

    def moved(self, ref: TensorRef, shape: Sequence[int]) -> Term:
        """The same kind of values, in another tensor."""
        return Term(tuple(shape), self.kind, self.range, None, (self.writer, ref))

    def within(self, low: float, high: float) -> Term:
        """With more known of its values."""
        return replace(self, range=(max(low, self.range[0]), min(high, self.range[1])))


def constant(values: ArrayLike, kind: Kind | None = None) -> Term:
    array = np.asarray(values)
    kind = kind or _KINDS.get(array.dtype.kind, "int32")
    with np.errstate(all="ignore"):
        array = array.astype(kind, copy=False)
    low, high = (array.min().item(), array.max().item()) if array.size else (0, 0)
    return Term(array.shape, kind, RANGES[kind] if math.isnan(low) else (low, high), array)


def grid_of(ref: TensorRef) -> tuple[str, float, int] | None:
    """The type, scale and zero point of a tensor that the accelerator holds as real values."""
    if not ref.quant or ref.dtype not in ("int8", "uint8"):
        return None
    return ref.dtype, float(np.ravel(ref.quant[0])[0]), int(np.ravel(ref.quant[1])[0])


def rank_4(shape: Sequence[int]) -> Shape:
    """Leading axes of 1 keep the batch at 1, which is where the accelerator has the fewest faults."""
    return (*(1,) * (4 - len(shape)), *shape)


def writer_of(*terms: Term) -> Writer:
    return next(term.writer for term in terms if term.held)


def past_the_limit(options: ConvertOptions) -> str:
    return f"unrolled, it is past the limit of {options.max_ops:,} ops (--max-ops)"


class Writer:
    """Adds ops to a subgraph in their order, each only once. Those that nothing reads are dropped later."""

    def __init__(self, graph: GraphEditor, options: ConvertOptions) -> None:
        self.graph, self.options = graph, options
        self.elementary = False  # Whether to use only the plainest ops, where the usual ones have failed.
        self._count = 0
        self._results: dict[Hashable, Any] = {}
        self._constants: dict[Hashable, tuple[TensorRef, NDArray]] = {}

    def begin(self, elementary: bool = False) -> None:
        """Starts on the ops that stand for one op of the file."""
        self._count, self.elementary = 0, elementary

    def require_room(self, ops: int) -> None:
        """Ends work that is far past the limit. The exact count is known once the unread ops are dropped."""
        if self._count + ops > _WRITTEN_FOR_EACH_KEPT * self.options.max_ops:
            raise Unsupported(past_the_limit(self.options))

    def rows(self, count: int) -> Shape:
        """The axes for the rows of a FULLY_CONNECTED. The classic delegate takes them only as a batch."""
        return (1, 1, count) if self.options.profile == LITERT_PROFILE else (count,)

    def op(self, name: str, *inputs: TensorRef | Sequence[int] | int | None, **keywords: Any) -> Any:
        """As `GraphEditor.op`. Plain integers are axes, sizes or amounts."""
        refs = [
            x if x is None or isinstance(x, TensorRef) else self.constant(np.array(x, np.int32))
            for x in inputs
        ]
        key = name, tuple(x and x.index for x in refs), repr(keywords)
        if key not in self._results:
            self.require_room(1)
            self._count += 1
            self._results[key] = self.graph.op(name, *refs, **keywords)
        return self._results[key]

    def constant(self, values: ArrayLike, quant: Any = None) -> TensorRef:
        data = np.asarray(values)
        content = data.tobytes() if data.nbytes <= _SMALL_BYTES else (data.ctypes.data, data.strides)
        key = content, data.shape, data.dtype, repr(quant)
        if key not in self._constants:
            self._constants[key] = self.graph.constant(data, quant=quant), data
        return self._constants[key][0]

    def term(self, ref: TensorRef, shape: Sequence[int], kind: Kind, known: Range | None = None) -> Term:
        return Term(tuple(shape), kind, known or RANGES[kind], None, (self, ref))

    def tensor(self, term: Term, shape: Sequence[int]) -> TensorRef:
        """The term as an operand of this shape."""
        shape = tuple(shape)
        if term.data is not None:
            return self.constant(term.data.reshape(shape))
        return term.ref if term.layout == shape else self.op("RESHAPE", term.ref, shape, shape=shape)


def plain(x: Term) -> Term:
    """In a tensor of its own kind, as arithmetic needs it."""
    if not (grid := x.grid):
        return x
    writer, (_, scale, zero_point) = x.writer, grid
    shape = x.layout if 2 <= len(x.layout) <= 4 else rank_4([x.size])
    ref = writer.op("DEQUANTIZE", writer.tensor(x, shape), shape=shape, dtype="float32")
    if x.kind == "int32":
        steps = writer.op("MUL", ref, writer.constant(np.float32(1 / scale)), shape=shape)
        ref = writer.op("CAST", writer.op("ROUND", steps, shape=shape), shape=shape, dtype="int32")
        ref = writer.op("ADD", ref, zero_point, shape=shape) if zero_point else ref
    return x.moved(ref, x.shape)
