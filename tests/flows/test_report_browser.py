"""The dashboard in Chromium, opened from disk."""

import shutil

import pytest

from browser import chromium_tab, column, exported, fits_a_phone, go, text, visiting
from nights import ON_LITERT_GPU
from report_results import DEVICE, FORMULA, LABEL, MARKUP, add_run, details, model, new_store
from tflgpu_core.planning.analysis import KEPT_ON_CPU
from tflgpu_flows.report.site import build_report

BIG = 6000
FIGURES = "its L2 error is 51.2 on a norm of 36.9"
WRONG = f"output 0 ('y') disagrees with the CPU: {FIGURES}, where 0.037 is allowed"
DIAGNOSIS = (
    f"op 1 (MUL) is wrong by itself: {FIGURES}, where 0.0369 is allowed; the model's outputs are wrong too"
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    store = new_store(tmp_path_factory.mktemp("results"))
    ops = [("ADD",), (LABEL, MARKUP), ("MUL",)]
    add_run(store, 0, [model(MARKUP, ms=3, ops=ops), model("quick", ms=1), model("slow", ms=9)])
    files = {"diagnosis_path": "diagnoses/a", "reproducer_path": "../outside", "diagnosis_message": MARKUP}
    store.write_file("diagnoses/a/diagnosis.json", b"{}")
    models = [
        model(MARKUP, "mismatch", ms=3, ops=ops, tables=details(3, 3, name=LABEL, error=0.1), **files),
        model("quick", ms=1),
        model("slow", ms=10),
        model(FORMULA, "cpu_only"),
        model("../big", ops=[("ADD",)] * (BIG - 1) + [("WHERE", "no kernel")], tables=details(1, BIG)),
    ]
    add_run(store, 1, models, driver_version=LABEL, peak_gflop_per_s=90.0, peak_gb_per_s=20.0)
    build_report(store)
    return store.folder


@pytest.fixture(scope="module")
def mornings(tmp_path_factory):
    """Four models break on the second night. The third repeats it. After a gap, `z` slows down."""
    store = new_store(tmp_path_factory.mktemp("mornings"))
    setups = [
        {"profile": name, "precision": each} for name in ("full", "classic") for each in ("fp32", "fp16")
    ]
    cure = {"status": "converted", "after_outcome": "right", "after_measured": True}
    cure |= {"converted_path": "converted/cured.tflite"}
    store.write_file(cure["converted_path"], b"")
    on_accelerator = [
        model("z", **ON_LITERT_GPU),
        model("cured", ops=[("ADD",), ("SQUEEZE", "no")], tables={"conversions": [cure]}, **ON_LITERT_GPU),
        model("wrong", "mismatch", message=WRONG, diagnosis_message=DIAGNOSIS, **ON_LITERT_GPU),
    ]
    others = [
        model("kept", ops=[("ADD",), ("MEAN", KEPT_ON_CPU)]),
        model("loop", ops=[("ADD",), ("WHILE", "no")]),
        model("old", ops=[("ADD",), ("WHILE", "no")], profile="classic"),
    ]
    for night in (0, 1, 2, 6):
        broken = [model(name, "error" if night else "passed", **each) for name in "abcd" for each in setups]
        slow = [model("z", ms=9 if night == 6 else 1, **each) for each in setups]
        add_run(store, night, broken + slow + others + on_accelerator)
        if night == 2:
            build_report(store)
            shutil.copytree(store.folder / "report", store.folder / "third")
    build_report(store)
    return store.folder


@pytest.fixture(scope="module")
def tab():
    with chromium_tab(offline=True) as tab:
        yield tab


@pytest.fixture
def page(tab, site):
    tab.clock.set_fixed_time("2026-01-02T08:00Z")
    with visiting(tab, (site / "report").as_uri()):
        yield tab


@pytest.fixture
def morning(tab, mornings):
    tab.clock.set_fixed_time("2026-01-07T08:00Z")
    with visiting(tab, mornings.as_uri(), "report/index.html"):
        yield tab


def test_from_a_regression_to_its_model_with_every_chart_drawn(page, site):
    assert text(page, "#verdict h2") == "1 new regression"
    assert f"{DEVICE} is a CPU" in text(page, "main")
    fits_a_phone(page)
    go(page, MARKUP)
    assert page.locator("h1").inner_text() == MARKUP
    assert column(page, "ops", 4) == ["GPU partition 0", "CPU", "GPU partition 0"]
    assert column(page, "ops", 5) == ["", MARKUP, ""]
    drawn = {
        chart.get_attribute("aria-label"): chart.locator(".scatterlayer .point").count()
        for chart in page.locator(".chart").all()
    }
    roofline = "The slowest kernels on the roofline"
    assert drawn == {"Error per op": 6, "Error per step": 6, roofline: 2, "Latency": 4, "Coverage": 2}
    page.get_by_label(roofline).locator(".scatterlayer .point").first.hover(force=True)
    assert f"{LABEL}_1: 2 ms" in page.locator(".hovertext").text_content()
    links = page.locator(".files a").evaluate_all("links => links.map(link => link.href)")
    assert links == [(site / "diagnoses/a/diagnosis.json").as_uri()]
    fits_a_phone(page)


def test_models_filter_sort_and_export(page):
    go(page, "Models")
    assert column(page, "models") == [MARKUP, "../big", FORMULA, "quick", "slow"]
    assert page.locator("#models .spark").count() == 3
    for order in (["slow", MARKUP, "quick"], ["quick", MARKUP, "slow"]):
        page.get_by_role("button", name="Latency").click()
        assert column(page, "models")[:3] == order
    page.get_by_label("Status").select_option("passed")
    assert column(page, "models") == ["quick", "slow", "../big"]
    page.get_by_label("Filter models").fill("QUI")
    assert column(page, "models") == ["quick"]
    page.get_by_label("Status").select_option("")
    page.get_by_label("Filter models").fill("1")
    rows = [(row["Model"], row["Latency (ms)"]) for row in exported(page, "models")]
    assert rows == [(MARKUP, "3"), ("'=1+1;'@SUM(A1)", "")]
    fits_a_phone(page)


def test_chart_labels_stay_text(page):
    go(page, "Fix first")
    assert page.locator(".barlayer .point").count() == 2
    assert page.locator(".ytick").first.text_content().startswith(LABEL[:39])
    fits_a_phone(page)
    go(page, "Trends")
    assert page.locator(".legend button").all_text_contents() == [f"●opencl · fp32 · {DEVICE}"] * 4
    page.locator(".annotation-text").first.hover(force=True)
    assert page.locator(".hovertext").text_content() == f"Driver of {DEVICE}: 1 → {LABEL}"
    fits_a_phone(page)


def test_a_large_model_is_paged_and_searchable(page):
    go(page, "Models")
    go(page, "../big")
    page.locator("#ops").get_by_text("Next").click()
    assert column(page, "ops") == [str(index) for index in range(15, 30)]
    page.get_by_label("Filter ops").fill("kernel")
    assert column(page, "ops") == [f"{BIG - 1:,}"]


def test_a_night_like_the_last_says_that_nothing_is_new(morning, mornings):
    morning.clock.set_fixed_time("2026-01-03T08:00Z")
    morning.goto((mornings / "third/index.html").as_uri())
    assert text(morning, "#verdict h2") == "Nothing new; 4 still stand since 2026-01-02"
    assert column(morning, "regressions", 2) == ["standing"] * 4
    assert "Nights are missing" not in text(morning, "main")


def test_a_new_regression_is_one_row_and_the_first(morning):
    assert text(morning, "#verdict h2") == "1 new regression; 4 still stand since 2026-01-02"
    variants = "opencl, full and classic, fp32 and fp16"
    assert column(morning, "regressions") == [f"{name}\n{variants}" for name in "zabcd"]
    assert column(morning, "regressions", 2) == ["new"] + ["standing"] * 4


def test_a_model_that_passes_shows_its_regression_on_its_page_and_in_the_table(morning):
    go(morning, "z", within="#regressions")
    assert text(morning, "#status h2") == "passed" and not morning.locator(".verdict.good").count()
    assert "New in this run (latency" in text(morning, "#regressions.bad")
    go(morning, "Models")
    first = exported(morning, "models")[0]
    assert [first[name] for name in ("Model", "Status", "Regression")] == ["z", "passed", "new"]


def test_after_back_the_controls_the_rows_and_the_csv_agree(morning):
    go(morning, "Models")
    morning.get_by_label("Target").select_option("litert-gpu")
    morning.get_by_label("Filter models").fill("passed")
    morning.get_by_role("button", name="Model", exact=True).click()
    address = morning.url
    go(morning, "Overview")
    for arrive in (morning.go_back, morning.reload):
        arrive()
        controls = [morning.get_by_label(label).input_value() for label in ("Target", "Filter models")]
        assert (morning.url, controls) == (address, ["litert-gpu", "passed"])
        in_file = [row["Model"] for row in exported(morning, "models")]
        assert column(morning, "models") == in_file == ["cured", "z"]


def test_the_count_of_failures_leads_to_the_failing_models(morning):
    go(morning, "17 of 26 results fail")
    assert morning.get_by_label("Show").input_value() == "failing"
    assert sorted(column(morning, "models")) == [*"aabbccdd", "wrong"]
    morning.get_by_label("Show").select_option("regressed")
    assert column(morning, "models") == [*"zzaabbccdd"]


def test_csv_headers_have_units(morning):
    go(morning, "Models")
    first = exported(morning, "models")[0]
    units = {"Latency (ms)": "9", "CPU (ms)": "2", "Ratio (× CPU)": "4.5", "Ops on GPU (fraction of 1)": "1"}
    assert units.items() <= first.items() and "Error (relative L2)" in first


def test_missing_nights_are_said_by_the_readers_clock(morning):
    assert "No run completed in the 4 days before this one" in text(morning, "#gap")
    assert morning.locator("#overdue").is_hidden()
    morning.clock.set_fixed_time("2026-09-04T08:00Z")
    for link in ("Models", "Overview"):
        go(morning, link)
        assert text(morning, "#overdue").startswith("Nights are missing. This run is 240 days old")
    assert text(morning, "#verdict h2").endswith("(as of 240 days ago)")


def test_on_a_phone_the_legend_is_whole(morning):
    morning.set_viewport_size({"width": 360, "height": 700})
    go(morning, "Trends")
    entries = morning.locator(".legend").first.locator("button")
    assert f"opencl · classic · fp16 · {DEVICE}" in [each[1:] for each in entries.all_text_contents()]
    overflows = "e => e.scrollWidth > e.clientWidth || e.getBoundingClientRect().right > innerWidth"
    assert entries.evaluate_all(f"entries => entries.map({overflows})") == [False] * 5


def test_fix_first_keeps_profiles_apart_and_ranks_no_op_kept_on_the_cpu(morning):
    go(morning, "Fix first")
    for profile, op, name in (
        ("litert", "SQUEEZE", "cured"),
        ("full", "WHILE", "loop"),
        ("classic", "WHILE", "old"),
    ):
        assert [column(morning, f"ops-{profile}", number) for number in (1, 4)] == [[op], [name]]
    assert "MEAN" not in text(morning, "main") and text(morning, ".kept a") == "kept"


def test_a_mismatch_is_said_once(morning):
    go(morning, "wrong", within="#failures")
    banner = text(morning, "#status")
    assert banner.count(FIGURES) == 1 and banner.endswith("Diagnosis: op 1 (MUL) is wrong by itself")


def test_the_front_page_leads_with_what_can_ship(morning, mornings):
    assert morning.locator("main section").first.get_attribute("id") == "ship-litert-gpu"
    tally = text(morning, "#ship-litert-gpu .tally > p")
    assert tally == "fp32 1 of 3 models run wholly and correctly; 1 more after convert"
    link = morning.get_by_role("link", name="Converted model of cured")
    assert link.evaluate("link => link.href") == (mornings / "converted/cured.tflite").as_uri()
    assert morning.locator("#ship-opencl .tally b").all_inner_texts() == [
        "1 of 7",
        "1 of 5",
        "1 of 6",
        "1 of 5",
    ]
