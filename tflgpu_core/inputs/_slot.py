"""One input of a model, and how values are brought into its dtype."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tflgpu_core.errors import UsageError
from tflgpu_core.tflite.model import DTYPES, PACKED_BITS, Tensor, as_held, as_in_file
from tflgpu_kernels.primitives.formula import DType, NDArray, Shape


@dataclass(frozen=True)
class Slot:
    tensor: Tensor
    shape: Shape
    names: tuple[str, ...]  # In the file and in its signatures.

    def __str__(self) -> str:
        return f"input {self.tensor}"

    @property
    def dtype(self) -> DType:
        if self.tensor.type not in DTYPES or self.tensor.type in PACKED_BITS:
            raise UsageError(f"cannot make up values for {self}, which is {self.tensor.type}")
        return DTYPES[self.tensor.type]

    @property
    def is_quantized(self) -> bool:
        quantization = self.tensor.quantization
        has_grid = quantization is not None and bool(quantization.scale.all())
        return has_grid and self.dtype.kind in "iu" and self.tensor.has_usable_scales

    @property
    def stored_span(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or a bool."""
        return (0, 1) if self.dtype.kind == "b" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)

    @property
    def real_span(self) -> tuple[float, float]:
        if self.dtype.kind in "fc":
            return float(np.finfo(self.dtype).min), float(np.finfo(self.dtype).max)
        if not self.is_quantized:
            return self.stored_span
        scale, zero_point = self._grid()
        low, high = ((end - zero_point) * scale for end in self.stored_span)
        return float(low.min()), float(high.max())

    def from_real(self, values: NDArray) -> NDArray:
        """Rounds and saturates, where the input is an integer."""
        if self.is_quantized:
            scale, zero_point = self._grid()
            values = values / scale
            values = np.trunc(values + np.copysign(0.5, values)) + zero_point
        if self.dtype.kind not in "fc":
            least, most = self.stored_span
            # As a float, the greatest 64-bit integer rounds up to one that does not fit.
            values = np.clip(np.rint(values), least, most if most < 2**53 else np.nextafter(most, 0.0))
        return as_held(as_in_file(self.tensor, np.array(values, self.dtype, order="C")))

    def _grid(self) -> tuple[NDArray, NDArray]:
        quantization = self.tensor.quantization
        assert quantization is not None
        along_axis = (-1, *(1,) * (len(self.shape) - 1 - quantization.axis))
        scale, zero_point = (
            part.astype(np.float64).reshape(along_axis if part.size > 1 else ())
            for part in (quantization.scale, quantization.zero_point)
        )
        return scale, zero_point
