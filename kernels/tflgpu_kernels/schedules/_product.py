"""Convolution and matrix product in one form, so that each schedule is written once for both."""

from __future__ import annotations

from dataclasses import dataclass, field

from tflgpu_kernels.primitives.kinds import Conv, MatMul, PackedMatMul, Pair, Window


@dataclass(frozen=True)
class Product:
    """A convolution whose images may each have weights of their own.

    A matrix product is the case of a 1×1 window over images that are one pixel high.
    """

    kind: str
    images: int
    height: int
    width: int
    window: Window
    groups: int
    channels: int  # Per group.
    filters: int  # Per group.
    weights_per_image: bool
    packing: PackedMatMul | None = None
    zero_points: Pair | None = field(default=None, compare=False)  # They are no part of a kernel's text.

    @property
    def depth(self) -> int:
        return self.window.taps * self.channels

    @property
    def pixels(self) -> int:
        """Output pixels that share one set of weights."""
        return (1 if self.weights_per_image else self.images) * self.window.output[0] * self.window.output[1]

    @property
    def weight_sets(self) -> int:
        return self.images if self.weights_per_image else 1

    @property
    def pointers(self) -> dict[str, int]:
        """The operands' positions, by the names that the templates give them."""
        count = len(self.packing.operand_sizes) if self.packing else 2
        return {name: slot for slot, name in enumerate(("x", "weights", "scales", "zero_points")[:count])}

    @property
    def is_pointwise(self) -> bool:
        return self.window == Window((1, 1), (self.height, self.width))


def as_product(primitive: Conv | MatMul | PackedMatMul, keep_lines: bool = False) -> Product:
    if not isinstance(primitive, Conv):
        batch, rows = primitive.batch, primitive.rows
        sizes = batch, 1, rows, Window((1, 1), (1, rows)), 1, primitive.depth, primitive.columns, batch > 1
        if isinstance(primitive, PackedMatMul):
            return Product("packedmatmul", *sizes, packing=primitive)
        return Product("matmul", *sizes, zero_points=primitive.zero_points)
    images, height, width, channels = primitive.image
    window, groups = primitive.window, primitive.groups
    if window == Window((1, 1), (height, width)) and not keep_lines:
        images, height, width = 1, 1, images * height * width
        window = Window((1, 1), (1, width))
    per_group = channels // groups, primitive.filters // groups
    return Product(
        "conv", images, height, width, window, groups, *per_group, False, None, primitive.zero_points
    )
