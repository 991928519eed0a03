"""Takes the README's picture from a results folder: `python benchmarks/dashboard_picture.py DIR`."""

import argparse
import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tflgpu_flows.report.site import build_report
from tflgpu_flows.results.store import Store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--page", default="index.html", help="Its first screen shows neither host nor path.")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "dashboard.png")
    arguments = parser.parse_args()
    index = Path(build_report(Store(arguments.folder))).resolve()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 684}, device_scale_factor=1.5)
        page.goto(index.with_name(arguments.page).as_uri())
        picture = Image.open(io.BytesIO(page.screenshot()))
    picture.convert("RGB").quantize(256, dither=Image.Dither.NONE).save(arguments.out, optimize=True)
    print(f"{arguments.out}: {arguments.out.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
