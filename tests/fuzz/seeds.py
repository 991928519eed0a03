"""Sound models to mutate: every row of the op tests' tables, and files that use the format's rarer parts."""

import functools
import importlib
import inspect
import sys
from pathlib import Path

import numpy as np

import random_graphs
from core import test_random_control_flow
from core.test_reader import dense, sparse_model
from models import ModelBuilder
from tester import Case, add_case
from tflgpu_core.tflite.reader import read_model

_PER_KIND = 3
_LARGEST = 24_000  # Bytes. A larger seed is slower, and reaches no more code.


def _rows():
    """A table's test has its `cases`, or is parametrised by the table itself."""
    folder = Path(__file__).parents[1] / "ops"
    sys.path.append(str(folder))  # As pytest does.
    for path in sorted(folder.glob("test_*.py")):
        for test in vars(importlib.import_module(path.stem)).values():
            yield from getattr(test, "cases", {}).values() if inspect.isfunction(test) else ()
            for mark in getattr(test, "pytestmark", ()):
                if mark.name == "parametrize" and isinstance(mark.args[1], dict):
                    yield from mark.args[1].values()


@functools.cache
def seeds():
    """At most a few models for each combination of ops and types."""
    contents = [dense().build()]
    contents += (sparse_model(np.eye(4, dtype="f"), block, (0, 1)).build() for block in ((), (2, 2)))
    contents += (random_graphs.draw([seed])[0] for seed in range(60))
    contents += (test_random_control_flow.draw([seed])[0] for seed in range(15))
    kinds = {}
    for row in _rows():
        if isinstance(row, Case) or callable(row):
            outputs = add_case(row if isinstance(row, Case) else Case(row), m := ModelBuilder())
            ops = {(code.builtinCode, code.customCode) for code in m.model.operatorCodes}
            types = {(tensor.type, bool(tensor.sparsity)) for tensor in m.table.tensors}
            if len(alike := kinds.setdefault(frozenset(ops | types), [])) < _PER_KIND:
                alike.append(m.build(*outputs))
    contents += (content for alike in kinds.values() for content in alike if len(content) < _LARGEST)
    return contents


def pick(rng):
    """A larger seed has more ways to go wrong."""
    return max(rng.sample(seeds(), rng.choice([1, 1, 4])), key=len)


def op_names(contents):
    graphs = (graph for content in contents for graph in read_model(content).subgraphs)
    return {operator.name for graph in graphs for operator in graph.operators}
