"""Turns a table of small graphs into tests against LiteRT.

    CASES = {"odd channels": lambda m: m.op("RELU", m.input((2, 3, 5)))}
    test_agrees_with_litert = table_test(CASES)

All the cases of a table share one model, and so one build per schedule.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from models import ModelBuilder
from tflgpu_core.graph._interpret import interpret
from tflgpu_core.planning._plan import make_plan
from tflgpu_core.planning._transform import transform
from tflgpu_core.runtime._compiled import CompiledModel
from tflgpu_core.runtime._interpreter import CpuRunner
from tflgpu_core.tflite._model import DTYPES
from tflgpu_core.tflite._reader import read_model

SEED = 0


@dataclass
class Case:
    """For a case that needs more than its `build(m)`, which gives an output or a list of them."""

    build: Callable
    inputs: Callable | None = None  # From a generator to the arrays, where the default ones will not do.
    expected: Callable | None = None  # From the arrays to the outputs, where LiteRT lacks the op.
    kernel_set: str = "builtin_ref"


def random_input(tensor, rng):
    """Floats in ±4, quantised values over their whole range, and other integers from -9 to 9."""
    dtype = DTYPES[tensor.type]
    if dtype.kind == "f":
        return rng.uniform(-4, 4, tensor.shape).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(tensor.shape) < 0.5)
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max) if tensor.quantization else (max(limits.min, -9), 9)
    return np.asarray(rng.integers(low, high, tensor.shape, dtype, endpoint=True))


def assert_close(actual, expected, quantised=False, tolerance=1e-5):
    """Floats within `tolerance` of the largest value, quantised values within a step, the rest exactly."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=f"seed {SEED}")
    else:
        steps = np.abs(actual.astype(np.int64) - expected.astype(np.int64))
        assert steps.max(initial=0) <= quantised, f"seed {SEED}:\n{actual}\nis not\n{expected}"


def run_on_device(content, inputs, device, schedule=None, disabled_passes=()):
    plan = make_plan(read_model(content))
    assert [(op.op, op.reasons) for op in plan.ops if not op.on_gpu] == []
    return CompiledModel(transform(plan, disabled_passes), device, schedule=schedule).run(inputs)


def add_case(case, m):
    m.rng = np.random.default_rng(SEED)
    outputs = case.build(m)
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def table_test(table):
    cases = {name: case if isinstance(case, Case) else Case(case) for name, case in table.items()}

    @functools.cache
    def alone(name):
        m, case, rng = ModelBuilder(), cases[name], np.random.default_rng(SEED + 1)
        content = m.build(*add_case(case, m))
        graph = read_model(content).subgraphs[0]
        inputs = (
            case.inputs(rng) if case.inputs else [random_input(graph.tensors[i], rng) for i in graph.inputs]
        )
        return content, inputs, [graph.tensors[i].quantization is not None for i in graph.outputs]

    @functools.cache
    def together(device, schedule):
        m = ModelBuilder()
        outputs = {name: add_case(case, m) for name, case in cases.items()}
        content = m.build(*(tensor for tensors in outputs.values() for tensor in tensors))
        results = iter(
            run_on_device(content, [x for name in cases for x in alone(name)[1]], device, schedule)
        )
        return {name: [next(results) for _ in tensors] for name, tensors in outputs.items()}

    @pytest.mark.parametrize("name", cases)
    def test(name, device, schedule):
        case, (content, inputs, quantised) = cases[name], alone(name)
        wanted = (
            case.expected(*inputs) if case.expected else CpuRunner(content, case.kernel_set, 1).run(inputs)
        )
        for output in zip(together(device, schedule)[name], wanted, quantised, strict=True):
            assert_close(*output)

    return test


def evaluate_graph(transformed, inputs, state=None):
    """Runs a model of one partition by the IR's NumPy semantics. `state` holds its variables between runs."""
    plan, (graph,), (segment,) = transformed.plan, transformed.graphs, transformed.plan.segments
    state = {} if state is None else state
    given = dict(zip(plan.subgraph.inputs, inputs, strict=True))
    variables = [state.get(variable.name, variable.initial).copy() for variable in graph.variables]
    results = interpret(graph, [*(given[index] for index in segment.inputs), *variables])
    count = len(segment.outputs)
    state.update(zip((variable.name for variable in graph.variables), results[count:], strict=True))
    given.update(zip(segment.outputs, results[:count], strict=True))
    scope = plan.scope
    return [
        given[index].reshape(scope.shape(index))
        if index in given
        else scope.builder.static_data(scope.stored(index))
        for index in plan.subgraph.outputs
    ]
