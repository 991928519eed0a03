import itertools
import subprocess
import time
from contextlib import ExitStack
from functools import partial

from tflgpu_core.targets.timing import alternate, core_share, take_turn
from tflgpu_core.workers.resources import usable_cores


def time_alternating(runners, seconds):
    return alternate({name: partial(take_turn, run) for name, run in runners.items()}, seconds)


def test_runners_take_turns_and_are_timed_apart():
    calls = []

    def runner(name, seconds):
        return lambda: (calls.append(name), time.sleep(seconds))

    timings = time_alternating({"quick": runner("quick", 0.001), "slow": runner("slow", 0.02)}, 0.3)
    assert [name for name, _ in itertools.groupby(calls)] == ["quick", "slow"] * 5
    assert 1 <= timings["quick"].min_ms < 20 <= timings["slow"].min_ms
    for name, timing in timings.items():
        assert timing.min_ms <= timing.median_ms <= timing.p90_ms and timing.iqr_ms >= 0
        assert 5 <= timing.runs <= calls.count(name) - 5


def test_the_first_run_of_each_turn_is_not_counted():
    delays = itertools.cycle([0.1, 0])
    (timing,) = time_alternating({"cold": lambda: time.sleep(next(delays))}, 0).values()
    assert timing.runs == 5 and timing.median_ms < 100


def test_other_programs_take_their_share_of_a_core():
    with ExitStack() as stack:
        for _ in range(8 * usable_cores()):
            stack.callback(stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"])).kill)
        assert 0 < core_share(0.3) < 0.5
