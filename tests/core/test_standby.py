"""Short runs by a worker that stands by."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from loops import assign, handle, read
from models import ModelBuilder
from tflgpu_core import TflgpuError, compile_model
from tflgpu_core.targets.opencl.runtime import standby
from tflgpu_core.targets.opencl.runtime.standby import Standby

ONES = [np.ones(20_000, np.float32)]  # Enough for the workers to share.


@pytest.fixture
def counter(device):
    """Adds its input to a variable, so a run that is lost or repeated shows."""
    m = ModelBuilder()
    x, variable = m.input(ONES[0].shape), handle(m, "total")
    first = m.subgraph()
    assign(first, handle(first, "total"), first.constant(0 * ONES[0]))
    first.finish()
    m.op("CALL_ONCE", outputs=0, init_subgraph_index=first.index)
    total = m.op("ADD", read(m, variable, m.tensor(x.shape)), x, shape=x.shape)
    assign(m, variable, total)
    model = compile_model(m.build(total), device=device.index)
    if not model._executable.generated.assembly.traits.dispatched:
        pytest.skip("the device has no dispatcher")
    return model


def count(model):
    (total,) = model.run(ONES)
    assert total.min() == total.max()
    return total[0]


@pytest.mark.parametrize("patience", [1.0, 0.0], ids=["polling", "sleeping"])
def test_each_run_is_done_once_at_any_pace(counter, monkeypatch, patience):
    monkeypatch.setattr(standby, "_SHORT_SECONDS", patience)
    monkeypatch.setattr(Standby, "_race", Standby._alone)
    for run in range(300):
        resume = time.perf_counter() + run * 0.5e-6  # Before, as and after the worker leaves.
        while time.perf_counter() < resume:
            pass
        assert count(counter) == run + 1
    counter.reset()
    assert count(counter) == 1


def test_threads_and_changes_of_the_way_lose_no_run(counter, monkeypatch):
    monkeypatch.setattr(standby, "_SHORT_SECONDS", 1.0)
    monkeypatch.setattr(standby, "_RUNS_BETWEEN_RACES", 3)
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(count, [counter] * 200)) == list(range(1, 201))


def test_an_interrupted_run_leaves_the_model_usable(counter, monkeypatch):
    def interrupted(self, queue):
        self._board[standby.BELL] += 1
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Standby, "_race", interrupted)
        count(counter)
    assert [count(counter) for _ in range(30)] == list(range(1, 31))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_takes_no_run(counter):
    def child():
        with pytest.raises(TflgpuError, match="forked"):
            count(counter)

    assert count(counter) == 1
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert (process.exitcode, count(counter)) == (0, 2)
