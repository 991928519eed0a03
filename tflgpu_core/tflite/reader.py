"""Reads a .tflite file through LiteRT's generated schema. Weights stay in the mapped file."""

from __future__ import annotations

import mmap
import os
import struct
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core.errors import InvalidModelError, UsageError
from tflgpu_core.limits import DEFAULT_LIMITS, Budget, Limits
from tflgpu_core.tflite._table import TABLE_BYTES, Table
from tflgpu_core.tflite.checks import check_index, check_model, scale_tensors
from tflgpu_core.tflite.foreign import describe_foreign
from tflgpu_core.tflite.model import Content, Model, Operator, Quantization, Signature, Subgraph, Tensor
from tflgpu_kernels.primitives.formula import NDArray

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview


def _names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if not name.startswith("_")}


OP_NAMES = _names(schema.BuiltinOperator)
TYPE_NAMES = _names(schema.TensorType)
_SCHEMA_VERSION = 3
_HYBRID_OPS = ("CONV_2D", "FULLY_CONNECTED", "EMBEDDING_LOOKUP")
# The generated accessors check no offset; these are the ways in which a bad one surfaces.
BAD_OFFSET = (struct.error, IndexError, ValueError, TypeError, OverflowError)

# The schema's numbers for the fields that are read through `Table`.
_MODEL = SimpleNamespace(
    version=0, operator_codes=1, subgraphs=2, buffers=4, metadata=6, signatures=7, groups=8, externals=9
)
_METADATA = _GROUP = SimpleNamespace(name=0)
_EXTERNAL = SimpleNamespace(id=0, group=1, packing=4)
_QUANTIZATION = SimpleNamespace(min=0, max=1, scale=2, zero_point=3, details_type=4)
_CODE = SimpleNamespace(old_builtin=0, custom=1, builtin=3)
_SIGNATURE = SimpleNamespace(inputs=0, outputs=1, key=2, subgraph=4)
_TENSOR_MAP = SimpleNamespace(name=0, tensor=1)
_SUBGRAPH = SimpleNamespace(tensors=0, inputs=1, outputs=2, operators=3, name=4)
_BUFFER = SimpleNamespace(data=0, offset=1, size=2)
_TENSOR = SimpleNamespace(
    shape=0,
    type=1,
    buffer=2,
    name=3,
    quantization=4,
    is_variable=5,
    sparsity=6,
    shape_signature=7,
    variants=9,
    external_buffer=10,
)
_OPERATOR = SimpleNamespace(
    opcode_index=0,
    inputs=1,
    outputs=2,
    options_type=3,
    custom_options=5,
    mutating=7,
    intermediates=8,
    options_2_type=11,
)
_LARGE_OPTIONS = SimpleNamespace(offset=9, size=10)  # Also of an operator.


def read_model(source: ModelSource, limits: Limits = DEFAULT_LIMITS) -> Model:
    return parse_model(*open_model(source, limits), limits)


def open_model(source: ModelSource, limits: Limits) -> tuple[Content, Path | None]:
    """Gives the bytes of what starts like a model, and the path if it has one."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise UsageError(f"a model is a path or bytes, not {type(source).__name__}")
    if isinstance(source, str | os.PathLike):
        path, content = Path(source).absolute(), _map(Path(source), limits)
    else:
        path, content = None, bytes(source)
    limits.check("file_bytes", len(content), "the bytes of the file")
    if not len(content):
        raise InvalidModelError("the file is empty")
    if content[4:8] != b"TFL3":
        raise InvalidModelError(f"not a TFLite model: {describe_foreign(content)}")
    return content, path


def parse_model(content: Content, path: Path | None, limits: Limits) -> Model:
    try:
        root = _root(content, limits)
        model = Model(content, _subgraphs(root), _signatures(root), limits, path)
    except BAD_OFFSET as error:
        raise corrupt(content) from error
    check_model(model)
    return model


def corrupt(content: Content) -> InvalidModelError:
    return InvalidModelError(
        f"the file is truncated or corrupt: it points outside its own {len(content):,} bytes"
    )


def peek_signatures(path: Path, limits: Limits = DEFAULT_LIMITS) -> list[str]:
    """The signatures' names, without reading the rest. A bad file has none; `read_model` says why."""
    try:
        content = _map(path, limits)
        return list(filter(None, _signatures(_root(content, limits)))) if content[4:8] == b"TFL3" else []
    except (InvalidModelError, *BAD_OFFSET):
        return []


def _map(path: Path, limits: Limits) -> Content:
    try:
        if path.exists() and not path.is_file():
            hint = "; it is a TensorFlow SavedModel, so convert it" * (path / "saved_model.pb").exists()
            raise InvalidModelError(f"not a regular file: {path}{hint}")
        limits.check("file_bytes", path.stat().st_size, "the bytes of the file")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except FileNotFoundError:
        raise InvalidModelError(f"the file does not exist: {path}") from None
    except OSError as error:
        raise InvalidModelError(f"cannot read {path}: {error.strerror}") from error


def _root(content: Content, limits: Limits) -> Table:
    root = Table(content, struct.unpack_from("<I", content)[0], Budget(limits, len(content)))
    if (version := root.number(_MODEL.version, "<I")) != _SCHEMA_VERSION:
        raise InvalidModelError(
            f"the schema version is {version}; only {_SCHEMA_VERSION} exists in the field"
        )
    return root


def _subgraphs(root: Table) -> tuple[Subgraph, ...]:
    graphs = list(root.tables(_MODEL.subgraphs))
    for key, field in (("ops", _SUBGRAPH.operators), ("tensors", _SUBGRAPH.tensors)):
        count = sum(graph.count(field) for graph in graphs)
        root.budget.limits.check(key, count, f"the number of {key}")
    # Buffer 0 means none, whatever it holds.
    buffers = [None, *[_buffer(buffer) for buffer in root.tables(_MODEL.buffers)][1:]]
    externals = _external_files(root)
    for graph in graphs:
        graph.pay_for(_SUBGRAPH.name)
    for entry in root.tables(_MODEL.metadata):
        entry.pay_for(_METADATA.name)
    codes = [_operator_code(code) for code in root.tables(_MODEL.operator_codes)]
    subgraphs = tuple(
        Subgraph(
            index,
            tuple(
                _tensor(i, tensor, buffers, externals)
                for i, tensor in enumerate(graph.tables(_SUBGRAPH.tensors))
            ),
            tuple(_operator(i, op, codes) for i, op in enumerate(graph.tables(_SUBGRAPH.operators))),
            graph.ints(_SUBGRAPH.inputs),
            graph.ints(_SUBGRAPH.outputs),
        )
        for index, graph in enumerate(graphs)
    )
    for subgraph in subgraphs:
        _mark_unset_tensors(subgraph)
        _mark_signed_weights(subgraph)
        _mark_scales(subgraph)
    return subgraphs


def _external_files(root: Table) -> dict[int, str]:
    """The file's name for each external buffer, by its id."""
    names = dict(enumerate(group.text(_GROUP.name) for group in root.tables(_MODEL.groups)))
    files = {}
    for entry in root.tables(_MODEL.externals):
        entry.pay_for(_EXTERNAL.packing)
        files[entry.number(_EXTERNAL.id, "<I")] = names.get(entry.number(_EXTERNAL.group, "<I"), "")
    return files


def _signatures(root: Table) -> dict[str, Signature]:
    def named(entry: Table, field: int) -> dict[str, int]:
        items = entry.tables(field)
        return {item.text(_TENSOR_MAP.name): item.number(_TENSOR_MAP.tensor, "<I") for item in items}

    return {
        entry.text(_SIGNATURE.key): Signature(
            entry.number(_SIGNATURE.subgraph, "<I"),
            named(entry, _SIGNATURE.inputs),
            named(entry, _SIGNATURE.outputs),
        )
        for entry in root.tables(_MODEL.signatures)
    }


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


def _mark_scales(subgraph: Subgraph) -> None:
    """An op also reads the tensors that the quantisation details of its operands name."""
    named = {tensor.index: scale_tensors(tensor) for tensor in subgraph.tensors if tensor.details}
    for operator in subgraph.operators if named else ():
        operands = (*operator.inputs, *operator.outputs, *operator.intermediates)
        operator.scales = tuple(
            scale for index in operands for scale in named.get(index, ()) if scale not in operands
        )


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


def _buffer(buffer: Table) -> NDArray | None:
    data = buffer.raw(_BUFFER.data) or _outside(buffer, _BUFFER)
    return None if data is None else np.frombuffer(data, np.uint8)


def _outside(table: Table, fields: SimpleNamespace) -> memoryview | None:
    """Bytes that follow the flatbuffer, which cannot itself be longer than 2 GB."""
    start = table.number(fields.offset, "<Q")
    return table.view(start, table.number(fields.size, "<Q")) if start > 1 else None


def _operator_code(code: Table) -> tuple[str, bool, int]:
    number = max(code.number(_CODE.builtin, "<i"), code.number(_CODE.old_builtin, "b"))
    version = code.accessor(schema.OperatorCode).Version()
    if number == schema.BuiltinOperator.CUSTOM:
        # The name goes into messages and onto terminals.
        name = code.text(_CODE.custom)
        return name if name.isprintable() else repr(name)[1:-1], True, version
    return OP_NAMES.get(number, f"UNKNOWN_BUILTIN_{number}"), False, version


def _tensor(index: int, tensor: Table, buffers: list[NDArray | None], externals: dict[int, str]) -> Tensor:
    buffer, type_code = tensor.number(_TENSOR.buffer, "<I"), tensor.number(_TENSOR.type, "b")
    check_index(buffer, len(buffers), f"tensor {index}", "buffer")
    if type_code not in TYPE_NAMES:
        raise InvalidModelError(f"tensor {index} has the unknown type {type_code}")
    type_name = TYPE_NAMES[type_code]
    parameters, external = tensor.table(_TENSOR.quantization), tensor.number(_TENSOR.external_buffer, "<I")
    is_sparse = buffers[buffer] is not None and tensor.has(_TENSOR.sparsity)
    sparsity = tensor.accessor(schema.Tensor).Sparsity() if is_sparse else None
    if tensor.has(_TENSOR.variants):
        tensor.pay(TABLE_BYTES * tensor.count(_TENSOR.variants))
    if parameters:
        parameters.pay_for(_QUANTIZATION.min, _QUANTIZATION.max, _QUANTIZATION.scale, width=4)
    if sparsity:
        tensor.pay(TABLE_BYTES * _length(tensor, sparsity.DimMetadataLength()))
    grid, details = _quantization(parameters, type_name) if parameters else (None, None)
    return Tensor(
        index,
        tensor.text(_TENSOR.name),
        type_name,
        tensor.ints(_TENSOR.shape),
        tuple(axis for axis, extent in enumerate(tensor.ints(_TENSOR.shape_signature)) if extent < 0),
        buffers[buffer],
        grid,
        details,
        schema.SparsityParametersT.InitFromObj(sparsity) if sparsity else None,
        bool(tensor.number(_TENSOR.is_variable, "B")),
        externals.get(external, "") if external else None,
    )


def _length(table: Table, count: int) -> int:
    """That of a vector, unless the file is too short for it."""
    return len(table.view(0, count))


def _quantization(table: Table, type_name: str) -> tuple[Quantization | None, Any]:
    """Gives the plain parameters and the details. Details that name tensors of scales replace the former."""
    parameters, details = table.accessor(schema.QuantizationParameters), None
    if kind := table.number(_QUANTIZATION.details_type, "B"):
        details = schema.QuantizationDetailsCreator(kind, parameters.Details())
        table.pay(_vector_lengths(details))
    if isinstance(details, schema.BlockwiseQuantizationT | schema.MultiAxisQuantizationT):
        return None, details
    # Float and complex tensors may carry calibration ranges, which change nothing.
    is_plain = "FLOAT" in type_name or "COMPLEX" in type_name or not table.count(_QUANTIZATION.scale)
    return None if is_plain else _affine(parameters, type_name), details


def _vector_lengths(table: Any) -> int:
    fields = vars(table).values() if table else ()
    return sum(len(each) for each in fields if isinstance(each, str | bytes | np.ndarray))


def _affine(parameters: Any, type_name: str) -> Quantization | None:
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
    operator.pay(len(name) * is_custom + _vector_lengths(options))
    operator.pay_for(_OPERATOR.mutating)
    custom = operator.raw(_OPERATOR.custom_options) or _outside(operator, _LARGE_OPTIONS)
    inputs, outputs = operator.ints(_OPERATOR.inputs), operator.ints(_OPERATOR.outputs)
    operator.pay(len(custom or b""))
    intermediates = operator.ints(_OPERATOR.intermediates)
    return Operator(index, name, is_custom, version, inputs, outputs, options, custom or b"", intermediates)
