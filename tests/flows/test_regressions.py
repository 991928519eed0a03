"""The gate's rules of judgement."""

import pickle

import numpy as np
import pytest

from nights import Nights, timed
from tflgpu_flows.config.settings import GateSettings
from tflgpu_flows.regressions.decisions import record_decision
from tflgpu_flows.regressions.latency import latency_limits
from tflgpu_flows.results.store import Store

POCL = {"device": "pthread", "device_kind": "cpu"}
OTHER_FILE = {"sha256": "b" * 64}
GOOD = {"latency": timed(1.0), "peer": {}}
BAD = {
    "status": GOOD | {"status": "mismatch"},
    "ops": GOOD | {"on_cpu": (2,)},
    "error": GOOD | {"error": 0.5},
    "latency": GOOD | {"latency": timed(1.5)},
    "peer": GOOD | {"peer": {"status": "crashed"}},
    "vanished": None,
}


@pytest.fixture
def nights(tmp_path):
    return Nights(tmp_path)


def zoo(model):
    return {"other": GOOD} | ({} if model is None else {"m": model})


def accept_all(nights):
    found = nights.compare()
    record_decision(nights.store, "accept", found.series, found.head, found.regressions)


@pytest.mark.parametrize("kind", BAD)
def test_a_regression_stands_until_it_is_fixed(nights, kind):
    nights.add(zoo(GOOD))
    for _ in range(3):
        assert nights.raised(zoo(BAD[kind])) == [("m", kind)]
    assert nights.compare().regressions[0].since == nights.ids[1]
    assert not nights.compare(base=nights.ids[1]).tripped
    assert nights.raised(zoo(GOOD)) == []
    assert [change.kind for change in nights.compare().fixes] == [kind]
    nights.add(zoo(GOOD))
    assert nights.compare().fixes == ()


@pytest.mark.slow
@pytest.mark.parametrize("kind", BAD)
def test_an_acceptance_ends_a_regression_but_not_its_return(nights, kind):
    nights.add(zoo(GOOD))
    nights.add(zoo(BAD[kind]))
    accept_all(nights)
    found = nights.compare()
    assert not found.tripped and [change.kind for change in found.accepted] == [kind]
    nights.add(zoo(BAD[kind]))
    found = nights.compare()
    assert found.regressions + found.accepted + found.fixes == ()
    nights.add(zoo(GOOD))
    nights.add(zoo(GOOD))
    assert nights.raised(zoo(BAD[kind])) == [("m", kind)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", BAD)
def test_a_pin_holds_the_baseline_still(nights, kind):
    nights.add(zoo(GOOD))
    pinned = nights.add(zoo(BAD[kind]))
    record_decision(nights.store, "pin", "zoo", pinned)
    if kind != "vanished":  # A model that is added after the pin has a history of its own.
        nights.add(zoo(GOOD))
    assert nights.raised(zoo(BAD[kind])) == []
    assert nights.compare().base == pinned
    record_decision(nights.store, "pin", "zoo", nights.ids[0])
    assert [change.kind for change in nights.compare().regressions] == [kind]


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        ({}, {"status": "inconclusive"}, ["status"]),
        ({"status": "mismatch"}, {"status": "mismatch"}, []),
        ({"status": "mismatch"}, {"status": "crashed"}, ["status"]),
        ({"status": "mismatch"}, {"status": "invalid", "expected_status": "invalid"}, []),
        ({"status": "crashed"}, {"status": "cpu_only"}, []),
        ({}, {"status": "invalid", "total_ops": None, "gpu_ops": None, "sha256": None}, ["status"]),
        (None, {"status": "error"}, ["status"]),
        (None, {"status": "error", "expected_status": "error"}, []),
        (None, {"status": "cpu_only"}, []),
        ({"on_cpu": (1,)}, {"on_cpu": (2,)}, ["ops"]),
        ({"on_cpu": (1, 2)}, {"on_cpu": (2,)}, []),
        ({"on_cpu": (1,)}, {"on_cpu": (2,)} | OTHER_FILE, []),
        ({}, {"total_ops": 3, "gpu_ops": 3} | OTHER_FILE, []),
        ({"error": 1e-6}, {"error": 1e-3}, []),
        ({"error": 0.3}, {"error": 0.6}, []),
        ({"error": 0.0}, {"error": 0.6}, ["error"]),
        ({"error": 0.0, "steps": 0.0}, {"error": 0.6, "steps": 1.0}, []),
        ({}, {"error": float("nan")}, []),
        ({}, {"error": 0.6} | OTHER_FILE, []),
        ({}, {"error": 9.0, "status": "mismatch"}, ["status"]),
        (GOOD, GOOD | {"peer": {"on_cpu": (1,)}}, ["peer"]),
        ({"peer": {"on_cpu": (1,)}}, {"peer": {"on_cpu": (1, 2), "error": 0.9}}, []),
        (None, {"peer": {"status": "crashed"}}, []),
        (None, {"on_cpu": (1,), "require_gpu": True}, ["status"]),
        (GOOD, {}, []),
    ],
)
def test_what_counts_as_worse(nights, before, after, kinds):
    nights.add(zoo(before))
    assert nights.raised(zoo(after)) == [("m", kind) for kind in kinds]


def test_ops_that_left_are_named_with_their_reasons(nights):
    nights.add({"m": {"on_cpu": (0,)}})
    nights.add({"m": {"on_cpu": (0, 2)}})
    (change,) = nights.compare().regressions
    assert (change.before, change.after) == ("3/4", "2/4")
    assert change.message.endswith("now on the CPU: SOFTMAX #2 (rule 2)")


def test_an_op_that_took_others_off_the_gpu_is_named_before_them(nights):
    nights.add({"m": {}})
    nights.add({"m": {"on_cpu": (0, 2), "reasons": {0: ["its partition is not the largest of the 2"]}}})
    (change,) = nights.compare().regressions
    assert "now on the CPU: SOFTMAX #2 (rule 2), " in change.message and "#0 (its" in change.message


@pytest.mark.slow
def test_an_error_creeps_and_stands_with_few_runs_read(nights, monkeypatch):
    for night in range(40):
        nights.add({"m": {"error": 0.01 * 1.5 ** min(max(night - 5, 0), 6)}})
    opened, read = [], Store.read

    def watched_read(store, table, **choice):
        opened.append(table)
        return read(store, table, **choice)

    monkeypatch.setattr(Store, "read", watched_read)
    (change,) = nights.compare().regressions
    assert (change.kind, change.since) == ("error", nights.ids[9])
    assert opened.count("accuracy") < 15 and "ops" not in opened


def test_other_causes_are_shown(nights):
    nights.add(driver_version="1", library_versions_json='{"numpy": "2.0"}', code_sha256="c" * 64)
    changed = {"driver_version": "2", "library_versions_json": '{"numpy": "2.1"}', "code_sha256": "d" * 64}
    nights.add({"m": {"error": 0.9}}, seed=1, config={"schedule": "gpu"}, **changed)
    found = nights.compare()
    assert not found.tripped and "seed" in found.notes[0]
    assert {each.what for each in found.context} == {
        "seed",
        "driver",
        "numpy",
        "tflgpu's code",
        "option schedule",
    }
    nights.add({"m": OTHER_FILE}, seed=1)
    assert ("m", "model hash") in [(each.model, each.what) for each in nights.compare().context]


def test_what_a_run_was_not_asked_for_is_not_missed(nights):
    models = zoo(GOOD) | {"broken": {"status": "invalid"}}
    nights.add(models)
    assert nights.raised(models, config={"precisions": ["fp16"]}) == []
    assert nights.raised(models, config={"schedule": "cpu"}) == []
    assert nights.raised(models, config={"devices": ["cpu"]}, **POCL) == []
    assert nights.raised(models | {"m": {}}, config={"benchmark_seconds": 0}) == []
    assert nights.raised(models | {"m": BAD["latency"]}) == [("m", "latency")]


def test_the_same_request_on_another_device_is_one_regression(nights):
    nights.add(zoo(GOOD), config={"devices": None})
    for _ in range(2):
        assert nights.raised(zoo(GOOD), **POCL) == [("", "device")]
    assert nights.raised(zoo(GOOD)) == []
    assert [change.key.device for change in nights.compare().fixes] == ["Mali"]
    nights.add(zoo(GOOD), **POCL)
    accept_all(nights)
    assert not nights.compare().tripped
    assert nights.raised(zoo(GOOD), **POCL) == []


def test_a_peer_that_lost_its_adapter_is_a_regression(nights):
    nights.add({"m": GOOD}, config={"peer": "litert-gpu"}, adapter="llvmpipe")
    assert nights.raised() == []
    assert nights.raised(config={"peer": "litert-gpu"}) == [("", "peer")]


def test_a_run_without_models_fails_and_is_no_baseline(nights):
    assert nights.raised({}) == [("", "empty")]
    assert nights.raised({"m": {"status": "error"}}) == []
    assert nights.raised({}) == [("", "empty")]
    assert nights.raised({"m": {"status": "error"}}) == []
    assert nights.compare().base == nights.ids[1]


@pytest.mark.parametrize(
    ("device", "before", "after", "suspect", "slow"),
    [
        ({}, timed(1), timed(1.5, 1.5), True, True),
        ({}, timed(1), timed(1.15), False, False),
        ({}, timed(1), timed(3, least=0.95), True, False),
        ({}, timed(0.01), timed(0.018), False, False),
        (POCL, timed(0.05, 0.02), timed(0.075, 0.02), True, True),
        (POCL, timed(1), timed(2, 2), False, False),  # A slower machine.
        (POCL, timed(1), timed(1, 0.5), False, False),  # A faster yardstick.
        (POCL, timed(1), timed(9, 2, least=0.95, cpu_least=0.9), True, False),  # Load.
        (POCL, timed(2, 8, least=1, cpu_least=3), timed(1), False, False),  # Load, the night before.
        (POCL, timed(1), timed(1.5, 9, cpu_kernel_set="builtin"), True, True),
        (POCL, timed(1, 9, cpu_kernel_set="builtin"), timed(1.15), False, False),
    ],
)
def test_the_flow_and_the_gate_judge_a_latency_alike(nights, device, before, after, suspect, slow):
    nights.add({"m": {"latency": before}}, **device)
    (limit,) = pickle.loads(pickle.dumps(latency_limits(nights.store, "zoo", GateSettings()))).values()
    assert (limit.suspects(after), limit.score(after) > 1) == (suspect, slow)
    for count, expected, words in ((None, suspect, "measured once"), (3, slow, "best of 3")):
        head = nights.add({"m": {"latency": after | {"measurements": count}}}, **device)
        found = nights.compare(base=nights.ids[0], head=head).regressions
        assert [words in change.message for change in found] == [True] * expected


def test_a_series_without_runs_has_no_limits(nights):
    assert latency_limits(nights.store, "zoo", GateSettings()) == {}


@pytest.mark.slow
def test_noise_raises_nothing_and_a_slowdown_never_becomes_normal(nights):
    noise = iter(np.exp(np.random.default_rng(0).normal(0, 0.04, 1000)))
    for night in range(40):
        factors = {"steady": 1, "step": 1.5 if night >= 12 else 1, "creep": 1.02**night}
        nights.add({name: {"latency": timed(factor * next(noise))} for name, factor in factors.items()})
    since = {change.key.model: change.since for change in nights.compare().regressions}
    assert since.keys() == {"step", "creep"} and since["step"] == nights.ids[12]


def test_a_noisy_history_widens_the_limit_but_not_without_end(nights):
    for ms in (1.0, 1.2, 0.8, 1.1, 0.9, 1.2, 0.85, 1.0):
        nights.add({"m": {"latency": timed(ms)}})
    (limit,) = latency_limits(nights.store, "zoo", GateSettings()).values()
    assert not limit.suspects(timed(1.35)) and limit.suspects(timed(1.5))
    assert limit.score(timed(1.5, least=1.12)) > 1  # The medians' spread is no excuse for the minimum.


def test_steady_minima_show_what_noisy_medians_hide(nights):
    for ms in (1.0, 1.2, 0.8, 1.1, 0.9, 1.2, 0.85, 1.0):
        nights.add({"m": {"latency": timed(ms, least=0.7)}})
    assert nights.raised({"m": {"latency": timed(1.35, least=0.75, measurements=3)}}) == []
    assert nights.raised({"m": {"latency": timed(1.35, least=0.95, measurements=3)}}) == [("m", "latency")]


def test_a_machine_that_is_overloaded_neither_raises_a_slowdown_nor_mends_one(nights):
    crowded, quiet = (
        {"m": {"latency": timed(3.0, measurements=3, core_share=share)}} for share in (0.2, 0.9)
    )
    nights.add({"m": {"latency": timed(1.0)}})
    assert nights.raised(crowded) == []
    assert nights.compare().notes == ("Other programs kept the machine too busy to judge the latency of m.",)
    assert nights.raised(quiet) == [("m", "latency")] and not nights.compare().notes
    assert nights.raised(crowded) == [("m", "latency")]


def test_another_file_is_held_to_the_old_latency_and_then_to_its_own(nights):
    for _ in range(4):
        nights.add({"m": {"latency": timed(1)}})
    nights.add({"m": {"latency": timed(2)} | OTHER_FILE})
    assert "another model file" in nights.compare().regressions[0].message
    assert nights.raised({"m": {"latency": timed(0.5)} | OTHER_FILE}) == []
    assert nights.raised({"m": {"latency": timed(0.75)} | OTHER_FILE}) == [("m", "latency")]


def test_carried_rows_keep_a_regression_and_are_no_samples(nights):
    for ms in (1.0, 1.0, 1.2):
        origin = nights.add({"m": {"latency": timed(ms)}})
    for _ in range(4):
        assert nights.raised({"m": {"latency": timed(1.2), "carried_from": origin}}) == []
    slow = nights.add({"m": {"latency": timed(1.3)}})
    assert nights.raised({"m": {"latency": timed(1.3), "carried_from": slow}}) == [("m", "latency")]
    assert nights.compare().regressions[0].since == slow
    assert nights.compare(base=nights.ids[0]).tripped
    accept_all(nights)
    assert nights.raised({"m": {"latency": timed(1.3)}}) == []


def test_a_run_is_judged_by_its_own_settings(nights):
    nights.add({"m": GOOD})
    gate = {"latency_ratio": 2.0, "from_the_future": 1}
    assert nights.raised({"m": BAD["latency"]}, config={"gate": gate}) == []


def test_disputed_is_worse_than_passed_unless_the_zoo_expects_it(nights):
    nights.add()
    assert nights.raised({"m": {"status": "disputed"}}) == [("m", "status")]
    expected = {"status": "disputed", "expected_status": "disputed"}
    assert nights.raised({"m": expected, "new": {"status": "disputed"}}) == []
    assert nights.raised({"m": expected | {"error": 0.5}, "new": {"status": "inconclusive"}}) == [
        ("new", "status"),
        ("m", "error"),
    ]


def test_each_part_of_a_tensor_is_held_to_its_own_error(nights):
    def head(scores):
        return {"m": {"parts": {"columns 0-3": (3.0, 6.0), "column 4": (scores, 0.01)}}}

    nights.add({"m": {"parts": {None: (3.0, 6.0)}}})
    assert nights.raised(head(1e-5)) == []
    assert nights.raised(head(4e-3)) == [("m", "error")]
    assert "y (column 4)" in nights.compare().regressions[0].message


def test_a_part_is_held_to_the_whole_tensor_of_an_older_run(nights):
    nights.add({"m": {"error": 0.001}})
    assert nights.raised({"m": {"parts": {"column 4": (0.5, 1.0)}}}) == [("m", "error")]


@pytest.mark.parametrize("pinned", [False, True])
def test_other_bound_shapes_start_new_baselines(nights, pinned):
    def run(frames, ms, error):
        return {"m": {"input_shapes": [[1, frames]], "latency": timed(ms), "error": error}}

    first = nights.add(run(1, 1.0, 0.001))
    if pinned:
        record_decision(nights.store, "pin", "zoo", first)
    assert nights.raised(run(1, 2.0, 0.001)) == [("m", "latency")]
    assert nights.raised(run(64, 50.0, 0.2)) == [] and not nights.compare().fixes
    assert not nights.compare(base=first).tripped
    assert nights.raised(run(64, 50.0, 0.2)) == []
    assert nights.raised(run(64, 90.0, 0.9)) == [("m", "error"), ("m", "latency")]


def test_a_new_file_is_held_to_the_old_latency_unless_its_shapes_are_bound_otherwise(nights):
    nights.add({"m": {"input_shapes": [[1, 8]], "latency": timed(1.0)}})
    larger = OTHER_FILE | {"input_shapes": [[1, 64]], "latency": timed(8.0)}
    assert nights.raised({"m": larger}) == [("m", "latency")]
    assert nights.raised({"m": larger | {"bound_dimensions": "'x' [1, ?] as [1, 64]"}}) == []


def test_a_step_that_an_earlier_run_lacks_is_held_only_to_runs_that_have_it(nights):
    nights.add({"m": {"error": 0.01}})
    assert nights.raised({"m": {"error": 0.01, "second_error": 0.12}}) == []
    assert nights.raised({"m": {"error": 0.01, "second_error": 0.9}}) == [("m", "error")]
