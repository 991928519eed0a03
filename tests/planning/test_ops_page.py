from pathlib import Path

import pytest

from models import ModelBuilder
from tflgpu_core.errors import InterpreterError
from tflgpu_core.ops.cpu_only import CPU_ONLY, NOT_IN_LITERT
from tflgpu_core.ops.registry import DEFINITIONS
from tflgpu_core.planning.ops_page import format_page
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.reader import OP_NAMES, read_model


def test_the_page_is_current():
    page = (Path(__file__).parents[2] / "docs/reference/ops.md").read_text(encoding="utf-8")
    assert page == format_page(), "run: python -m tflgpu_core.planning.ops_page > docs/reference/ops.md"


def test_every_builtin_has_either_a_lowering_or_a_reason():
    lowered = [name for is_custom, name in DEFINITIONS if not is_custom]
    excused = [name for names in CPU_ONLY.values() for name in names]
    assert sorted(lowered + excused) == sorted(
        {*OP_NAMES.values()} - {"CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
    )


@pytest.mark.parametrize("reason", CPU_ONLY)
def test_a_plan_gives_the_reason_of_the_page_and_litert_lacks_what_it_is_said_to(reason):
    for name in CPU_ONLY[reason]:
        m = ModelBuilder()
        content = m.build(m.op(name, m.input((2,)), shape=(2,)))
        assert list(make_plan(read_model(content)).ops[0].reasons) == [reason]
        try:
            CpuRunner(content, "builtin", 1)
            is_missing = False
        except InterpreterError as error:
            is_missing = "Didn't find op" in str(error)
        assert is_missing == (reason == NOT_IN_LITERT), name
