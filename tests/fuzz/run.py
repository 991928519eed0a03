"""Fuzzes with atheris, which the extra `fuzz` installs. Keeps one file for each kind of fault, and goes on.

PYTHONPATH=tests python -m fuzz.run FOLDER -max_total_time=600

The seeds are the rows of the op tests' tables, so a new op is fuzzed once it has a test. Each mutant goes as
far as OpenCL source, under low limits. A fault is a foreign error, a warning, or over ten seconds of work.
"""

import random
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tflgpu_core"], enable_loader_override=False):
    from fuzz.mutate import mutate
    from fuzz.seeds import pick, seeds
    from fuzz.target import verdict

_CPU_SECONDS, _MEMORY = 10, 5 << 30
folder = Path(sys.argv[1])


def too_slow(*_):
    raise TimeoutError


def try_one(content):
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    try:
        verdict(content)
    except Exception as error:
        place = [each for each in traceback.extract_tb(error.__traceback__) if "tflgpu_" in each.filename][-1]
        path = folder / "faults" / f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}.tflite"
        if not path.exists():
            path.write_bytes(content)
            print(f"FAULT {path}: {error}", flush=True)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def mutator(content, max_size, seed):
    rng = random.Random(seed)
    if rng.random() < 0.1 or not content:
        return atheris.Mutate(content, max_size)
    return mutate(rng, content if rng.random() < 0.5 else pick(rng))[:max_size]


if __name__ == "__main__":
    for name in ("corpus", "faults"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    warnings.simplefilter("error", RuntimeWarning)
    signal.signal(signal.SIGPROF, too_slow)
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    flags = [
        "-max_len=65536",
        "-rss_limit_mb=0",
        "-print_final_stats=1",
        f"-artifact_prefix={folder}/faults/",
    ]
    atheris.Setup(
        [sys.argv[0], str(folder / "corpus"), *flags, *sys.argv[2:]], try_one, custom_mutator=mutator
    )
    atheris.Fuzz()
