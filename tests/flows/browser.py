"""Reads the dashboard in Chromium. TFLGPU_TEST_BROWSER=required forbids skipping."""

import csv
import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 700}


@contextmanager
def chromium_tab(**options):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        stop = pytest.fail if os.environ.get("TFLGPU_TEST_BROWSER") == "required" else pytest.skip
        stop("there is no Chromium on the PATH; on Debian, install the package chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        tab = browser.new_page(**options)
        tab.set_default_timeout(120_000)  # A busy machine takes its time over the charts.
        yield tab
        browser.close()


@contextmanager
def visiting(tab, folder, first="index.html"):
    """Fails the test at any console error, dialog, or request for anything outside that folder."""
    faults = []
    listeners = {
        "console": lambda message: message.type == "error" and faults.append(message.text),
        "pageerror": lambda error: faults.append(error),
        "dialog": lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
        "request": lambda request: request.url.startswith(folder) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size(DESKTOP)
    tab.goto(f"{folder}/{first}")
    yield
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []


def go(page, link, within="body"):
    with page.expect_navigation():
        page.locator(within).get_by_role("link", name=link, exact=True).first.click()
    assert page.locator("main img, a[href='page.html'], svg a").count() == 0


def text(page, selector):
    return page.locator(selector).inner_text().strip()


def column(page, table, number=1):
    return page.locator(f"#{table} td:nth-child({number})").all_inner_texts()


def exported(page, table):
    with page.expect_download() as download:
        page.locator(f"#{table}").get_by_role("button", name="Export CSV").click()
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fits_a_phone(page):
    page.set_viewport_size(PHONE)
    page.wait_for_function(f"() => document.documentElement.scrollWidth <= {PHONE['width']}")
    page.set_viewport_size(DESKTOP)
