"""The real models whose ops are all integer give the default kernel set's very outputs."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from test_model_suites import EXPORTED
from test_public_zoo import SEEDS, path_of, runnable_models
from tflgpu_core.inputs.steps import validation_steps
from tflgpu_core.options import BuildOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.exactness import computes_in_integers, is_imitated_here
from tflgpu_core.validation.reference import run_reference, run_steps

MODELS = {name: path_of(name) for name in runnable_models()} | EXPORTED
# These have float arithmetic too.
MIXED = ("movenet_lightning_int8", "traffic_convlstm_ssd_uint8")
INTEGER = [name for name in MODELS if name.endswith(("int8", "ai8")) and name not in MIXED]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not is_imitated_here(), reason="LiteRT rounds otherwise here"),
]


def unequal_steps(path, schedule, device):
    plan = make_plan(read_model(path))
    assert computes_in_integers(plan) and all(op.on_gpu for op in plan.ops)
    compiled, unequal = OpenCl(device, BuildOptions(schedule=schedule)).load(plan), []
    for seed in SEEDS:
        steps = validation_steps(plan, seed)
        expected = run_reference(plan, steps, "xnnpack").outputs
        for run in run_steps(compiled, steps, plan.is_stateful):
            if not all(map(np.array_equal, run.outputs, expected[run.step])):
                unequal.append((seed, run.step))
    return unequal


@pytest.mark.parametrize("name", INTEGER)
def test_the_outputs_equal_xnnpacks(name, schedule, device):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # So that a native crash ends no other test.
        assert pool.submit(unequal_steps, MODELS[name], schedule, device).result() == []
