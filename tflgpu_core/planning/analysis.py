"""Lowers every op on trial. That gives each tensor's shape, the constants, and what the engine refuses.

The shapes that a file declares are believed only for the outputs of ops that have no lowering, and are
checked when LiteRT delivers them.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

from tflgpu_core.errors import InvalidModelError, UnsafeModelError
from tflgpu_core.graph.builder import Builder, Unsupported
from tflgpu_core.ops.cpu_only import why_not_lowered
from tflgpu_core.ops.op import Op, Scope
from tflgpu_core.ops.registry import check_has_output, definition_of
from tflgpu_core.ops.rules import COMMON_RULES
from tflgpu_core.ops.variables import Variables
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning._costs import largest_allocation
from tflgpu_core.planning.litert_check import LiteRtCheck
from tflgpu_core.planning.profiles import PROFILES
from tflgpu_core.planning.shared_state import SharedState
from tflgpu_core.tflite.callees import reachable
from tflgpu_core.tflite.checks import data_flow_fault
from tflgpu_core.tflite.model import DTYPES, Model, Operator, Subgraph
from tflgpu_kernels.primitives.formula import Shape

SWITCHED_OFF = "quantised ops are switched off"
KEPT_ON_CPU = "it is kept on the CPU by request"
_MAY_CHANGE = "an op that the device cannot run may change the variable's shape"
# Ops whose outputs take their shapes from another subgraph or a variable, where the converter knew them.
_DECLARE_SCALARS = ("WHILE", "IF", "STABLEHLO_CASE", "READ_VARIABLE")


@dataclass(frozen=True)
class Analysis:
    scope: Scope
    reasons: list[list[str]]  # For each op, why it cannot go to the device.
    hazards: list[tuple[str, ...]]


def analyse(model: Model, subgraph: Subgraph, shapes: Mapping[int, Shape], options: PlanOptions) -> Analysis:
    analysis, refused = _analyse(model, subgraph, shapes, options, doubted=())
    reads = {operator.index for operator in subgraph.operators if operator.name == "READ_VARIABLE"}
    if reads and (doubted := reads & SharedState(model, subgraph).sharing_with(refused - reads)):
        analysis, _ = _analyse(model, subgraph, shapes, options, doubted)
    return analysis


def analyse_tangled(model: Model, subgraph: Subgraph, shapes: Mapping[int, Shape], fault: str) -> Analysis:
    """Leaves to LiteRT, as a whole, a subgraph whose ops overwrite tensors or read them early."""
    scope = _entry_scope(model, subgraph, shapes)
    with LiteRtCheck(scope) as litert:
        if not litert.runs_subgraph():
            raise InvalidModelError(fault)
    reason = f"only LiteRT runs a graph in which {fault}"
    return Analysis(scope, [[reason] for _ in subgraph.operators], [() for _ in subgraph.operators])


def _entry_scope(
    model: Model, subgraph: Subgraph, shapes: Mapping[int, Shape], in_integers: bool = False
) -> Scope:
    builder = Builder(model.new_budget(), in_integers=in_integers)
    scope = Scope(model, subgraph, builder, Variables(builder))
    for index, shape in shapes.items():
        if subgraph.tensors[index].type in DTYPES:
            scope.add_input(index, shape)
    return scope


def _analyse(
    model: Model,
    subgraph: Subgraph,
    shapes: Mapping[int, Shape],
    options: PlanOptions,
    doubted: Container[int],
) -> tuple[Analysis, set[int]]:
    """Also gives the ops that the engine itself refuses."""
    profile, refused = PROFILES[options.profile], set()
    scope = _entry_scope(model, subgraph, shapes, profile.in_integers and options.in_integers)
    analysis = Analysis(scope, [], [])
    tangled = {
        graph: fault for graph in reachable(model, subgraph.operators) if (fault := data_flow_fault(graph))
    }
    with LiteRtCheck(scope) as litert:
        for operator in subgraph.operators:
            op, start = Op(operator, scope), scope.builder.position
            try:
                by_engine = [_MAY_CHANGE] if operator.index in doubted else _try_lowering(op, tangled)
            except InvalidModelError as error:
                by_engine = [_leave_to_litert(operator, error, litert)]
            if by_engine:
                _assume_declared_outputs(op)
            elif (needed := largest_allocation(op, start)) > options.max_tensor_bytes:
                by_engine = [
                    f"it needs a buffer of {needed:,} bytes, "
                    f"but the device allocates at most {options.max_tensor_bytes:,}"
                ]
            scope.variables.forget_values()  # The next op may run in another partition.
            if by_engine:
                refused.add(operator.index)
            try:
                by_profile, hazards = profile.judge(op)
            except InvalidModelError as error:
                by_profile, hazards = [_leave_to_litert(operator, error, litert)], ()
            reasons = list(dict.fromkeys((*by_profile, *by_engine)))
            if not options.quantized_ops and profile.is_quantized(op):
                reasons.append(SWITCHED_OFF)
            if operator.name in options.keep_on_cpu or operator.index in options.keep_on_cpu:
                reasons.append(KEPT_ON_CPU)
            analysis.reasons.append(reasons)
            analysis.hazards.append(tuple(hazards))
    return analysis, refused


def _leave_to_litert(operator: Operator, error: InvalidModelError, litert: LiteRtCheck) -> str:
    """Gives the reason for an op that its lowering cannot make sense of. Raises unless LiteRT can."""
    if isinstance(error, UnsafeModelError) or not litert.runs_op(operator):
        raise type(error)(f"{operator}: {error}") from error
    return f"only LiteRT runs this form of the op: {error}"


def _try_lowering(op: Op, tangled: Mapping[Subgraph, str]) -> list[str]:
    for graph in reachable(op.scope.model, [op.operator]) if tangled else ():
        if graph in tangled:
            raise InvalidModelError(f"in subgraph {graph.index}, {tangled[graph]}")
    definition = definition_of(op.operator)
    if definition is None:
        return [why_not_lowered(op.operator)]
    check_has_output(op.operator)
    refusals = [rule.sentence for rule in (*COMMON_RULES, *definition.rules) if not rule.holds(op)]
    for tensor in map(op.tensor, op.positions):
        if op.scope.knows(tensor.index) or tensor.type not in DTYPES:
            continue
        if writer := op.scope.writers.get(tensor.index):
            refusals.append(f"the shape of {tensor}, from {writer}, is known only at run time")
        else:
            refusals.append(f"{tensor} has no value in the file")
    if not refusals:
        try:
            definition.lower(op)
        except Unsupported as error:
            refusals.append(str(error))
    return refusals


def _assume_declared_outputs(op: Op) -> None:
    """Takes the file's word for the shapes that a CPU op gives, where nothing speaks against it."""
    scope = op.scope
    inputs = [op.tensor(position) for position in op.positions]
    as_declared = all(
        scope.shape(tensor.index) == tensor.shape and (scope.knows(tensor.index) or tensor.type not in DTYPES)
        for tensor in inputs
    )
    for tensor in map(op.output, range(len(op.operator.outputs))):
        # Converters write an empty shape for a scalar, and also where they know none.
        unknown = tensor.dynamic_axes or not (tensor.shape or op.operator.name in _DECLARE_SCALARS)
        if as_declared and not unknown and tensor.type in DTYPES:
            scope.add_input(tensor.index, tensor.shape)
