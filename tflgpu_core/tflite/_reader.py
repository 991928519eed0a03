"""Reads a .tflite file through LiteRT's generated schema. Weights stay in the mapped file."""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core._errors import InvalidModelError, UsageError
from tflgpu_core.tflite._checks import check_index, check_model
from tflgpu_core.tflite._model import Content, Model, Operator, Quantization, Signature, Subgraph, Tensor
from tflgpu_core.tflite._table import Table
from tflgpu_kernels._formula import NDArray

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview


def _names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if not name.startswith("_")}


OP_NAMES = _names(schema.BuiltinOperator)
TYPE_NAMES = _names(schema.TensorType)
_SCHEMA_VERSION = 3
_HYBRID_OPS = ("CONV_2D", "FULLY_CONNECTED", "EMBEDDING_LOOKUP")
# The generated accessors check no offset; these are the ways in which a bad one surfaces.
_BAD_OFFSET = (struct.error, IndexError, ValueError, TypeError, OverflowError)

# The schema's numbers for the fields that are read through `Table`.
_MODEL = SimpleNamespace(subgraphs=2, buffers=4)
_SUBGRAPH = SimpleNamespace(tensors=0, inputs=1, outputs=2, operators=3)
_BUFFER = SimpleNamespace(data=0, offset=1, size=2)
_TENSOR = SimpleNamespace(shape=0, type=1, buffer=2, name=3, is_variable=5, sparsity=6, shape_signature=7)
_OPERATOR = SimpleNamespace(
    opcode_index=0, inputs=1, outputs=2, options_type=3, custom_options=5, intermediates=8, options_2_type=11
)


def read_model(source: ModelSource) -> Model:
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise UsageError(f"a model is a path or bytes, not {type(source).__name__}")
    content = _map(Path(source)) if isinstance(source, str | os.PathLike) else bytes(source)
    if not len(content):
        raise InvalidModelError("the file is empty")
    if content[4:8] != b"TFL3":
        raise InvalidModelError(
            f"not a TFLite model: it starts with {content[:16]!r}, without the TFL3 identifier"
        )
    try:
        model = _read(content)
    except _BAD_OFFSET as error:
        raise InvalidModelError(
            f"the file is truncated or corrupt: it points outside its own {len(content):,} bytes"
        ) from error
    check_model(model)
    return model


def peek_signatures(path: Path) -> list[str]:
    """The signatures' names, without reading the rest. A bad file has none; `read_model` says why."""
    try:
        content = _map(path)
        entries = (
            _each(schema.Model.GetRootAs(content, 0), "SignatureDefs") if content[4:8] == b"TFL3" else ()
        )
        return list(dict.fromkeys(filter(None, (_text(entry.SignatureKey()) for entry in entries))))
    except (InvalidModelError, *_BAD_OFFSET):
        return []


def _map(path: Path) -> Content:
    try:
        if path.exists() and not path.is_file():
            raise InvalidModelError(f"not a regular file: {path}")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except FileNotFoundError:
        raise InvalidModelError(f"the file does not exist: {path}") from None
    except OSError as error:
        raise InvalidModelError(f"cannot read {path}: {error.strerror}") from error


def _each(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def _text(raw: bytes | None) -> str:
    return raw.decode(errors="replace") if raw else ""


def _read(content: Content) -> Model:
    root = schema.Model.GetRootAs(content, 0)
    if root.Version() != _SCHEMA_VERSION:
        raise InvalidModelError(
            f"the schema version is {root.Version()}; only {_SCHEMA_VERSION} exists in the field"
        )
    table = Table(content, root._tab.Pos)
    buffers = [_buffer(buffer, content) for buffer in table.tables(_MODEL.buffers)] or [None]
    codes = [_operator_code(code) for code in _each(root, "OperatorCodes")]
    subgraphs = tuple(
        Subgraph(
            index,
            tuple(_tensor(i, tensor, buffers) for i, tensor in enumerate(graph.tables(_SUBGRAPH.tensors))),
            tuple(_operator(i, op, codes) for i, op in enumerate(graph.tables(_SUBGRAPH.operators))),
            graph.ints(_SUBGRAPH.inputs),
            graph.ints(_SUBGRAPH.outputs),
        )
        for index, graph in enumerate(table.tables(_MODEL.subgraphs))
    )
    for subgraph in subgraphs:
        _mark_unset_tensors(subgraph)
        _mark_signed_weights(subgraph)
    signatures = {
        _text(entry.SignatureKey()): Signature(
            entry.SubgraphIndex(), {_text(item.Name()): item.TensorIndex() for item in _each(entry, "Inputs")}
        )
        for entry in _each(root, "SignatureDefs")
    }
    return Model(content, subgraphs, signatures)


def _mark_signed_weights(subgraph: Subgraph) -> None:
    """Old converters declare dynamic-range weights as uint8 with no zero point. Their bytes are signed."""
    tensors = dict(enumerate(subgraph.tensors))
    signed: set[int] = set()
    unsigned = set(subgraph.outputs)
    for operator in subgraph.operators:
        result = tensors.get(operator.outputs[0]) if operator.outputs else None
        is_hybrid = operator.name in _HYBRID_OPS and result is not None and result.type == "FLOAT32"
        (signed if is_hybrid else unsigned).update(operator.inputs)
    for index in (signed - unsigned) & tensors.keys():
        tensor, grid = tensors[index], tensors[index].quantization
        if tensor.type == "UINT8" and tensor.raw is not None and grid and not grid.zero_point.any():
            tensor.type = "INT8"


def _mark_unset_tensors(subgraph: Subgraph) -> None:
    """Two kinds of tensor have no bytes and no writer: constants of no elements, and a basic LSTM's state."""
    cells = (operator for operator in subgraph.operators if operator.name == "LSTM")
    state = {index for cell in cells if len(cell.inputs) == 5 for index in cell.inputs[1::3]}
    assigned = {*subgraph.inputs, *(index for operator in subgraph.operators for index in operator.outputs)}
    for tensor in subgraph.tensors:
        unset = tensor.raw is None and tensor.index not in assigned and not tensor.is_variable
        if unset and 0 in tensor.shape:
            tensor.raw = np.empty(0, np.uint8)
        elif unset and tensor.index in state:
            tensor.is_variable = True


def _buffer(buffer: Table, content: Content) -> NDArray | None:
    start, size = buffer.span(_BUFFER.data)
    if size:
        return np.frombuffer(content, np.uint8, size, start)
    if (start := buffer.number(_BUFFER.offset, "<Q")) > 1:  # The bytes follow the flatbuffer.
        return np.frombuffer(content, np.uint8, buffer.number(_BUFFER.size, "<Q"), start)
    return None


def _operator_code(code: Any) -> tuple[str, bool, int]:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == schema.BuiltinOperator.CUSTOM:
        return _text(code.CustomCode()), True, code.Version()
    return OP_NAMES.get(number, f"UNKNOWN_BUILTIN_{number}"), False, code.Version()


def _tensor(index: int, tensor: Table, buffers: list[NDArray | None]) -> Tensor:
    buffer, type_code = tensor.number(_TENSOR.buffer, "<I"), tensor.number(_TENSOR.type, "b")
    check_index(buffer, len(buffers), f"tensor {index}", "buffer")
    if type_code not in TYPE_NAMES:
        raise InvalidModelError(f"tensor {index} has the unknown type {type_code}")
    type_name = TYPE_NAMES[type_code]
    # Float tensors may carry calibration ranges, which change nothing.
    parameters = None if "FLOAT" in type_name else tensor.accessor(schema.Tensor).Quantization()
    is_sparse = buffers[buffer] is not None and tensor.has(_TENSOR.sparsity)
    sparsity = tensor.accessor(schema.Tensor).Sparsity() if is_sparse else None
    return Tensor(
        index,
        _text(tensor.raw(_TENSOR.name)),
        type_name,
        tensor.ints(_TENSOR.shape),
        tuple(axis for axis, extent in enumerate(tensor.ints(_TENSOR.shape_signature)) if extent < 0),
        buffers[buffer],
        _quantization(parameters, type_name) if parameters else None,
        bool(parameters and parameters.DetailsType()),
        schema.SparsityParametersT.InitFromObj(sparsity) if sparsity else None,
        bool(tensor.number(_TENSOR.is_variable, "B")),
    )


def _quantization(parameters: Any, type_name: str) -> Quantization | None:
    if not parameters.ScaleLength():
        return None
    scale = parameters.ScaleAsNumpy()
    if type_name == "BOOL" or (type_name in ("INT32", "INT64") and not scale.any()):
        return None  # Some tools fill in the table on every tensor.
    zero_point = parameters.ZeroPointAsNumpy() if parameters.ZeroPointLength() else np.zeros(1, np.int64)
    return Quantization(scale, zero_point, parameters.QuantizedDimension())


def _operator(index: int, operator: Table, codes: list[tuple[str, bool, int]]) -> Operator:
    code = operator.number(_OPERATOR.opcode_index, "<I")
    check_index(code, len(codes), f"op {index}", "operator code")
    name, is_custom, version = codes[code]
    options = None
    if kind := operator.number(_OPERATOR.options_type, "B"):
        options = schema.BuiltinOptionsCreator(kind, operator.accessor(schema.Operator).BuiltinOptions())
    elif kind := operator.number(_OPERATOR.options_2_type, "B"):
        options = schema.BuiltinOptions2Creator(kind, operator.accessor(schema.Operator).BuiltinOptions2())
    custom = operator.raw(_OPERATOR.custom_options) if is_custom else b""
    inputs, outputs = operator.ints(_OPERATOR.inputs), operator.ints(_OPERATOR.outputs)
    intermediates = operator.ints(_OPERATOR.intermediates)
    return Operator(index, name, is_custom, version, inputs, outputs, options, custom, intermediates)
