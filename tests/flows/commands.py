"""Runs the command line as a user does."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pandas as pd

from models import ModelBuilder
from tflgpu_flows._schemas import SCHEMAS

CHECKOUT = Path(__file__).parents[2]
PLANTED = str(Path(__file__).with_name("planted"))
TFLGPU = str(Path(sys.executable).with_name("tflgpu"))


def environment(home, **extra):
    """Keeps the user's own Prefect server, database and caches out of it."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "TFLGPU_DEBUG"))
    }
    return inherited | {"PREFECT_HOME": str(home / "prefect"), "XDG_CACHE_HOME": str(home / "cache"), **extra}


def tflgpu(*arguments, home, program=TFLGPU, **extra):
    done = subprocess.run(
        [program, *map(str, arguments)],
        cwd=home,
        env=environment(home, **extra),
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert "Traceback" not in done.stdout + done.stderr
    return done


def read_tables(folder):
    return SimpleNamespace(**{table: pd.read_parquet(folder / table) for table in SCHEMAS})


def scaling_model():
    m = ModelBuilder()
    x = m.input((1, 16), name="x")
    return m.build(m.op("MUL", x, 1.25, shape=x.shape))


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
