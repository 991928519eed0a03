"""Real models against the CPU. TFLGPU_TEST_ZOO names a folder with inventory.csv and models/."""

import csv
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import pytest

from tflgpu_core._errors import InterpreterError
from tflgpu_core.planning._plan import make_plan
from tflgpu_core.planning._transform import transform
from tflgpu_core.runtime._compiled import CompiledModel
from tflgpu_core.runtime._interpreter import KERNEL_SETS
from tflgpu_core.tflite._reader import read_model
from tflgpu_core.validation._inputs import make_inputs
from tflgpu_core.validation._reference import run_reference
from tflgpu_core.validation._verdict import validate

ZOO = os.environ.get("TFLGPU_TEST_ZOO")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ZOO, reason="TFLGPU_TEST_ZOO is not set")]

# The file's own shape, a picture of one pixel, would check nothing.
INPUT_SHAPES = {"op_dilated_conv_dynamic_f32": [(1, 64, 64, 3)]}


def runnable_models():
    if not ZOO:
        return []
    with Path(ZOO, "inventory.csv").open(newline="") as file:
        return [
            row["name"] for row in csv.DictReader(file) if row["in_folder"] == row["cpu_runs_it"] == "True"
        ]


def judge(name, device):
    """A verdict for each signature."""

    def build(plan):
        return CompiledModel(transform(plan), device)

    model, verdicts = read_model(Path(ZOO, "models", f"{name}.tflite")), []
    for signature in model.signatures or [None]:
        plan = make_plan(model, signature=signature, input_shapes=INPUT_SHAPES.get(name))
        inputs, references = make_inputs(plan, 0), []
        for kernel_set in KERNEL_SETS:
            with suppress(InterpreterError):
                references.append(run_reference(plan, inputs, kernel_set))
        verdicts.append(validate(build(plan), plan, inputs, references, precision="fp32", recompile=build))
    return verdicts


@pytest.mark.parametrize("name", runnable_models())
def test_the_model_agrees_with_the_cpu(name, device):
    # In a child, so that a native crash fails this test alone.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        verdicts = pool.submit(judge, name, device).result()
    for verdict in verdicts:
        assert verdict.comparisons and all(item.passed for item in verdict.comparisons), verdict.message


def test_feed_forward_models_are_wholly_on_the_device():
    with Path(ZOO, "inventory.csv").open(newline="") as file:
        recurrent = {row["name"] for row in csv.DictReader(file) if row["recurrent"]}
    plans = {
        name: make_plan(
            read_model(Path(ZOO, "models", f"{name}.tflite")), input_shapes=INPUT_SHAPES.get(name)
        )
        for name in set(runnable_models()) - recurrent
    }
    partial = [name for name, plan in plans.items() if plan.coverage.gpu_ops < plan.coverage.total_ops]
    assert partial == ["op_dynamic_shapes_f32"]  # One of its shapes depends on data.
