"""The cure of last resort: an op is lowered to the IR, as for our own engine, and emitted from there."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from tflgpu_core.conversion.emitter.graphs import Emitter
from tflgpu_core.conversion.emitter.integers import Number
from tflgpu_core.conversion.emitter.terms import Writer
from tflgpu_core.conversion.rewriting._tensors import Tensors
from tflgpu_core.graph.builder import Builder, Unsupported
from tflgpu_core.graph.expr import Array, Expr
from tflgpu_core.ops.calls import lower_inner
from tflgpu_core.ops.op import Op, Scope
from tflgpu_core.ops.recurrent.fixed_point import multiplier, saturate
from tflgpu_core.ops.registry import definition_of
from tflgpu_core.ops.variables import Handle, Variables
from tflgpu_core.planning.plan import Plan
from tflgpu_core.rewrites.float_form import has_dynamic_range_weights
from tflgpu_core.tflite.dataflow import tensors_of, with_callees
from tflgpu_core.tflite.foreign import advice_on
from tflgpu_core.tflite.model import ABSENT, DTYPES, Operator
from tflgpu_kernels.primitives.formula import FLOAT32, INT32, NDArray

# The inputs for which a value beyond an int32 is an error, or as good as any other that is out of range.
_INDICES_AT = {"EMBEDDING_LOOKUP": 0, "GATHER": 1, "GATHER_ND": 1}


class _OpScope(Scope):
    """For one op. Its quantised operands come and go as real values, so that they can stay quantised."""

    def __init__(self, whole: Scope) -> None:
        super().__init__(whole.model, whole.subgraph, whole.builder, whole.variables)
        self.handles, self._constants, self._real_constants = (
            whole.handles,
            whole._constants,
            whole._real_constants,
        )
        self.results: dict[int, tuple[Array, bool]] = {}  # With whether each is on its grid.

    def take(self, index: int, stored: Array, real: Array) -> None:
        self._stored[index], self._real[self.subgraph.tensors[index]] = stored, real

    def define(self, index: int, result: Expr | Handle, on_grid: bool = False) -> None:
        if isinstance(result, Handle):
            super().define(index, result)
        else:
            self.results[index] = self.builder.compute(result), on_grid

    def constant(self, index: int, subgraph: int) -> Array | None:
        return self._constants.get(self.model.subgraphs[subgraph].tensors[index])


class Lowering:
    """Lowers the ops of one subgraph in their order, and follows its variables through them."""

    def __init__(self, plan: Plan, writer: Writer, tensors: Tensors) -> None:
        self._plan, self._tensors = plan, tensors
        self._builder = Builder(plan.model.new_budget(), for_converter=True)
        self._variables = Variables(self._builder)
        self._variables.initialisers = set(plan.scope.variables.initialisers)
        self._scope = Scope(plan.model, plan.subgraph, self._builder, self._variables)
        self._emitter = Emitter(writer, self._builder)
        self._at_start: dict[Handle, Array] = {}

    def declare(self, initial: Mapping[Handle, NDArray], inputs: Mapping[Handle, int]) -> None:
        """A variable without an input is one that nothing writes, and so a constant."""
        for handle, values in initial.items():
            self._variables.declare(handle, values)
            if handle in inputs:
                array = self._variables.read(handle)
                self._emitter.placeholders[array.value] = partial(self._tensors.get, inputs[handle], False)
            else:
                array = self._variables.current[handle] = self._builder.constant(values)
            self._at_start[handle] = array

    @property
    def written(self) -> set[Handle]:
        read = self._variables.read
        return {handle for handle, array in self._at_start.items() if read(handle).value is not array.value}

    def state(self, handle: Handle) -> Number:
        return self._emitter.emit([self._variables.read(handle)], self._builder.position)[0]

    def emit(self, operator: Operator) -> None:
        if definition_of(operator) is None:
            raise Unsupported(f"tflgpu knows no other form of it{advice_on([operator.name])}")
        builder, scope, since = self._builder, _OpScope(self._scope), self._builder.position
        for position, index in enumerate(operator.inputs):
            if index != ABSENT:
                self._take(scope, index, _INDICES_AT.get(operator.name) == position)
        before = dict(self._variables.current)
        (_requantize if _is_requantization(scope, operator) else lower_inner)(Op(operator, scope))
        self._note_weights(scope, operator)
        self._emitter.trusts_indices = operator.name in _INDICES_AT
        states = [
            array for handle, array in self._variables.current.items() if array is not before.get(handle)
        ]
        values = self._emitter.emit([*(array for array, _ in scope.results.values()), *states], since)
        for (index, (array, on_grid)), value in zip(scope.results.items(), values, strict=False):
            self._tensors.define(index, value, array.dtype == FLOAT32, on_grid)
        builder.budget.renew()

    def _take(self, scope: _OpScope, index: int, as_index: bool) -> None:
        tensor, known, builder = self._plan.subgraph.tensors[index], self._plan.scope, self._builder
        if tensor.is_variable and index in (*known.subgraph.inputs, *known.subgraph.outputs):
            raise Unsupported("its variable is also an input or an output of the model")
        if tensor.raw is not None or tensor.is_variable or tensor.type not in DTYPES:
            return
        if self._tensors.is_constant(index):
            widened = builder.constant(known.builder.static_data(known.stored(index)))
            scope.take(index, widened, widened)
            return
        if not known.knows(index):
            raise Unsupported("the shape of an input is known only at run time")
        stored, real = (builder.input(known.shape(index), dtype) for dtype in (DTYPES[tensor.type], FLOAT32))
        for array in (stored, real):
            self._emitter.placeholders[array.value] = partial(
                self._tensors.get, index, array is real, as_index
            )
        scope.take(index, stored, real)

    def _note_weights(self, scope: _OpScope, operator: Operator) -> None:
        for graph, inner in with_callees(self._plan.model, self._plan.subgraph, [operator]):
            hybrid = inner.options if has_dynamic_range_weights(graph, inner) else None
            for tensor in (graph.tensors[index] for index in inner.inputs if index != ABSENT):
                if tensor.quantization and (array := scope.constant(tensor.index, graph.index)):
                    self._emitter.origins[array.value] = tensor.quantization, hybrid


def _is_requantization(scope: Scope, operator: Operator) -> bool:
    used = tensors_of(scope.subgraph, operator)
    grids = [each.quantization for each in used if each.type in ("INT8", "UINT8", "INT16", "INT32")]
    return (
        operator.name == "QUANTIZE"
        and len(grids) == 2
        and all(each and each.scale.size == 1 for each in grids)
    )


def _requantize(op: Op) -> None:
    """In the CPU's fixed-point steps. Floats would round a few values the other way, which state keeps."""
    source, grid, dtype = op.tensor(0).quantization, op.output().quantization, DTYPES[op.output().type]
    assert source and grid
    factor = multiplier(op.builder, float(source.scale[0]) / float(grid.scale[0]))
    steps = factor.times(op.stored(0).cast(INT32) - int(source.zero_point[0]))
    op.scope.define(op.output().index, saturate(steps + int(grid.zero_point[0]), dtype).cast(dtype))
