"""The options of a plan, as the command line and zoo files give them."""

import json

import pandas as pd
import pytest

from commands import tflgpu

SHAPE = (2, 3)


@pytest.fixture
def home(tmp_path, m):
    x = m.input(SHAPE)
    for name in ("SIN", "CEIL", "ABS", "NEG", "COS"):
        x = m.op(name, x, shape=SHAPE)
    m.finish(m.op("QUANTIZE", x, dtype="int8", quant=(0.01, 0), shape=SHAPE), signature="long")
    short = m.subgraph()
    short.finish(short.op("SIN", short.input(SHAPE), shape=SHAPE), signature="short")
    (tmp_path / "m.tflite").write_bytes(m.build())
    return tmp_path


def test_inspect_takes_them(home):
    options = "--keep-on-cpu=CEIL,4", "--max-partitions=1", "--no-quantized-ops"
    report = json.loads(tflgpu("inspect", "m.tflite", "--json", *options, home=home).stdout)
    assert [op["index"] for op in report["ops"] if op["on_gpu"]] == [2, 3]
    text = tflgpu("inspect", "m.tflite", *options, home=home).stdout
    assert text.splitlines()[1].startswith("2 of 6 ops run on the GPU, in 1 partition; 4 run on the CPU")


@pytest.mark.parametrize(
    ("command", "option"), [("inspect", "--keep-on-cpu"), ("run", "--keep-on-cpu"), ("run", "--keep-fp32")]
)
def test_a_misspelt_op_makes_the_call_unusable(home, command, option):
    done = tflgpu(command, "m.tflite", f"{option}=SOFTMAXX", home=home)
    assert done.returncode == 2
    assert "did you mean SOFTMAX?" in done.stderr


@pytest.mark.slow
def test_a_run_validates_each_signature_with_them(home, device):
    (home / "zoo.toml").write_text(
        '[[models]]\npath = "m.tflite"\nkeep_on_cpu = ["CEIL"]\nmax_partitions = 1\nquantized_ops = false'
    )
    options = "--keep-on-cpu=COS", "--profile=full,classic", "--benchmark-seconds=0"
    done = tflgpu("run", "zoo.toml", f"--device={device.index}", *options, home=home)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = pd.read_parquet(home / "results" / "models")[["signature", "profile", "gpu_ops", "status"]]
    assert sorted(rows.to_numpy().tolist()) == [
        [signature, profile, gpu_ops, "passed"]
        for signature, gpu_ops in (("long", 2), ("short", 1))
        for profile in ("classic", "full")
    ]
