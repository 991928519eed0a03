"""Lets workers reach a GPU's Vulkan driver in a container that has little more than the driver."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from pathlib import Path

# Where container runtimes mount a driver. A loader looks in only some of these.
_LIBRARY_FOLDERS = ("/usr/local/nvidia/lib64", "/run/opengl-driver/lib")
_DATA_FOLDERS = (
    "/usr/local/nvidia/share",
    "/usr/local/nvidia",
    "/run/opengl-driver/share",
    "/etc",
    "/usr/share",
)


def driver_environment(bundled: Path | None) -> dict[str, str]:
    """Of the `bundled` libraries, only those stay that the machine lacks. What the user has set is kept."""
    for library in list(bundled.iterdir()) if bundled else ():
        try:
            ctypes.CDLL(library.name)
        except OSError:
            continue
        library.unlink()
    mounted = filter(os.path.isdir, _LIBRARY_FOLDERS)
    environment = {"LD_LIBRARY_PATH": _joined([os.environ.get("LD_LIBRARY_PATH"), *mounted, bundled])}
    if not _is_set("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES"):
        environment["VK_ADD_DRIVER_FILES"] = _manifests("vulkan/icd.d")
    if not _is_set("__EGL_VENDOR_LIBRARY_FILENAMES", "__EGL_VENDOR_LIBRARY_DIRS"):
        environment["__EGL_VENDOR_LIBRARY_FILENAMES"] = _manifests("glvnd/egl_vendor.d")
    return {name: value for name, value in environment.items() if value}


def _manifests(kind: str) -> str:
    """The first of each file name."""
    found: dict[str, Path] = {}
    for folder in _DATA_FOLDERS:
        for path in sorted(Path(folder, kind).glob("*.json")):
            found.setdefault(path.name, path)
    return _joined(found.values())


def _is_set(*variables: str) -> bool:
    return any(map(os.environ.get, variables))


def _joined(paths: Iterable[Path | str | None]) -> str:
    return os.pathsep.join(str(path) for path in paths if path)
