"""`tflgpu convert MODEL --out FILE`, as a user calls it."""

import io
import json
import zipfile
from functools import partial

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from adapter import adapter_or_skip, no_adapter
from commands import CHECKOUT, PLANTED, is_running, scaling_model, squeezing_model, tflgpu
from models import ModelBuilder
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.tflite.synthetic import recurrent_model
from zoos import tarred, write, zipped

LSTM = recurrent_model("lstm", steps=2, batch=1, inputs=4, cells=4)


@pytest.fixture
def home(tmp_path):
    (home := tmp_path / "home").mkdir()
    write(home, {"m.tflite": squeezing_model(), "lstm.tflite": LSTM, "scale.tflite": scaling_model()})
    return home


@pytest.fixture
def convert(home):
    """The profile classic needs no adapter, which keeps it quick. A later `--profile` overrides it."""
    cache = str(home.with_name("cache"))
    return partial(tflgpu, "convert", "--profile=classic", home=home, XDG_CACHE_HOME=cache)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def ops_of(source):
    return [op.name for op in read_model(source).subgraphs[0].operators]


def invoke(path, arrays, times=1):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(details["index"], array)
    for _ in range(times):
        interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def test_an_lstm_that_will_not_load_comes_back_whole_with_a_state_that_an_app_can_carry(convert, home, rng):
    adapter = adapter_or_skip()
    done = convert("lstm.tflite", "--out=a/b.tflite", "--profile=litert")
    assert done.returncode == 0, done.stdout + done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert {"Changes:", "Outcome will not load right", "Figures measured measured"} <= set(lines)
    assert f"Measured on {adapter.name}" in done.stdout and "a/b.state.npz" in done.stdout
    x, state = rng.normal(size=(2, 1, 4)).astype(np.float32), list(np.load(home / "a/b.state.npz").values())
    for _ in range(3):
        y, *state = invoke(home / "a/b.tflite", [x, *state])
    np.testing.assert_allclose(y, invoke(home / "lstm.tflite", [x], times=3)[0], atol=1e-5)
    assert (home / "lstm.tflite").read_bytes() == LSTM
    assert convert("a/b.tflite", "--out=c.tflite", "--profile=litert").returncode == 0
    for suffix in (".tflite", ".state.npz"):
        assert (home / f"c{suffix}").read_bytes() == (home / f"a/b{suffix}").read_bytes()


@pytest.mark.slow
def test_make_run_ends_by_curing_the_starter_lstm(home):
    adapter_or_skip()
    recipe = (CHECKOUT / "Makefile").read_text().partition("\nrun:")[2].partition("\n\n")[0]
    (home / "configs").symlink_to(CHECKOUT / "configs")
    done = tflgpu(*recipe.splitlines()[-1].split()[1:], home=home)
    assert done.returncode == 0 and "wholly on the GPU" in done.stdout, done.stdout + done.stderr
    assert "Outcome will not load right" in " ".join(done.stdout.split())


def test_without_a_path_a_name_picks_from_the_starter_zoo(convert):
    done = convert("--out=new.tflite")
    assert done.returncode == 2 and "give a model to convert" in done.stderr
    done = convert("--name=synthetic_lstn", "--out=new.tflite")
    assert done.returncode == 2 and "synthetic_lstm" in done.stderr


def test_without_an_adapter_the_figures_are_predicted_and_a_stale_state_goes(convert, home, tmp_path):
    write(home, {"new.tflite": "earlier", "new.state.npz": "earlier"})
    done = convert("m.tflite", "--out=new.tflite", "--profile=litert", "--json", **no_adapter(tmp_path))
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"], report["out"]) == (0, "converted", "new.tflite")
    assert (report["adapter"], report["state_file"], report["after"]["measured"]) == (None, None, False)
    assert report["before"]["gpu_ops"] < report["before"]["total_ops"] and "CPU" in report["message"]
    assert [change["op"] for change in report["changes"]] == ["SQUEEZE"]
    assert "SQUEEZE" not in ops_of(home / "new.tflite") and not (home / "new.state.npz").exists()


def test_an_op_without_a_cure_is_named_in_harmless_text(convert, home, m):
    x = m.op("NEG", m.input((4, 8), name="x\x1b[2J"))
    (home / "a\x1b[2J.tflite").write_bytes(m.build(m.op("CAST", x, dtype="int64")))
    done = convert("a\x1b[2J.tflite", "--out=new.tflite")
    assert done.returncode == 1 and (home / "new.tflite").exists(), done.stdout + done.stderr
    assert "partial" in done.stdout and "(CAST)" in done.stdout.partition("Still on the CPU:")[2]
    assert r"a\x1b[2J" in done.stdout and (done.stdout + done.stderr).replace("\n", "").isprintable()


@pytest.mark.slow
def test_shapes_and_the_limit_on_unrolling_reach_the_converter(convert, home, m):
    (home / "open.tflite").write_bytes(m.build(m.op("NEG", m.input((1, -1), name="audio"))))
    assert convert("open.tflite", "--out=new.tflite", "--input-shape=audio=1,24").returncode == 0
    graph = read_model(home / "new.tflite").subgraphs[0]
    assert graph.tensors[graph.inputs[0]].shape == (1, 24)
    assert convert("lstm.tflite", "--out=new.tflite", "--max-ops=3").returncode == 1


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("converter_crash", "SIGSEGV"),
        pytest.param("converter_hang", "no answer within 3 s", marks=pytest.mark.slow),
    ],
)
def test_a_converter_that_dies_or_hangs_leaves_the_earlier_files(convert, home, tmp_path, name, says):
    write(home, {f"{name}.tflite": LSTM, "new.tflite": "earlier", "new.state.npz": "earlier"})
    before, pid_file = files_in(home), tmp_path / "pid"
    planted = {"PYTHONPATH": PLANTED, "PLANTED_PID_FILE": str(pid_file)}
    timeout = 0.3 if name == "converter_hang" else 60
    done = convert(f"{name}.tflite", "--out=new.tflite", f"--timeout={timeout}", **planted)
    assert done.returncode == 1 and says in done.stdout and "No file was written" in done.stdout
    assert files_in(home) == before and not (pid_file.exists() and is_running(int(pid_file.read_text())))


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_pair(convert, home):
    write(home, {"new.tflite": "earlier", "new.state.npz": "earlier"})
    before = files_in(home)
    done = convert("lstm.tflite", "--out=new.tflite", PYTHONPATH=PLANTED, PLANTED_FULL_DISK_AT=r"\.npz$")
    assert done.returncode == 2 and "cannot write new.tflite: No space left" in done.stderr
    assert files_in(home) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("m.tflite --out=m.tflite", "would overwrite the original"),
        ("b.task:m.tflite --out=b.task", "would overwrite the original"),
        ("m.tflite --out=.", "would overwrite the original"),
        ("absent.tflite --out=new.tflite", "does not exist"),
        ("text.tflite --out=new.tflite --json", "not a TFLite model"),
        ("m.tflite --out=new.tflite --profile=full", "no profile 'full'"),
        ("m.tflite --out=new.tflite --input-shape=y=1,8", "no model has an input 'y'"),
        ("m.tflite --out=new.tflite --signature=absent", "no signature 'absent'"),
        ("m.tflite --out=s3://bucket/new.tflite", "must be on this machine"),
        ("m.tflite lstm.tflite --out=new.tflite", "there are 2 to convert"),
        ("b.task --out=new.tflite", "must end in .task"),
        ("b.task --out=new.task --input-shape=y=1,8", "no model has an input 'y'"),
        ("empty.task --out=new.task", "holds no .tflite file"),
        ("tar.task --out=new.task", "must be a zip archive"),
    ],
)
def test_an_unusable_call_exits_with_2_and_one_line_and_writes_nothing(convert, home, arguments, cause):
    member = {"m.tflite": squeezing_model()}
    write(home, {"b.task": zipped(member), "tar.task": tarred(member), "empty.task": zipped({"a.txt": "a"})})
    write(home, {"text.tflite": "This is no model."})
    before = files_in(home)
    done = convert(*arguments.split())
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "") and cause in line
    assert files_in(home) == before and len(list(home.iterdir())) == len(before)


@pytest.mark.slow
def test_a_bundle_comes_back_with_its_models_converted_and_a_failed_one_as_it_was(convert, home):
    inner = zipped({"lstm.tflite": LSTM}, zipfile.ZIP_STORED)
    members = {"m.tflite": squeezing_model(), "labels.txt": b"cat", "in.task": inner}
    write(home, {"b.task": zipped(members | {"converter_crash.tflite": LSTM}, zipfile.ZIP_STORED)})
    done = convert("b.task", "--out=new.task", "--json", PYTHONPATH=PLANTED)
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"], report["state_file"]) == (1, "partial", "new.state.npz")
    statuses = {each["member"]: each["status"] for each in report["members"]}
    assert statuses == dict.fromkeys(["m.tflite", "in.task/lstm.tflite"], "converted") | {
        "converter_crash.tflite": "failed"
    }
    with (
        zipfile.ZipFile(home / "new.task") as new,
        zipfile.ZipFile(io.BytesIO(new.read("in.task"))) as nested,
    ):
        assert new.read("converter_crash.tflite") == LSTM and new.read("labels.txt") == b"cat"
        assert "SQUEEZE" not in ops_of(new.read("m.tflite"))
        assert "UNIDIRECTIONAL_SEQUENCE_LSTM" not in ops_of(nested.read("lstm.tflite"))
    names = list(np.load(home / "new.state.npz"))
    assert len(names) == 2 and all(name.startswith("in.task/lstm.tflite/") for name in names)


@pytest.mark.slow
def test_a_bundle_that_needs_nothing_and_a_model_with_labels_come_back_byte_for_byte(convert, home):
    labelled = scaling_model() + zipped({"labels.txt": "cat"}, zipfile.ZIP_STORED)
    write(home, {"b.task": b"\0\0" + zipped({"m.tflite": labelled}), "model.task": labelled})
    for name, out in (("b.task", "new.task"), ("model.task", "new.tflite")):
        done = convert(name, f"--out={out}")
        assert done.returncode == 0 and ": unchanged: " in done.stdout, done.stdout + done.stderr
        assert (home / out).read_bytes() == (home / name).read_bytes()


@pytest.mark.slow
def test_a_zoo_file_gives_the_limits_and_the_hash(convert, home):
    m = ModelBuilder()
    write(home, {"two.tflite": m.build(m.op("NEG", m.op("ABS", m.input((1, 4)))))})
    models = f'[[models]]\npath = "two.tflite"\n[[models]]\npath = "m.tflite"\nsha256 = "{"0" * 64}"\n'
    write(home, {"limited.toml": f"limits.ops = 1\n{models}", "zoo.toml": models})
    done = convert("limited.toml", "--name=two", "--out=new.tflite")
    assert done.returncode == 2 and "limits.ops" in done.stderr
    done = convert("zoo.toml", "--name=m", "--out=new.tflite")
    assert done.returncode == 2 and "sha256" in done.stderr
