"""The cache of what `compile_model` generates."""

import os
from dataclasses import replace

import numpy as np
import pytest
from test_signatures import converse, language_model

import tflgpu_core
from models import ModelBuilder
from tflgpu_core import OperandError, TflgpuError, compile_model, register_custom_op
from tflgpu_core.ops.registry import DEFINITIONS
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.targets.opencl import executable, model_cache
from tflgpu_core.targets.opencl.runtime.cache import Cache, default_tuning_folder, digest, make_key

X = np.arange(16, dtype=np.float32)


def squaring_model(name="x"):
    m = ModelBuilder()
    x = m.input(X.shape, name=name)
    return m.build(m.op("MUL", x, x, shape=x.shape))


@pytest.fixture
def load(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TFLGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TFLGPU_CACHE", raising=False)
    monkeypatch.delenv("TFLGPU_MODEL_CACHE_MIB")
    return lambda model=None, **options: compile_model(
        model or squaring_model(), device=device.index, **options
    )


def is_warm(model):
    return "_model" not in vars(model)


def test_a_file_is_known_by_its_content(load, tmp_path):
    path = tmp_path / "m.tflite"
    path.write_bytes(squaring_model())
    cold, warm = load(), load(path)
    assert is_warm(warm) and not is_warm(cold)
    np.testing.assert_array_equal(warm.run({"x": X})[0], X * X)
    assert (warm.coverage, warm._executable.info) == (cold.coverage, cold._executable.info)
    with pytest.raises(TflgpuError, match=r"tensor 0 \('x'\) must have the shape \[16\], not \[3\]"):
        warm.run([X[:3]])
    status = path.stat()
    path.write_bytes(squaring_model("y"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not is_warm(load(path))


@pytest.mark.parametrize(
    "options",
    [
        {"profile": "classic"},
        {"precision": "fp16"},
        {"keep_on_cpu": {"MUL"}},
        {"input_shapes": {"x": np.array([16])}},
        {"limits": {"ops": 5}},
        {"tune": 0},
    ],
    ids=str,
)
def test_other_options_have_their_own_entry(load, options):
    load()
    assert [is_warm(load(**options)) for _ in range(2)] == [False, True]


def test_an_argument_is_checked_even_if_an_equal_one_is_cached(load):
    load(max_partitions=1)
    with pytest.raises(TflgpuError, match="whole number"):
        load(max_partitions=True)
    assert load(keep_on_cpu=iter(["MUL"])).coverage.gpu_ops == 0


def test_new_winners_traits_or_source_make_a_miss(load, monkeypatch):
    load(tune=0)
    Cache(default_tuning_folder(), 10_000).put(make_key("another kernel"), b"[]")
    assert not is_warm(load(tune=0))
    traits_of = executable.traits_of
    monkeypatch.setattr(executable, "traits_of", lambda *given: replace(traits_of(*given), local_memory=4096))
    assert not is_warm(load(tune=0))
    monkeypatch.setattr(model_cache, "_key_of_files", lambda _: "edited")
    assert [is_warm(load(tune=0)) for _ in range(2)] == [False, True]


def test_a_process_that_is_older_than_its_source_caches_nothing(load, tmp_path, monkeypatch):
    monkeypatch.setattr(tflgpu_core, "IMPORTED_AT_NS", 0)
    load()
    assert not (tmp_path / "generated").exists()


def test_a_file_that_changes_while_it_compiles_is_not_kept(load, tmp_path, monkeypatch):
    path = tmp_path / "m.tflite"
    path.write_bytes(squaring_model())

    def plan_and_overwrite(*arguments):
        with path.open("r+b") as file:
            file.write(squaring_model("y"))
        return make_plan(*arguments)

    monkeypatch.setattr("tflgpu_core._compiled_model.make_plan", plan_and_overwrite)
    load(path)
    assert not (tmp_path / "generated").exists()


def test_a_runner_outlasts_a_replaced_file_and_refuses_an_overwritten_one(load, tmp_path):
    path = tmp_path / "m.tflite"
    path.write_bytes(language_model())
    cold, warm = (load(path, signature="decode") for _ in range(2))
    path.write_bytes(language_model() + b"retrained")
    for model in (cold, warm):
        with pytest.raises(TflgpuError, match="has been overwritten"):
            converse(model)
    path.write_bytes(language_model())
    model = load(path, signature="decode")
    path.unlink()
    path.write_bytes(squaring_model())
    assert is_warm(model) and model.get_signature_runner("decode")


def test_a_custom_op_is_never_served_from_before_its_definition(load, m, monkeypatch):
    x = m.input(X.shape)
    content = m.build(m.custom("Cached", x, shape=x.shape))
    assert [is_warm(load(content)) for _ in range(2)] == [False, True]
    monkeypatch.setitem(DEFINITIONS, (True, "Cached"), None)  # To have it removed afterwards.
    for function in (lambda x: x * x, lambda x: x + x):
        register_custom_op("Cached", lambda inputs, *_, function=function: function(inputs[0]))
        np.testing.assert_array_equal(load(content).run([X])[0], function(X))


@pytest.mark.parametrize("keep_on_cpu", [(), ("DYNAMIC_UPDATE_SLICE", "READ_VARIABLE")], ids=str)
def test_signatures_and_state_are_the_same_warm(load, keep_on_cpu):
    cold, warm = (load(language_model(), signature="decode", keep_on_cpu=keep_on_cpu) for _ in range(2))
    assert is_warm(warm)
    expected = converse(cold)
    for _ in range(2):
        np.testing.assert_equal(converse(warm), expected)
        warm.reset()


def test_large_weights_and_checks_are_the_same_warm(load, m):
    table = m.rng.random((1100, 1000), np.float32)
    content = m.build(m.op("GATHER", table, m.input((1,), "int32"), shape=(1, 1000)))
    _, warm = load(content), load(content)
    assert is_warm(warm)
    np.testing.assert_array_equal(warm.run([[1099]])[0], table[-1:])
    with pytest.raises(OperandError, match=r"op 0 \(GATHER\): an index is out of range"):
        warm.run([[1100]])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: entry.write_bytes(entry.read_bytes().replace(b"KERNEL", b"kernel")),
        lambda entry: entry.chmod(0o660),
        lambda entry: entry.parent.chmod(0o777),
        lambda entry: entry.symlink_to(entry.rename(entry.with_name("elsewhere"))),
    ],
    ids=["damaged", "shared entry", "shared folder", "link"],
)
def test_an_entry_that_cannot_be_trusted_is_a_miss(load, tmp_path, spoil):
    load()
    spoil(*(tmp_path / "generated").iterdir())
    assert not is_warm(load())


def test_a_model_that_would_fill_the_cache_is_not_kept(load, m, tmp_path, monkeypatch):
    monkeypatch.setenv("TFLGPU_MODEL_CACHE_MIB", "1")
    table = m.rng.random((100, 1000), np.float32)
    load(m.build(m.op("GATHER", table, m.input((1,), "int32"), shape=(1, 1000))), keep_on_cpu=["GATHER"])
    assert not (tmp_path / "generated").exists()
    monkeypatch.setenv("TFLGPU_MODEL_CACHE_MIB", "lots")
    with pytest.raises(TflgpuError, match="TFLGPU_MODEL_CACHE_MIB must be a whole number"):
        load()


def test_every_chunk_of_a_large_content_counts(tmp_path, rng):
    content, cache, key = rng.bytes(9 << 20), Cache(tmp_path, 1 << 24), make_key()
    assert digest(content) != digest(content[:-1] + b"?")
    cache.put(key, content[:5], content[5:])
    assert cache.get(key) == content
    with next(tmp_path.iterdir()).open("r+b") as file:
        file.seek(5 << 20)
        file.write(b"damage")
    assert cache.get(key) is None
