"""`tflgpu diff`: choosing runs, decisions, formats and the webhook."""

import json
import logging
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from xml.etree import ElementTree

import pyarrow as pa
import pytest
from typer.testing import CliRunner

from commands import tflgpu
from nights import Nights, timed
from tflgpu_core.errors import UsageError
from tflgpu_flows.cli.main import _app
from tflgpu_flows.config.settings import GateSettings
from tflgpu_flows.regressions import formats, webhook
from tflgpu_flows.regressions.latency import latency_limits
from tflgpu_flows.regressions.variants import Variants
from tflgpu_flows.results.rows import Key

ODD = "a|b\\| `c` [red]<b>&</b> @all <!channel> \x1b[2J\x00\ufffe\né"
BROKEN = {"a": {"status": "crashed", "message": "SIGSEGV"}, "b": {"on_cpu": (1,)}}


@pytest.fixture
def nights(tmp_path):
    nights = Nights(tmp_path / "results")
    nights.add({"a": {}, "b": {}})
    return nights


@pytest.fixture
def hook(monkeypatch):
    """A server that answers with its `statuses` in turn, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(webhook._post.retry, "sleep", lambda _: None)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}/s3cret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def diff(nights, *arguments):
    return CliRunner().invoke(_app, ["diff", str(nights.folder), *arguments], catch_exceptions=False)


def report(nights, *arguments):
    done = diff(nights, "--json", *arguments)
    found = json.loads(done.stdout)
    assert done.exit_code == found["tripped"]
    return found


@pytest.mark.slow
def test_the_exit_codes(nights, tmp_path):
    first = diff(nights)
    assert first.exit_code == 0 and "nothing to compare" in first.stdout
    nights.add(BROKEN)
    done = tflgpu("diff", nights.folder, home=tmp_path)
    assert done.returncode == 1 and "went from passed to crashed: SIGSEGV" in done.stdout
    done = tflgpu("diff", tmp_path / "nowhere", home=tmp_path)
    assert done.returncode == 2 and "no results folder" in done.stderr


def test_the_default_is_the_last_two_complete_runs_of_the_latest_series(nights):
    named = nights.add(BROKEN)
    nights.add({}, complete=False)
    adhoc = nights.add(series="m-0123abcd", ad_hoc=True)
    found = report(nights)
    assert (found["base"], found["head"], len(found["notes"])) == (nights.ids[0], named, 2)
    assert report(nights, "--series", "m-0123abcd")["base"] is None
    again = nights.add(series="m-0123abcd")
    assert [report(nights)[side] for side in ("base", "head")] == [adhoc, again]
    assert report(nights, "--series", "zoo")["head"] == named
    assert report(nights, "--base", nights.ids[0][:8])["head"] == named
    assert report(nights, "--head", named[:8])["tripped"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--base 1999", "no run '1999'"),
        ("--head 2026", "begins the ids of 3 runs"),
        ("--head 20260103", "incomplete"),
        ("--pin 20260103", "incomplete"),
        ("--base 20260102", "both the base and the head"),
        ("--series zo", "those that have are 'zoo'"),
        ("--series other --head 20260102", "of the series 'zoo'"),
        ("--format xml", "no format 'xml'"),
        ("--json --format junit", "contradicts"),
        ("--accept --base 20260101", "only one of"),
        ("--model a", "--accept"),
        ("--accept --model c", "the model 'c'"),
        ("--accept --kind speed", "no kind 'speed'"),
        ("--accept --kind latency", "of the kind latency"),
    ],
)
def test_a_wrong_call_names_its_cause_and_decides_nothing(nights, arguments, cause):
    nights.add(BROKEN)
    nights.add(complete=False)
    with pytest.raises(UsageError, match=cause):
        diff(nights, *arguments.split())
    assert nights.store.list_files("gate") == []


def test_accepting_and_pinning(nights):
    broken = nights.add(BROKEN)
    found = report(nights, "--accept", "--kind", "ops")
    assert [[each["model"] for each in found[part]] for part in ("regressions", "accepted")] == [["a"], ["b"]]
    assert not report(nights, "--accept", "--model", "[a]")["tripped"]
    assert report(nights, "--base", nights.ids[0])["tripped"]
    nights.add({"a": {}})
    assert report(nights, "--pin", broken)["base"] == broken
    nights.add({"a": {}})
    assert (report(nights)["base"], report(nights)["pinned"]) == (broken, True)
    assert report(nights, "--unpin")["base"] == nights.ids[2]
    assert not report(nights, "--accept")["tripped"]
    assert len(nights.store.list_files("gate")) == 5
    nights.store.write_file("gate/edited.json", b"{")
    with pytest.raises(UsageError, match=r"edited\.json is damaged"):
        diff(nights)


def test_names_and_messages_stay_text(nights):
    nights.add({"a": {}, "b": {}, ODD: {"status": "error", "message": ODD}})
    assert report(nights)["regressions"][0]["model"] == ODD
    table, markdown, junit = (
        diff(nights, "--format", form).stdout for form in ("table", "markdown", "junit")
    )
    assert all(line.isprintable() for line in (table + markdown + junit).split("\n"))
    assert "[red]<b>&</b>" in table
    (row,) = [line for line in markdown.splitlines() if "status" in line]
    assert len(re.split(r"(?<!\\)\|", row)) == 6 and r"\\|" not in row
    assert re.sub(r"(`+).*?\1|<br>", "", row).split() == ["|"] * 5
    suite = ElementTree.fromstring(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert formats.plain(ODD) in suite.find("testcase[failure]").get("name")


def test_the_webhook_hears_only_of_changes(nights, hook, caplog):
    caplog.set_level(logging.DEBUG)
    nights.add({"a": {}, "b": {}})
    assert diff(nights, "--webhook", hook.url).exit_code == 0 and hook.bodies == []
    nights.add({"a": {}, "b": {}, ODD: {"status": "error"}})
    hook.statuses = [503, 429]
    done = diff(nights, "--webhook", hook.url)
    assert (done.exit_code, done.stderr, len(hook.bodies)) == (1, "", 3)
    text = hook.bodies[-1]["text"]
    assert "1 new regression" in text and "<" not in text and "@all" not in text
    assert hook.bodies[-1]["comparison"] == report(nights)
    assert "s3cret" not in caplog.text


def test_a_change_counts_once_and_new_ones_come_before_those_that_stand(tmp_path, hook):
    nights, both = Nights(tmp_path), {"precisions": ["fp32", "fp16"]}
    fine = {"a": {}, "b": {}, "z": {"latency": timed(1.0)}}
    for models in (fine, fine | BROKEN, fine | BROKEN):
        nights.add(models, config=both)
    assert "zoo: nothing new; 2 still stand since 2026-01-02 (run" in diff(nights).stdout
    nights.add(BROKEN | {"z": {"latency": timed(9.0)}}, config=both)
    table = diff(nights, "--webhook", hook.url).stdout
    order = re.findall(r"^(?:\w+ regressions| [abz] )", table, re.MULTILINE)
    assert order == ["New regressions", " z ", "Standing regressions", " a ", " b "]
    assert table.count("(opencl, fp32 and fp16)") == 3
    (post,) = hook.bodies
    first, *lines = post["text"].splitlines()
    assert "1 new regression; 2 still stand since 2026-01-02" in first
    assert [line.partition(" (")[0] for line in lines] == ["New: `z", "Still: `a", "Still: `b"]
    found = post["comparison"]
    groups = [[(each["model"], len(each["changes"])) for each in found[part]] for part in ("new", "standing")]
    assert groups == [[("z", 2)], [("a", 2), ("b", 2)]]
    assert [each["model"] for each in found["regressions"]] == list("zzaabb") and found["version"] == 1
    assert found["regressions"][0].keys() == {*Key._fields, "kind", "before", "after", "message", "since"}


def test_variants_whose_messages_differ_get_a_line_each():
    keys = [
        Key("m", "", name, each, "Mali", "gpu", "opencl")
        for name in ("full", "classic")
        for each in ("fp32", "fp16")
    ]
    variants = Variants(keys)
    assert variants.name(keys[1:]) == "opencl, full, fp16; opencl, classic, fp32; opencl, classic, fp16"
    details = variants.details((key, f"as {key.precision}") for key in keys[:2])
    assert list(map(str, details)) == ["fp32: as fp32", "fp16: as fp16"]


@pytest.mark.parametrize(
    "steps",
    [
        [{}, {"on_cpu": (1,)}, {"on_cpu": (1, 2)}],
        [{}, {"status": "inconclusive"}, {"status": "mismatch"}],
        [{"error": error} for error in (0.01, 0.21, 0.99)],
        [{"latency": timed(ms)} for ms in (1.0, 3.0, 9.0)],
    ],
    ids=["ops", "status", "error", "latency"],
)
def test_a_standing_regression_that_gets_worse_is_new_again(tmp_path, steps):
    nights = Nights(tmp_path)
    for step in steps:
        nights.add({"m": step})
    if "error" in steps[0]:  # Without a pin, an error's second jump is a regression of its own.
        diff(nights, "--pin", nights.ids[0])
    (group,) = report(nights)["new"]
    assert (group["since"], group["worsened"]) == (nights.ids[1], True)
    nights.add({"m": steps[-1]})
    assert report(nights)["summary"] == "nothing new; 1 still stands since 2026-01-02"


def test_a_failing_webhook_is_told_without_its_address(nights, hook):
    nights.add(BROKEN)
    hook.statuses = [404]
    done = diff(nights, "--webhook", hook.url, "--json")
    assert json.loads(done.stdout)["tripped"] and "status 404" in done.stderr and len(hook.bodies) == 1
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{deaf.getsockname()[1]}/s3cret", "s3cret", "http://127.0.0.1:s3cret/"):
            failure = webhook.notify(url, nights.compare())
            assert "webhook" in failure and "s3cret" not in failure + done.output


@pytest.mark.slow
def test_a_year_of_500_models_is_judged_in_seconds(tmp_path):
    nights = Nights(tmp_path)
    models = {f"m{number}": {"latency": timed(1.0), "error": 0.1} for number in range(500)}
    worse = {"m0": {"latency": timed(2.0), "error": 0.9, "on_cpu": (1,)}}
    for night in range(365):
        if night in (0, 100):
            source = nights.add(models | (worse if night else {}))
            tables = {
                name: nights.store.read(name, runs=[source])
                for name in ("models", "accuracy", "latency", "ops")
            }
            continue
        run_id = nights.add({})
        for name, table in tables.items():
            nights.store.write_table(
                name, run_id, table.set_column(0, "run_id", pa.array([run_id] * len(table)))
            )
    started = time.process_time()
    found, limits = nights.compare(), latency_limits(nights.store, "zoo", GateSettings())
    assert time.process_time() - started < 15
    assert [(each.kind, each.since) for each in found.regressions] == [
        (kind, nights.ids[100]) for kind in ("ops", "error", "latency")
    ]
    assert len(limits) == 500
