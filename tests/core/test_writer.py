"""Writing, cutting and editing a model keeps everything that it refers to."""

import contextlib
import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from fuzz.seeds import seeds
from judging import judge
from tflgpu_core import compile_model
from tflgpu_core.errors import InvalidModelError, UsageError
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite import writer
from tflgpu_core.tflite.callees import check_calls
from tflgpu_core.tflite.editor import ModelEditor
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.tflite.references import REFERENCES
from tflgpu_core.tflite.writer import serialize, unpack
from tflgpu_core.validation.isolation import isolate, sites_of
from tflgpu_core.validation.trace import trace_cpu

SHARED = Path(os.environ.get("TFLGPU_TEST_ZOO") or Path(__file__).parents[3] / "shared/zoo").parent
FOLDERS = ("zoo/models", "exported", "cases", "faults")
PLAIN_FIELDS = Path(__file__).with_name("plain_fields.txt")


def litert(content, *inputs):
    return CpuRunner(content, "builtin", 1).run(inputs)


def test_every_field_of_the_schema_is_a_known_reference_or_known_to_be_none():
    """If a new LiteRT fails this, add each new field to `REFERENCES` or to plain_fields.txt."""
    tables = {name: kind for name, kind in vars(schema).items() if hasattr(kind, "Pack")}
    fields = {(name, field) for name, kind in tables.items() for field in vars(kind())}
    known = {(name, field) for name, targets in REFERENCES.items() for field in targets}
    lines = map(str.split, PLAIN_FIELDS.read_text().splitlines())
    plain = {(name, field) for name, *names in lines for field in names}
    assert known <= fields and not known & plain
    assert fields - known - plain == set()


def contents(value):
    """Tables as plain values that compare equal if they hold the same."""
    if hasattr(value, "Pack"):
        return {field: contents(each) for field, each in vars(value).items() if field != "source"}
    if isinstance(value, np.ndarray):
        return value.dtype, value.tobytes()
    return [contents(each) for each in value] if isinstance(value, list) else value


def appended(content):
    if not zipfile.is_zipfile(file := io.BytesIO(content)):
        return {}
    with zipfile.ZipFile(file) as archive:
        # A strict reader takes the archive's positions as they are.
        assert int.from_bytes(content[-6:-2], "little") == archive.start_dir
        return {name: archive.read(name) for name in archive.namelist()}


def meaning(model, graph):
    """What a subgraph computes, with what each index points to in its place. It does not use `REFERENCES`."""

    def tensor(index):
        if index == -1:
            return None
        table = graph.tensors[index]
        found = contents(table) | {
            "buffer": contents(model.buffers[table.buffer].data) if table.buffer else None
        }
        if hasattr(details := table.quantization and table.quantization.details, "scales"):
            found["quantization"]["details"] |= {
                "scales": tensor(details.scales),
                "zeroPoints": tensor(details.zeroPoints),
            }
        return found

    def tensors(indices):
        return [] if indices is None else list(map(tensor, indices))

    def operator(table):
        found = contents(table) | {"opcodeIndex": contents(model.operatorCodes[table.opcodeIndex])}
        found |= {field: tensors(getattr(table, field)) for field in ("inputs", "outputs", "intermediates")}
        for union in ("builtinOptions", "builtinOptions2"):
            for field in found[union] or ():
                if "Subgraph" in field or field == "calledComputations":
                    called = np.ravel(getattr(getattr(table, union), field))
                    found[union][field] = [meaning(model, model.subgraphs[index]) for index in called]
        del found["debugMetadataIndex"]
        return found

    return tensors(graph.inputs), tensors(graph.outputs), list(map(operator, graph.operators or []))


def check_round_trip(content):
    model = read_model(content)
    whole, written = unpack(model), serialize(unpack(model))
    assert contents(unpack(read_model(written))) == contents(whole)
    assert appended(written) == appended(content)
    for graph in model.subgraphs:
        everything = range(len(graph.operators))
        cut = ModelEditor(model).graphs[graph.index].cut(everything, graph.inputs, graph.outputs).build()
        part = unpack(read_model(cut))
        assert meaning(part, part.subgraphs[0]) == meaning(whole, whole.subgraphs[graph.index])


@pytest.mark.parametrize("step", [10, pytest.param(1, marks=pytest.mark.slow)])
def test_the_models_of_the_op_tests_survive_writing_and_cutting(step):
    checked = 0
    for content in seeds()[::step]:
        model = read_model(content)
        if len(model.subgraphs) < 8:  # `meaning` expands every call.
            with contextlib.suppress(InvalidModelError):  # Some rows call themselves, or nothing.
                check_calls(model, model.subgraphs[0])
                check_round_trip(content)
                checked += 1
    assert checked > 300 // step


@pytest.mark.slow
@pytest.mark.parametrize("folder", FOLDERS)
def test_the_shared_models_survive_writing_and_cutting(folder):
    if not (paths := sorted((SHARED / folder).glob("*.tflite"))):
        pytest.skip(f"there is no {SHARED / folder}")
    for path in paths:
        check_round_trip(path.read_bytes())


@pytest.mark.parametrize("inline_bytes", [0, 1 << 20])
def test_every_rare_part_of_the_schema_survives(m, monkeypatch, inline_bytes):
    monkeypatch.setattr(writer, "_MAX_INLINE", inline_bytes)
    unused, *branches = (m.subgraph() for _ in range(3))
    for number, graph in enumerate((unused, *branches)):
        graph.finish(graph.op("MUL", graph.input((2,)), float(number)), signature=f"graph {number}")
    m.random((5,))
    scales, zeros = m.random((2, 2), "float16"), m.random((2, 2), "int8")
    operands = [
        m.with_details(m.random((2, 4), "int4"), details)
        for details in (
            schema.BlockwiseQuantizationT(scales.index, zeros.index, 2),
            schema.MultiAxisQuantizationT(zeros.index, -1, 2, [0, 1]),
            schema.CustomQuantizationT([1, 2, 3]),
        )
    ]
    y = m.custom("Mine", *operands, m.tensor((2,), externalBuffer=7), options=b"options")
    vars(m.operators[0]).update(intermediates=[m.tensor(quant=(0.5, 1)).index], debugMetadataIndex=0)
    y = m.op("STABLEHLO_CASE", y, branch_subgraph_indices=[3, 2])
    y = m.op("STABLEHLO_CUSTOM_CALL", y, called_computations=[2])
    vars(m.model).update(
        description="a model",
        metadata=[schema.MetadataT("debug_metadata", 1)],
        metadataBuffer=[1],
        externalBufferGroups=[schema.ExternalBufferGroupT("weights.bin")],
        externalBuffers=[schema.ExternalBufferT(7, 0, 16, 8, "unpacked")],
    )
    with zipfile.ZipFile(file := io.BytesIO(m.build(y, signature="main") + bytes(100)), "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    check_round_trip(file.getvalue())
    whole = unpack(read_model(file.getvalue()))
    assert whole.description == b"a model" and whole.metadata[0].name == b"debug_metadata"
    assert (
        len(whole.signatureDefs) == 4
        and whole.subgraphs[0].operators[0].customOptions.tobytes() == b"options"
    )
    part = read_model(ModelEditor(read_model(file.getvalue())).graphs[0].cut([0], [], [y.index - 3]).build())
    assert [tensor.external_file for tensor in part.subgraphs[0].tensors].count("weights.bin") == 1


def blockwise(m, shape, scales=None):
    scales = scales or m.random((shape[0], shape[1] // 32), "float16", low=0.01, high=0.1)
    return m.with_details(m.random(shape, "int4"), schema.BlockwiseQuantizationT(scales.index, -1, 32))


def language_model(m):
    """Blockwise ops, with others between them."""
    tokens = m.op("MINIMUM", m.input((3,), "int32"), 7, shape=(3,))
    x = m.op("EMBEDDING_LOOKUP", tokens, blockwise(m, (8, 64)), shape=(3, 64), dtype="float32", version=4)
    x = m.op("NEG", x, shape=(3, 64))
    y = m.op("FULLY_CONNECTED", x, blockwise(m, (16, 64)), None, shape=(3, 16), version=12)
    return m.build(m.op("TANH", y, shape=(3, 16)))


def test_blockwise_ops_that_are_cut_out_keep_their_scales(m, device):
    content, tokens = language_model(m), [np.int32([5, 0, 7])]
    model = compile_model(content, device=device.index, keep_on_cpu=["EMBEDDING_LOOKUP", "FULLY_CONNECTED"])
    assert model.coverage.gpu_ops == 3
    np.testing.assert_allclose(model.run(tokens), CpuRunner(content, "xnnpack", 1).run(tokens), atol=1e-5)
    assert judge(content, device).status == "passed"


def test_ops_that_are_isolated_keep_their_scales(m):
    content, tokens = language_model(m), np.int32([5, 0, 7])
    plan = make_plan(read_model(content), PlanOptions(keep_on_cpu=["EMBEDDING_LOOKUP", "FULLY_CONNECTED"]))
    trace = trace_cpu(plan, [[tokens]], "builtin")
    isolated = isolate(trace, sites_of(trace, plan.subgraph.operators), joined=True)
    np.testing.assert_array_equal(litert(isolated.plan.model.content, tokens), litert(content, tokens))


def test_scales_that_arrive_at_run_time_reach_the_cpu(m, device):
    tokens, scales = m.input((2,), "int32"), m.input((4, 1), "float16")
    y = m.op("EMBEDDING_LOOKUP", tokens, blockwise(m, (4, 32), scales), dtype="float32", version=4)
    content, inputs = m.build(y), [np.int32([3, 1]), np.float16([[1], [2], [3], [4]])]
    np.testing.assert_array_equal(
        compile_model(content, device=device.index).run(inputs), litert(content, *inputs)
    )


def test_details_on_any_tensor_keep_an_op_off_the_device(m):
    x = m.input((2, 4))
    m.op("NEG", m.with_details(m.input((2,)), schema.CustomQuantizationT([1])))
    y = m.op("FULLY_CONNECTED", x, m.random((3, 4)), None, quant_spec=[1, 2])
    assert [op.reasons[0][:20] for op in make_plan(read_model(m.build(y))).ops] == [
        "quantisation must be"
    ] * 2


def test_an_external_buffer_is_refused_by_name(m):
    m.model.externalBufferGroups = [schema.ExternalBufferGroupT("weights.bin")]
    m.model.externalBuffers = [schema.ExternalBufferT(id=7, length=8)]
    content = m.build(m.op("ADD", m.input((2,)), m.tensor((2,), name="bias", externalBuffer=7)))
    with pytest.raises(UsageError, match=r"'bias'.*external_buffer.*'weights\.bin'"):
        make_plan(read_model(content))
