"""The quantisation of a tensor, and the ways in which LiteRT's kernels round to it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from ai_edge_litert.schema_py_generated import ActivationFunctionType

from tflgpu_core.graph.builder import Builder
from tflgpu_core.graph.expr import Expr, call, clamp, reinterpret, select
from tflgpu_core.ops.activations import fused_code
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.recurrent.fixed_point import Multiplier, multiplier
from tflgpu_core.ops.registry import Inexact, KernelSet
from tflgpu_core.tflite.model import DTYPES, Tensor
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, DType, NDArray

EIGHT_BITS = ("INT8", "UINT8")
XNNPACK_MAX_RANK = 6
# A small float plus this is rounded to a whole number, which then stands in the low bits of the sum.
_MAGIC = 1.5 * 2**23
_SCALES = 2.0**-60, 2.0**60  # Between these no product of two is subnormal or infinite.

Bounds = tuple[float, float]
OPEN: Bounds = -np.inf, np.inf
CLAMPS: dict[str, Bounds] = {
    "RELU": (0, np.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}
_FUSED = {ActivationFunctionType.NONE: OPEN} | {
    getattr(ActivationFunctionType, name): CLAMPS[name] for name in ("RELU", "RELU6", "RELU_N1_TO_1")
}


class Grid(NamedTuple):
    """One scale and zero point for a whole tensor."""

    scale: np.float32
    zero_point: int
    dtype: DType

    @property
    def limits(self) -> tuple[int, int]:
        info = np.iinfo(self.dtype)
        return info.min, info.max

    def steps_of(self, bounds: Bounds, kernel_set: KernelSet) -> tuple[int, int]:
        """The stored values at which a clamp to real bounds takes hold. The kernel sets break ties apart."""
        steps = np.array(bounds, FLOAT32) / self.scale
        if kernel_set == "xnnpack":
            steps = np.rint(steps + np.float32(self.zero_point))
        else:
            steps = round_half_away(steps) + self.zero_point
        low, high = steps.clip(*self.limits)
        return int(low), int(high)


def require(condition: object) -> None:
    if not condition:
        raise Inexact


def require_usable(scales: NDArray) -> None:
    require(_SCALES[0] < scales.min() and scales.max() < _SCALES[1])


def grid_of(tensor: Tensor, types: tuple[str, ...] = EIGHT_BITS) -> Grid:
    quantization = tensor.quantization
    if quantization is None or quantization.scale.size != 1 or tensor.type not in types:
        raise Inexact
    require_usable(quantization.scale)
    grid = Grid(np.float32(quantization.scale[0]), int(quantization.zero_point[0]), DTYPES[tensor.type])
    require(grid.limits[0] <= grid.zero_point <= grid.limits[1])
    return grid


def grids_of(op: Op, *positions: int) -> list[Grid]:
    """Of these inputs and then of the output, which must all have one type."""
    output = op.output()
    return [*(grid_of(op.tensor(position), (output.type,)) for position in positions), grid_of(output)]


def fused_bounds(op: Op) -> Bounds:
    """LiteRT's builtin kernels leave the other activations open."""
    return _FUSED.get(fused_code(op), OPEN)


def kernel_set_of(op: Op, delegable: object) -> KernelSet:
    """XNNPACK takes an op that meets its own conditions, if the ranks and the activation suit it too."""
    ranks = (len(op.shape(position)) for position in op.positions)
    taken = delegable and fused_code(op) in _FUSED and max(ranks) <= XNNPACK_MAX_RANK
    return "xnnpack" if taken else "builtin"


def declares_images(op: Op, position: int = 0) -> bool:
    """XNNPACK goes by the ranks in the file, which a converter may have left out."""
    return len(op.tensor(position).shape) == len(op.output().shape) == 4


def round_half_away(x: NDArray) -> NDArray:
    return np.asarray(np.trunc(x.astype(np.float64) + np.copysign(0.5, x)))


def centred(builder: Builder, x: Expr, grid: Grid) -> Expr:
    return x.cast(INT32) - builder.constant(grid.zero_point, INT32)


def nearest(builder: Builder, steps: Expr, grid: Grid, limits: tuple[int, int]) -> Expr:
    """Rounds float steps from the zero point to 8 bits, halves to even. A NaN gives the highest.

    The clamp also keeps a compiler from contracting the sum with a product in `steps`.
    """
    low, high = builder.scalars([limit - grid.zero_point for limit in limits], FLOAT32)
    bits = reinterpret(call("max", call("min", high, steps), low) + _MAGIC, INT32)
    return (bits + builder.constant(grid.zero_point, INT32)).cast(grid.dtype)


def saturated(builder: Builder, steps: Expr, grid: Grid, limits: tuple[int, int] | None = None) -> Expr:
    """Stores int32 steps from the zero point."""
    zero_point, low, high = builder.scalars([grid.zero_point, *(limits or grid.limits)], INT32)
    return clamp(steps + zero_point, low, high).cast(grid.dtype)


def clamped(builder: Builder, x: Expr, grid: Grid, limits: tuple[int, int]) -> Expr:
    return x if limits == grid.limits else clamp(x, *builder.scalars(limits, x.dtype))


def fixed(builder: Builder, factor: npt.ArrayLike, largest: float) -> Multiplier:
    """A builtin kernel's factor for values up to `largest`. Where that kernel overflows, we do not follow."""
    require(np.max(np.abs(factor)) * largest < 2**30)
    return multiplier(builder, factor)


def times_in_vectors(factor: Multiplier, x: Expr, position: Expr, count: int, lanes: int) -> Expr:
    """Of `count` values, some kernels round halves up in whole vectors, and away from zero in the rest."""
    whole = count // lanes * lanes
    if whole in (0, count):
        return factor.times_rounding_up(x) if whole else factor.times(x)
    return select(position < whole, factor.times_rounding_up(x), factor.times(x))
