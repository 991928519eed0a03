"""Reads a .tflite file through LiteRT's generated schema. Weights stay in the mapped file."""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core._errors import InvalidModelError, UsageError
from tflgpu_core.tflite._checks import check_index, check_model
from tflgpu_core.tflite._model import Content, Model, Operator, Quantization, Signature, Subgraph, Tensor
from tflgpu_kernels._formula import NDArray

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview


def _names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if not name.startswith("_")}


OP_NAMES = _names(schema.BuiltinOperator)
TYPE_NAMES = _names(schema.TensorType)
_SCHEMA_VERSION = 3


def read_model(source: ModelSource) -> Model:
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise UsageError(f"a model is a path or bytes, not {type(source).__name__}")
    content = _map(Path(source)) if isinstance(source, str | os.PathLike) else bytes(source)
    if not len(content):
        raise InvalidModelError("the file is empty")
    if content[4:8] != b"TFL3":
        raise InvalidModelError(f"not a TFLite model: it starts with {content[:16]!r}, without the TFL3 identifier")
    try:
        model = _read(content)
    except (struct.error, IndexError, ValueError, TypeError, OverflowError) as error:
        # The generated accessors check no offset; these are the ways in which a bad one surfaces.
        raise InvalidModelError(
            f"the file is truncated or corrupt: it points outside its own {len(content):,} bytes"
        ) from error
    check_model(model)
    return model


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


def _ints(vector: NDArray | int) -> tuple[int, ...]:
    """The accessors give the number 0 for a vector that is left out."""
    return () if isinstance(vector, int) else tuple(vector.tolist())


def _text(raw: bytes | None) -> str:
    return raw.decode(errors="replace") if raw else ""


def _read(content: Content) -> Model:
    root = schema.Model.GetRootAs(content, 0)
    if root.Version() != _SCHEMA_VERSION:
        raise InvalidModelError(f"the schema version is {root.Version()}; only {_SCHEMA_VERSION} exists in the field")
    buffers = [_buffer(buffer, content) for buffer in _each(root, "Buffers")] or [None]
    codes = [_operator_code(code) for code in _each(root, "OperatorCodes")]
    subgraphs = tuple(
        Subgraph(
            index,
            tuple(_tensor(i, tensor, buffers) for i, tensor in enumerate(_each(graph, "Tensors"))),
            tuple(_operator(i, operator, codes) for i, operator in enumerate(_each(graph, "Operators"))),
            _ints(graph.InputsAsNumpy()),
            _ints(graph.OutputsAsNumpy()),
        )
        for index, graph in enumerate(_each(root, "Subgraphs"))
    )
    signatures = {
        _text(entry.SignatureKey()): Signature(
            entry.SubgraphIndex(), {_text(item.Name()): item.TensorIndex() for item in _each(entry, "Inputs")}
        )
        for entry in _each(root, "SignatureDefs")
    }
    return Model(content, subgraphs, signatures)


def _buffer(buffer: Any, content: Content) -> NDArray | None:
    data = buffer.DataAsNumpy()
    if not isinstance(data, int) and data.size:
        return np.asarray(data)
    if buffer.Offset() > 1:  # The bytes follow the flatbuffer.
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return None


def _operator_code(code: Any) -> tuple[str, bool, int]:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == schema.BuiltinOperator.CUSTOM:
        return _text(code.CustomCode()), True, code.Version()
    return OP_NAMES.get(number, f"UNKNOWN_BUILTIN_{number}"), False, code.Version()


def _tensor(index: int, tensor: Any, buffers: list[NDArray | None]) -> Tensor:
    buffer, type_code = tensor.Buffer(), tensor.Type()
    check_index(buffer, len(buffers), f"tensor {index}", "buffer")
    if type_code not in TYPE_NAMES:
        raise InvalidModelError(f"tensor {index} has the unknown type {type_code}")
    type_name = TYPE_NAMES[type_code]
    # Float tensors may carry calibration ranges, which change nothing.
    parameters = None if "FLOAT" in type_name else tensor.Quantization()
    sparsity = tensor.Sparsity() if buffers[buffer] is not None else None
    return Tensor(
        index,
        _text(tensor.Name()),
        type_name,
        _ints(tensor.ShapeAsNumpy()),
        tuple(axis for axis, extent in enumerate(_ints(tensor.ShapeSignatureAsNumpy())) if extent < 0),
        buffers[buffer],
        _quantization(parameters) if parameters else None,
        bool(parameters and parameters.DetailsType()),
        schema.SparsityParametersT.InitFromObj(sparsity) if sparsity else None,
        bool(tensor.IsVariable()),
    )


def _quantization(parameters: Any) -> Quantization | None:
    if not parameters.ScaleLength():
        return None
    scale = parameters.ScaleAsNumpy()
    zero_point = parameters.ZeroPointAsNumpy() if parameters.ZeroPointLength() else np.zeros(1, np.int64)
    return Quantization(scale, zero_point, parameters.QuantizedDimension())


def _operator(index: int, operator: Any, codes: list[tuple[str, bool, int]]) -> Operator:
    code = operator.OpcodeIndex()
    check_index(code, len(codes), f"op {index}", "operator code")
    name, is_custom, version = codes[code]
    options = None
    if kind := operator.BuiltinOptionsType():
        options = schema.BuiltinOptionsCreator(kind, operator.BuiltinOptions())
    elif kind := operator.BuiltinOptions2Type():
        options = schema.BuiltinOptions2Creator(kind, operator.BuiltinOptions2())
    custom = operator.CustomOptionsAsNumpy().tobytes() if is_custom and operator.CustomOptionsLength() else b""
    inputs, outputs = _ints(operator.InputsAsNumpy()), _ints(operator.OutputsAsNumpy())
    return Operator(index, name, is_custom, version, inputs, outputs, options, custom)
