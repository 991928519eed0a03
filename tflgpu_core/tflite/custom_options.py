"""Reads the options of a custom op that are a FlexBuffers map."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Iterator
from typing import Any

from flatbuffers import flexbuffers

from tflgpu_core.errors import InvalidModelError


class OptionMap:
    """As in LiteRT, an option that is left out is zero, and a float read as an integer is truncated."""

    def __init__(self, raw: bytes | memoryview) -> None:
        self._raw = bytes(raw)

    def real(self, name: str) -> float:
        with self._reading(name, "a finite number") as value:
            return 0.0 if value is None else _number(value)

    def integer(self, name: str) -> int:
        return int(self.real(name))

    def integers(self, name: str) -> list[int]:
        with self._reading(name, "a list of integers") as value:
            items = () if value is None else value.AsTypedVector if value.IsTypedVector else value.AsVector
            if len(items) > len(self._raw):
                raise ValueError
            return [int(_number(items[at])) for at in range(len(items))]

    @contextlib.contextmanager
    def _reading(self, name: str, wanted: str) -> Iterator[Any]:
        """The reader is lazy and trusts its input, so any step of it may raise."""
        fault = "its custom options are not a FlexBuffers map"
        try:
            options, value = flexbuffers.GetRoot(self._raw).AsMap, None
            with contextlib.suppress(KeyError):
                value = options[name]
            fault = f"its option {name} must be {wanted}"
            yield value
        except (ArithmeticError, LookupError, TypeError, ValueError, struct.error) as error:
            raise InvalidModelError(fault) from error


def _number(value: Any) -> float:
    if not (value.IsInt or value.IsFloat or value.IsBool) or not math.isfinite(value.Value):
        raise ValueError
    return float(value.Value)
