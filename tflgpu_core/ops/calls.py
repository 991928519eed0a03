"""Lowers a call of a subgraph by inlining it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Unsupported
from tflgpu_core.graph.expr import Array, Expr, call
from tflgpu_core.ops.cpu_only import why_not_lowered
from tflgpu_core.ops.op import Op, Scope
from tflgpu_core.ops.registry import check_has_output, definition_of
from tflgpu_core.ops.rules import COMMON_RULES, rule
from tflgpu_core.ops.variables import Handle
from tflgpu_core.tflite.callees import callees
from tflgpu_kernels.primitives.formula import BOOL

Argument = Array | Handle

_MAX_DEPTH = 16
# A larger call is left to the CPU, which does not inline it.
_MAX_OPS = 100_000
# A loop's condition is lowered before the loop, at the start of its body and at the end.
_COPIES = {"condition": 3}


@rule(f"subgraphs must nest at most {_MAX_DEPTH} deep and expand to at most {_MAX_OPS:,} ops")
def bounded_expansion(op: Op) -> bool:
    pending, total = [(op.operator, 1)], 0
    while pending:
        operator, depth = pending.pop()
        for role, body in callees(op.scope.model, operator).items():
            inner = body.operators * _COPIES.get(role, 1)
            total += len(inner)
            if total > _MAX_OPS or depth > _MAX_DEPTH:
                return False
            pending += ((each, depth + 1) for each in inner)
    return True


def argument(scope: Scope, index: int) -> Argument:
    _require_value(scope, index)
    return scope.handles.get(index) or scope.stored(index)


def arguments(op: Op) -> list[Argument]:
    return [argument(op.scope, op.tensor(position).index) for position in range(len(op.operator.inputs))]


def as_condition(results: Sequence[Argument]) -> Array:
    match results:
        case [Array() as condition] if condition.dtype == BOOL and condition.size == 1:
            return condition.reshape()
    raise InvalidModelError("its condition must be a single bool")


def ops_of_body(op: Op) -> tuple[str, ...]:
    """The names of the ops with which it combines values. They are all that LiteRT reads of such a body."""
    bodies = list(callees(op.scope.model, op.operator).values())
    if not bodies:
        raise InvalidModelError("it names no body")
    return tuple("CUSTOM" if operator.is_custom else operator.name for operator in bodies[0].operators)


def lower_inner(op: Op) -> None:
    definition = definition_of(op.operator)
    if definition is None:
        raise Unsupported(why_not_lowered(op.operator))
    check_has_output(op.operator)
    if refusals := [rule.sentence for rule in (*COMMON_RULES, *definition.rules) if not rule.holds(op)]:
        raise Unsupported("; ".join(refusals))
    for position in op.positions:
        _require_value(op.scope, op.tensor(position).index)
    definition.lower(op)


def inline(
    op: Op,
    role: str,
    given: Sequence[Argument],
    condition: Expr | None = None,
    lower: Callable[[Op], None] = lower_inner,
) -> list[Argument]:
    """The results of the subgraph that has this role for the op. The CPU runs it where `condition` holds."""
    body = callees(op.scope.model, op.operator)[role]
    if any(tensor.is_variable for tensor in body.tensors):
        raise Unsupported(f"its {role} must have no variable tensor: the CPU resets those as it allocates")
    scope = op.scope.nested(body, condition)
    passed = ["RESOURCE" if isinstance(item, Handle) else item.dtype.name.upper() for item in given]
    taken = [body.tensors[index].type.replace("BFLOAT16", "FLOAT32") for index in body.inputs]
    if passed != taken:
        raise InvalidModelError(
            f"it passes ({', '.join(passed)}) to a {role} that takes ({', '.join(taken)})"
        )
    for index, item in zip(body.inputs, given, strict=True):
        scope.define(index, item, on_grid=body.tensors[index].type == "BFLOAT16")
    op.builder.budget.spend("ops", len(body.operators), "the ops that are inlined")
    for operator in body.operators:
        place = f"{operator} of subgraph {body.index}"
        try:
            # Under the caller's index, which its nodes then have as their source.
            lower(Op(dataclasses.replace(operator, index=op.operator.index), scope))
        except Unsupported as error:
            raise Unsupported(f"{place} is refused: {error}") from error
        except InvalidModelError as error:
            raise type(error)(f"{place}: {error}") from error
    for failed, cause, _ in scope.checks:
        op.scope.forbid(failed if condition is None else call("and", failed, condition), cause)
    return [argument(scope, index) for index in body.outputs]


def _require_value(scope: Scope, index: int) -> None:
    if not scope.knows(index):
        tensor, graph = scope.subgraph.tensors[index], scope.subgraph.index
        raise Unsupported(f"{tensor} of subgraph {graph} has no value that the device knows")
