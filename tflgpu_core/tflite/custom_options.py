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
    """As in LiteRT, a null or missing option is zero, and a float read as an integer is truncated."""

    def __init__(self, raw: bytes | memoryview) -> None:
        self._raw = bytes(raw)

    def number(self, name: str) -> float:
        """It may be infinite, as a threshold may."""
        with self._reading(name, "a number") as value:
            return 0.0 if value is None else _number(value)

    def real(self, name: str, default: float = 0.0) -> float:
        with self._reading(name, "a finite number") as value:
            if not math.isfinite(number := default if value is None else _number(value)):
                raise ValueError
            return number

    def integer(self, name: str, default: int = 0) -> int:
        return int(self.real(name, default))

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
            yield None if value is None or value.IsNull else value
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error) as error:
            raise InvalidModelError(fault) from error


def _number(value: Any) -> float:
    if not (value.IsInt or value.IsFloat or value.IsBool or value.IsString):
        raise ValueError
    return float(value.Value)
