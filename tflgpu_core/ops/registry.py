"""The table of ops: for each its support rules and its lowering."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from tflgpu_core.errors import InvalidModelError, UnsafeModelError
from tflgpu_core.graph.expr import Expr
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.rules import Rule, is_real
from tflgpu_core.ops.variables import Handle
from tflgpu_core.tflite.model import Operator, Tensor

# Gives the real values of the op's outputs. Where an output is quantised, the caller rounds them.
Lowering = Callable[[Op], Expr | Sequence[Expr | Handle]]
KernelSet = Literal["xnnpack", "builtin"]


class Exact(NamedTuple):
    """An op's stored result, which is bit for bit that of its kernel in one of LiteRT's kernel sets."""

    result: Expr
    kernel_set: KernelSet


class Inexact(Exception):
    """An exact lowering does not know this form of its op, which is then imitated in float."""


ExactLowering = Callable[[Op], Exact]


@dataclass(frozen=True)
class OpDefinition:
    lowering: Lowering
    rules: tuple[Rule, ...]
    moves_data: bool
    exactly: ExactLowering | None = None

    def lower(self, op: Op) -> None:
        op.builder.source = op.operator.index
        with np.errstate(all="ignore"):  # Extreme scales and options overflow here as they do on the CPU.
            lowered = self._results(op)
        results = [lowered] if isinstance(lowered, Expr) else lowered
        if len(results) != len(op.operator.outputs):
            raise InvalidModelError(f"it has {len(op.operator.outputs)} outputs, not {len(results)}")
        for position, result in enumerate(results):
            output = op.output(position)
            on_grid = (
                self.moves_data
                and is_real(output)
                and all(_share_grid(output, each) for each in op.tensors if is_real(each))
            )
            op.scope.define(output.index, result, on_grid)
            if self.moves_data and op.builder.in_integers and _is_in_8_bits(output, result):
                op.scope.exact.setdefault(op.operator, "builtin")

    def _results(self, op: Op) -> Expr | Sequence[Expr | Handle]:
        if self.exactly and op.builder.in_integers and op.output().quantization:
            with contextlib.suppress(Inexact):
                result, op.scope.exact[op.operator] = self.exactly(op)
                return result
        return self.lowering(op)


def _is_in_8_bits(output: Tensor, result: Expr | Handle) -> bool:
    return output.quantization is not None and isinstance(result, Expr) and result.dtype.itemsize == 1


def _share_grid(output: Tensor, other: Tensor) -> bool:
    grid = output.quantization
    return grid.matches(other.quantization) if grid else output.type == other.type == "BFLOAT16"


# By whether the op is custom, and its name.
DEFINITIONS: dict[tuple[bool, str], OpDefinition] = {}


def lowers(
    name: str, *rules: Rule, custom: bool = False, moves_data: bool = False
) -> Callable[[Lowering], Lowering]:
    """Registers a lowering. `moves_data` says that every output element is an input element or zero."""

    def register(lowering: Lowering) -> Lowering:
        DEFINITIONS[custom, name] = OpDefinition(lowering, rules, moves_data)
        return lowering

    return register


def lowers_exactly(*names: str) -> Callable[[ExactLowering], ExactLowering]:
    """Gives ops that have a lowering another, which is tried first where they are to compute in integers."""

    def register(exactly: ExactLowering) -> ExactLowering:
        for name in names:
            DEFINITIONS[False, name] = replace(DEFINITIONS[False, name], exactly=exactly)
        return exactly

    return register


def check_has_output(operator: Operator) -> None:
    if not operator.outputs and operator.name not in ("ASSIGN_VARIABLE", "CALL_ONCE"):
        raise UnsafeModelError("it has no output")


def definition_of(operator: Operator) -> OpDefinition | None:
    return DEFINITIONS.get((operator.is_custom, operator.name))
