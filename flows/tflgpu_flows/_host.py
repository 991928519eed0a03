"""Facts about this machine and its installation."""

import contextlib
import hashlib
import json
import os
import platform
from functools import cache
from importlib import metadata, resources
from pathlib import Path

_LIBRARIES = (
    "ai-edge-litert",
    "numpy",
    "pocl-binary-distribution",
    "prefect",
    "pyarrow",
    "pyopencl",
    "tflite-runtime",
)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_host() -> dict[str, object]:
    """Columns of `runs`."""
    versions = {}
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {
        "host": platform.node(),
        "os": platform.platform(),
        "cpu": _processor(),
        "cpu_cores": usable_cores(),
        "python_version": platform.python_version(),
        "tflgpu_version": metadata.version("tflgpu"),
        "library_versions_json": json.dumps(versions),
        "code_sha256": code_sha256(),
    }


@cache
def code_sha256() -> str:
    """Tells two checkouts of one version apart."""
    digest = hashlib.sha256()
    for package in ("tflgpu_flows", "tflgpu_core", "tflgpu_kernels"):
        root = Path(str(resources.files(package)))
        for path in sorted(path for path in root.rglob("*") if path.suffix in (".py", ".cl")):
            digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
