"""Runs .tflite models on OpenCL, and converts them for LiteRT's GPU. Only `__all__` is public."""

import time
from importlib import import_module
from typing import TYPE_CHECKING

from tflgpu_core.errors import OperandError, TflgpuError

if TYPE_CHECKING:
    from tflgpu_core._api import compile_model, convert_model, register_custom_op

__all__ = ["OperandError", "TflgpuError", "compile_model", "convert_model", "register_custom_op"]

IMPORTED_AT_NS = time.time_ns()  # A source file that is newer may not be the one that runs.


def __getattr__(name: str) -> object:
    """Imports the compiler on first use, so that `--help` and small workers need not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("tflgpu_core._api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
