"""Turns a table of small graphs into tests against LiteRT.

    CASES = {"odd channels": lambda m: m.op("RELU", m.input((2, 3, 5)))}
    test_agrees_with_litert = table_test(CASES)

Every table runs on the device in both schedules and both precisions, many cases to a build. `make test` runs
the fp32 half of a `table_test` and the NumPy evaluator for a `host_test`; the rest is the slow device tier.
Unless a device is chosen, its gpu schedule runs each case once, as one of the families of GPUs would.
A case whose ops are all exact must equal the `xnnpack` kernel set, if that runs it.
"""

import functools
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytest

from engines import AS_FAMILIES, FP16, FP32, HOST, stored_inside, to_half, transform_wholly
from models import ModelBuilder
from tflgpu_core.errors import InterpreterError
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.model import DTYPES
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.exactness import is_exact, is_imitated_here

SEED = 0
CASES_PER_BUILD = 96
CASES_PER_FAMILY = 32
STEPS_AFTER_RESET = 2
# Of the largest value. Each weight and each result is rounded by up to 5e-4, and a case has a few in a row.
HALF_TOLERANCE = 4e-3


@dataclass
class Case:
    """For a case that needs more than its `build(m)`, which gives an output or a list of them."""

    build: Callable
    inputs: Callable | None = None  # From a generator to the arrays, where the default ones will not do.
    expected: Callable | None = None  # From the arrays to the outputs, where LiteRT lacks the op.
    kernel_set: str = "builtin_ref"
    tolerance: float = 1e-5
    half_floor: float = 0  # An error that fp16 may have however small the result is.

    def reference(self):
        """A fresh function from one step's arrays to its outputs."""
        return self.expected


def random_input(tensor, rng):
    """Floats in ±4, quantised values over their whole range, and other integers from -9 to 9."""
    dtype = DTYPES[tensor.type]
    if dtype.kind == "f":
        return rng.uniform(-4, 4, tensor.shape).astype(dtype)
    if dtype.kind == "c":
        return np.asarray(rng.uniform(-4, 4, tensor.shape) + 1j * rng.uniform(-4, 4, tensor.shape), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(tensor.shape) < 0.5)
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max) if tensor.quantization else (max(limits.min, -9), 9)
    return np.asarray(rng.integers(low, high, tensor.shape, dtype, endpoint=True))


def assert_close(actual, expected, quantised=False, tolerance=1e-5, floor=0):
    """Floats within `tolerance` of the largest value, quantised values within a step, the rest exactly."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        allowed = max(floor, tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, err_msg=f"seed {SEED}")
    else:
        steps = np.abs(actual.astype(np.int64) - expected.astype(np.int64))
        assert steps.max(initial=0) <= quantised, f"seed {SEED}:\n{actual}\nis not\n{expected}"


def add_case(case, m):
    m.rng = np.random.default_rng(SEED)
    outputs = case.build(m)
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


@dataclass
class _Example:
    """A case's inputs and right outputs at each step, and its tensors."""

    inputs: list
    outputs: list
    may_be_off: list  # For each output, whether by a step.
    in_half: list  # For each input and then each output, whether a half can hold it.


def _example(case, steps, precision):
    m, rng = ModelBuilder(), np.random.default_rng(SEED + 1)
    content = m.build(*add_case(case, m))
    model = read_model(content)
    graph, rounded = model.subgraphs[0], to_half if precision == "fp16" else np.asarray
    inputs = [
        case.inputs(rng)
        if case.inputs
        else [rounded(random_input(graph.tensors[i], rng)) for i in graph.inputs]
        for _ in range(steps)
    ]
    quantised = [graph.tensors[i].quantization is not None for i in graph.outputs]
    must_equal = not case.expected and any(quantised) and _is_exact(model)
    if case.expected:
        reference = case.reference()
        outputs = [reference(*arrays) for arrays in inputs]
    else:
        try:
            outputs = list(
                map(CpuRunner(content, "xnnpack" if must_equal else case.kernel_set, 1).run, inputs)
            )
        except InterpreterError:
            if not must_equal:
                raise
            must_equal, outputs = False, list(map(CpuRunner(content, case.kernel_set, 1).run, inputs))
    in_half = [
        values.dtype == np.float32 and np.allclose(to_half(values), values, tolerance, 0, equal_nan=True)
        for runs, tolerance in ((inputs, 0), (outputs, 2**-10))
        for values in map(np.array, zip(*runs, strict=True))
    ]
    return _Example(inputs, outputs, [each and not must_equal for each in quantised], in_half)


def _is_exact(model):
    """Whether every op claims to give LiteRT's very bits on this machine."""
    plan = make_plan(model)
    return is_imitated_here() and bool(plan.scope.exact) and all(is_exact(plan, op) for op in plan.device_ops)


def _batches(names, size):
    return [tuple(names[first : first + size]) for first in range(0, len(names), size)]


def _as_families(names):
    """The families take turns at the cases, since each at all of them takes hours. Every third is in fp16."""
    if os.environ.get("TFLGPU_TEST_FAMILIES") == "all":
        return dict.fromkeys(AS_FAMILIES, _batches(names, CASES_PER_BUILD))
    turns = {}
    for precision, own in (("fp16", names[::3]), ("fp32", [name for i, name in enumerate(names) if i % 3])):
        for turn, batch in enumerate(_batches(own, CASES_PER_FAMILY), zlib.crc32(repr(own[:1]).encode())):
            engine = replace(AS_FAMILIES[turn % len(AS_FAMILIES)], precision=precision)
            turns.setdefault(engine, []).append(batch)
    return turns


def _plan(names, quick, slow):
    """The batches of cases for each engine. PoCL takes five times as long over the gpu schedule's kernels."""
    batches = {each: _batches(names, 1 if each == HOST else CASES_PER_BUILD) for each in (*quick, *slow)}
    if slow and not os.environ.get("TFLGPU_TEST_DEVICE"):  # A chosen device gets every case, as itself.
        batches = {each: batches[each] for each in batches if each in quick or each.schedule != "gpu"}
        batches |= _as_families(names)
    return batches


def engines_test(cases, quick, steps=1, slow=FP32 + FP16):
    """Runs the cases on the `quick` engines, and on the other `slow` ones in the slow tier.

    After several `steps` in a row, the model is reset and runs the first ones again.
    """
    names, again = list(cases), STEPS_AFTER_RESET * (steps > 1)

    @functools.cache
    def example(name, precision):
        return _example(cases[name], steps, precision)

    @functools.cache
    def run_together(batch, engine, device):
        m, outputs, in_half = ModelBuilder(), {}, set()
        examples = [example(name, engine.precision) for name in batch]
        for name, each in zip(batch, examples, strict=True):
            first = len(m.table.inputs)
            outputs[name] = add_case(cases[name], m)
            edges = [*m.table.inputs[first:], *(tensor.index for tensor in outputs[name])]
            in_half.update(index for index, fits in zip(edges, each.in_half, strict=True) if fits)
        transformed = transform_wholly(m.build(*(tensor for name in batch for tensor in outputs[name])))
        if engine.precision == "fp16":
            transformed = stored_inside(transformed, in_half)
        model = engine.load(transformed, device)
        inputs = [[x for each in examples for x in each.inputs[step]] for step in range(steps)]
        runs = [iter(model.run(arrays)) for arrays in inputs]
        model.reset()
        runs += (iter(model.run(arrays)) for arrays in inputs[:again])
        return {name: [[next(run) for _ in outputs[name]] for run in runs] for name in batch}

    batches = _plan(names, quick, slow)
    rows = [
        pytest.param(
            name, batch, engine, id=f"{engine}-{name}", marks=[pytest.mark.slow] * (engine not in quick)
        )
        for engine in batches
        for batch in batches[engine]
        for name in batch
    ]

    @pytest.mark.parametrize(("name", "batch", "engine"), rows)
    def test(name, batch, engine, device):
        wanted = example(name, engine.precision)
        tolerance = max(cases[name].tolerance, HALF_TOLERANCE * (engine.precision == "fp16"))
        runs = zip(
            run_together(batch, engine, device)[name], wanted.outputs + wanted.outputs[:again], strict=True
        )
        for actual, expected in runs:
            for output in zip(actual, expected, wanted.may_be_off, strict=True):
                assert_close(*output, tolerance, cases[name].half_floor * (engine.precision == "fp16"))

    test.cases = cases
    return test


def as_cases(table, kind=Case):
    return {name: case if isinstance(case, kind) else kind(case) for name, case in table.items()}


def table_test(table):
    return engines_test(as_cases(table), FP32)
