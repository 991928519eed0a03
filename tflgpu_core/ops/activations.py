"""Activation functions, standing alone or fused into another op."""

from __future__ import annotations

import math
from collections.abc import Callable

from ai_edge_litert.schema_py_generated import ActivationFunctionType

from tflgpu_core.graph.expr import Expr, call, clamp, select
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import real_result, rule
from tflgpu_kernels.primitives.formula import FLOAT32

_GELU_IS_RELU = 12  # This far from zero the two differ by less than 1e-24.


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + call("exp", -x))


_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "RELU": lambda x: call("max", x, 0),
    "RELU6": lambda x: clamp(x, 0, 6),
    "RELU_N1_TO_1": lambda x: clamp(x, -1, 1),
    "RELU_0_TO_1": lambda x: clamp(x, 0, 1),
    "TANH": lambda x: call("tanh", x),
    "LOGISTIC": sigmoid,
    "HARD_SWISH": lambda x: x * clamp(x + 3, 0, 6) * (1 / 6),
    "ELU": lambda x: select(x < 0, call("expm1", x), x),
}
_CLAMPS = {
    getattr(ActivationFunctionType, name): _ACTIVATIONS[name] for name in ("RELU", "RELU6", "RELU_N1_TO_1")
}


def fused_code(op: Op) -> int:
    return int(getattr(op.operator.options, "fusedActivationFunction", ActivationFunctionType.NONE))


@rule("the fused activation must be one that the schema names")
def named_activation(op: Op) -> bool:
    return fused_code(op) in range(ActivationFunctionType.SIGN_BIT + 1)


def activate(op: Op, x: Expr) -> Expr:
    """Applies the op's fused activation as the CPU does: as a clamp, which TANH and SIGN_BIT leave open."""
    return _CLAMPS[fused_code(op)](x) if fused_code(op) in _CLAMPS else x


def _register(name: str, function: Callable[[Expr], Expr]) -> None:
    lowers(name, real_result)(lambda op: function(op.input(0)))


for _name, _function in _ACTIVATIONS.items():
    _register(_name, _function)


def _normal_tail(z: Expr) -> Expr:
    """P(Z > z) for z ≥ 0 within 2e-7, by Abramowitz and Stegun 26.2.19. PoCL's erfc is far slower."""
    high = 0.0000380036 + z * (0.0000488906 + z * 0.0000053830)
    tail = 1 / (1 + z * (0.0498673470 + z * (0.0211410061 + z * (0.0032776263 + z * high))))
    for _ in range(4):
        tail = tail * tail
    return 0.5 * tail


@lowers("GELU", real_result)
def gelu(op: Op) -> Expr:
    x = op.input(0)
    if op.options("GeluOptions").approximate:
        # (1 + tanh(u)) / 2 = sigmoid(2u)
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
    distance = call("min", call("abs", x), _GELU_IS_RELU)
    return call("max", x, 0) - distance * _normal_tail(distance)


@lowers("PRELU", real_result)
def prelu(op: Op) -> Expr:
    x = op.input(0)
    return select(x < 0, x * op.input(1), x)


@lowers("LEAKY_RELU", real_result)
def leaky_relu(op: Op) -> Expr:
    x = op.input(0)
    return select(x < 0, x * op.builder.constant(op.options("LeakyReluOptions").alpha, FLOAT32), x)
