"""Starts the report: in a fresh environment made from the bundle if there is one, and else in this Python.

Needs only the standard library:  python3 benchmarks/gpu_report/start.py [--bundle FOLDER] [OPTION...]

To rehearse a bundle with no GPU and no network, point it to the embedded PoCL and the software adapter:

    OCL_ICD_FILENAMES=$(echo $PWD/.venv/lib/python*/site-packages/pyopencl/.libs/libpocl-*.so) \\
      TFLGPU_ADAPTER_DIR=~/.cache/tflgpu/adapter unshare --net --map-root-user make gpu-report
"""

from __future__ import annotations

import argparse
import contextlib
import json
import lzma
import os
import platform
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_BUNDLE = ROOT / "gpu-bundle"
MANIFEST = "bundle.json"
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def unpack(bundle: Path, folder: Path) -> Path:
    """Makes `venv`, `models` and `libraries` in the folder, and gives the new Python. Needs no pip."""
    made_for = json.loads((bundle / MANIFEST).read_text())
    if (made_for["python"], made_for["machine"]) != (PYTHON_VERSION, platform.machine()):
        raise ValueError(
            f"it is for Python {made_for['python']} on {made_for['machine']}, but this is Python "
            f"{PYTHON_VERSION} on {platform.machine()}; start that Python, or make the bundle again with "
            f"`make gpu-bundle GPU_PYTHON={PYTHON_VERSION} GPU_MACHINE={platform.machine()}`"
        )
    venv.create(folder / "venv", symlinks=True)
    packages = folder / f"venv/lib/python{PYTHON_VERSION}/site-packages"
    for name, into in (
        ("packages", packages),
        ("models", folder / "models"),
        ("libraries", folder / "libraries"),
    ):
        into.mkdir(exist_ok=True)
        with tarfile.open(bundle / f"{name}.tar.xz", "r|xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
            archive.extractall(into)
    return folder / "venv/bin/python"


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--bundle", type=Path, default=DEFAULT_BUNDLE if DEFAULT_BUNDLE.exists() else None)
    own, options = parser.parse_known_args()
    with contextlib.ExitStack() as cleanup:
        python = Path(sys.executable)
        if own.bundle:
            try:
                # The temporary folder of many machines forbids running code.
                folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".unpacked-", dir=ROOT))
                python = unpack(own.bundle, Path(folder))
            except (OSError, ValueError, KeyError, EOFError, tarfile.TarError, lzma.LZMAError) as error:
                print(f"cannot use the bundle {own.bundle}: {error}", file=sys.stderr)
                return 2
            options = ["--unpacked", folder, *options]
        sources = os.pathsep.join(str(ROOT / name) for name in (".", "kernels", "flows", "benchmarks"))
        command = [str(python), "-P", "-m", "gpu_report", f"--spent={time.monotonic() - started}", *options]
        with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": sources}) as report:
            for ending in signal.SIGINT, signal.SIGTERM:
                signal.signal(ending, lambda *_: report.terminate())
            code = report.wait()
        return code if code >= 0 else 128 - code


if __name__ == "__main__":
    raise SystemExit(main())
