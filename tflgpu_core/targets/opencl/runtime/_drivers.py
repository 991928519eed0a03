"""Finds OpenCL drivers on disk, without loading any. In a container, a driver often has no ICD file."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_FILENAMES = "OCL_ICD_FILENAMES"  # The loader takes these besides the ICD files, and the embedded PoCL.
_VENDORS = "/etc/OpenCL/vendors"
_LINKER_CACHE = "/etc/ld.so.cache"
_LINKER_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")
# For each vendor, the names of its library.
_LIBRARIES = (
    ("libnvidia-opencl.so.1",),
    ("libamdocl64.so", "libamdocl64.so.2"),
    ("libigdrcl.so",),
    ("libMaliOpenCL.so.1", "libmali.so.1", "libmali.so"),
    ("libOpenCL_adreno.so.1", "libOpenCL_adreno.so"),
    ("libPVROCL.so.1", "libPVROCL.so"),
)
_VENDOR_FOLDERS = (  # Patterns, from the root.
    "usr/local/nvidia/lib64",
    "usr/local/nvidia/lib",
    "run/opengl-driver/lib",
    "opt/rocm/lib",
    "opt/rocm/opencl/lib",
    "opt/amdgpu-pro/lib/*-linux-gnu",
    "usr/lib/*-linux-gnu",
    "usr/lib/*-linux-gnu/nvidia/current",
    "usr/lib/*-linux-gnu/intel-opencl",
    "usr/lib64/intel-opencl",
    "usr/lib/intel-opencl",
    "usr/local/lib/intel-opencl",
)
_ELF_HEAD = b"\x7fELF" + (b"\x02" if sys.maxsize > 2**32 else b"\x01")


def registered_drivers() -> dict[str, str]:
    """Each library that the OpenCL loader is told of, with what names it."""
    drivers = dict.fromkeys(_listed_in(_FILENAMES), _FILENAMES)
    vendors = Path(_own_vendors() or _VENDORS)
    for path in [vendors] if vendors.suffix == ".icd" else sorted(vendors.glob("*.icd")):
        with contextlib.suppress(OSError):
            drivers[path.read_text(errors="replace").strip()] = str(path)
    return drivers


def unregistered_drivers() -> list[str]:
    """A library for each vendor that no ICD file leads to. None if the user has chosen the drivers."""
    if _own_vendors() or _listed_in(_FILENAMES):
        return []
    linked = _linker_folders()
    folders = [*linked, *(folder for pattern in _VENDOR_FOLDERS for folder in Path("/").glob(pattern))]
    reached = [path for name in registered_drivers() if (path := _first_library(linked, [name]))]
    found = []
    for names in _LIBRARIES:
        if path := _first_library(folders, names):
            stems = {name.partition(".")[0] for name in names}
            if not any(each.name.partition(".")[0] in stems or each.samefile(path) for each in reached):
                found.append(str(path))
                reached.append(path)
    return found


@contextlib.contextmanager
def offering(libraries: Sequence[str]) -> Iterator[None]:
    """Names them to a loader that starts inside. Later children must not take that for the user's choice."""
    if not libraries or _listed_in(_FILENAMES):
        yield
        return
    os.environ[_FILENAMES] = os.pathsep.join(libraries)
    try:
        yield
    finally:
        os.environ.pop(_FILENAMES, None)


def _own_vendors() -> str | None:
    return os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")


def _listed_in(variable: str) -> list[str]:
    return list(filter(None, os.environ.get(variable, "").split(os.pathsep)))


def _linker_folders() -> list[Path]:
    """Where the dynamic linker looks, in its order. Its cache holds whole paths as C strings."""
    cached: list[bytes] = []
    with contextlib.suppress(OSError):
        cached = re.findall(rb"\0(/[^\0]*)/lib[^\0/]*(?=\0)", Path(_LINKER_CACHE).read_bytes())
    folders = *_listed_in("LD_LIBRARY_PATH"), *map(os.fsdecode, dict.fromkeys(cached)), *_LINKER_FOLDERS
    return [Path(folder).absolute() for folder in folders]


def _first_library(folders: Iterable[Path], names: Sequence[str]) -> Path | None:
    """An absolute name stands for itself. Libraries of another word size are passed over."""
    for path in (folder / name for folder in folders for name in names):
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            if file.read(len(_ELF_HEAD)) == _ELF_HEAD:
                return path
    return None
