"""Signatures that share variables and weights."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from adapter import adapter_or_skip
from judging import case_of, judge
from loops import assign, handle, read
from models import ModelBuilder
from tflgpu_core import OperandError, TflgpuError, compile_model
from tflgpu_core.targets.isolated import Isolated
from tflgpu_core.targets.litert_gpu.target import LiteRtGpu
from tflgpu_core.targets.opencl.sharing import Sharing
from tflgpu_core.validation.verdict import validate

LENGTH, WIDTH, PROMPT = 64, 96, 6


def language_model():
    """Both signatures write to a cache. Only decode's output shows what is in it."""
    m = ModelBuilder()
    weights = m.rng.uniform(-0.2, 0.2, (WIDTH, WIDTH)).astype(np.float32)
    decode, initialiser = m.subgraph(), m.subgraph()
    assign(initialiser, handle(initialiser, "cache"), initialiser.random((LENGTH, WIDTH)))
    initialiser.finish()
    for graph, rows in ((m, PROMPT), (decode, 1)):
        graph.op("CALL_ONCE", outputs=0, init_subgraph_index=initialiser.index)
        x, start = graph.input((rows, WIDTH)), graph.input((2,), "int32")
        keys = graph.op("FULLY_CONNECTED", x, weights, None, shape=x.shape)
        variable = handle(graph, "cache")
        cache = read(graph, variable, graph.tensor((LENGTH, WIDTH)))
        cache = graph.op("DYNAMIC_UPDATE_SLICE", cache, keys, start, shape=cache.shape)
        assign(graph, variable, cache)
        if graph is decode:
            scores = graph.op("BATCH_MATMUL", x, cache, adj_y=True, shape=(1, LENGTH))
            graph.finish(graph.op("SOFTMAX", scores, beta=0.5, shape=scores.shape), signature="decode")
        else:
            graph.finish(graph.op("TANH", keys, shape=keys.shape), signature="prefill")
    return m.build()


def converse(model):
    """A prefill and 20 steps of decoding."""
    rng = np.random.default_rng(0)
    calls = [("prefill", PROMPT, 0), *(("decode", 1, PROMPT + step) for step in range(20))]
    return [
        model.get_signature_runner(name)(
            in0=rng.uniform(-1, 1, (rows, WIDTH)).astype(np.float32), in1=np.int32([at, 0])
        )
        for name, rows, at in calls
    ]


def assert_alike(ours, theirs):
    assert [list(outputs) for outputs in ours] == [list(outputs) for outputs in theirs]
    for own, right in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own["out0"], right["out0"], atol=1e-5)


def test_prefill_and_decode_agree_with_litert(device, schedule):
    content = language_model()
    model, expected = (
        compile_model(content, device=device.index, schedule=schedule),
        converse(Interpreter(None, content)),
    )
    assert_alike(converse(model), expected)
    model.reset()
    assert_alike(converse(model), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"keep_on_cpu": ["READ_VARIABLE"]},
        {"keep_on_cpu": [3]},
        {"signature": "decode", "keep_on_cpu": [3]},
        {"signature": "decode", "tune": 0.1},
    ],
    ids=["both on the CPU", "prefill on the CPU", "decode on the CPU", "tuned"],
)
def test_variables_are_shared_wherever_their_ops_run(options, device):
    content = language_model()
    model, litert = compile_model(content, device=device.index, **options), Interpreter(None, content)
    for _ in range(2):  # The second prefill finds what decode left.
        assert_alike(converse(model), converse(litert))


def test_signatures_share_their_weights_and_update_the_cache_in_place(device, schedule):
    model = compile_model(language_model(), device=device.index, schedule=schedule)
    converse(model)
    (decode,) = model._others.values()
    assert decode.info.constant_bytes < 4 * WIDTH * WIDTH <= model._executable.info.constant_bytes
    inputs = [np.ones((1, WIDTH), np.float32), np.int32([9, 0])]
    (update,) = (kernel for kernel in decode.profile_kernels(inputs, 1) if kernel.kind == "scatter")
    assert update.bytes_moved == 2 * 4 * WIDTH
    assert model._executable.info.activation_bytes < 4 * LENGTH * WIDTH


def store_and_fetch():
    """Nothing initialises the variable, so only LiteRT can read it."""
    m = ModelBuilder()
    x = m.input((-1,))
    assign(m, handle(m, "v"), m.op("NEG", x))
    m.finish(m.op("ABS", x), signature="store")
    fetch = m.subgraph()
    fetch.finish(fetch.op("READ_VARIABLE", handle(fetch, "v"), dtype="float32"), signature="fetch")
    return m.build()


def test_a_runner_takes_new_shapes(device):
    model = compile_model(store_and_fetch(), device=device.index)
    store, fetch = map(model.get_signature_runner, ("store", "fetch"))
    for x in (np.float32([1, -2, 3]), np.float32([5]), np.float32([7, 8, 9])):
        np.testing.assert_array_equal(store(in0=x)["out0"], np.abs(x))
        np.testing.assert_array_equal(fetch()["out0"], -x)


def test_a_variable_that_changed_its_shape_is_not_read_as_the_old_one(device):
    m = ModelBuilder()
    grow, initialiser = m.subgraph(), m.subgraph()
    assign(initialiser, handle(initialiser, "v"), initialiser.random((2,)))
    m.op("CALL_ONCE", outputs=0, init_subgraph_index=initialiser.finish())
    m.finish(m.op("NEG", read(m, handle(m, "v"), m.tensor((2,)))), signature="read")
    assign(grow, handle(grow, "v"), x := grow.input((3,)))
    grow.finish(grow.op("NEG", x), signature="grow")
    model = compile_model(m.build(), device=device.index)
    model.get_signature_runner("read")()
    model.get_signature_runner("grow")(in0=np.float32([1, 2, 3]))
    with pytest.raises(OperandError, match=r"'v' holds float32\[3\], but is read as float32\[2\]"):
        model.get_signature_runner("read")()


@pytest.mark.parametrize(
    ("key", "inputs", "message"),
    [
        (None, {}, "say which signature is meant; the model has 'store', 'fetch'"),
        ("stor", {}, "no signature 'stor'"),
        ("store", {}, "also needs 'in0'"),
        ("store", {"x": [1.0]}, "there is no input 'x'; choose from in0"),
        ("store", {"in0": [[1.0]]}, "needs 1 sizes"),
        ("store", {"in0": ["a"]}, "must be float32"),
    ],
)
def test_a_wrong_call_names_its_fault(key, inputs, message, device):
    with pytest.raises(TflgpuError, match=message):
        compile_model(store_and_fetch(), device=device.index).get_signature_runner(key)(**inputs)


def exchange(initialising, using, last="NEG"):
    """Those of the signatures `a` and `b` that use the variable read it, and then store their input."""
    m = ModelBuilder()
    other, initialiser = m.subgraph(), m.subgraph()
    assign(initialiser, handle(initialiser, "v"), initialiser.random((8, 16)))
    initialiser.finish()
    for graph, name in ((m, "a"), (other, "b")):
        if name in initialising:
            graph.op("CALL_ONCE", outputs=0, init_subgraph_index=initialiser.index)
        x = old = graph.input((8, 16))
        if name in using:
            old = read(graph, variable := handle(graph, "v"), x)
            assign(graph, variable, x)
        result = graph.op("NEG", old, shape=x.shape)
        if last == "ARG_MAX":
            result = graph.op("ARG_MAX", result, 1, dtype="int32", output_type="INT32", shape=(8,))
        graph.finish(result, signature=name)
    return m.build()


@pytest.mark.parametrize("on_cpu", [(), ["CALL_ONCE"]], ids=["device", "cpu"])
def test_a_signature_initialises_what_only_another_uses(on_cpu, device):
    content, rng = exchange("a", "b"), np.random.default_rng(0)
    model = compile_model(content, device=device.index, keep_on_cpu=on_cpu)
    for _ in range(2):
        litert = Interpreter(
            None, content, experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        )
        for name in "abab":
            x = rng.uniform(-1, 1, (8, 16)).astype(np.float32)
            assert_alike(*([each.get_signature_runner(name)(in0=x)] for each in (model, litert)))
        model.reset()


def lose_state_between_signatures(monkeypatch):
    def forgetting(self, uses):
        if self._latest.get("last") is not uses:
            self._latest.clear()
        hand_over(self, uses)
        self._latest["last"] = uses

    hand_over = Sharing.hand_over
    monkeypatch.setattr(Sharing, "hand_over", forgetting)


def test_lost_state_behind_a_decision_does_not_pass(device, monkeypatch):
    content = exchange("ab", "ab", "ARG_MAX")
    assert judge(content, device).status == "passed"
    lose_state_between_signatures(monkeypatch)
    verdict = judge(content, device)
    assert (verdict.status, "may be a near tie" in verdict.message) == ("inconclusive", True), verdict.message


@pytest.mark.parametrize(("signature", "other"), [(None, "decode"), ("decode", "prefill")])
def test_validation_runs_them_in_turns(signature, other, device, monkeypatch):
    verdict = judge(language_model(), device, plan={"signature": signature})
    assert (verdict.status, f"in turns with {other!r}" in verdict.message) == ("passed", True), (
        verdict.message
    )

    lose_state_between_signatures(monkeypatch)
    verdict = judge(language_model(), device, plan={"signature": signature})
    assert (verdict.status, verdict.message[:13]) == ("mismatch", "in turns with"), verdict.message


def test_the_accelerator_takes_turns_too():
    m = ModelBuilder()
    decode, initialiser = m.subgraph(), m.subgraph()
    assign(initialiser, handle(initialiser, "sum"), initialiser.random((1, 8)))
    initialiser.finish()
    for graph, name in ((m, "prefill"), (decode, "decode")):
        graph.op("CALL_ONCE", outputs=0, init_subgraph_index=initialiser.index)
        x, variable = graph.input((1, 8)), handle(graph, "sum")
        assign(graph, variable, total := graph.op("ADD", read(graph, variable, x), x, shape=x.shape))
        graph.finish(graph.op("SIN", total, shape=x.shape), signature=name)
    with Isolated(LiteRtGpu("fp32", adapter_or_skip()), 120) as target:
        verdict = validate(case_of(m.build(), signature="decode"), target)
    assert (verdict.status, "in turns with 'prefill'" in verdict.message) == ("passed", True), verdict.message
