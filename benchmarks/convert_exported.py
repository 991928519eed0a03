"""Converts the full-size models of `export_models.py`, and exits with 1 unless each is whole and right.

python benchmarks/convert_exported.py FOLDER
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from tflgpu_core import convert_model


def convert(folder: Path, precision: str) -> bool:
    print("| Model | Before | After | Ops on the GPU | Error | MB | Seconds |\n|" + " --- |" * 7)
    results = []
    for path in sorted(folder.glob("*.tflite")):
        start, result = time.monotonic(), convert_model(path, precision=precision)
        before, after = result.before, result.after or result.before
        cells = (
            path.stem,
            before.outcome,
            after.outcome if result.content else result.message,
            f"{before.gpu_ops} of {before.total_ops} → {after.gpu_ops} of {after.total_ops}",
            " → ".join("none" if each.error is None else f"{each.error:.0e}" for each in (before, after)),
            f"{before.file_bytes / 1e6:.1f} → {after.file_bytes / 1e6:.1f}",
            f"{time.monotonic() - start:.0f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
        results.append(result)
    print(f"\nOn {', '.join({str(result.adapter) for result in results})}, in {precision}.")
    return bool(results) and all(result.is_whole and result.adapter for result in results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", choices=("fp32", "fp16"), default="fp32")
    arguments = parser.parse_args()
    sys.exit(not convert(arguments.folder, arguments.precision))
