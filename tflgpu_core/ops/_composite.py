"""STABLEHLO_COMPOSITE, lowered by inlining the subgraph that decomposes it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tflgpu_core._errors import InvalidModelError
from tflgpu_core.graph._builder import Unsupported
from tflgpu_core.graph._expr import Expr
from tflgpu_core.ops._op import Op, Scope
from tflgpu_core.ops._registry import definition_of, lowers
from tflgpu_core.ops._rules import COMMON_RULES, rule
from tflgpu_core.tflite._checks import check_index
from tflgpu_core.tflite._model import Model, Operator, Subgraph

_NAME = "STABLEHLO_COMPOSITE"
_MAX_DEPTH = 16
# A few nested composites that each call the next twice would otherwise expand without bound.
_MAX_OPS = 100_000


def _decomposition(model: Model, operator: Operator) -> Subgraph:
    index = getattr(operator.options, "decompositionSubgraphIndex", None)
    if index is None:
        raise InvalidModelError("it names no decomposition")
    check_index(index, len(model.subgraphs), "its decomposition", "subgraph")
    return model.subgraphs[int(index)]


@rule(f"the decomposition must nest at most {_MAX_DEPTH} deep and expand to at most {_MAX_OPS:,} ops")
def bounded_expansion(op: Op) -> bool:
    pending: list[tuple[Operator, tuple[Subgraph, ...]]] = [(op.operator, (op.scope.subgraph,))]
    total = 0
    while pending:
        operator, callers = pending.pop()
        body = _decomposition(op.scope.model, operator)
        if body in callers:
            raise InvalidModelError(f"its decomposition is recursive: subgraph {body.index} calls itself")
        total += len(body.operators)
        if total > _MAX_OPS or len(callers) > _MAX_DEPTH:
            return False
        pending += (
            (inner, (*callers, body))
            for inner in body.operators
            if inner.name == _NAME and not inner.is_custom
        )
    return True


@lowers(_NAME, bounded_expansion)
def composite(op: Op) -> Sequence[Expr]:
    body = _decomposition(op.scope.model, op.operator)
    scope = Scope(op.scope.model, body, op.builder)
    given = [op.tensor(position).type for position in range(len(op.operator.inputs))]
    taken = [body.tensors[index].type for index in body.inputs]
    if given != taken:
        raise InvalidModelError(
            f"it passes ({', '.join(given)}) to a decomposition that takes ({', '.join(taken)})"
        )
    for position, index in enumerate(body.inputs):
        scope.define(index, op.stored(position))
    for operator in body.operators:
        place = f"{operator} of subgraph {body.index}"
        try:
            # Under the composite's index, which its nodes then have as their source.
            _inline(Op(dataclasses.replace(operator, index=op.operator.index), scope))
        except Unsupported as error:
            raise Unsupported(f"{place} is refused: {error}") from error
        except InvalidModelError as error:
            raise InvalidModelError(f"{place}: {error}") from error
    _require_values(scope, body.outputs)
    return [scope.stored(index) for index in body.outputs]


def _inline(op: Op) -> None:
    definition = definition_of(op.operator)
    if definition is None:
        raise Unsupported("there is no kernel for it")
    if not op.operator.outputs:
        raise InvalidModelError("it has no output")
    if refusals := [rule.sentence for rule in (*COMMON_RULES, *definition.rules) if not rule.holds(op)]:
        raise Unsupported("; ".join(refusals))
    _require_values(op.scope, [op.tensor(position).index for position in op.positions])
    definition.lower(op)


def _require_values(scope: Scope, tensors: Sequence[int]) -> None:
    for index in tensors:
        if not scope.knows(index):
            raise Unsupported(
                f"{scope.subgraph.tensors[index]} of the decomposition has no value in the file"
            )
