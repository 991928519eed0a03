"""Table tests that need no device, so that a table can be as broad as it likes."""

import numpy as np
import pytest

from models import ModelBuilder
from tester import SEED, Case, assert_close, evaluate_graph, random_input
from tflgpu_core._errors import InvalidModelError
from tflgpu_core.planning._plan import make_plan
from tflgpu_core.planning._transform import transform
from tflgpu_core.runtime._interpreter import CpuRunner
from tflgpu_core.tflite._reader import read_model


def _content(build):
    m = ModelBuilder(SEED)
    outputs = build(m)
    return m.build(*(outputs if isinstance(outputs, list | tuple) else [outputs]))


def run_on_host(content, inputs):
    """Lowers and transforms a model, then evaluates its graph in NumPy."""
    plan = make_plan(read_model(content))
    assert [(op.op, op.reasons) for op in plan.ops if not op.on_gpu] == []
    return evaluate_graph(transform(plan), inputs)


def host_test(table):
    """Like `tester.table_test`, with the NumPy evaluator in the device's place."""

    @pytest.mark.parametrize("name", table)
    def test(name):
        case = table[name] if isinstance(table[name], Case) else Case(table[name])
        content, rng = _content(case.build), np.random.default_rng(SEED + 1)
        graph = read_model(content).subgraphs[0]
        inputs = (
            case.inputs(rng) if case.inputs else [random_input(graph.tensors[i], rng) for i in graph.inputs]
        )
        wanted = (
            case.expected(*inputs) if case.expected else CpuRunner(content, case.kernel_set, 1).run(inputs)
        )
        for actual, expected, index in zip(run_on_host(content, inputs), wanted, graph.outputs, strict=True):
            assert_close(actual, expected, graph.tensors[index].quantization is not None)

    return test


def error_test(table):
    """For a table from part of an error's message to a `build(m)` that provokes it."""

    @pytest.mark.parametrize("message", table)
    def test(message):
        content = _content(table[message])
        with pytest.raises(InvalidModelError) as caught:
            make_plan(read_model(content))
        assert message in str(caught.value)

    return test


def refusal_test(table):
    """For a table from part of a reason to a `build(m)` whose last op is left to the CPU for it."""

    @pytest.mark.parametrize("reason", table)
    def test(reason):
        op = make_plan(read_model(_content(table[reason]))).ops[-1]
        assert not op.on_gpu
        assert reason in " ".join(op.reasons)

    return test
