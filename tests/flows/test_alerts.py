"""Silence means that all is well: whatever goes wrong with a gated run reaches the webhook."""

import errno
import os
import signal

import pandas as pd
import pytest

from commands import (
    TFLGPU,
    descendants_of,
    free_port,
    is_running,
    scaling_model,
    started,
    tflgpu,
    wait_until,
)
from nights import Nights
from servers import ftp_store, webhook_server
from tflgpu_flows.config.run_config import resolve_config
from tflgpu_flows.paths import write_atomically
from tflgpu_flows.pipeline.locks import claim
from tflgpu_flows.pipeline.outcome import webhook_in
from tflgpu_flows.pipeline.renames import former_name
from tflgpu_flows.results.store import Store

# Makes one function of the run's own process do something else first.
PLANT = """
import errno, os, signal, sys, time
if not {{"tflgpu_core.workers._child", "tflgpu_flows.pipeline.watchdog"}} & set(sys.orig_argv):
    import tflgpu_flows.{module} as module
    real = module.{function}
    def planted(*arguments, **keywords):
        {action}
        return real(*arguments, **keywords)
    module.{function} = planted
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture
def hook():
    with webhook_server() as server:
        yield server


@pytest.fixture
def zoo(tmp_path, hook, device):
    (tmp_path / "scale.tflite").write_bytes(scaling_model())

    def zoo(models='{ path = "scale.tflite" }', more="", name="zoo.toml"):
        (tmp_path / name).write_text(f"""
            gate.webhook = "http://{hook.place}/secret"
            run.benchmark_seconds = 0
            matrix.devices = [{device.index}]
            models = [{models}]
            {more}
        """)

    zoo()
    return zoo


def planting(home, module, function, action):
    (home / "planted").mkdir(exist_ok=True)
    (home / "planted/sitecustomize.py").write_text(
        PLANT.format(module=module, function=function, action=action)
    )
    return {"PYTHONPATH": str(home / "planted")}


@pytest.mark.parametrize(
    ("models", "more", "cause"),
    [
        ('{ path = "scale.tflite", inputs = { 0 = "gone.npy" } }', "", "gone.npy"),
        ('{ path = "scale.tflite" }', 'matrix.precisions = ["fp8"]', "there is no precision"),
        ('{ path = "scale.tflite" ', "", "is not valid TOML"),
    ],
)
def test_a_run_that_cannot_start_says_so(tmp_path, zoo, hook, models, more, cause):
    zoo(models, more)
    settings = {"home": tmp_path, "PREFECT_API_URL": None}  # It needs no server.
    assert tflgpu("run", "zoo.toml", "--no-gate", **settings).returncode == 2 and not hook.posts
    done = tflgpu("run", "zoo.toml", **settings)
    (post,) = hook.posts
    assert done.returncode == 2 and cause in post["error"] and "could not finish" in post["text"]


@pytest.mark.parametrize(
    ("content", "webhook"),
    [
        (b'<<<<<<< HEAD\n[gate]\nwebhook = "$HOOK/a" # Chat\n[[models]\n', "http://hook/a"),
        (b'gate = { webhook = "$HOOK" }\n# caf\xe9\nname =', "http://hook"),
        (b'[gate]\nwebhook = """\n$HOOK"""', "http://hook"),
        (b'[gate]\n# webhook = "$HOOK"\n[run]\nwebhook = "$HOOK"\n=', None),
        (b"gate.webhook = 1", None),
        (b'gate.webhook = "$HOOK', None),
    ],
)
def test_the_webhook_is_found_in_a_zoo_file_that_cannot_be_read(tmp_path, monkeypatch, content, webhook):
    monkeypatch.setenv("HOOK", "http://hook")
    paths = [str(tmp_path / "zoo.toml")]
    assert webhook_in(paths, {}) is None
    (tmp_path / "zoo.toml").write_bytes(content)
    assert webhook_in(paths, {}) == webhook_in(paths, {"gated": True, "tags": ["a"]}) == webhook
    assert webhook_in(paths, {"tags": ["a"]}) is None


@pytest.mark.parametrize(
    ("argument", "cause"), [("zoo.toml", "is still going"), ("--seed=1", "had other seed")]
)
def test_a_resume_that_is_refused_says_so(tmp_path, monkeypatch, zoo, hook, argument, cause):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    nights = Nights(tmp_path / "results")
    nights.add(complete=False, config={"paths": [str(tmp_path / "zoo.toml")], "gated": True})
    with claim(nights.ids[0]):
        done = tflgpu("run", "--resume", argument, home=tmp_path, PREFECT_API_URL=None)
    (post,) = hook.posts
    assert done.returncode == 2 and cause in post["error"]


@pytest.mark.slow
def test_a_full_disk_is_posted_with_its_folder(tmp_path, zoo, hook):
    is_a_row = (
        "'results/models' in os.readlink(f'/proc/self/fd/{arguments[0]}') and os.listdir('results/runs')[1:]"
    )
    extra = planting(tmp_path, "paths", "os.fsync", f"{is_a_row} and open('/dev/full', 'wb', 0).write(b'x')")
    done = tflgpu("run", "zoo.toml", home=tmp_path, **extra)
    (post,) = hook.posts
    assert done.returncode == 2 and "No space left" in post["error"] and "results/models" in post["error"]


@pytest.mark.slow
def test_a_model_that_has_always_failed_is_posted_until_it_is_expected_to(tmp_path, zoo, hook):
    (tmp_path / "bad.tflite").write_bytes(b"not a model")
    for expectation in ("", "", ', expected_status = "invalid"'):
        zoo(f'{{ path = "scale.tflite" }}, {{ path = "bad.tflite"{expectation} }}')
        done = tflgpu("run", "zoo.toml", home=tmp_path)
        assert done.returncode == (not expectation)
    assert [[each["model"] for each in post["failing"]] for post in hook.posts] == [["bad"]] * 2
    assert (
        "the run failed" in hook.posts[1]["text"]
        and "Failing: `bad (opencl): invalid" in hook.posts[1]["text"]
    )


@pytest.mark.slow
def test_a_run_that_is_killed_before_it_publishes_is_posted_and_then_resumed(tmp_path, zoo, hook):
    zoo('{ path = "scale.tflite", keep_on_cpu = ["MUL"] }')
    extra = planting(tmp_path, "pipeline.outcome", "judge_run", KILL)
    assert tflgpu("run", "zoo.toml", home=tmp_path, **extra).returncode == -signal.SIGKILL
    wait_until(lambda: hook.posts)
    assert "killed outright" in hook.posts[0]["error"]
    assert (
        pd.read_parquet(tmp_path / "results/runs").complete.all()
        and not (tmp_path / "results/report").exists()
    )
    for _ in range(2):
        tflgpu("run", "zoo.toml", "--resume", home=tmp_path)
        assert len(hook.posts) == 2 and "no model was verified" in hook.posts[1]["error"]
        assert (tmp_path / "results/report/index.html").exists()


@pytest.mark.slow
def test_the_next_night_tells_of_one_that_could_post_nothing(tmp_path, zoo, hook):
    """As after a power cut. That night passes, so nothing else would be posted."""
    extra = planting(tmp_path, "results.store", "Store.compact", KILL)
    tflgpu("run", "zoo.toml", home=tmp_path, **extra)
    wait_until(lambda: hook.posts)
    (lost,) = pd.read_parquet(tmp_path / "results/runs").run_id
    for _ in range(2):
        assert tflgpu("run", "zoo.toml", home=tmp_path).returncode == 0
    assert [post.get("missed") for post in hook.posts] == [None, [lost]] and lost in hook.posts[1]["text"]


@pytest.mark.slow
def test_a_killed_night_and_a_schedule_killed_during_the_next_are_posted_once_each(tmp_path, zoo, hook):
    zoo(more=f'schedule = {{ cron = "* * * * * */5", port = {free_port()} }}')
    action = f"os.path.exists('first') or (os.mkdir('first'), {KILL}); os.mkdir('second'); time.sleep(600)"
    extra = planting(tmp_path, "results.store", "Store.remove_partial_files", action)
    with started(TFLGPU, "schedule", "zoo.toml", home=tmp_path, **extra) as process:
        wait_until(lambda: (tmp_path / "second").exists() or process.poll() is not None, seconds=400)
        assert process.poll() is None, (tmp_path / "log.txt").read_text()
        wait_until(lambda: hook.posts)
        children = descendants_of(process.pid)
        process.kill()
    wait_until(lambda: not any(map(is_running, children)), seconds=60)
    night, schedule = hook.posts
    assert "killed outright" in night["error"] and "no night runs" in schedule["error"]


@pytest.mark.slow
def test_a_regression_stands_when_the_zoo_file_is_renamed(tmp_path, zoo, hook):
    both = (
        '{{ path = "scale.tflite" }}, {{ path = "scale.tflite", name = "other", keep_on_cpu = [{}] }}'.format
    )
    zoo(both(""), 'schedule.cron = "0 2 * * *"')
    assert tflgpu("run", "zoo.toml", home=tmp_path).returncode == 0
    assert pd.read_parquet(tmp_path / "results/runs").next_due_at[0].hour == 2
    (tmp_path / "zoo.toml").unlink()
    zoo(both('"MUL"'), name="nightly.toml")
    for state in ("New", "Still"):
        done = tflgpu("run", "nightly.toml", home=tmp_path)
        assert done.returncode == 1 and f"{state}: `other" in hook.posts[-1]["text"]


@pytest.mark.parametrize(
    ("runs", "files", "former"),
    [
        ("a:a", "new", "a"),
        ("a:a a:b", "new", "a"),  # Renamed twice.
        ("a:a a:new c:c", "new", "a"),
        ("a:a", "a new", None),  # A copy.
        ("a:a a:b", "b new", None),
        ("a:a new:new", "new", None),
        ("named:a", "new", None),
        ("a:elsewhere/a", "new", None),
    ],
)
def test_only_a_file_that_is_gone_hands_its_series_on(tmp_path, runs, files, former):
    nights = Nights(tmp_path / "results")
    for series, _, file in (run.partition(":") for run in runs.split()):
        nights.add(series=series, config={"paths": [str(tmp_path / f"{file}.toml")]})
    for file in files.split():
        (tmp_path / f"{file}.toml").write_text('models = [{ path = "m.tflite" }]')
    assert former_name(nights.store, resolve_config([tmp_path / "new.toml"], {}), "new") == former
    (tmp_path / "new.toml").write_text('name = "new"\nmodels = [{ path = "m.tflite" }]')
    assert former_name(nights.store, resolve_config([tmp_path / "new.toml"], {}), "new") is None


@pytest.mark.parametrize(
    "change", [{"config": {"precisions": ["fp16"]}}, {"device": "Adreno", "config": {"devices": ["1"]}}]
)
@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        ({"status": "no_reference"}, ["status"]),
        ({"status": "cpu_only", "on_cpu": (0, 1, 2, 3)}, ["status", "ops"]),
        ({"on_cpu": (1,)}, ["ops"]),
        ({"status": "inconclusive"}, []),
    ],
)
def test_the_gate_sees_through_a_change_of_the_matrix(tmp_path, change, model, kinds):
    nights = Nights(tmp_path)
    nights.add()
    for _ in range(2):
        assert nights.raised({"m": model}, **change) == [("m", kind) for kind in kinds]
    assert {each.since for each in nights.compare().regressions} <= {nights.ids[1]}
    assert nights.raised({"m": {}}, **change) == []


def test_a_matrix_that_grows_raises_nothing_that_its_old_keys_do_not(tmp_path):
    nights = Nights(tmp_path)
    nights.add({"m": {"on_cpu": (1,)}})
    assert nights.raised({"m": {"on_cpu": (1,)}}, config={"precisions": ["fp32", "fp16"]}) == []


def test_a_full_disk_names_the_folder(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space left on device: '{tmp_path}'"):
        write_atomically(tmp_path / "file", b"x")


def test_a_login_that_is_refused_later_names_the_store(tmp_path):
    with ftp_store(tmp_path / "ftp", "hunter2") as server:
        store = Store(f"ftp://me:hunter2@{server.place}/results")
        store.write_file("a", b"")
        server.password = "changed"
        with pytest.raises(OSError, match=f"{server.place}/results") as caught:
            store.write_file("b", b"")
    assert "hunter2" not in str(caught.value)
