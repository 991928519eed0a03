"""Small files that ask for a great deal are refused at once, in a child whose memory and time are capped."""

import copy
import functools
import json
import math
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from core.test_reader import sparse_model
from loops import repeat
from models import ModelBuilder
from tflgpu_core import compile_model
from tflgpu_core.errors import InvalidModelError, UsageError
from tflgpu_core.limits import Limits
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.planning.transform import transform
from tflgpu_core.rewrites.gru import GRU
from tflgpu_core.tflite.reader import read_model

CHILD = """
import json, resource, sys, time
from tflgpu_core import TflgpuError
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.planning.transform import transform
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.reference import edit_for_reference
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    started = time.process_time()
    try:
        edit_for_reference(transform(make_plan(read_model(path))).plan)
        message = "accepted"
    except (TflgpuError, MemoryError) as error:
        message = repr(error)
    print(json.dumps([message, time.process_time() - started]))
"""


def once(table):
    """Every mention of the table points to one copy in the file."""
    table.Pack = functools.cache(table.Pack)
    return table


def repeated_subgraph(field, count):
    def build(m):
        m.finish(m.op("ABS", m.input((1,))))
        table = copy.copy(m.file.finished().subgraphs[0])
        setattr(table, field, [once(getattr(table, field)[0])] * 1000)
        m.model.subgraphs = [once(table)] * count

    return build


def one_name_for_many(m):
    m.tensor((1,), name="x" * 500_000)
    m.table.tensors = [once(m.table.tensors[0])] * 20_000


def calls(depth, width):
    def build(m):
        graphs = [m, *(m.subgraph() for _ in range(depth))]
        for graph in graphs:
            x = graph.input((1,))
            for _ in range(width * (graph is not graphs[-1])):
                x = graph.op("STABLEHLO_COMPOSITE", x, decomposition_subgraph_index=graph.index + 1)
            graph.finish(x)

    return build


def tripling(m):
    x = m.input((1024,))
    for _ in range(200):
        x = m.op("CONCATENATION", x, x, x)
    return [x]


def zeros(m, *shape, dtype="float32"):
    return m.op("FILL", list(shape), np.zeros((), dtype), dtype=dtype)


def as_shape(m, number):
    return [m.op("RESHAPE", m.input((1,)), m.op("CAST", m.op("SUM", number, [0]), dtype="int32"))]


def folded_product(m):
    product = m.op("BATCH_MATMUL", zeros(m, 8000, 8000), zeros(m, 8000, 8000))
    return as_shape(m, m.op("RESHAPE", product, [-1, 1]))


def folded_growth(m):
    x = m.constant(np.zeros(1 << 8))
    for _ in range(5):
        x = m.op("TILE", x, [16])
    for _ in range(3):
        x = m.op("CUMSUM", x, 0)
    return [m.op("ADD", m.input((1,)), x)]


def huge_sparse(m):
    vars(m).update(vars(sparse_model(np.eye(2, dtype="f"), (), (0, 1))))
    for tensor in m.model.subgraphs[0].tensors:
        tensor.shape = [2, 1 << 29]


def aliased_weights(m):
    x, weights = m.input((1 << 18,)), m.random((1 << 18,))
    for _ in range(2200):
        x = m.op("ADD", x, m.tensor(weights.shape, buffer=m.table.tensors[weights.index].buffer))
    return [x]


def long_gru(m):
    weights = [m.random(shape) for shape in ((2, 2), (2,), (1, 2), (1,))]
    return m.custom(GRU, m.input((1 << 20, 1, 1)), m.input((1, 1)), *weights, outputs=2)


BOMBS = {
    "aliased ops": (repeated_subgraph("operators", 2000), "ops"),
    "aliased tensors": (repeated_subgraph("tensors", 5000), "tensors"),
    "an aliased name": (one_name_for_many, "description_bytes"),
    "a giant name": (lambda m: [m.input((1,), name="x" * 2_000_000)], "name_bytes"),
    "a declared rank": (lambda m: [m.input((2,) * 100_000)], "rank"),
    "a computed rank": (lambda m: [m.op("RESHAPE", m.input((1,)), [1] * 33)], "rank"),
    "a declared size": (lambda m: [m.op("ABS", m.input((1 << 16, 1 << 16)))], "tensor_bytes"),
    "an empty giant": (lambda m: [m.op("ABS", m.input((0, 1 << 30, 1 << 30)))], "tensor_bytes"),
    "a computed size": (lambda m: [zeros(m, 1 << 30, 1 << 30)], "tensor_bytes"),
    "a size that triples": (tripling, "tensor_bytes"),
    "many large results": (lambda m: [zeros(m, 1 << 28) for _ in range(100)], "activation_bytes"),
    "deep calls": (calls(2000, 1), "subgraph_depth"),
    "calls that multiply": (calls(40, 2), "ops"),
    "a long GRU": (long_gru, "ops"),
    "a shape from a large constant": (lambda m: as_shape(m, zeros(m, 1 << 30, 1)), "constant_bytes"),
    "a shape from a large product": (folded_product, "constant_work"),
    "constants that grow": (folded_growth, "constant_bytes"),
    "a sparse giant": (huge_sparse, "constant_bytes"),
    "aliased weights": (aliased_weights, "constant_bytes"),
    "a tall resize": (
        lambda m: [m.op("RESIZE_NEAREST_NEIGHBOR", m.input((1, 1, 1, 1)), [1 << 30, 1])],
        "constant_bytes",
    ),
    "a giant file": (lambda m: [m.input((1,))], "file_bytes"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bombs")
    for name, (build, _) in BOMBS.items():
        outputs = build(m := ModelBuilder())
        (folder / name).write_bytes(m.build(*outputs or ()))
    os.truncate(folder / "a giant file", 17 << 30)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", CHILD, *BOMBS]
    child = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    return dict(zip(BOMBS, map(json.loads, child.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("name", BOMBS)
def test_a_refusal_is_quick_and_names_its_limit(name, refusals):
    message, seconds = refusals[name]
    assert message.startswith("UnsafeModelError") and f"(limits.{BOMBS[name][1]})" in message, message
    assert seconds < 3 and len(message) < 2000


def test_a_limit_can_be_moved_either_way(device, small_model, m):
    with pytest.raises(
        InvalidModelError, match=r"the number of ops: 3 is past the limit of 2 \(limits.ops\)"
    ):
        compile_model(small_model, device=device.index, limits={"ops": 2})
    content = m.build(m.op("ABS", m.input((1 << 16, 1 << 16))))
    assert make_plan(read_model(content, Limits(tensor_bytes=16 << 30))).coverage.total_ops == 1


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"tensor_byte": 1}, "did you mean tensor_bytes"),
        ({"ops": 0}, "from 1 up"),
        ({"ops": 1.5}, "whole number"),
        ({"rank": 33}, "at most 32"),
        (5, "must be a mapping"),
    ],
)
def test_wrong_limits_are_explained(limits, message, small_model):
    with pytest.raises(UsageError, match=message):
        compile_model(small_model, limits=limits)


def test_a_bound_shape_is_held_to_the_limits(m):
    model = read_model(m.build(m.op("ABS", m.input((-1, -1)))))
    with pytest.raises(InvalidModelError, match="tensor_bytes"):
        make_plan(model, PlanOptions(input_shapes=[(1 << 20, 1 << 20)]))


def test_counting_a_loop_s_steps_is_work_but_transforming_again_is_not_more(m):
    content = m.build(*repeat(m, 200, [m.input((2,))], lambda g, _, x: [g.op("NEG", x)]))
    with pytest.raises(InvalidModelError, match="constant_work"):
        make_plan(read_model(content, Limits(constant_work=1)))
    plan = make_plan(read_model(content, Limits(constant_work=1 << 24)))
    assert len({transform(plan).describe() for _ in range(4)}) == 1


def test_a_pool_s_window_costs_no_more_than_its_image(m):
    y = m.op("MAX_POOL_2D", m.input((1, 3, 4, 1)), filter_width=2**31 - 1, filter_height=2**31 - 1)
    ((node,),) = (graph.nodes for graph in transform(make_plan(read_model(m.build(y)))).graphs)
    assert node.head.window.size == (5, 7)


def test_the_page_has_each_default():
    page = (Path(__file__).parents[2] / "docs/reference/zoo.md").read_text()
    for field in fields(Limits):
        shown = next(line for line in page.splitlines() if line.startswith(f"| `{field.name}` |"))
        number, *unit = shown.split("|")[2].split()
        scale = math.prod({"MiB": 2**20, "GiB": 2**30, "billion": 10**9}[each] for each in unit)
        assert int(number.replace(",", "")) * scale == field.default
