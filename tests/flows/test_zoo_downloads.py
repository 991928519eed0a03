import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import huggingface_hub
import pytest

from commands import scaling_model, tflgpu
from tflgpu_core.errors import UsageError
from tflgpu_flows.zoo import http
from zoos import A, B, load, load_zoo, model, outcomes, serving, sha, table, tarred, write, zipped

COMMIT = "c0" * 20


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr("huggingface_hub.constants.HF_STORED_TOKENS_PATH", str(tmp_path / "stored_tokens"))
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 0.01)
    with serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
        yield server
    huggingface_hub.close_session()  # Its client holds the proxy settings.


def at(server, name, content, **keys):
    return table(url=f"{server.url}/{name}", sha256=sha(content), **keys)


def cached(tmp_path):
    return sorted(path.read_bytes() for path in (tmp_path / "cache/tflgpu/models").iterdir())


def test_a_download_is_cached_by_hash_and_repaired(tmp_path, server):
    server.files["/x/a b.tflite"] = A
    text = at(server, "x/a%20b.tflite", A)
    (entry,) = load(tmp_path, text).entries
    assert load(tmp_path, text).entries == (entry,) and len(server.asked) == 1
    entry.path.write_bytes(A[:5])
    assert outcomes(load(tmp_path, text)) == {"a b": A} and len(server.asked) == 2


def test_each_failure_costs_one_row_and_leaves_nothing_in_the_cache(tmp_path, server):
    server.files = {
        "/ok": A,
        "/other": b"<html>",
        "/busy": 503,
        "/cut": lambda handler: handler.reply(200, B[:5], {"Content-Length": len(B)}),
        "/unmarked_cut": lambda handler: handler.reply(200, B[:5], {}),
        "/large": lambda handler: handler.reply(200, bytes(2000), {}),
        "/circle": lambda handler: handler.reply(302, headers={"Location": "/circle"}),
    }
    failures = dict.fromkeys(("gone", "busy", "cut", "circle"), "error")
    failures |= dict.fromkeys(("other", "unmarked_cut", "large"), "invalid")
    text = "limits.file_bytes = 1000\n" + "".join(at(server, name, B) for name in failures)
    zoo = load(tmp_path, text + at(server, "ok", A))
    assert outcomes(zoo) == failures | {"ok": A}
    messages = {entry.name: entry.problem[1] for entry in zoo.entries if entry.problem}
    assert "HTTP 404" in messages["gone"] and "limits.file_bytes" in messages["large"]
    assert sha(b"<html>") in messages["other"]
    assert cached(tmp_path) == [A] and server.asked.count("/gone") == 1
    assert not list((tmp_path / "cache/tflgpu/scratch").iterdir())


def test_passing_faults_are_retried_after_the_wait_that_the_server_asks_for(tmp_path, server, monkeypatch):
    monkeypatch.setattr(http, "LONGEST_WAIT_SECONDS", 0.2)
    server.files["/a"] = [
        500,
        lambda handler: handler.reply(200, A[:5], {"Content-Length": len(A)}),
        lambda handler: handler.reply(429, headers={"Retry-After": 3600}),
        A,
    ]
    started = time.monotonic()
    assert outcomes(load(tmp_path, at(server, "a", A))) == {"a": A}
    assert time.monotonic() - started > 0.2


def test_a_failing_host_gets_one_attempt_per_file_until_it_answers(tmp_path, server):
    server.files = {f"/{n}": 503 for n in range(10)} | {"/a": A, "/b": [503, B]}
    text = "".join(at(server, n, B) for n in range(10)) + at(server, "a", A) + at(server, "b", B)
    assert list(outcomes(load(tmp_path, text)).values()) == ["error"] * 10 + [A, B]
    assert len(server.asked) == http.ATTEMPTS + 9 + 1 + 2


def test_a_silent_host_is_given_up_and_others_are_not(tmp_path, server, monkeypatch):
    monkeypatch.setattr(http, "ATTEMPTS", 1)
    monkeypatch.setattr(http, "SILENCE_SECONDS", 0.3)
    server.files["/a"] = A
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        text = "".join(table(url=f"{url}/{n}", sha256=sha(B)) for n in range(50))
        *dead, alive = load(tmp_path, text + at(server, "a", A)).entries
    assert ["not tried" in entry.problem[1] for entry in dead] == [False] * 3 + [True] * 47
    assert alive.problem is None


def test_a_trickle_does_not_hold_the_run(tmp_path, server, monkeypatch):
    def trickle(handler):
        handler.reply(200, headers={})
        for _ in range(1000):
            handler.wfile.write(b"x")
            time.sleep(0.01)

    monkeypatch.setattr(http, "ATTEMPTS", 1)
    monkeypatch.setattr(http, "SILENCE_SECONDS", 0.3)
    server.files["/a"] = trickle
    assert "slower than" in load(tmp_path, at(server, "a", A)).entries[0].problem[1]


def test_credentials_are_sent_but_never_shown(tmp_path, server):
    server.files["/a"] = A
    url = server.url.replace("//", "//me:secret@")
    text = table(url=f"{url}/a?key=secret", sha256=sha(A)) + table(url=f"{url}/b?key=secret", sha256=sha(B))
    zoo = load(tmp_path, text)
    assert [entry.origin for entry in zoo.entries] == [f"{server.url}/a", f"{server.url}/b"]
    assert "secret" not in repr(zoo) and server.credentials[0].startswith("Basic ")


def test_two_runs_may_download_one_file_at_once(tmp_path, server):
    content, both = model("x" * 300_000), threading.Barrier(2, timeout=20)

    def in_step(handler):
        handler.reply(200, content[:1000], {"Content-Length": len(content)})
        both.wait()
        handler.wfile.write(content[1000:])

    server.files["/a"] = in_step
    write(tmp_path, {"zoo.toml": at(server, "a", content)})
    with ThreadPoolExecutor(2) as pool:
        zoos = list(pool.map(load_zoo, [[tmp_path / "zoo.toml"]] * 2))
    assert [outcomes(zoo) for zoo in zoos] == [{"a": content}] * 2 and cached(tmp_path) == [content]


@pytest.mark.parametrize("pinned", ["archive", "members"])
def test_an_archive_is_downloaded_once_whichever_hash_is_pinned(tmp_path, server, pinned):
    archive = server.files["/z.tar.gz"] = tarred({"a.tflite": A, "b.tflite": B})
    text = "".join(
        at(server, "z.tar.gz", archive if pinned == "archive" else content, member=f"{name}.tflite")
        for name, content in (("a", A), ("b", B))
    )
    for _ in range(2):
        zoo = load(tmp_path, text)
        assert outcomes(zoo) == {"z/a": A, "z/b": B} and len(server.asked) == 1
    assert zoo.entries[0].origin == f"{server.url}/z.tar.gz!a.tflite"
    assert outcomes(load(tmp_path, at(server, "z.tar.gz", b"?", member="a.tflite"))) == {"z/a": "invalid"}


def test_a_model_folder_stands_in_for_downloads(tmp_path, server):
    bundle = zipped({"c.tflite": model("c")})
    write(tmp_path / "copies", {"deep/x.bin": A, "y": B, "z": bundle})
    text = (
        at(server, "a.tflite", A) + at(server, "z.zip", B, member="b.tflite") + at(server, "f.task", bundle)
    )
    zoo = load(tmp_path, text, model_folder=tmp_path / "copies")
    assert outcomes(zoo) == {"a": A, "z/b": B, "f/c": model("c")} and not server.asked
    with pytest.raises(UsageError, match="typo is not a folder"):
        load(tmp_path, text, model_folder=tmp_path / "typo")


def test_filters_come_before_downloads_and_change_no_name(tmp_path, server):
    bundle = zipped({"a.tflite": A, "b.tflite": B})
    server.files = {"/v1/m.tflite": A, "/v2/m.tflite": B, "/f.task": bundle}
    text = at(server, "v1/m.tflite", A) + at(server, "v2/m.tflite", B, tags=["new"])
    text += at(server, "f.task", bundle)
    assert outcomes(load(tmp_path, text, tags=["new"])) == {"v2/m": B}
    assert outcomes(load(tmp_path, text, names=["v2*"])) == {"v2/m": B}
    assert outcomes(load(tmp_path, text, names=["f/b"])) == {"f/b": B}
    assert outcomes(load(tmp_path, text, names=["f"])) == {"f/a": A, "f/b": B}
    assert server.asked == ["/v2/m.tflite", "/f.task"]
    assert outcomes(load(tmp_path, at(server, "g.task", b"?"), names=["g/a"])) == {"g": "error"}


def publish(server, files, revision="main"):
    """As the hub does: only the first file is in LFS, and so has a sha256 in the listing."""
    siblings = [{"rfilename": name} for name in files]
    siblings[0]["lfs"] = {"sha256": sha(next(iter(files.values())))}
    server.files[f"/api/models/org/net/revision/{revision}"] = json.dumps(
        {"sha": COMMIT, "siblings": siblings}
    ).encode()
    server.files |= {f"/org/net/resolve/{COMMIT}/{name}": content for name, content in files.items()}


def test_a_repository_gives_its_models_and_only_its_listing_is_asked_for_again(tmp_path, server):
    publish(server, {"a.tflite": A, "int8/f.task": zipped({"b.tflite": B}), "README.md": b""})
    text = table(huggingface="org/net")
    assert outcomes(load(tmp_path, text, names=["net/a"])) == {"net/a": A} and len(server.asked) == 2
    for _ in range(2):
        server.asked.clear()
        assert outcomes(load(tmp_path, text)) == {"net/a": A, "net/int8/f/b": B}
    assert server.asked == ["/api/models/org/net/revision/main"]


def test_a_pinned_commit_needs_no_network_the_second_time(tmp_path, server):
    publish(server, {"a.tflite": A, "b.tflite": B}, COMMIT)
    text = f'[[models]]\nhuggingface = {{ repo = "org/net", revision = "{COMMIT}", file = "b*.tflite" }}'
    assert outcomes(load(tmp_path, text)) == {"net/b": B}
    server.files.clear()
    assert outcomes(load(tmp_path, text)) == {"net/b": B}


def test_what_a_hub_lacks_or_garbles_costs_one_row(tmp_path, server):
    publish(server, {"a.tflite": A, "model.tflite": B})
    server.files[f"/org/net/resolve/{COMMIT}/a.tflite"] = B
    server.files["/api/models/org/portal/revision/main"] = b"<html>"
    text = table(huggingface="org/net") + table(huggingface="org/private") + table(huggingface="org/portal")
    zoo = load(tmp_path, text + '[[models]]\nhuggingface = { repo = "org/net", file = "modle.tflite" }')
    assert outcomes(zoo) == {
        "net/a": "invalid",
        "net/model": B,
        "private": "error",
        "portal": "error",
        "net/modle": "invalid",
    }
    assert "HF_TOKEN" in zoo.entries[2].problem[1] and "mean 'model.tflite'" in zoo.entries[4].problem[1]


def test_the_token_goes_to_the_hub_alone(tmp_path, server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up\n")
    publish(server, {"a.tflite": A})
    with serving() as other:
        other.files = {"/blob": A, "/b": B}
        server.files[f"/org/net/resolve/{COMMIT}/a.tflite"] = lambda handler: handler.reply(
            302, headers={"Location": f"{other.url}/blob"}
        )
        assert outcomes(load(tmp_path, table(huggingface="org/net") + at(other, "b", B))) == {
            "net/a": A,
            "b": B,
        }
    assert server.credentials == ["Bearer hf_made_up"] * 2 and other.credentials == [None] * 2


def refusal(status, **headers):
    return lambda handler: handler.reply(status, headers={k.replace("_", "-"): v for k, v in headers.items()})


LIMITED = refusal(429, RateLimit='"api";r=0;t=200')


def test_a_rate_limit_is_waited_out_for_the_listing_and_for_a_file(tmp_path, server):
    publish(server, {"a.tflite": A})
    server.files = {path: [LIMITED, 503, answer] for path, answer in server.files.items()}
    with mock.patch("huggingface_hub.utils._http.time") as clock:
        assert outcomes(load(tmp_path, table(huggingface="org/net"))) == {"net/a": A}
    assert [call.args for call in clock.sleep.call_args_list] == [(201,), (201,)]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (refusal(403, X_Error_Code="GatedRepo"), "HTTP 403: the repository is gated"),
        (refusal(401, X_Error_Code="RepoNotFound"), "missing or private"),
        (refusal(404, X_Error_Code="RevisionNotFound"), "no such revision"),
        (refusal(401, X_Error_Message="hf_made_up is wrong"), "hf auth login"),
        (LIMITED, "the rate limit lasts"),
        (lambda handler: handler.reply(200, bytes(2000), {}), "limits.file_bytes"),
    ],
)
def test_what_a_hub_refuses_is_explained_without_the_token(tmp_path, server, answer, cause):
    (tmp_path / "token").write_text("hf_made_up")
    publish(server, {"a.tflite": A})
    server.files[f"/org/net/resolve/{COMMIT}/a.tflite"] = answer
    with mock.patch("huggingface_hub.utils._http.time"):
        (entry,) = load(tmp_path, "limits.file_bytes = 1000\n" + table(huggingface="org/net")).entries
    assert cause in entry.problem[1] and "hf_made_up" not in repr(entry)


def test_bad_settings_for_the_hub_are_named(tmp_path, server, monkeypatch):
    assert "Cannot have --" in load(tmp_path, table(huggingface="org/a--b")).entries[0].problem[1]
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", f"gopher://{server.place}")
    assert "proxy settings" in load(tmp_path, table(huggingface="org/net")).entries[0].problem[1]
    monkeypatch.setenv("HF_TOKEN", "hf_made up")
    with pytest.raises(UsageError, match="holds a space"):
        load(tmp_path, table(huggingface="org/net"))
    assert not server.asked


def test_a_command_sends_the_saved_login_and_no_telemetry_and_says_that_it_waits(
    tmp_path, server, monkeypatch
):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    publish(server, {"a.tflite": scaling_model()})
    listing, file = server.files
    server.files[listing] = [refusal(429, RateLimit='"api";r=0;t=0'), server.files[listing]]
    write(tmp_path, {"hf/token": "hf_saved\n", "zoo.toml": table(huggingface="org/net")})
    done = tflgpu("inspect", "zoo.toml", home=tmp_path, HF_HOME=str(tmp_path / "hf"))
    assert done.returncode == 0 and "Hugging Face: Rate limited" in done.stderr, done.stderr
    assert server.asked == [listing, listing, file] and server.credentials == ["Bearer hf_saved"] * 3
