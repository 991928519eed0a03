"""Prints the median wall time of `tflgpu --help`."""

import statistics
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

if __name__ == "__main__":
    command = [Path(sys.executable).with_name("tflgpu"), "--help"]
    times = timeit.repeat(
        partial(subprocess.run, command, capture_output=True, check=True), number=1, repeat=9
    )
    print(f"{statistics.median(times):.2f} s")
