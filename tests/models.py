"""Builds small .tflite files.

    m = ModelBuilder()
    x = m.input((1, 8, 8, 3))
    y = m.op("CONV_2D", x, m.random((5, 3, 3, 3)), m.random((5,)), stride_w=2, padding="VALID")
    content = m.build(y, m.op("MEAN", y, [1, 2], keep_dims=True))

A build on the device costs far more than a run, so let many independent ops share one model.
"""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core.tflite._writer import serialize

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


@dataclass(frozen=True)
class Tensor:
    index: int
    shape: tuple | None
    dtype: str
    quant: tuple | None


class GraphBuilder:
    """One subgraph. Everywhere, `quant` is `(scale, zero_point)` or `(scales, zero_points, axis)`."""

    def __init__(self, model, rng):
        self.model, self.rng, self.index = model, rng, len(model.subgraphs)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        model.subgraphs.append(self.graph)

    def tensor(self, shape=None, dtype="float32", *, quant=None, name=None, data=None, **fields):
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

    def input(self, shape, dtype="float32", **keywords):
        """An extent of -1 is dynamic, and 1 until it is bound."""
        if -1 in shape:
            keywords["shapeSignature"] = list(shape)
        tensor = self.tensor(tuple(map(abs, shape)), dtype, **keywords)
        self.graph.inputs.append(tensor.index)
        return tensor

    def variable(self, shape, dtype="float32", **keywords):
        return self.tensor(shape, dtype, isVariable=True, **keywords)

    def constant(self, values, dtype=None, **keywords):
        """Python numbers become int32 or float32; an array keeps its dtype, unless that is float64."""
        array = np.asarray(values)
        if dtype is None:
            plain_integers = array.dtype.kind == "i" and not isinstance(values, np.ndarray | np.generic)
            dtype = "int32" if plain_integers else "float32" if array.dtype == np.float64 else array.dtype
        if isinstance(dtype, str) and dtype == "int4":
            nibbles = np.append(array.ravel(), [0] * (array.size % 2)).astype(np.uint8) & 15
            data = nibbles[::2] | nibbles[1::2] << 4
        else:
            data = array.astype(dtype)
        return self.tensor(array.shape, dtype, data=data.tobytes(), **keywords)

    def random(self, shape, dtype="float32", *, low=None, high=None, **keywords):
        """A seeded constant, uniform in [low, high]: by default ±1, or what an integer type holds of ±127."""
        if "float" in str(dtype):
            values = self.rng.uniform(-1 if low is None else low, 1 if high is None else high, shape)
        else:
            limits = {"uint8": (0, 255), "int4": (-7, 7), "bool": (0, 1)}.get(str(dtype), (-127, 127))
            low, high = limits[0] if low is None else low, limits[1] if high is None else high
            values = self.rng.integers(low, high, shape, endpoint=True)
        return self.constant(values, dtype, **keywords)

    def op(self, name, *inputs, shape=None, dtype=None, quant=None, outputs=None, version=1, **options):
        """Adds a builtin op and returns its output, or a list if `outputs` is given as a count or as tensors.

        An input is a tensor, None if it is left out, or the values of a constant. The output has the dtype
        and quantisation of the first input unless told otherwise. Options go by their names in the schema,
        enums as strings; strides and the depth multiplier default to 1.
        """
        code = self._code(getattr(schema.BuiltinOperator, name), None, version)
        operator = schema.OperatorT(opcodeIndex=code, **_options(name, options))
        return self._add(operator, inputs, shape, dtype, quant, outputs)

    def custom(self, name, *inputs, options=b"", shape=None, dtype=None, quant=None, outputs=None, version=1):
        """Adds a custom op, whose `options` are raw bytes."""
        code = self._code(schema.BuiltinOperator.CUSTOM, name, version)
        operator = schema.OperatorT(opcodeIndex=code, customOptions=list(options) or None)
        return self._add(operator, inputs, shape, dtype, quant, outputs)

    def finish(self, *outputs, signature=None):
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

    def _code(self, number, custom, version):
        codes = self.model.operatorCodes
        for index, code in enumerate(codes):
            if (code.builtinCode, code.customCode, code.version) == (number, custom, version):
                return index
        codes.append(schema.OperatorCodeT(min(number, 127), custom, version, number))
        return len(codes) - 1

    def _add(self, operator, inputs, shape, dtype, quant, outputs):
        inputs = [
            item if item is None or isinstance(item, Tensor) else self.constant(item) for item in inputs
        ]
        if dtype is None:
            dtype, quant = (inputs[0].dtype, quant or inputs[0].quant) if inputs else ("float32", quant)
        results = outputs
        if outputs is None or isinstance(outputs, int):
            results = [
                self.tensor(shape, dtype, quant=quant) for _ in range(1 if outputs is None else outputs)
            ]
        operator.inputs = [-1 if item is None else item.index for item in inputs]
        operator.outputs = [item.index for item in results]
        self.graph.operators.append(operator)
        return results[0] if outputs is None else list(results)


class ModelBuilder(GraphBuilder):
    """Subgraph 0, and the file around it. `model` is the `schema.ModelT`, for tests that need more."""

    def __init__(self, seed=0):
        model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()], signatureDefs=[]
        )
        super().__init__(model, np.random.default_rng(seed))

    def subgraph(self):
        return GraphBuilder(self.model, self.rng)

    def build(self, *outputs, signature=None):
        if outputs:
            self.finish(*outputs, signature=signature)
        return serialize(self.model)


def _options(op, values):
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
        attribute = attributes.get(key.replace("_", "").lower())
        assert attribute, f"{table} has no {key}; it has {', '.join(vars(options))}"
        enum = next((enum for ending, enum in _ENUMS.items() if key.endswith(ending)), None)
        setattr(
            options, attribute, getattr(enum, value.upper()) if enum and isinstance(value, str) else value
        )
    return {field: options, f"{field}Type": code}
