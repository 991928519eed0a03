"""Decodes a constant tensor: plain, packed below a byte, or sparse."""

from __future__ import annotations

import numpy as np

from tflgpu_core.errors import UnsafeModelError
from tflgpu_core.tflite.model import DTYPES, PACKED_BITS, Tensor, file_dtype
from tflgpu_kernels.primitives.formula import NDArray

_DENSE = 0


def decoding_bytes(tensor: Tensor) -> int:
    """About the memory that `constant_data` needs for a packed or sparse tensor."""
    assert tensor.raw is not None
    levels = len(tensor.sparsity.dimMetadata or ()) if tensor.sparsity else 0
    return tensor.bytes_as(tensor.shape) + tensor.raw.size * (1 + 2 * levels)


def constant_data(tensor: Tensor) -> NDArray:
    """The tensor's values. A plain tensor's are a view of the file."""
    return dense_data(tensor).astype(DTYPES[tensor.type], copy=False)


def dense_data(tensor: Tensor) -> NDArray:
    """Like `constant_data`, but bfloat16 stays as it is."""
    assert tensor.raw is not None
    dtype = file_dtype(tensor.type)
    values = tensor.raw[: tensor.raw.size // dtype.itemsize * dtype.itemsize].view(dtype)
    if bits := PACKED_BITS.get(tensor.type):
        # The first value is in the low bits. A shift up and back extends the sign.
        values = np.stack(
            [(values << up) >> (8 - bits) for up in range(8 - bits, -1, -bits)], axis=-1
        ).ravel()
    if tensor.sparsity is None:
        return values[: tensor.size].reshape(tensor.shape)
    try:
        return _densify(tensor, values)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UnsafeModelError(f"{tensor} has inconsistent sparsity metadata: {error}") from error


def _densify(tensor: Tensor, values: NDArray) -> NDArray:
    """Walks the levels, each dense or compressed, keeping the coordinates of every stored element."""
    sparsity, rank = tensor.sparsity, len(tensor.shape)
    order = [int(axis) for axis in sparsity.traversalOrder]
    blocked_axes = [] if sparsity.blockMap is None else [int(axis) for axis in sparsity.blockMap]
    if sorted(order) != list(range(rank + len(blocked_axes))):
        raise ValueError("the traversal order is not a permutation")
    coordinates: list[NDArray] = []
    # A dense level ends in values or in the segments of a compressed one, so the file bounds its length.
    segments = (level.arraySegments.values for level in sparsity.dimMetadata if level.format != _DENSE)
    count, most = 1, max(values.size, 0, *map(len, segments))
    for _, level in zip(order, sparsity.dimMetadata, strict=True):
        if level.format == _DENSE:
            if not 0 <= count * level.denseSize <= min(tensor.size, most):
                raise ValueError("it describes more elements than the tensor has")
            children = np.full(count, level.denseSize)
            positions = np.arange(count * level.denseSize) % max(level.denseSize, 1)
        else:
            children = np.diff(np.asarray(level.arraySegments.values, np.int64))
            positions = np.asarray(level.arrayIndices.values, np.int64)
            if children.size != count or children.sum() != positions.size:
                raise ValueError("its segments do not match its indices")
        coordinates = [*(np.repeat(column, children) for column in coordinates), positions]
        count = positions.size
    by_axis = dict(zip(order, coordinates, strict=True))
    for block, axis in enumerate(blocked_axes):
        block_size = sparsity.dimMetadata[order.index(rank + block)].denseSize
        by_axis[axis] = by_axis[axis] * block_size + by_axis[rank + block]
    dense = np.zeros(tensor.size, values.dtype)
    dense[np.ravel_multi_index([by_axis[axis] for axis in range(rank)], tensor.shape)] = values[:count]
    return dense.reshape(tensor.shape)
