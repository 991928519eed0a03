"""Launches one by one: loops, flushes, pinned transfers and recordings.

TFLGPU_TEST_RECORDING is set where the device has `cl_khr_command_buffer`, as `make test-pocl` does.
"""

import os
from collections import Counter
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from engines import transform_wholly
from loops import keras_lstm, while_
from tflgpu_core.graph.interpret import interpret
from tflgpu_core.targets.opencl.runtime import command_buffers, direct
from tflgpu_core.targets.opencl.runtime.devices import open_device
from tflgpu_core.targets.opencl.runtime.program import Program, traits_of
from tflgpu_kernels.schedules import loop
from tflgpu_kernels.schedules.families import FAMILIES

RECORDS = bool(os.environ.get("TFLGPU_TEST_RECORDING"))


@pytest.fixture
def driver_calls(monkeypatch):
    """The names of the calls that reach the driver, in their order."""
    calls = []
    for owner, name in (
        (cl, "enqueue_nd_range_kernel"),
        (cl, "enqueue_map_buffer"),
        (cl.CommandQueue, "flush"),
    ):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *given, name=name, real=real: calls.append(name) or real(*given)
        )
    return calls


@pytest.fixture
def unrecorded(monkeypatch):
    monkeypatch.setattr(direct, "record", lambda *_: None)


@pytest.fixture
def step_by_step(monkeypatch):
    monkeypatch.setitem(loop._FLOPS_PER_LAUNCH, "gpu", -1)


def load(content, device, **changes):
    """Gives a function that runs the model on fresh inputs, and checks its outputs."""
    (graph,), opened, rng = transform_wholly(content).graphs, open_device(device), np.random.default_rng(0)
    (executor,) = Program([graph], opened, replace(traits_of(opened, "gpu"), **changes), "fp32").executors

    def run(*given):
        inputs = list(given) or [rng.uniform(-1, 1, each.shape).astype(each.dtype) for each in graph.inputs]
        outputs = executor.run(inputs)
        for found, expected in zip(outputs, interpret(graph, inputs), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
        return outputs

    return run


def halving(m):
    """Until the value is below 1."""
    x = m.input((1,))
    return m.build(
        *while_(m, [x], lambda g, x: g.op("GREATER", x, 1.0, dtype="bool"), lambda g, x: g.op("MUL", x, 0.5))
    )


@pytest.mark.parametrize(("steps", "launches"), [(3, 1), (4, 2), (11, 4)])
def test_a_loop_in_one_kernel_is_cut_into_launches(
    m, device, monkeypatch, driver_calls, unrecorded, steps, launches
):
    monkeypatch.setattr("tflgpu_core.targets.opencl.codegen._one_kernel.steps_per_launch", lambda *_: 3)
    run = load(m.build(*keras_lstm(m, steps)), device)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", naming(driver_calls, cl.enqueue_nd_range_kernel))
    run(), run()
    assert driver_calls.count("loop") == 2 * launches


@pytest.mark.parametrize("cut", ["steps", "slices"])
def test_each_part_of_a_cut_launch_is_submitted_alone(m, device, monkeypatch, driver_calls, cut):
    """A watchdog times a submission, however many launches it holds."""
    if cut == "steps":
        monkeypatch.setattr("tflgpu_core.targets.opencl.codegen._one_kernel.steps_per_launch", lambda *_: 3)
        content, kind = m.build(*keras_lstm(m, 14)), "loop"
    else:
        monkeypatch.setattr(direct, "_MAX_FLOPS_PER_CORE", 1)
        content, kind = m.build(m.op("NEG", m.input((5, 512)))), "map"
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", naming(driver_calls, cl.enqueue_nd_range_kernel))
    load(content, device, compute_units=1)()
    calls = [name for name in driver_calls if name != "enqueue_nd_range_kernel"]
    following = [after for name, after in zip(calls, [*calls[1:], None], strict=True) if name == kind]
    assert len(following) >= 5
    assert set(following) == {"flush"}


def naming(calls, launch):
    return lambda queue, kernel, *rest: (
        calls.append(kernel.function_name.split("_")[0]) or launch(queue, kernel, *rest)
    )


@pytest.mark.parametrize(("flops", "stages", "most"), [(0, 0, 20_000), (100, 3, 10_000), (1 << 20, 4, 200)])
def test_100_000_steps_are_never_one_launch(flops, stages, most):
    assert most // 4 < loop.steps_per_launch(flops, stages) <= most


@pytest.mark.parametrize("family", ["mali", "adreno", "nvidia"])
def test_a_phone_s_driver_is_flushed_as_it_goes(m, device, driver_calls, unrecorded, step_by_step, family):
    run = load(m.build(*keras_lstm(m, 30)), device, family=FAMILIES[family])
    driver_calls.clear()
    run()
    between = "".join(name[0] for name in driver_calls).split("f")
    assert max(map(len, between)) == (FAMILIES[family].flush_period or len(driver_calls)) >= 16


@pytest.mark.parametrize("has_own_memory", [False, True])
def test_a_card_s_transfers_go_through_memory_that_is_mapped_once(m, device, driver_calls, has_own_memory):
    run = load(m.build(*keras_lstm(m)), device, has_own_memory=has_own_memory)
    first = run()
    kept = [each.copy() for each in first]
    run()
    assert driver_calls.count("enqueue_map_buffer") == has_own_memory
    assert all(map(np.array_equal, first, kept))


def test_pinned_memory_takes_scalars_and_empty_tensors(m, device):
    scalar, empty = m.input(()), m.input((0, 3))
    joined = m.op("CONCATENATION", empty, m.input((2, 3)), shape=(2, 3))
    outputs = load(m.build(m.op("NEG", scalar, shape=()), joined), device, has_own_memory=True)()
    assert sorted(each.size for each in outputs) == [1, 6]


def test_a_loop_that_depends_on_data_prepares_each_kind_of_step_once(m, device, monkeypatch):
    run, prepare, counts = load(halving(m), device), direct.DirectLauncher.prepare, Counter()
    monkeypatch.setattr(
        direct.DirectLauncher, "prepare", lambda *given: counts.update("p") or prepare(*given)
    )
    for start in (1e6, 3e6, 0.5, 1e30, 3.0):
        (found,) = run(np.array([start], np.float32))
        assert 0.5 <= found.item() <= 1
    assert counts["p"] <= 5  # The start, and an even and an odd step and ending.


def test_launches_are_replayed_where_the_driver_records_them(m, device, driver_calls, step_by_step):
    run = load(m.build(*keras_lstm(m, 200)), device)
    driver_calls.clear()
    run(), run(), run()
    launches = driver_calls.count("enqueue_nd_range_kernel")
    assert launches < 30 if RECORDS or command_buffers._working_api(open_device(device)) else launches > 1800


@pytest.mark.skipif(not RECORDS, reason="TFLGPU_TEST_RECORDING is not set")
@pytest.mark.parametrize("call", ["launch", "finalize", "enqueue"])
def test_a_recording_that_the_driver_refuses_is_launched_one_by_one(
    m, device, driver_calls, monkeypatch, step_by_step, call
):
    failing = command_buffers._working_api(open_device(device))._replace(**{call: lambda *_: -5})
    monkeypatch.setattr(command_buffers, "_working_api", lambda _: failing)
    load(m.build(*keras_lstm(m, 20)), device)()
    assert driver_calls.count("enqueue_nd_range_kernel") > 60


@pytest.mark.skipif(not RECORDS, reason="TFLGPU_TEST_RECORDING is not set")
def test_a_driver_that_replays_wrongly_is_found_out(device):
    opened = open_device(device)
    api = command_buffers._working_api(opened)
    assert command_buffers._replays_rightly(api, opened)
    assert not command_buffers._replays_rightly(api._replace(enqueue=lambda *_: 0), opened)
