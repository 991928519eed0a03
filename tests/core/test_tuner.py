"""Kernels really run. The clock is scripted by a mark in each candidate, so no test depends on speed."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from models import ModelBuilder
from tflgpu_core import TflgpuError, compile_model
from tflgpu_core.targets.opencl.runtime.executor import Executor, Timed
from tflgpu_core.targets.opencl.runtime.program import Program
from tflgpu_core.targets.opencl.tuning import tuner
from tflgpu_core.targets.opencl.tuning.trial import Trial, agrees
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_kernels.schedules.kernel import NAME
from tflgpu_kernels.schedules.problem import Problem

X = np.random.default_rng(0).uniform(-1, 1, (12, 8)).astype(np.float32)
REAL_KERNEL = Problem.kernel


def products(*widths):
    m = ModelBuilder()
    y = m.input(X.shape)
    for width in widths:
        y = m.op("FULLY_CONNECTED", y, m.random((width, y.shape[1])), m.random((width,)), shape=(12, width))
    return m.build(y)


def sound(kernel):
    return kernel


def unbuildable(kernel):
    return replace(kernel, source=kernel.source + "\nnot OpenCL C")


def unlaunchable(kernel):
    return replace(kernel, local_size=(1 << 20,) * len(kernel.local_size))


def wrong(kernel):
    return replace(kernel, arguments=tuple(a if isinstance(a, int) else -a for a in kernel.arguments))


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLGPU_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning"


@pytest.fixture
def offer(monkeypatch):
    """Sets the candidates beside the default, which takes 100: pairs of a time and a change to it."""

    def offer(*candidates):
        def kernel(problem, choice=0):
            default = replace(REAL_KERNEL(problem), choices=1 + len(candidates))
            if not choice:
                return default
            time, change = candidates[choice - 1]
            return change(replace(default, source=f"{default.source}\ntypedef int {NAME}_takes_{time};\n"))

        monkeypatch.setattr(Problem, "kernel", kernel)

    def time_kernels(executor, *_):
        return {call: Timed(1, time_of(call.kernel.source)) for call in executor.code.calls}

    monkeypatch.setattr(Executor, "time_kernels", time_kernels)
    return offer


def time_of(source):
    return int(next(iter(re.findall(r"_takes_(\d+)", source)), 100))


@pytest.fixture
def compiled(device):
    def compiled(tune, content=None, **keywords):
        content = content or products(32)
        model = compile_model(content, device=device.index, tune=tune, **keywords)
        (expected,) = CpuRunner(content, "builtin", 1).run([X])
        np.testing.assert_allclose(model.run([X])[0], expected, rtol=1e-4, atol=1e-5)
        return SimpleNamespace(source=model._executable.source, **vars(model._executable.info))

    return compiled


def test_the_fastest_sound_candidate_wins_and_applies_only_when_asked_for(offer, compiled):
    offer((80, sound), (1, unbuildable), (2, wrong), (3, unlaunchable), (50, sound))
    assert time_of(compiled(0).source) == 100
    tuned = compiled(600)
    assert (time_of(tuned.source), tuned.tuned_kernels) == (50, 1)
    assert compiled(0) == tuned
    untuned = compiled(False)
    assert (time_of(untuned.source), untuned.tuned_kernels) == (100, 0)


def test_a_slight_gain_is_not_kept_nor_sought_again(offer, compiled, monkeypatch):
    offer((97, sound))
    assert compiled(600).tuned_kernels == 0
    monkeypatch.delattr(Trial, "fastest")
    assert compiled(600).tuned_kernels == 0


def test_a_winner_is_void_once_the_candidates_the_driver_or_its_record_change(
    offer, compiled, store, monkeypatch
):
    offer((50, sound))
    assert compiled(600).tuned_kernels == 1
    offer((200, sound))
    assert compiled(0).tuned_kernels == 0
    offer((50, sound))
    with monkeypatch.context() as patch:
        patch.setattr(cl.Device, "driver_version", "newer")
        assert compiled(0).tuned_kernels == 0
    assert compiled(0).tuned_kernels == 1
    (record,) = store.iterdir()
    record.write_bytes(record.read_bytes()[:-3])
    assert compiled(0).tuned_kernels == 0


def test_the_budget_goes_to_the_slowest_problem_and_the_next_search_goes_on(offer, compiled, monkeypatch):
    offer((50, sound))
    searched, time_calls = [], Program.time_calls
    monkeypatch.setattr(Program, "time_calls", lambda self: {call: call.flops for call in time_calls(self)})
    monkeypatch.setattr(
        Trial, "fastest", lambda self, *_: searched.append(self._problem.primitive.shape) or 0
    )
    monkeypatch.setattr(tuner, "perf_counter", lambda: len(searched))  # A batch takes a second.
    for widths in ([64], [64, 32], [64, 32]):
        compiled(1, products(32, 64))
        assert [shape[-1] for shape in searched] == widths


def test_the_schedules_own_candidates_keep_the_result(compiled, store):
    compiled(600, schedule="cpu")
    assert len(list(store.iterdir())) == 1


@pytest.mark.parametrize("error", [0, 1])
def test_a_candidate_for_a_product_of_integers_must_be_equal(error, offer, device, m, monkeypatch):
    run = Trial._run

    def one_value_off(trial, choice):
        result = run(trial, choice).copy()
        result.flat[0] ^= error * choice
        return result

    monkeypatch.setattr(Trial, "_run", one_value_off)
    offer((50, sound))
    x, weights = m.input((64, 8), "int8", quant=(0.1, 3)), m.random((32, 8), "int8", quant=(0.005, 0))
    model = compile_model(m.build(m.op("FULLY_CONNECTED", x, weights, None)), device=device.index, tune=600)
    assert model._executable.info.tuned_kernels == 1 - error


def test_agreement_allows_rounding_and_nothing_else():
    expected = np.linspace(-1, 1, 4000)

    def changed(by, where=7):
        found = expected.copy()
        found[where] += by
        return agrees(found, expected, 1e-4)

    assert changed(1e-6, slice(None)) and changed(2 / 255)
    assert not (changed(0.1) or changed(np.nan) or changed(2 / 255, slice(100)))
    assert not agrees(np.zeros(9), np.zeros(9), 1e-4)


@pytest.mark.parametrize("tune", [-1, float("nan"), "yes", None])
def test_a_bad_budget_is_refused(tune):
    with pytest.raises(TflgpuError, match="number of seconds"):
        compile_model(products(32), tune=tune)
