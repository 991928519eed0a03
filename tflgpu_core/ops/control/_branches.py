"""IF and STABLEHLO_CASE. All branches run and one's results are kept, so that the host never waits."""

from __future__ import annotations

from collections.abc import Sequence

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.graph.builder import Unsupported
from tflgpu_core.graph.expr import Array, Expr, call, select
from tflgpu_core.ops.calls import Argument, arguments, as_condition, bounded_expansion, inline
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.operands import indices, outside
from tflgpu_core.ops.registry import lowers
from tflgpu_core.tflite.callees import callees


@lowers("IF", bounded_expansion)
def if_(op: Op) -> Sequence[Argument]:
    given = arguments(op)
    condition, given = as_condition(given[:1]), given[1:]
    if op.builder.is_static(condition):
        return inline(op, "first branch" if op.builder.static_data(condition) else "second branch", given)
    return _branch(op, given, {"first branch": condition, "second branch": call("xor", condition, 1)})


@lowers("STABLEHLO_CASE", bounded_expansion)
def case(op: Op) -> Sequence[Argument]:
    """An index that is out of range takes the last branch."""
    roles, index, given = list(callees(op.scope.model, op.operator)), indices(op, 0), arguments(op)[1:]
    if not roles or index.size != 1:
        raise InvalidModelError(f"it needs one index and a branch, not {index.size} and {len(roles)}")
    if op.is_static(0):
        (taken,) = op.ints(0)
        return inline(op, roles[taken if 0 <= taken < len(roles) else -1], given)
    index = index.reshape()
    conditions = {role: call("eq", index, position) for position, role in enumerate(roles[:-1])}
    return _branch(op, given, conditions | {roles[-1]: outside(index, len(roles) - 2)})


def _branch(op: Op, given: Sequence[Argument], conditions: dict[str, Expr]) -> list[Argument]:
    """`conditions` has one for each branch, by its role. Exactly one of them holds."""
    variables = op.scope.variables
    before, results, states = dict(variables.current), [], []
    for role, condition in conditions.items():
        results.append(inline(op, role, given, condition))
        states.append(variables.current)
        variables.current = dict(before)

    def taken(choices: Sequence[Array]) -> Array:
        result = choices[-1]
        for condition, choice in zip(conditions.values(), choices[:-1], strict=False):
            if choice.shape != result.shape:
                raise Unsupported(
                    f"its branches must give the same shapes, "
                    f"not {list(choice.shape)} and {list(result.shape)}"
                )
            if choice.value is not result.value:
                result = op.builder.compute(select(condition, choice, result))
        return result

    def joined(choices: Sequence[Argument]) -> Argument:
        arrays = [choice for choice in choices if isinstance(choice, Array)]
        if len(arrays) == len(choices):
            return taken(arrays)
        if any(choice != choices[0] for choice in choices):
            raise Unsupported("its branches must give the handles of the same variables")
        return choices[0]

    for handle in dict.fromkeys(handle for state in states for handle in state):
        old = variables.read(handle)
        variables.write(handle, taken([state.get(handle, old) for state in states]))
    if len(set(map(len, results))) > 1:
        raise InvalidModelError(
            f"its branches give {' and '.join(str(len(each)) for each in results)} results"
        )
    return list(map(joined, zip(*results, strict=True)))
