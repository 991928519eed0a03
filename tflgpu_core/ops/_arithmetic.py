"""Elementwise arithmetic, broadcast from the right on both sides."""

from __future__ import annotations

from tflgpu_core.graph._expr import call
from tflgpu_core.ops._activations import activate, clamping_activation
from tflgpu_core.ops._registry import lowers


def _register_with_activation(name: str, function: str) -> None:
    lowers(name, clamping_activation)(lambda op: activate(op, call(function, op.input(0), op.input(1))))


for _name in ("ADD", "SUB", "MUL", "DIV"):
    _register_with_activation(_name, _name.lower())
