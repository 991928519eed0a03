"""Real models against the CPU. TFLGPU_TEST_ZOO names a folder with inventory.csv and models/.

The inventory has the columns name, in_folder, cpu_runs_it and recurrent. Folders named exported, cases and
faults beside the zoo's are judged by test_model_suites.py.
"""

import csv
import functools
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from judging import verdicts
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.reader import read_model
from tflgpu_flows.zoo.load import open_zoo, starter_zoo

ZOO = os.environ.get("TFLGPU_TEST_ZOO")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ZOO, reason="TFLGPU_TEST_ZOO is not set")]

# The file's own shape, a picture of one pixel, would check nothing.
INPUT_SHAPES = {"op_dilated_conv_dynamic_f32": [(1, 64, 64, 3)]}
SEEDS = (0, 1, 2)


def runnable_models(recurrent=(True, False)):
    if not ZOO:
        return []
    with Path(ZOO, "inventory.csv").open(newline="") as file:
        return [
            row["name"]
            for row in csv.DictReader(file)
            if row["in_folder"] == row["cpu_runs_it"] == "True" and bool(row["recurrent"]) in recurrent
        ]


def path_of(name):
    return Path(ZOO, "models", f"{name}.tflite")


def judge_here(name, device):
    """The status and message for each signature and seed."""
    return [
        (verdict.status, verdict.message)
        for signature in read_model(path_of(name)).signatures or [None]
        for verdict in verdicts(
            path_of(name),
            device,
            SEEDS,
            plan={"signature": signature, "input_shapes": INPUT_SHAPES.get(name)},
        )
    ]


@functools.cache
def judge(name, device):
    """In a child, so that a native crash ends no other test."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(judge_here, name, device).result()


@pytest.mark.parametrize("name", runnable_models())
def test_the_model_agrees_with_the_cpu(name, device):
    allowed = ["passed"] if name in runnable_models([True]) else ["passed", "inconclusive"]
    assert [(status, message) for status, message in judge(name, device) if status not in allowed] == []


def test_at_most_two_models_are_not_passed(device):
    others = [
        name for name in runnable_models() if {status for status, _ in judge(name, device)} != {"passed"}
    ]
    assert len(others) <= 2, others


def test_the_public_zoo_file_finds_its_models_in_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = [path.stem for path in Path(ZOO, "models").iterdir()]
    zoo = open_zoo([starter_zoo().with_name("public.toml")], names=names, model_folder=Path(ZOO, "models"))
    assert {entry.name: entry.path for entry in zoo.entries} == {
        name: path_of(name).resolve() for name in names
    }
    shapes = {entry.name: entry.input_shapes for entry in zoo.entries if entry.input_shapes}
    assert {name: list(map(tuple, each.values())) for name, each in shapes.items()} == INPUT_SHAPES


def partly_on_the_cpu(names):
    plans = {
        name: make_plan(read_model(path_of(name)), PlanOptions(input_shapes=INPUT_SHAPES.get(name)))
        for name in names
    }
    return [name for name, plan in plans.items() if plan.coverage.gpu_ops < plan.coverage.total_ops]


def test_feed_forward_models_are_wholly_on_the_device():
    # One of its shapes depends on data.
    assert partly_on_the_cpu(runnable_models([False])) == ["op_dynamic_shapes_f32"]


def test_recurrent_models_are_wholly_on_the_device():
    assert partly_on_the_cpu(runnable_models([True])) == []
