"""An op as it is defined: in float between conversion steps, with its fused activation as an op apart."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core.tflite.blockwise import blocks_of, spread
from tflgpu_core.tflite.constants import constant_data
from tflgpu_core.tflite.dataflow import (
    CONVERTING,
    RECURRENT,
    is_hybrid_recurrent,
    is_quantized,
    tensors_of,
)
from tflgpu_core.tflite.editor import GraphEditor, ModelEditor, Node, TensorRef
from tflgpu_core.tflite.model import ABSENT, NARROW_FLOATS, Operator, Subgraph, Tensor
from tflgpu_kernels.primitives.formula import NDArray

_ACTIVATION_TYPES = ("INT8", "UINT8", "INT16", *NARROW_FLOATS)
_CLAMPS = {getattr(schema.ActivationFunctionType, name): name for name in ("RELU", "RELU6", "RELU_N1_TO_1")}
_DENSE_ONLY = {getattr(schema.ActivationFunctionType, name): name for name in ("TANH", "SIGN_BIT")}
# These only pass values on, to a place that expects the same type.
_PASSING = ("WHILE", "IF", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE", "READ_VARIABLE", "ASSIGN_VARIABLE")


def has_float_form(subgraph: Subgraph, operator: Operator) -> bool:
    """Whether the op computes on quantised tensors or narrow floats, all of which LiteRT can convert.

    An integer LSTM or SVDF has none: it is defined by its fixed-point arithmetic.
    """
    if operator.name in RECURRENT:
        return is_hybrid_recurrent(subgraph, operator)
    narrow = [tensor for tensor in tensors_of(subgraph, operator) if _is_narrow(subgraph, tensor)]
    return (
        bool(narrow)
        and operator.name not in CONVERTING
        and operator.name not in _PASSING
        and all(tensor.raw is not None or tensor.type in _ACTIVATION_TYPES for tensor in narrow)
    )


def _is_narrow(subgraph: Subgraph, tensor: Tensor) -> bool:
    return is_quantized(tensor) or tensor.type in NARROW_FLOATS or blocks_of(subgraph, tensor) is not None


def has_plainer_form(subgraph: Subgraph, operator: Operator) -> bool:
    """Whether `compute_in_float` gives a second opinion on the op, from other kernels of LiteRT."""
    in_float = all(tensor.type == "FLOAT32" for tensor in tensors_of(subgraph, operator))
    return has_float_form(subgraph, operator) or (in_float and _fused_clamp(operator) is not None)


def _fused_clamp(operator: Operator) -> str | None:
    """A recurrent op applies its activation inside."""
    kind = getattr(operator.options, "fusedActivationFunction", None)
    return None if operator.name in RECURRENT else _CLAMPS.get(kind)


def has_dynamic_range_weights(subgraph: Subgraph, operator: Operator) -> bool:
    """LiteRT rounds the activations of such an op to 8 bits on the fly; the device does not."""
    return (
        operator.name not in RECURRENT
        and has_float_form(subgraph, operator)
        and any(is_quantized(tensor) or tensor.details for tensor in tensors_of(subgraph, operator))
        and all("FLOAT" in subgraph.tensors[index].type for index in operator.outputs)
    )


def compute_in_float(file: ModelEditor, operators: Iterable[tuple[Subgraph, Operator]]) -> None:
    """Rewrites these ops of the file's source."""

    @functools.cache
    def widened(subgraph: Subgraph, tensor: Tensor) -> int:
        file.budget.spend("constant_bytes", 4 * tensor.size, "the bytes of its weights in float")
        return file.graphs[subgraph.index].constant(_dequantize(subgraph, tensor)).index

    def float_input(graph: GraphEditor, subgraph: Subgraph, tensor: Tensor) -> int:
        if not _is_narrow(subgraph, tensor):
            return tensor.index
        if tensor.raw is not None:
            return widened(subgraph, tensor)
        widen = "CAST" if tensor.type in NARROW_FLOATS else "DEQUANTIZE"
        graph.op(widen, graph[tensor.index], into=(result := graph.like(tensor.index, "float32")))
        return result.index

    for subgraph, operator in operators:
        graph, outputs = file.graphs[subgraph.index], [subgraph.tensors[i] for i in operator.outputs]
        with graph.replacing(graph.originals[operator.index]) as node:
            node.inputs = [
                i if i == ABSENT else float_input(graph, subgraph, subgraph.tensors[i]) for i in node.inputs
            ]
            results = [
                graph.like(y.index, "float32").index if _is_narrow(subgraph, y) else y.index for y in outputs
            ]
            node.outputs, node.intermediates = list(results), None
            if hasattr(node.builtinOptions, "quantizedBiasType"):
                node.builtinOptions.quantizedBiasType = schema.TensorType.FLOAT32
            _place_unfused(graph, node, operator)
            for result, tensor in zip(results, outputs, strict=True):
                if tensor.type in NARROW_FLOATS:
                    graph.op("CAST", graph[result], into=graph[tensor.index])
                elif result != tensor.index:
                    _quantize(graph, graph[result], tensor)


def _place_unfused(graph: GraphEditor, node: Node, operator: Operator) -> None:
    """The CPU applies a fused TANH or SIGN_BIT only in a dense layer with dynamic-range weights."""
    kind = getattr(node.builtinOptions, "fusedActivationFunction", None)
    activation = _fused_clamp(operator) or (operator.name == "FULLY_CONNECTED" and _DENSE_ONLY.get(kind))
    if not activation:
        graph.place(node)
        return
    result, linear = graph[node.outputs[0]], graph.like(node.outputs[0], "float32")
    node.builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.NONE
    node.outputs[0] = linear.index
    graph.place(node)
    if activation == "SIGN_BIT":
        graph.op("CAST", graph.op("LESS", linear, 0.0, into=graph.like(linear.index, "bool")), into=result)
    else:
        graph.op(activation, linear, into=result)


def _quantize(graph: GraphEditor, value: TensorRef, tensor: Tensor) -> None:
    """Far out of range, LiteRT's QUANTIZE overflows an int32 where it should saturate."""
    assert tensor.quantization is not None
    limit = min(float(tensor.quantization.scale.max()) * 2**24, float(np.finfo(np.float32).max))
    for name, bound in (("MINIMUM", limit), ("MAXIMUM", -limit)):
        value = graph.op(name, value, bound, into=graph.like(value.index))
    graph.op("QUANTIZE", value, into=graph[tensor.index])


@np.errstate(all="ignore")  # Extreme scales overflow here as they do on the CPU.
def _dequantize(subgraph: Subgraph, tensor: Tensor) -> NDArray:
    if blocks := blocks_of(subgraph, tensor):
        scales, zero_points = (
            spread(table.astype(np.float32), blocks.shape, tensor.shape)
            for table in (blocks.scales, blocks.zero_points)
        )
        return np.asarray((constant_data(tensor) - zero_points) * scales)
    if (quantization := tensor.quantization) is None:
        return constant_data(tensor).astype(np.float32)
    per_channel = quantization.scale.size > 1 and len(tensor.shape) > 1
    along = (-1, *(1,) * (len(tensor.shape) - quantization.axis - 1)) if per_channel else (-1,)
    steps = constant_data(tensor).astype(np.float64) - quantization.zero_point.reshape(along)
    return np.asarray(steps * quantization.scale.reshape(along), np.float32)
