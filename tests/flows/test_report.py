"""What the dashboard says, and how its files are kept."""

import re
import uuid
from datetime import UTC, datetime

import pytest

from commands import tflgpu
from nights import ON_LITERT_GPU
from report_results import add_run, chart_of, details, model, new_store, page, table_of
from tflgpu_core.errors import UsageError
from tflgpu_core.planning import analysis, placement
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.reader import read_model
from tflgpu_flows.config.settings import Timetable
from tflgpu_flows.regressions.decisions import record_decision
from tflgpu_flows.report.blockers import root_causes
from tflgpu_flows.report.cadence import Cadence
from tflgpu_flows.report.history import Timeline
from tflgpu_flows.report.series import AD_HOC_SERIES
from tflgpu_flows.report.site import build_report
from tflgpu_flows.report.widgets import result_link
from tflgpu_flows.results.rows import Key
from tflgpu_flows.results.schemas import SCHEMAS
from tflgpu_flows.results.store import Store


@pytest.fixture
def store(tmp_path):
    return new_store(tmp_path)


def front(store):
    build_report(store)
    return page(store, r"index\.html")


def test_the_command_builds_an_empty_site_and_names_a_missing_folder(tmp_path):
    done = tflgpu("report", tmp_path, home=tmp_path)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path}/report/index.html\n")
    assert "No runs yet" in page(Store(tmp_path), "index")
    with pytest.raises(UsageError, match=r"there is no results folder at .*missing"):
        build_report(Store(tmp_path / "missing"))


def test_the_front_page_has_the_gates_verdict(store):
    first = add_run(store, 0, [model("a"), model("b", "error")])
    assert "The run fails" in front(store)
    add_run(store, 1, [model("a", "mismatch"), model("b"), model("c", "invalid", expected_status="invalid")])
    html = front(store)
    assert "1 new regression" in html
    names = {name: [row[0] for row in table_of(html, name)] for name in ("regressions", "fixes", "failures")}
    assert names == {"regressions": ["a"], "fixes": ["b"], "failures": ["a"]}
    assert "invalid <span" in page(store, "model-c-") and "(as expected)" in page(store, "model-c-")
    record_decision(store, "pin", "nightly", first)
    assert "the pinned run of 2026-01-01" in front(store)
    store.write_file("gate/000002.json", b"{")
    assert "could not be compared" in front(store)


def test_an_incomplete_run_is_named_and_never_judged(store):
    add_run(store, 0, [], complete=False, planned_models=3)
    html = front(store)
    assert "This run is incomplete" in html and "0 of 3 results" in html and 'class="verdict' not in html
    add_run(store, 1, [model("a")])
    add_run(store, 2, [model("a", "crashed")], complete=False, planned_models=5)
    html = front(store)
    assert "A newer run is incomplete" in html and "1 of 5 results" in html and "The run passes" in html
    assert table_of(html, "failures-so-far")[0][:2] == ["a", "crashed"]
    assert table_of(page(store, "models"), "models")[0][:3] == ["a", "opencl", "passed"]


def test_rows_with_nothing_but_their_run_still_make_pages(store):
    for table in SCHEMAS:
        store.write(table, "bare", [{"run_id": "r"}])
    assert "This run is incomplete" in front(store)
    assert len(table_of(page(store, "models"), "models")) == 1


def test_the_named_series_leads_and_the_site_stays_bounded(store):
    add_run(store, 0, [model("a")])
    for night in range(1, AD_HOC_SERIES + 3):
        add_run(store, night, [model("a")], series=f"../try {night}", ad_hoc=True)
    html = front(store)
    assert "Run of 2026-01-01" in html and "in the tables only: 2" in html
    names = store.list_files("report")
    assert sum(name.startswith("model-") for name in names) == 1 + AD_HOC_SERIES
    assert set(re.findall(r'href="([^"/]+)"', html)) <= set(names)
    assert "Run of 2026-01-06" in page(store, "index-try-5")


def test_a_refresh_keeps_assets_drops_stale_pages_and_ends_with_the_index(monkeypatch):
    store = new_store(f"memory://{uuid.uuid4().hex}")
    add_run(store, 0, [model("old")])
    assert build_report(store) == f"{store.address}/report/index.html"
    assets = store.list_files("report/assets")
    store.write_file("report/assets/plotly-0.js", b"")
    store.write_file("report/notes.html", b"mine")
    add_run(store, 1, [model("new")])
    written, write = [], store.write_file
    monkeypatch.setattr(store, "write_file", lambda name, data: (written.append(name), write(name, data)))
    build_report(store)
    assert written[-1] == "report/index.html" and not any("assets" in name for name in written)
    assert store.list_files("report/assets") == assets and page(store, "notes") == "mine"
    assert "<h1>new</h1>" in page(store, "model-")


def test_a_refresh_that_another_overtakes_does_not_leave_the_older_site(store, monkeypatch):
    add_run(store, 0, [model("old")])

    def overtaken(name, content):
        monkeypatch.undo()
        other = Store(store.address)
        add_run(other, 1, [model("new")])
        build_report(other)
        store.write_file(name, content)

    monkeypatch.setattr(store, "write_file", overtaken)
    assert "Run of 2026-01-02" in front(store)
    assert "<h1>new</h1>" in page(store, "model-")


def test_a_failure_under_any_profile_shows_in_the_models_row(store):
    refused = [("ADD",), ("MUL", "no")]
    add_run(store, 0, [model("a", ms=1), model("b"), model("b", "error", profile="classic", ops=refused)])
    build_report(store)
    rows = table_of(page(store, "models"), "models")
    assert rows == [
        ["b", "opencl", "error", 1, 0.5, None, None, None, None],
        ["a", "opencl", "passed", 1, None, None, 1, 2, 0.5],
    ]


def test_trends_skip_carried_rows_and_mark_a_new_driver(store):
    first = add_run(store, 0, [model("a", ms=1)])
    add_run(store, 1, [model("a", ms=1, carried_from=first)])
    add_run(store, 2, [model("a", ms=4), model("b", "error", ops=[("IF", "no")])], driver_version="2")
    build_report(store)
    assert chart_of(page(store, "model-a"), "Latency")["traces"][0]["y"] == [1, 4]
    html = page(store, "trends")
    lines = [chart_of(html, title)["traces"][0]["y"] for title in ("Latency", "Pass rate", "Coverage")]
    assert lines == [[0.5, 2], [1, 1, 0.5], [1, 1, 0.6667]]
    ((when, (what,)),) = chart_of(html, "Coverage")["marks"].items()
    assert when == "2026-01-03 02:00:00" and what.endswith(": 1 → 2")


def test_blockers_count_models_and_those_that_one_fix_completes(store):
    loop, where = ("WHILE", "no kernel"), ("WHERE", "no kernel")
    follows = ("ADD", "the shape of tensor 3 ('x'), from op 0 (WHILE), is known only at run time")
    models = [
        model("a", ops=[loop, loop, follows]),
        model("a", ops=[loop, loop, follows], precision="fp16"),
        model("b", ops=[loop, where]),
        model("b", ops=[where], profile="classic"),
    ]
    add_run(store, 0, models)
    build_report(store)
    html = page(store, "blockers")
    assert [row[:3] for row in table_of(html, "ops-full")] == [["WHILE", 2, 1], ["WHERE", 1, 0]]
    assert [row[:3] for row in table_of(html, "ops-classic")] == [["WHERE", 1, 1]]


def test_the_planners_knock_on_reasons_are_no_causes(m):
    x = m.op("RELU", m.input((1, 4)), shape=(1, 4))
    y = m.op("RESHAPE", x, m.input((2,), "int32"), shape=())
    plan = make_plan(read_model(m.build(m.op("TANH", y, shape=()))))
    refused = [{"op": op.op, "reasons": op.reasons} for op in plan.ops if op.reasons]
    assert [row["op"] for row in refused] == ["RESHAPE", "TANH"]
    others = [
        placement.STATE_ON_CPU,
        placement.SHARED_STATE,
        placement.HALF_WEIGHTS,
        placement.PAIRED_POOL,
    ]
    refused.append({"op": "ADD", "reasons": [*others, analysis._MAY_CHANGE]})
    assert {op for op, _ in root_causes(refused)} == {"RESHAPE"}


def test_errors_are_the_worst_per_op_and_per_step(store):
    tables = details(steps=3, ops=2)
    tables["accuracy"][1] |= {"relative_l2": float("nan"), "passed": False}
    add_run(store, 0, [model("a", tables=tables)])
    build_report(store)
    html = page(store, "model-a")
    assert chart_of(html, "Error per step")["traces"][0]["y"] == [1e-6, 2e-6, 3e-6]
    per_op = {trace["name"]: (trace["x"], trace["y"]) for trace in chart_of(html, "Error per op")["traces"]}
    assert (per_op["Error"], per_op["Infinite or NaN"]) == (([1], [5e-6]), ([0], [1]))
    assert [row[:5] for row in table_of(html, "tensors")] == [
        ["t0", 0, "op", "differs", "nan"],
        ["t1", 1, "op", "agrees", 5e-6],
    ]
    assert table_of(html, "passes") == [["fuse_maps", 2, 4, 2, 0]]


def test_links_stay_inside_the_results_folder():
    outside = ["/a", "../a", "a/../../b", "//a", "javascript:a", "a\\..\\b", "a/.\t./b", "", None]
    assert [path for path in outside if result_link(path)] == []
    assert result_link("diagnoses/%2e%2e/a b#.tflite") == "../diagnoses/%252e%252e/a%20b%23.tflite"


def test_the_latency_tile_is_of_the_first_profile(store):
    add_run(store, 0, [model("a", ms=8, profile="classic"), model("a", ms=1)])
    assert "<strong>0.500×</strong><small>geometric mean of 1 for opencl, full" in front(store)


def test_the_figures_of_several_devices_stay_apart(store):
    for night in range(2):
        slow = model("a", ms=8, device="Alpha", driver_version=f"v{night}")
        first = {"device": "Beta", "driver_version": f"w{night}"}
        add_run(store, night, [slow, model("a", ms=1, **first)], peak_gb_per_s=80.0, **first)
    html = front(store)
    tiles = re.findall(
        r"<strong>([\d.]+)×</strong><small>geometric mean of 1 for opencl, full on (\w+)", html
    )
    assert tiles == [("4.00", "Alpha"), ("0.500", "Beta")]
    assert html.index("<dd>Beta (") < html.index("Peak bandwidth") < html.index("<dd>Alpha (")
    assert table_of(html, "context") == [["driver", "w0", "w1"], ["driver of Alpha", "v0", "v1"]]


def test_each_target_has_its_own_figures(store):
    theirs = model("a", "mismatch", ms=7, ops=[("ADD",), ("MUL", "too deep")], **ON_LITERT_GPU)
    add_run(store, 0, [model("a", ms=1), theirs], targets=["opencl", "litert-gpu"], adapter="llvmpipe")
    html = front(store)
    assert "1 of 1 result on opencl" in html and "0 of 1 result on litert-gpu" in html
    assert len(table_of(page(store, r"models\.html"), "models")) == 2
    assert "too deep" in page(store, "blockers")


def test_the_peers_failures_are_on_the_front_page(store):
    add_run(
        store, 0, [model("a"), model("a", "mismatch", advisory=True, **ON_LITERT_GPU)], targets=["opencl"]
    )
    html = front(store)
    assert "The run passes, but its peer does not" in html and "No failure in 1 result on opencl" in html
    assert [row[:2] for row in table_of(html, "failures")] == [["a", "mismatch"]]


def test_a_run_on_our_engine_alone_does_not_pass_for_one_on_the_accelerator(store):
    add_run(store, 0, [model("a", litert_prediction="does not load: a variable tensor"), model("b")])
    assert "These results are for opencl" in front(store)
    blockers = page(store, "blockers")
    assert "No op was refused on opencl" in blockers and "verdict good" not in blockers
    assert [row[0] for row in table_of(blockers, "predicted")] == ["a"]


def test_a_models_page_has_its_hazards_bound_dimensions_and_parts(store):
    accuracy = [
        {
            "role": "output",
            "output_index": 0,
            "tensor": "y",
            "part": part,
            "relative_l2": error,
            "passed": True,
        }
        for part, error in (("column 4", 1e-4), ("columns 0-3", 1e-6))
    ]
    columns = {"hazards": ["<b>-1e9</b> is beyond fp16"], "bound_dimensions": "mel [1, ?] as [1, 64]"}
    add_run(
        store,
        0,
        [model("a", "disputed", tables={"accuracy": accuracy}, peak_memory_bytes=3 << 20, **columns)],
    )
    assert "The run fails" not in front(store)
    html = page(store, "model-a-")
    for text in (
        "(1 hazard)",
        "&lt;b&gt;-1e9",
        "mel [1, ?] as [1, 64]",
        "3.0 MiB",
        "column 4",
        "columns 0-3",
    ):
        assert text in html
    assert [row[2] for row in table_of(html, "outputs")] == [1e-4, 1e-6]


def test_other_input_shapes_move_no_latency_trend(store):
    runs = [
        add_run(store, night, [model("a", ms=size, input_shapes=[[1, size]])])
        for night, size in enumerate([1, 64])
    ]
    history = Timeline(store, store.read("runs", runs=runs).to_pylist())
    assert history.summary([]).drift.tolist() == [1, 1]
    assert history.comparable_latencies(Key.of(store.read("models").to_pylist()[0])) == [64]


def shipping(store):
    """The words of the accelerator's card."""
    card = re.search(r'id="ship-litert-gpu">(.*?)</section>', front(store), re.DOTALL)[1]
    return " ".join(re.sub(r"<[^>]*>", "", card).split())


def test_only_what_the_accelerator_ran_and_got_right_counts_as_able_to_ship(store):
    def converted(name, status, before, measured=True):
        row = {"status": status, "converted_path": f"converted/{name}.tflite", "after_outcome": "right"}
        row |= {"before_outcome": before, "before_measured": measured, "after_measured": measured}
        return model(name, tables={"conversions": [row | ON_LITERT_GPU]})

    add_run(store, 0, [model("a")])
    assert "Not measured. Add --target opencl,litert-gpu --convert" in shipping(store)
    add_run(store, 1, [model("a", **ON_LITERT_GPU), model("b", "inconclusive", **ON_LITERT_GPU)])
    card = shipping(store)
    assert "1 of 2 models run wholly and correctly 1 falls short" in card and "converted nothing" in card
    mixed = [("a", "unchanged", "right"), ("b", "converted", "wrong"), ("c", "partial", "wrong")]
    add_run(store, 2, [converted(*each) for each in mixed])
    card = shipping(store)
    assert "1 of 3 models run wholly and correctly; 1 more after convert" in card
    assert "b its file was removed" in card and "wrong; conversion: partial" in card
    add_run(store, 3, [converted("b", "converted", "wrong", measured=False)])
    card = shipping(store)
    assert "Not measured" in card and "That is a prediction" in card and "more after" not in card


@pytest.mark.parametrize(
    ("days", "ad_hoc", "period", "gaps"),
    [
        ([0, 0.1, 0.2, 0.3, 1.3], False, 1, []),
        ([0, 1, 2, 5, 6], False, 1, [3]),
        ([0, 7, 14, 21, 35], False, 7, [14]),
        ([0, 30], True, 1, []),
    ],
)
def test_a_night_is_missing_by_the_series_own_rhythm(days, ad_hoc, period, gaps):
    cadence = Cadence(
        [{"started_at": datetime.fromtimestamp(86400 * day, UTC), "ad_hoc": ad_hoc} for day in days]
    )
    assert (cadence.period_days, [gap.days for gap in cadence.gaps]) == (period, gaps)


@pytest.mark.parametrize(
    ("cron", "days", "gaps"),
    [
        ("0 2 * * 1-5", [1, 2, 5, 6], []),  # The 2nd is a Friday.
        ("0 2 * * 1-5", [1, 2, 6], [4]),
        ("0 2 * * THU", [1, 8, 22], [14]),
        ("0 * * * *", [1, 2, 4], [2]),
        ("@daily", [1, 2, 4], [2]),
    ],
)
def test_a_night_is_missing_only_if_the_schedule_has_one(cron, days, gaps):
    timetable = Timetable(cron=cron, timezone="Europe/Berlin")
    starts = [datetime(2026, 1, day, 1, 0, 5, tzinfo=UTC) for day in days]
    runs = [{"started_at": at, "ad_hoc": False, "next_due_at": timetable.next_after(at)} for at in starts]
    assert [gap.days for gap in Cadence(runs).gaps] == gaps
