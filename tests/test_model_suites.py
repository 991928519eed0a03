"""Folders of models beside the one that TFLGPU_TEST_ZOO names: `exported`, `cases` and `faults`."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from engines import FP16, FP32, transform_wholly
from judging import judge
from tester import assert_close
from tflgpu_core import compile_model
from tflgpu_core.inputs.steps import make_inputs
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.reader import read_model

ZOO = os.environ.get("TFLGPU_TEST_ZOO")
pytestmark = pytest.mark.slow


def models_in(folder):
    return {path.stem: path for path in sorted(Path(ZOO).parent.glob(f"{folder}/*.tflite"))} if ZOO else {}


EXPORTED, CASES, FAULTS = map(models_in, ("exported", "cases", "faults"))
CACHES = {"cache_0": "output_1_0", "cache_1": "output_1_1"}
needs_faults = pytest.mark.skipif(not FAULTS, reason="there is no folder of faults")


@pytest.fixture(scope="module")
def in_child():
    """So that a native crash fails tests, and does not end them."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield lambda function, *arguments, **keywords: pool.submit(function, *arguments, **keywords).result()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", EXPORTED)
def test_an_exported_model_is_on_the_device_and_passes(name, precision, schedule, device, in_child):
    transform_wholly(EXPORTED[name])
    verdict = in_child(judge, EXPORTED[name], device, precision=precision, schedule=schedule)
    assert verdict.status == "passed", verdict.message


@needs_faults
@pytest.mark.parametrize(
    "name",
    [
        "nms_then_gather",
        "rfft_magnitude_to_mel",
        "scatter_nd_update",
        "float16_activations",
        "blockwise_int4_dense",
        "blockwise_embedding",
    ],
)
def test_a_model_with_rare_ops_is_on_the_device_and_passes(name, schedule, device, in_child):
    transform_wholly(FAULTS[name])
    verdict = in_child(judge, FAULTS[name], device, schedule=schedule)
    assert verdict.status == "passed", verdict.message


@pytest.mark.parametrize("name", sorted({"bert", "llama"} & {*EXPORTED}))
def test_a_transformer_passes_op_by_op_in_fp16(name, device, in_child):
    verdict = in_child(judge, EXPORTED[name], device, precision="fp16", op_by_op=True)
    assert verdict.status == "passed", verdict.message


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_a_case_that_broke_other_back_ends_passes(name, precision, device, in_child):
    verdict = in_child(judge, CASES[name], device, precision=precision)
    overflows = (name, precision) == ("sum_beyond_fp16_range", "fp16")
    assert verdict.status == ("mismatch" if overflows else "passed"), verdict.message


@needs_faults
@pytest.mark.parametrize(
    ("name", "precision", "status", "hazards"),
    [
        ("divided_index_gather_nd", "fp32", "passed", 0),
        ("select_odd_row_length", "fp16", "passed", 0),
        ("fc_int8_to_int16", "fp32", "disputed", 0),
        ("neg_int8_zero_point", "fp32", "disputed", 0),
        ("concat_fused_relu", "fp32", "disputed", 0),
        ("bmm_int8_to_int32_zp", "fp32", "passed", 0),
        ("attention_mask_minus_1e9", "fp16", "passed", 1),
    ],
)
def test_a_known_fault_has_its_right_verdict(name, precision, status, hazards, device, in_child):
    verdict = in_child(judge, FAULTS[name], device, precision=precision)
    assert (verdict.status, len(verdict.hazards)) == (status, hazards), verdict.message


def outputs_of(path, device, engine=None):
    """Ours and LiteRT's."""
    inputs = make_inputs(make_plan(read_model(path)), 0)
    model = (
        engine.load(transform_wholly(path), device) if engine else compile_model(path, device=device.index)
    )
    return model.run(inputs), CpuRunner(path, "xnnpack", 1).run(inputs)


@needs_faults
@pytest.mark.parametrize(
    ("name", "engine", "tolerance"),
    [
        ("divided_index_gather_nd", FP32[1], 0),
        ("blockwise_embedding", None, 1e-6),
        ("select_odd_row_length", FP16[0], 4e-3),
    ],
)
def test_a_known_fault_has_litert_s_values(name, engine, tolerance, device, in_child):
    for ours, theirs in zip(*in_child(outputs_of, FAULTS[name], device, engine), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


@needs_faults
def test_small_angles_beside_a_large_one(device):
    plan = make_plan(read_model(FAULTS["sin_cos"]))
    x = np.resize(np.float32([1.7e9, 1e-30, 1e-6, 1e-4, 0.3]), plan.input_shapes[0])
    results = compile_model(FAULTS["sin_cos"], device=device.index).run([x])
    np.testing.assert_allclose(results, CpuRunner(FAULTS["sin_cos"], "builtin_ref", 1).run([x]), atol=1e-6)


@needs_faults
@pytest.mark.parametrize("name", ["two_signatures_share_variable", "toy_llm_kv_cache_two_signatures_f32"])
def test_a_prefill_and_20_steps_of_decoding_agree_with_litert(name, device, schedule):
    """Caches that are inputs and outputs go from each call to the next."""
    path = FAULTS.get(name) or Path(ZOO) / "models" / f"{name}.tflite"
    model = read_model(path)
    prefill, decode = model.signatures
    sides = [(compile_model(path, device=device.index, schedule=schedule), {}), (Interpreter(str(path)), {})]
    for step, key in enumerate([prefill, *[decode] * 20]):
        plan = make_plan(model, PlanOptions(signature=key))
        drawn = dict(zip(plan.subgraph.inputs, make_inputs(plan, step), strict=True))
        inputs, results = {name: drawn[index] for name, index in model.signatures[key].inputs.items()}, []
        for side, caches in sides:
            results.append(side.get_signature_runner(key)(**inputs | caches))
            caches |= {name: results[-1][output] for name, output in CACHES.items() if name in inputs}
        ours, theirs = results
        assert ours.keys() == theirs.keys()
        for output, expected in theirs.items():
            assert_close(ours[output], expected, tolerance=1e-4)
