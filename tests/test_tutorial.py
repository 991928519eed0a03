"""The README, the tutorial and the CI job, word for word, on a wheel in a fresh environment.

TFLGPU_TEST_NEWEST_PYTHON names the Python to install on, if not this one. TFLGPU_TEST_EXPORT_PYTHON names
that of `make exporter`; without it, a model with the same ops stands in for the tutorial's export.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

from adapter import adapter_or_skip
from flows.commands import environment, shared_server
from flows.servers import webhook_server
from manual import ROOT, Command, File, shell, shows, steps_of
from models import ModelBuilder

README = [step for step in steps_of("README.md") if not step.line.startswith("make ")]
INSTALL, USE = README[:2], README[2:]
TUTORIAL = list(steps_of("docs/tutorial.md"))
EXPORT, AFTER_EXPORT = TUTORIAL[:4], TUTORIAL[4:]


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def upscaler():
    """The ops that litert-torch writes for the tutorial's model, in their order."""
    m = ModelBuilder()

    def moved(x, *axes):
        return m.op("TRANSPOSE", x, list(axes), shape=tuple(x.shape[axis] for axis in axes))

    def reshaped(x, *shape):
        return m.op("RESHAPE", x, list(shape), shape=shape)

    def convolved(x, filters):
        weights = m.random((filters, 3, 3, x.shape[3]), low=-0.2, high=0.2)
        y = m.op("CONV_2D", x, weights, m.random((filters,)), shape=(1, 32, 32, filters))
        return moved(y, 0, 3, 1, 2)

    def like(name, x, *others):
        return m.op(name, x, *others, shape=x.shape)

    x = convolved(moved(m.input((1, 3, 32, 32)), 0, 2, 3, 1), 16)
    groups = reshaped(x, 1, 4, 4, 1024)
    mean = m.op("MEAN", groups, [2, 3], keep_dims=True, shape=(1, 4, 1, 1))
    centred = like("SUB", groups, mean)
    variance = m.op("MEAN", like("MUL", centred, centred), [2, 3], shape=(1, 4))
    scale = like("RSQRT", reshaped(like("ADD", variance, 1e-5), 1, 4, 1, 1))
    scales = m.op("BROADCAST_TO", scale, [1, 4, 4, 1], shape=(1, 4, 4, 1))
    shift = like("MUL", like("MUL", mean, -1.0), scale)
    shifts = m.op("BROADCAST_TO", shift, [1, 4, 4, 1], shape=(1, 4, 4, 1))
    scales, shifts = reshaped(scales, 1, 16, 1, 1), reshaped(shifts, 1, 16, 1, 1)
    x = moved(like("ADD", like("MUL", x, scales), shifts), 0, 2, 3, 1)
    x = convolved(like("MUL", x, like("LOGISTIC", x)), 12)
    x = moved(reshaped(x, 3, 2, 2, 1024), 0, 1, 3, 2)
    x = moved(reshaped(x, 3, 2, 32, 64), 0, 2, 1, 3)
    return m.build(reshaped(x, 1, 3, 64, 64))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the files of the working tree."""
    folder = tmp_path_factory.mktemp("source")
    listing = ["git", "ls-files", "-co", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    call("git", *settings, "commit", "-m", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def env(source, tmp_path_factory):
    """The environment that the README sets up."""
    folder = tmp_path_factory.mktemp("installed")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=folder)
    python = Path(os.environ.get("TFLGPU_TEST_NEWEST_PYTHON") or sys.executable)
    variables = {"SOURCE": str(next(folder.glob("*.whl"))), "PATH": f"{python.parent}:{os.environ['PATH']}"}
    # Compiling every package would take longer than compiling what is imported.
    with shell(folder, os.environ | variables | {"PIP_COMPILE": "0"}) as reader:
        reader.follow(INSTALL)
    yield folder / "env"
    shutil.rmtree(folder)  # Pytest would keep its gigabyte.


@pytest.fixture(scope="module")
def prefect():
    return shared_server()


@pytest.fixture
def reader(env, tmp_path):
    """A shell in an empty folder, with that environment active."""
    with shell(tmp_path, environment(tmp_path, PYTHONDONTWRITEBYTECODE="")) as opened:
        opened.follow([Command(f". {env}/bin/activate")])
        yield opened


@pytest.mark.slow
def test_the_readme(reader, tmp_path, small_model):
    adapter_or_skip()
    (tmp_path / "model.tflite").write_bytes(small_model)
    reader.follow(USE)
    assert pd.read_parquet(tmp_path / "results/models").status.tolist() == ["passed"]
    assert all(
        (tmp_path / name).exists() for name in ("results/report/index.html", "gpu.tflite", "lstm.tflite")
    )


@pytest.mark.slow
def test_the_tutorial(reader, prefect, tmp_path):
    adapter_or_skip()
    if python := os.environ.get("TFLGPU_TEST_EXPORT_PYTHON"):
        (tmp_path / "exporter").symlink_to(Path(python).absolute().parents[1])
        reader.follow([EXPORT[0], EXPORT[-1]])
    else:
        (tmp_path / "upscaler.tflite").write_bytes(upscaler())
    with webhook_server() as webhook:
        settings = Command(f"export PREFECT_API_URL={prefect} TFLGPU_WEBHOOK=http://{webhook.place}/hook")
        reader.follow([settings, *AFTER_EXPORT])
    post, *later = webhook.posts
    assert all("told to stop" in each["text"] for each in later)  # If Ctrl-C comes as the schedule starts.
    assert "upscaler" in post["text"] and "from 29/29 to 14/29" in post["text"]
    assert (tmp_path / "results/report/index.html").exists()


@pytest.mark.slow
def test_the_ci_job_fails_until_the_model_is_converted(reader, prefect, tmp_path):
    adapter_or_skip()
    (workflow,) = steps_of("docs/ci.md")
    steps = yaml.safe_load(workflow.text)["jobs"]["gpu"]["steps"]
    install, adapter, check = (line for step in steps for line in step.get("run", "").splitlines())
    assert install == INSTALL[1].line
    (tmp_path / "models").mkdir()
    (tmp_path / "models/m.tflite").write_bytes(upscaler())
    reader.follow([Command(f"export PREFECT_API_URL={prefect}"), Command(adapter)])
    code, output = reader.run(check)
    assert code == 1 and "only 14 of 29 ops are on the GPU" in output, output
    assert (tmp_path / steps[-1]["with"]["path"] / "report/index.html").exists()
    cure = "tflgpu convert models/m.tflite --out m.tflite && mv m.tflite models/"
    reader.follow([Command(cure), Command(check, "… passed 29/29 …")])


@pytest.mark.slow
def test_a_git_url_installs_the_same_files_and_our_engine_runs(reader, env, source, prefect, small_model):
    def installed():
        files = (path for path in env.glob("lib/*/site-packages/tflgpu_*/**/*") if path.is_file())
        return {path: path.read_bytes() for path in files if path.suffix != ".pyc"}

    from_wheel = installed()
    reader.follow([Command("pip uninstall --yes tflgpu")])
    assert from_wheel and not installed()
    reader.follow([Command(f"SOURCE=git+{source.as_uri()}"), INSTALL[1]])
    assert installed() == from_wheel
    (reader.folder / "m.tflite").write_bytes(small_model)
    run = f"PREFECT_API_URL={prefect} tflgpu run m.tflite --benchmark-seconds=0.1"
    reader.follow([Command(run, "… passed 3/3 …")])
    assert pd.read_parquet(reader.folder / "results/latency").target.tolist() == ["opencl"]
    for option, extra in (("--dask=tcp://127.0.0.1:1", "dask"), ("--out=s3://bucket", "s3")):
        assert f"pip install -e '.[{extra}]'" in reader.run(f"tflgpu run m.tflite {option}")[1]


def test_make_exporter_installs_what_the_tutorial_does():
    script, _, install, _ = EXPORT
    assert isinstance(script, File)
    assert install.line.removeprefix("exporter") in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize(
    ("output", "fits"),
    [("a\nb  14/29 0.5\nc", True), ("a\nb 15/29 0.5\nc", False), ("a\nb 14/29 0.5\nc\nd", False)],
)
def test_only_times_and_marked_gaps_may_differ(output, fits):
    assert shows("…\nb 14/29 3.08*\nc\n", output) == fits
