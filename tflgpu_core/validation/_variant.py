"""Edited copies of a model: with more outputs, with its ops taken apart, or computing in float."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core.planning._plan import Plan
from tflgpu_core.tflite._constants import constant_data
from tflgpu_core.tflite._model import ABSENT, Operator, Tensor
from tflgpu_core.tflite._writer import serialize
from tflgpu_core.validation._dataflow import CONVERTING, is_quantized, static_tensors
from tflgpu_kernels._formula import NDArray

_ACTIVATION_TYPES = ("INT8", "UINT8", "INT16")


class Variant:
    """The plan's subgraph as subgraph 0, with its input shapes bound. Tensors keep their indices."""

    def __init__(self, plan: Plan) -> None:
        self._subgraph = plan.subgraph
        self._model = schema.ModelT.InitFromPackedBuf(plan.model.content, 0)
        for buffer in self._model.buffers or []:
            if buffer.offset > 1:  # These bytes follow the flatbuffer, and the copy is laid out differently.
                buffer.data = np.frombuffer(plan.model.content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        self._model.signatureDefs = None
        self._graph = self._model.subgraphs[0] = self._model.subgraphs[plan.subgraph.index]
        self._graph.outputs = list(plan.subgraph.outputs)
        self._operators = {index: [operator] for index, operator in enumerate(self._graph.operators or [])}
        for index, shape in zip(plan.subgraph.inputs, plan.input_shapes, strict=True):
            self._graph.tensors[index].shape = list(shape)
        # Which of the original's tensors each new one stands for.
        self._origins: dict[int, int] = {}

    def content(self) -> bytes:
        self._graph.operators = [operator for group in self._operators.values() for operator in group]
        return serialize(self._model)

    def expose(self, tensors: Iterable[int]) -> list[int]:
        """Makes these tensors outputs too, and returns all the outputs."""
        outputs: list[int] = self._graph.outputs
        known = set(outputs)
        outputs += [index for index in dict.fromkeys(tensors) if index not in known]
        return outputs

    def separate(self, operators: Sequence[Operator], values: Mapping[int, NDArray]) -> list[int]:
        """Keeps these ops alone, each reading the model's inputs and writing its outputs.

        Returns the tensors whose values the inputs expect. The ops that compute weights and shapes stay.
        """
        static = static_tensors(self._subgraph)
        kept, needed = set(operators), set[int]()
        feeds: dict[int, int] = {}
        for operator in reversed(self._subgraph.operators):
            if operator not in kept and needed.isdisjoint(operator.outputs):
                del self._operators[operator.index]
                continue
            needed.update(static.intersection(operator.inputs))
            for index in operator.inputs:
                if (
                    index not in static
                    and index not in feeds
                    and not self._subgraph.tensors[index].is_variable
                ):
                    feeds[index] = self._add_tensor(
                        index, shape=list(values[index].shape), shapeSignature=None
                    )
            self._operators[operator.index][0].inputs = [feeds.get(index, index) for index in operator.inputs]
        self._graph.inputs = list(feeds.values())
        self._graph.outputs = [index for operator in operators for index in operator.outputs]
        return list(feeds)

    def compute_in_float(self, operators: Iterable[Operator]) -> None:
        """Makes these ops run in float, on dequantised weights, between dequantise and quantise steps."""
        for operator in operators:
            if not has_float_form(operator, self._subgraph.tensors):
                continue
            (edited,) = self._operators[operator.index]
            before: list[Any] = []
            after: list[Any] = []
            edited.inputs = [self._float_input(int(index), before) for index in edited.inputs]
            edited.outputs = [self._float_output(index, after) for index in operator.outputs]
            if hasattr(edited.builtinOptions, "quantizedBiasType"):
                edited.builtinOptions.quantizedBiasType = schema.TensorType.FLOAT32
            if operator.name == "FULLY_CONNECTED" and edited.builtinOptions is not None:
                after[:0] = self._unfuse_activation(edited)
            edited.intermediates = None
            self._operators[operator.index] = [*before, edited, *after]

    def _unfuse_activation(self, dense: Any) -> list[Any]:
        """Steps for a fused TANH or SIGN_BIT, which the CPU applies only with dynamic-range weights."""
        kinds, ops = schema.ActivationFunctionType, schema.BuiltinOperator
        kind, result = getattr(dense.builtinOptions, "fusedActivationFunction", None), dense.outputs[0]
        if kind not in (kinds.TANH, kinds.SIGN_BIT):
            return []
        dense.builtinOptions.fusedActivationFunction = kinds.NONE
        linear = dense.outputs[0] = self._add_float_tensor(result)
        if kind == kinds.TANH:
            return [self._step(ops.TANH, [linear], result)]
        zero = self._add_float_tensor(result, np.zeros((), np.float32))
        negative = self._add_tensor(result, type=schema.TensorType.BOOL)
        return [self._step(ops.LESS, [linear, zero], negative), self._step(ops.CAST, [negative], result)]

    def _float_input(self, index: int, steps: list[Any]) -> int:
        tensor = self._subgraph.tensors[self._origins.get(index, index)]
        if index == ABSENT or not is_quantized(tensor):
            return index
        result = self._add_float_tensor(index, None if tensor.raw is None else _dequantize(tensor))
        if tensor.raw is None and not tensor.is_variable:
            steps.append(self._step(schema.BuiltinOperator.DEQUANTIZE, [index], result))
        return result

    def _float_output(self, index: int, steps: list[Any]) -> int:
        tensor = self._subgraph.tensors[index]
        if not is_quantized(tensor):
            return index
        assert tensor.quantization is not None
        # Far out of range, LiteRT's QUANTIZE overflows an int32 where it should saturate.
        limit = min(float(tensor.quantization.scale.max()) * 2**24, float(np.finfo(np.float32).max))
        result = value = self._add_float_tensor(index)
        for builtin, bound in (
            (schema.BuiltinOperator.MINIMUM, limit),
            (schema.BuiltinOperator.MAXIMUM, -limit),
        ):
            constant, bounded = (
                self._add_float_tensor(index, np.array(bound, np.float32)),
                self._add_float_tensor(index),
            )
            steps.append(self._step(builtin, [value, constant], bounded))
            value = bounded
        steps.append(self._step(schema.BuiltinOperator.QUANTIZE, [value], index))
        return result

    def _add_float_tensor(self, like: int, data: NDArray | None = None) -> int:
        index = self._add_tensor(like, type=schema.TensorType.FLOAT32, quantization=None, sparsity=None)
        if data is not None:
            tensor = self._graph.tensors[index]
            tensor.shape, tensor.shapeSignature, tensor.buffer = (
                list(data.shape),
                None,
                len(self._model.buffers),
            )
            self._model.buffers.append(schema.BufferT(data=data.ravel().view(np.uint8)))
        return index

    def _add_tensor(self, like: int, **changes: object) -> int:
        index, tensor = len(self._graph.tensors), copy.copy(self._graph.tensors[like])
        for field, value in {"buffer": 0, "name": f"copy {index} of tensor {like}", **changes}.items():
            setattr(tensor, field, value)
        self._graph.tensors.append(tensor)
        self._origins[index] = self._origins.get(like, like)
        return index

    def _step(self, builtin: int, sources: list[int], result: int) -> Any:
        codes = self._model.operatorCodes
        if not any(code.builtinCode == builtin for code in codes):
            codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=builtin, builtinCode=builtin, version=2))
        number = next(number for number, code in enumerate(codes) if code.builtinCode == builtin)
        return schema.OperatorT(opcodeIndex=number, inputs=sources, outputs=[result])


def has_float_form(operator: Operator, tensors: Sequence[Tensor]) -> bool:
    """Whether the op computes on quantised tensors, all of which LiteRT can convert."""
    used = [tensors[index] for index in operator.inputs + operator.outputs if index != ABSENT]
    quantized = list(filter(is_quantized, used))
    return (
        bool(quantized)
        and operator.name not in CONVERTING
        and all(tensor.raw is not None or tensor.type in _ACTIVATION_TYPES for tensor in quantized)
    )


def _dequantize(tensor: Tensor) -> NDArray:
    quantization = tensor.quantization
    assert quantization is not None
    per_channel = quantization.scale.size > 1 and len(tensor.shape) > 1
    along = (-1, *(1,) * (len(tensor.shape) - quantization.axis - 1)) if per_channel else (-1,)
    steps = constant_data(tensor).astype(np.float64) - quantization.zero_point.reshape(along)
    return np.asarray(steps * quantization.scale.reshape(along), np.float32)
