"""Inputs that a model file carries in its metadata, so that a reproducer needs nothing beside it."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core._errors import InvalidModelError
from tflgpu_core._limits import NO_LIMITS
from tflgpu_core.tflite._model import Model
from tflgpu_core.tflite._reader import read_model
from tflgpu_core.tflite._writer import serialize, unpack
from tflgpu_core.validation._input_slot import Slot
from tflgpu_kernels._formula import NDArray

_ENTRY = "tflgpu_input_{}"  # Its buffer has the input's raw values, one step after another.


def embed_inputs(content: bytes, steps: Sequence[Sequence[NDArray]]) -> bytes:
    model = unpack(read_model(content, NO_LIMITS))
    model.metadata = []
    for position, items in enumerate(zip(*steps, strict=True)):
        model.metadata.append(schema.MetadataT(_ENTRY.format(position), len(model.buffers)))
        model.buffers.append(schema.BufferT(data=np.frombuffer(np.stack(items).tobytes(), np.uint8)))
    return serialize(model)


def embedded_items(model: Model, position: int, slot: Slot) -> list[NDArray]:
    """One per step. There are none if the file has no such entry, or the input is bound to another shape."""
    root, name, size = (
        schema.Model.GetRootAs(model.content, 0),
        _ENTRY.format(position),
        math.prod(slot.shape),
    )
    try:
        entries = map(root.Metadata, range(root.MetadataLength()))
        number = next((entry.Buffer() for entry in entries if entry.Name() == name.encode()), None)
    except (struct.error, TypeError, IndexError):  # The reader leaves metadata unchecked, as LiteRT does.
        return []
    if number is None or slot.shape != slot.tensor.shape or not size:
        return []
    try:
        rows = np.array(unpack(model).buffers[number].data, np.uint8).view(slot.dtype).reshape(-1, size)
        return [row.reshape(slot.shape) for row in rows]
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidModelError(f"its metadata entry {name} does not hold values for {slot}") from error
