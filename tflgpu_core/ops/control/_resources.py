"""Resource variables. Handles exist only at compile time, and so does the work of CALL_ONCE."""

from __future__ import annotations

from collections.abc import Sequence

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Unsupported
from tflgpu_core.graph.expr import Expr
from tflgpu_core.ops.calls import bounded_expansion, inline
from tflgpu_core.ops.op import Op, Scope
from tflgpu_core.ops.registry import lowers
from tflgpu_core.ops.rules import rule
from tflgpu_core.ops.variables import Handle, Variables
from tflgpu_core.tflite.callees import callees
from tflgpu_core.tflite.resources import variable_name


@rule("the handle must not be an output of the model")
def stays_inside(op: Op) -> bool:
    return op.scope.is_nested or op.output().index not in op.scope.subgraph.outputs


@lowers("VAR_HANDLE", stays_inside)
def var_handle(op: Op) -> Sequence[Handle]:
    return [Handle(variable_name(op.operator))]


def _handle(op: Op) -> Handle:
    tensor = op.tensor(0)
    if tensor.type != "RESOURCE":
        raise InvalidModelError(f"its input 0 must be a variable's handle, not {tensor.type}")
    if tensor.index not in op.scope.handles:
        raise Unsupported("its handle must come from a VAR_HANDLE on the device")
    return op.scope.handles[tensor.index]


@lowers("READ_VARIABLE")
def read_variable(op: Op) -> Expr:
    return op.scope.variables.read(_handle(op))


@lowers("ASSIGN_VARIABLE")
def assign_variable(op: Op) -> Sequence[Expr]:
    if op.tensor(1).type == "RESOURCE":
        raise InvalidModelError("it assigns a handle, not a value")
    op.scope.variables.write(_handle(op), op.stored(1))
    return []


@lowers("CALL_ONCE", bounded_expansion)
def call_once(op: Op) -> Sequence[Expr]:
    """What it assigns is what the variables hold at first, and after a reset."""
    scope, builder = op.scope, op.builder
    (initialiser,) = callees(scope.model, op.operator).values()
    if scope.is_nested:
        raise Unsupported("it must not be inside a loop or a branch")
    if initialiser.index not in scope.variables.initialisers:
        assigned = Variables(builder)
        inline(Op(op.operator, Scope(scope.model, scope.subgraph, builder, assigned)), "initialiser", [])
        for handle, array in assigned.current.items():
            if scope.variables.is_declared(handle) or not builder.is_static(array):
                raise Unsupported(f"it must be the first to assign {handle.name}, and assign a constant")
            scope.variables.declare(handle, builder.static_data(array))
        scope.variables.initialisers.add(initialiser.index)
    return []
