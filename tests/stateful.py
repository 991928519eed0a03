"""Table tests for models with state: several steps in a row, a reset, and the first steps again."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from models import ModelBuilder
from tester import SEED, add_case, assert_close, evaluate_graph, random_input
from tflgpu_core.planning._plan import make_plan
from tflgpu_core.planning._transform import transform
from tflgpu_core.runtime._compiled import CompiledModel
from tflgpu_core.runtime._interpreter import CpuRunner
from tflgpu_core.tflite._reader import read_model

STEPS = 8
STEPS_AFTER_RESET = 2


@dataclass
class SteppingCase:
    build: Callable
    inputs: Callable | None = None  # From a generator to one step's arrays.
    expected: Callable | None = None  # Gives a fresh function from one step's arrays to its outputs.
    kernel_set: str = "builtin"
    tolerance: float = 1e-4


class HostModel:
    """Runs as a compiled model does, on the NumPy evaluator."""

    def __init__(self, transformed):
        self._transformed, self._state = transformed, {}

    def run(self, inputs):
        return evaluate_graph(self._transformed, inputs, self._state)

    def reset(self):
        self._state.clear()


def transform_wholly(content):
    plan = make_plan(read_model(content))
    assert [(op.op, op.reasons) for op in plan.ops if not op.on_gpu] == []
    return transform(plan)


def _step_and_reset(model, steps):
    results = [model.run(inputs) for inputs in steps]
    model.reset()
    return results + [model.run(inputs) for inputs in steps[:STEPS_AFTER_RESET]]


def stepping_test(table, on_device=False):
    """On the device all the cases share one model, and so one build per schedule."""
    cases = {
        name: case if isinstance(case, SteppingCase) else SteppingCase(case) for name, case in table.items()
    }

    @functools.cache
    def alone(name):
        m, case, rng = ModelBuilder(), cases[name], np.random.default_rng(SEED + 1)
        content = m.build(*add_case(case, m))
        graph = read_model(content).subgraphs[0]
        steps = [
            case.inputs(rng) if case.inputs else [random_input(graph.tensors[i], rng) for i in graph.inputs]
            for _ in range(STEPS)
        ]
        return content, steps, [graph.tensors[i].quantization is not None for i in graph.outputs]

    @functools.cache
    def together(device, schedule):
        m = ModelBuilder()
        outputs = {name: add_case(case, m) for name, case in cases.items()}
        content = m.build(*(tensor for tensors in outputs.values() for tensor in tensors))
        model = CompiledModel(transform_wholly(content), device, schedule=schedule)
        steps = [[x for name in cases for x in alone(name)[1][step]] for step in range(STEPS)]
        runs = [iter(results) for results in _step_and_reset(model, steps)]
        return {name: [[next(run) for _ in tensors] for run in runs] for name, tensors in outputs.items()}

    def check(name, runs):
        case, (content, steps, quantised) = cases[name], alone(name)
        if case.expected:
            step = case.expected()
            wanted = [step(*inputs) for inputs in steps]
        else:
            wanted = list(map(CpuRunner(content, case.kernel_set, 1).run, steps))
        for actual, expected in zip(runs, wanted + wanted[:STEPS_AFTER_RESET], strict=True):
            for output in zip(actual, expected, quantised, strict=True):
                assert_close(*output, case.tolerance)

    @pytest.mark.parametrize("name", cases)
    def test_on_device(name, device, schedule):
        check(name, together(device, schedule)[name])

    @pytest.mark.parametrize("name", cases)
    def test_on_host(name):
        content, steps, _ = alone(name)
        check(name, _step_and_reset(HostModel(transform_wholly(content)), steps))

    return test_on_device if on_device else test_on_host
