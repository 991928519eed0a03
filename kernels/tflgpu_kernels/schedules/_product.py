"""Convolution and matrix product in one form, so that each schedule is written once for both."""

from __future__ import annotations

from dataclasses import dataclass

from tflgpu_kernels.primitives.kinds import Conv, MatMul, PackedMatMul, Window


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
        window = Window((1, 1), (1, rows))
        packing = primitive if isinstance(primitive, PackedMatMul) else None
        sizes = primitive.depth, primitive.columns
        return Product(
            "packedmatmul" if packing else "matmul", batch, 1, rows, window, 1, *sizes, batch > 1, packing
        )
    images, height, width, channels = primitive.image
    window, groups = primitive.window, primitive.groups
    if window == Window((1, 1), (height, width)) and not keep_lines:
        images, height, width = 1, 1, images * height * width
        window = Window((1, 1), (1, width))
    return Product(
        "conv", images, height, width, window, groups, channels // groups, primitive.filters // groups, False
    )
