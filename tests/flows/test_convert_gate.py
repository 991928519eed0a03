"""The gate and the dashboard on conversions, over made-up runs."""

import pytest

from commands import tflgpu
from nights import Nights
from report_results import MARKUP, add_run, model, new_store, page
from tflgpu_flows.regressions.formats import as_table
from tflgpu_flows.regressions.groups import Groups
from tflgpu_flows.report.site import build_report


def night(status, gpu_ops=None, total_ops=10, **columns):
    row = {"status": status, "message": "the cause", "after_gpu_ops": gpu_ops, "after_total_ops": total_ops}
    return {"m": {"conversion": row | columns}}


@pytest.mark.parametrize(
    ("before", "now", "trips"),
    [
        (night("converted", 10), night("partial", 9), True),
        (night("unchanged", 10), night("failed"), True),
        (night("converted", 10), night("invalid"), True),
        (night("partial", 9), night("failed"), True),
        (night("partial", 9), night("partial", 8), True),
        (night("converted", 10), night("failed", device=""), True),
        (night("partial", 9), night("partial", 5, 6), False),
        (night("unchanged", 10), night("converted", 4, 4), False),
        (night("failed"), night("partial", 1), False),
        (night("failed"), night("failed"), False),
        (night("converted", 10), {"m": {}}, False),
        ({"m": {}}, night("failed"), False),
    ],
)
def test_a_conversion_that_gets_worse_is_a_regression(tmp_path, before, now, trips):
    nights = Nights(tmp_path)
    nights.add(before)
    assert nights.raised(now) == [("m", "conversion")] * trips


def test_it_stands_across_a_night_without_conversions_until_it_is_accepted_and_then_fixed(tmp_path):
    nights = Nights(tmp_path / "results")
    nights.add(night("converted", 10))
    since = nights.add(night("partial", 8))
    assert nights.raised() == []
    nights.add(night("partial", 8))
    (change,) = nights.compare().regressions
    assert (change.since, change.before, change.after) == (since, "converted", "partial (8/10)")
    assert "the conversion went from converted to partial (8/10): the cause" in as_table(nights.compare())
    assert tflgpu("diff", "results", home=tmp_path).returncode == 1
    assert tflgpu("diff", "results", "--accept", "--kind=conversion", home=tmp_path).returncode == 0
    assert nights.raised(night("partial", 8)) == []
    nights.add(night("converted", 10))
    assert [change.after for change in nights.compare().fixes] == ["converted"]


def test_it_does_not_lengthen_the_names_of_the_others(tmp_path):
    nights = Nights(tmp_path)
    for status in ("converted", "failed"):
        nights.add({"m": night(status)["m"] | {"peer": {}}})
    groups = Groups(comparison := nights.compare())
    assert [group.label for group in groups.new] == ["m (litert-gpu)"]
    assert [groups.variants.name([key]) for key in comparison.keys] == ["opencl", "litert-gpu"]


def test_the_dashboard_shows_it_as_text_and_leads_from_the_regression_to_the_model(tmp_path):
    store = new_store(tmp_path)
    figures = {"after_outcome": "right", "after_gpu_ops": 3, "after_total_ops": 4, "after_measured": False}
    row = figures | {"message": MARKUP, "remaining": [MARKUP], "converted_path": "converted/a.tflite"}
    for number, status in enumerate(("converted", "partial")):
        add_run(store, number, [model("a", tables={"conversions": [row | {"status": status}]}), model("b")])
    store.write_file("converted/a.tflite", b"")
    build_report(store)
    a, b = (name for name in store.list_files("report") if name.startswith("model-"))
    html = page(store, a)
    assert "After: right, 3 of 4 ops on the GPU (predicted)" in html and MARKUP not in html
    assert 'href="../converted/a.tflite"' in html and "Converted for" not in page(store, b)
    assert a in page(store, "index")
