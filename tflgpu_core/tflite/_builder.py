"""Builds a .tflite file op by op.

    graph = GraphBuilder()
    x = graph.input((1, 8))
    content = graph.build(graph.op("SOFTMAX", x, shape=(1, 8), beta=1.0))

It checks nothing: `read_model` does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, DTypeLike

from tflgpu_core.tflite._model import ABSENT
from tflgpu_core.tflite._writer import serialize
from tflgpu_kernels._formula import Shape

Quant = tuple[Any, ...]  # `(scale, zero_point)` or `(scales, zero_points, axis)`.

# The options table of an op is its name in camel case, but for these.
_OPTIONS = {
    name: table
    for table, names in {
        "Pool2D": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
        "Reducer": "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL",
        "MaximumMinimum": "MAXIMUM MINIMUM",
        "L2Norm": "L2_NORMALIZATION",
        "Conv3D": "CONV_3D_TRANSPOSE",
        "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
    }.items()
    for name in names.split()
}
_UNIONS = {
    table.lower(): (field, table, code)
    for field, union in (
        ("builtinOptions", schema.BuiltinOptions),
        ("builtinOptions2", schema.BuiltinOptions2),
    )
    for table, code in vars(union).items()
}
# The enum that a string means, by the end of the option's name.
_ENUMS = {
    "padding": schema.Padding,
    "activation_function": schema.ActivationFunctionType,
    "mode": schema.MirrorPadMode,
    "weights_format": schema.FullyConnectedOptionsWeightsFormat,
    "kernel_type": schema.LSTMKernelType,
    "type": schema.TensorType,
}
_ONE_BY_DEFAULT = ("strideW", "strideH", "strideD", "depthMultiplier")
_RESULT_KEYWORDS = ("shape", "dtype", "quant", "outputs")


@dataclass(frozen=True)
class Tensor:
    index: int
    shape: Shape | None
    dtype: str
    quant: Quant | None


class GraphBuilder:
    """One subgraph: the next of `model`, a `schema.ModelT`, or else the first of a new one."""

    def __init__(self, model: Any = None) -> None:
        self.model = model or schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()], signatureDefs=[]
        )
        self.index = len(self.model.subgraphs)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def tensor(
        self,
        shape: Shape | None = None,
        dtype: DTypeLike = "float32",
        *,
        quant: Quant | None = None,
        name: str | None = None,
        data: bytes | None = None,
        **fields: Any,
    ) -> Tensor:
        """Any tensor. `data` is its bytes; `fields` are set on the `schema.TensorT` as they are."""
        dtype = dtype.lower() if isinstance(dtype, str) else np.dtype(dtype).name
        index = len(self.graph.tensors)
        tensor = schema.TensorT(
            shape=list(shape or ()),
            type=getattr(schema.TensorType, dtype.upper()),
            name=name or f"t{index}",
            **fields,
        )
        if quant is not None:
            scale, zero_point = np.broadcast_arrays(np.ravel(quant[0]), np.ravel(quant[1]))
            tensor.quantization = schema.QuantizationParametersT(
                scale=scale.tolist(), zeroPoint=zero_point.tolist(), quantizedDimension=(*quant, 0)[2]
            )
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
        self.graph.tensors.append(tensor)
        return Tensor(index, shape and tuple(shape), dtype, quant)

    def input(self, shape: Shape, dtype: DTypeLike = "float32", **keywords: Any) -> Tensor:
        """An extent of -1 is dynamic, and 1 until it is bound."""
        if -1 in shape:
            keywords["shapeSignature"] = list(shape)
        tensor = self.tensor(tuple(map(abs, shape)), dtype, **keywords)
        self.graph.inputs.append(tensor.index)
        return tensor

    def variable(self, shape: Shape, dtype: DTypeLike = "float32", **keywords: Any) -> Tensor:
        return self.tensor(shape, dtype, isVariable=True, **keywords)

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None, **keywords: Any) -> Tensor:
        """Python numbers become int32 or float32; an array keeps its dtype, unless that is float64."""
        array = np.asarray(values)
        if dtype is None:
            plain_integers = array.dtype.kind == "i" and not isinstance(values, np.ndarray | np.generic)
            dtype = "int32" if plain_integers else "float32" if array.dtype == np.float64 else array.dtype
        return self.tensor(array.shape, dtype, data=array.astype(dtype).tobytes(), **keywords)

    def op(self, name: str, *inputs: Any, version: int = 1, **keywords: Any) -> Any:
        """Adds a builtin op and returns its output, or a list if `outputs` is given as a count or as tensors.

        An input is a tensor, None if it is left out, or the values of a constant. `shape`, `dtype` and
        `quant` describe the output; the last two default to the first input's. Other keywords are options, by
        their names in the schema and with enums as strings; strides and the depth multiplier default to 1.
        """
        code = self._code(getattr(schema.BuiltinOperator, name), None, version)
        results = {key: keywords.pop(key) for key in _RESULT_KEYWORDS if key in keywords}
        return self._add(schema.OperatorT(opcodeIndex=code, **_options(name, keywords)), inputs, **results)

    def custom(self, name: str, *inputs: Any, options: bytes = b"", version: int = 1, **results: Any) -> Any:
        """Adds a custom op, whose `options` are raw bytes."""
        code = self._code(schema.BuiltinOperator.CUSTOM, name, version)
        operator = schema.OperatorT(opcodeIndex=code, customOptions=list(options) or None)
        return self._add(operator, inputs, **results)

    def finish(self, *outputs: Tensor, signature: str | None = None) -> int:
        """Names the outputs and returns the subgraph's index. A signature has inputs in0, in1, …"""
        self.graph.outputs = [tensor.index for tensor in outputs]
        if signature is not None:
            maps = {
                field: [
                    schema.TensorMapT(f"{stem}{i}", index)
                    for i, index in enumerate(getattr(self.graph, field))
                ]
                for field, stem in (("inputs", "in"), ("outputs", "out"))
            }
            self.model.signatureDefs.append(
                schema.SignatureDefT(signatureKey=signature, subgraphIndex=self.index, **maps)
            )
        return self.index

    def build(self, *outputs: Tensor, signature: str | None = None) -> bytes:
        """The whole file. With outputs, it finishes this subgraph first."""
        if outputs:
            self.finish(*outputs, signature=signature)
        return serialize(self.model)

    def _code(self, number: int, custom: str | None, version: int) -> int:
        codes = self.model.operatorCodes
        for index, code in enumerate(codes):
            if (code.builtinCode, code.customCode, code.version) == (number, custom, version):
                return index
        codes.append(schema.OperatorCodeT(min(number, 127), custom, version, number))
        return len(codes) - 1

    def _add(
        self,
        operator: Any,
        inputs: Sequence[Any],
        shape: Shape | None = None,
        dtype: DTypeLike | None = None,
        quant: Quant | None = None,
        outputs: Sequence[Tensor] | int | None = None,
    ) -> Tensor | list[Tensor]:
        inputs = [
            item if item is None or isinstance(item, Tensor) else self.constant(item) for item in inputs
        ]
        if dtype is None:
            dtype, quant = (inputs[0].dtype, quant or inputs[0].quant) if inputs else ("float32", quant)
        if outputs is None or isinstance(outputs, int):
            count = 1 if outputs is None else outputs
            results = [self.tensor(shape, dtype, quant=quant) for _ in range(count)]
        else:
            results = list(outputs)
        operator.inputs = [ABSENT if item is None else item.index for item in inputs]
        operator.outputs = [item.index for item in results]
        self.graph.operators.append(operator)
        return results[0] if outputs is None else results


def _options(op: str, values: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `schema.OperatorT` that hold these options."""
    union = _UNIONS.get(f"{_OPTIONS.get(op, op.replace('_', ''))}Options".lower())
    if union is None:
        assert not values, f"{op} has no options"
        return {}
    field, table, code = union
    options = getattr(schema, f"{table}T")()
    attributes = {attribute.lower(): attribute for attribute in vars(options)}
    for attribute in set(_ONE_BY_DEFAULT) & set(vars(options)):
        setattr(options, attribute, 1)
    for key, value in values.items():
        attribute = attributes.get(key.replace("_", "").lower(), "")
        assert attribute, f"{table} has no {key}; it has {', '.join(vars(options))}"
        enum = next((enum for ending, enum in _ENUMS.items() if key.endswith(ending)), None)
        setattr(
            options, attribute, getattr(enum, value.upper()) if enum and isinstance(value, str) else value
        )
    return {field: options, f"{field}Type": code}
