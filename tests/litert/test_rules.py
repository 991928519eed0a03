"""Every rule of the profile `litert` against its example: as predicted, and on the real accelerator."""

from pathlib import Path

import pytest

from adapter import adapter_or_skip
from litert import examples
from litert.measurement import Bench, predicted_outcome
from tflgpu_core.planning.litert.failures import BUILD_FAILURES, LOAD_FAILURES
from tflgpu_core.planning.litert.hazards import HAZARDS
from tflgpu_core.planning.litert.hazards_fp16 import FP16_HAZARDS
from tflgpu_core.planning.litert.profile import predict
from tflgpu_core.planning.litert.refusals import REFUSALS
from tflgpu_core.planning.litert.rules_page import format_page
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.reader import read_model

GROUPS = [
    ([*LOAD_FAILURES, *BUILD_FAILURES], examples.FAILURES, "fails", "fp32"),
    (REFUSALS, examples.REFUSALS, "partial", "fp32"),
    (HAZARDS, examples.HAZARDS, "wrong", "fp32"),
    (FP16_HAZARDS, examples.FP16_HAZARDS, "wrong", "fp16"),
]
each_rule = pytest.mark.parametrize(
    ("name", "row", "outcome", "precision"),
    [pytest.param(name, row, *rest, id=name) for _, rows, *rest in GROUPS for name, row in rows.items()],
)


@pytest.fixture(scope="module")
def benches():
    adapter = adapter_or_skip()
    with Bench(adapter, "fp32") as full, Bench(adapter, "fp16") as half:
        yield {"fp32": full, "fp16": half}


def prediction(content, precision="fp32"):
    return predict(make_plan(read_model(content)), precision)


def test_every_rule_has_an_example_and_a_name_of_its_own():
    for rules, rows, *_ in GROUPS:
        assert {rule.name for rule in rules} == set(rows)
    names = [rule.name for rules, *_ in GROUPS for rule in rules]
    assert len(names) == len(set(names))


@each_rule
def test_the_profile_tells_an_example_from_its_near_miss(name, row, outcome, precision):
    found = prediction(examples.build(row, bad=True), precision)
    assert name in {finding.rule.name for finding in found.findings}
    assert predicted_outcome(found) == outcome
    assert prediction(examples.build(row, bad=False), precision).findings == ()


@each_rule
def test_the_accelerator_has_the_fault(benches, name, row, outcome, precision):
    content = examples.build(row, bad=True)
    measured = benches[precision].measure(content, confirm=False)
    assert measured.outcome == outcome, measured.message
    if outcome == "partial":
        assert measured.gpu_ops == sum(op.on_gpu for op in prediction(content).ops)


@pytest.mark.slow
@each_rule
def test_the_accelerator_gets_the_near_miss_right(benches, name, row, outcome, precision):
    measured = benches[precision].measure(examples.build(row, bad=False))
    assert measured.outcome == "clean", measured.message


@pytest.mark.parametrize("name", examples.FP16_HAZARDS)
def test_a_hazard_of_fp16_is_none_in_fp32(benches, name):
    content = examples.build(examples.FP16_HAZARDS[name], bad=True)
    assert prediction(content).fault == ""
    assert benches["fp32"].measure(content).outcome == "clean"


def test_a_failure_to_build_needs_its_op_on_the_gpu(benches):
    m = examples.Tiny()
    y = m("FULLY_CONNECTED", m.x(2, 8), m.c(4, 8), m.x(4))
    content = m.build(m("ABS", m("NEG", m("L2_NORMALIZATION", y))))
    found = prediction(content)
    assert not found.failures and [op.on_gpu for op in found.ops] == [False, False, True, True]
    assert [each.rule.name for each in found.findings] == ["runtime_bias", "no_kernel"]
    assert (benches["fp32"].measure(content).outcome, found.fault[:10]) == ("partial", "2 of 4 ops")


def test_a_model_without_ops_is_not_clean(benches, m):
    content = m.build(m.input((1, 8)))
    assert predicted_outcome(prediction(content)) == benches["fp32"].measure(content).outcome == "wrong"


def test_the_page_is_current():
    page = (Path(__file__).parents[2] / "docs/reference/litert-rules.md").read_text(encoding="utf-8")
    assert page == format_page(), (
        "run: python -m tflgpu_core.planning.litert.rules_page > docs/reference/litert-rules.md"
    )
