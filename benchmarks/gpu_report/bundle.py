"""Prepares the folder from which the report runs on a machine with a GPU and no network."""

from __future__ import annotations

import argparse
import asyncio
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path

from gpu_report.start import DEFAULT_BUNDLE, MANIFEST
from gpu_report.zoo import fetch_starter_zoo
from tflgpu_core.errors import TflgpuError, UsageError, one_line

LIMIT_BYTES = 60_000_000
_PACKAGES = (
    "ai-edge-litert",
    "filelock",
    "flatbuffers",
    "jinja2",
    "ml-dtypes",
    "numpy",
    "pyopencl",
    "pytest",
)
_CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
# The Vulkan loader, and what NVIDIA's Vulkan driver loads even when there is no display.
_CONDA_PACKAGES = ("libvulkan-loader", "libegl", "xorg-libxext")
_LIBRARIES = (
    "libvulkan.so.1",
    "libEGL.so.1",
    "libGLdispatch.so.0",
    "libX11.so.6",
    "libXext.so.6",
    "libxcb.so.1",
    "libXau.so.6",
    "libXdmcp.so.6",
)


def install_packages(python: str, machine: str, glibc: str, folder: Path) -> None:
    """Unpacks wheels that are no newer than those of this environment, with which the tests run."""
    newest = int(glibc.removeprefix("2."))
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, newest + 1))]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    command += ["--no-compile", "--no-warn-conflicts", "--only-binary=:all:", f"--target={folder}"]
    command += [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in reversed(tags))]
    command += [f"{name}<={metadata.version(name)}" for name in _PACKAGES]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise UsageError(f"pip found no wheels for Python {python} on {machine} with glibc {glibc}: {cause}")


def copy_libraries(machine: str, glibc: str, folder: Path) -> None:
    from rattler import BuildString, GenericVirtualPackage, PackageName, Platform, Version, install, solve

    async def install_into(prefix: Path) -> None:
        platform = Platform(_CONDA_PLATFORMS[machine])
        versions = {"__glibc": glibc, "__unix": "0", "__linux": "4"}
        system = [
            GenericVirtualPackage(PackageName(name), Version(v), BuildString("0"))
            for name, v in versions.items()
        ]
        records = await solve(
            ["conda-forge"], _CONDA_PACKAGES, platforms=[platform, "noarch"], virtual_packages=system
        )
        await install(records, prefix, platform=platform, show_progress=False)

    with tempfile.TemporaryDirectory() as prefix:
        try:
            asyncio.run(install_into(Path(prefix)))
        except Exception as error:  # Rattler's have no common base.
            raise TflgpuError(f"cannot get the Vulkan loader from conda-forge: {one_line(error)}") from error
        for name in _LIBRARIES:
            shutil.copy(Path(prefix, "lib", name), folder / name)


def copy_models(folder: Path) -> None:
    if problems := fetch_starter_zoo(folder):
        raise TflgpuError("; ".join(f"cannot fetch {name}: {why}" for name, why in problems.items()))


def write_bundle(bundle: Path, parts: dict[str, Callable[[Path], None]], python: str, machine: str) -> int:
    """Packs what each part puts in a folder, and gives the size. A failure leaves the old bundle as it is."""
    if bundle.exists() and not (bundle / MANIFEST).exists():
        raise UsageError(f"{bundle} exists and is not a bundle")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        (packed := Path(scratch, "bundle")).mkdir()
        packing = []
        for name, fill in parts.items():
            (folder := Path(scratch, name)).mkdir()
            fill(folder)
            packing.append(pool.submit(_pack, folder, packed / f"{name}.tar.xz"))
        for each in packing:
            each.result()
        (packed / MANIFEST).write_text(json.dumps({"python": python, "machine": machine}))
        sizes = {path.name: path.stat().st_size for path in packed.iterdir()}
        if sum(sizes.values()) >= LIMIT_BYTES:
            listed = ", ".join(f"{name} has {size:,}" for name, size in sorted(sizes.items()))
            raise TflgpuError(f"the bundle must be under {LIMIT_BYTES:,} bytes, but {listed}")
        shutil.copytree(packed, bundle, dirs_exist_ok=True)
    return sum(sizes.values())


def _pack(folder: Path, path: Path) -> None:
    """As wheels, the same packages would leave no room for the models."""
    with tarfile.open(path, "w:xz", preset=4) as archive:
        archive.add(folder, ".")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DEFAULT_BUNDLE)
    parser.add_argument("--python", required=True, choices=[f"3.{minor}" for minor in range(11, 15)])
    parser.add_argument("--machine", required=True, choices=_CONDA_PLATFORMS)
    parser.add_argument(
        "--glibc", required=True, choices=[f"2.{minor}" for minor in range(27, 50)], metavar="2.N"
    )
    given = parser.parse_args()
    parts: dict[str, Callable[[Path], None]] = {
        "libraries": partial(copy_libraries, given.machine, given.glibc),
        "models": copy_models,
        "packages": partial(install_packages, given.python, given.machine, given.glibc),
    }
    try:
        size = write_bundle(given.out, parts, given.python, given.machine)
    except (TflgpuError, OSError) as error:
        print(one_line(error), file=sys.stderr)
        return 1
    print(f"{given.out}: {size / 1e6:.1f} MB, for Python {given.python} on {given.machine}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
