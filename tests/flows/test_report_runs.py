"""Two real nights, on both targets and two devices, kept in a real S3 server and read from it in Chromium."""

import json
import sys
from types import SimpleNamespace

import httpx
import pandas as pd
import pytest

from adapter import adapter_or_skip
from browser import chromium_tab, column, exported, fits_a_phone, go, text, visiting
from commands import free_port, scaling_model, squeezing_model, started, tflgpu, wait_until
from zoos import sha, table, write

pytestmark = pytest.mark.slow
OUT = "s3://bucket/nights"
MATRIX = '[matrix]\ntargets = ["opencl", "litert-gpu"]\ndevices = ["0", "1"]\n'
READ_BY_ALL = {
    "Effect": "Allow",
    "Principal": "*",
    "Action": "s3:GetObject",
    "Resource": "arn:aws:s3:::bucket/*",
}


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """The accelerator refuses an op of `squeeze`. On the second night, `scale` is kept on the CPU."""
    adapter = adapter_or_skip()
    home, port = tmp_path_factory.mktemp("home"), free_port()
    endpoint = f"http://127.0.0.1:{port}"
    settings = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
        "POCL_DEVICES": "pthread basic",  # Two of PoCL's drivers, each with a device of its own.
    }

    def command(*arguments):
        return tflgpu(*arguments, home=home, **settings)

    write(home, {"squeeze.tflite": squeezing_model(), "scale.tflite": scaling_model()})
    with started(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port, home=home):
        wait_until(lambda: "Running on" in (home / "log.txt").read_text())
        without_bucket = command("run", "scale.tflite", f"--out={OUT}")
        with httpx.Client(base_url=endpoint, trust_env=False) as s3:
            s3.put("bucket").raise_for_status()
            s3.put(
                "bucket?policy", json={"Version": "2012-10-17", "Statement": [READ_BY_ALL]}
            ).raise_for_status()
        for kept in ({}, {"keep_on_cpu": ["MUL"]}):
            zoo = MATRIX + table(path="squeeze.tflite") + table(path="scale.tflite", **kept)
            write(home, {"zoo.toml": "gate.latency_floor_ms = 1e6\n" + zoo})
            options = f"--out={OUT}", "--benchmark-seconds=0.02", "--convert", "--changed-only", "--no-gate"
            done = command("run", "zoo.toml", *options)
            assert done.returncode == 0, done.stdout + done.stderr
        storage = {"key": "test", "secret": "test", "endpoint_url": endpoint}
        models = pd.read_parquet(f"{OUT}/models", storage_options=storage)
        yield SimpleNamespace(
            home=home,
            command=command,
            without_bucket=without_bucket,
            last=done,
            url=f"{endpoint}/bucket/nights",
            adapter=adapter.name,
            devices=sorted(set(models.query("target == 'opencl'").device)),
            conversions=pd.read_parquet(f"{OUT}/conversions", storage_options=storage),
        )


@pytest.fixture(scope="module")
def tab():
    with chromium_tab() as tab:
        yield tab


@pytest.fixture
def page(tab, nights):
    with visiting(tab, nights.url, "report/index.html"):
        yield tab


def test_runs_are_written_to_and_compared_from_s3(nights):
    refused = nights.without_bucket
    assert refused.returncode == 2 and f"cannot keep results in {OUT}" in refused.stderr
    assert f"Dashboard: {OUT}/report/index.html" in nights.last.stderr and not (nights.home / "s3:").exists()
    done = nights.command("diff", OUT, "--json")
    found = json.loads(done.stdout)
    assert done.returncode == 1 and {group["model"] for group in found["new"]} == {"scale"}
    assert f"zoo: {found['summary']} (run" in nights.last.stdout


def test_the_converted_file_downloads_from_the_bucket(page, nights):
    assert text(page, "#ship-litert-gpu .tally > p").endswith("wholly and correctly; 1 more after convert")
    row = nights.conversions.query("model == 'squeeze'").iloc[-1]
    assert text(page, "#ship-litert-gpu .address") == f"{OUT}/{row.converted_path}"
    with page.expect_download() as download:
        page.get_by_role("link", name="Converted model of squeeze").click()
    assert sha(download.value.path().read_bytes()) == row.converted_sha256 != row.sha256
    fits_a_phone(page)


def test_each_device_has_a_tally_and_a_change_on_both_is_one_row(page, nights):
    first, second = nights.devices
    tallies = page.locator("#ship-opencl .tally > p").all_inner_texts()
    assert tallies == [f"fp32, {name} 1 of 2 models run wholly and correctly" for name in (first, second)]
    (row,) = (row for row in exported(page, "regressions") if row["Kind"] == "status")
    assert row["Model"] == "scale" and f"opencl, {first} and {second}" in row["Model note"]
    go(page, "scale", within="#regressions")
    assert "went from passed to cpu_only" in text(page, "#regressions")
    assert page.locator(".variants a").count() == 3
    fits_a_phone(page)


def test_the_other_pages_keep_targets_and_devices_apart(page, nights):
    go(page, "Models")
    places = [("opencl", name) for name in nights.devices] + [("litert-gpu", nights.adapter)]
    rows = [(row["Model"], row["Target"], row["Device"]) for row in exported(page, "models")]
    assert rows == [(name, *place) for name in ("scale", "squeeze") for place in places]
    page.get_by_label("Device").select_option(nights.adapter)
    assert column(page, "models", 2) == ["litert-gpu"] * 2
    fits_a_phone(page)
    go(page, "Fix first")
    assert column(page, "ops-litert") == ["SQUEEZE"] and column(page, "ops-full") == []
    go(page, "Trends")
    lines = page.locator(".legend").first.locator("button").all_text_contents()
    assert [line[1:] for line in lines] == [f"{target} · fp32 · {name}" for target, name in places]
    fits_a_phone(page)
