"""Where files that outlive a run are kept, and how any file is written."""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import platformdirs
from filelock import FileLock

_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "TFLGPU_CACHE_DIR",
    "POCL_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "MESA_SHADER_CACHE_DIR",
    "NEO_CACHE_DIR",
    "__GL_SHADER_DISK_CACHE_PATH",
)


def caches_in(folder: Path) -> dict[str, str]:
    """The environment that moves a child's compiled programs there: ours and the drivers'."""
    return dict.fromkeys(_CACHE_VARIABLES, str(folder))


def cache_folder(name: str) -> Path:
    folder = platformdirs.user_cache_path("tflgpu") / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Not in /tmp, which may forbid running the code that PoCL caches. Clears up after killed runs."""
    root = cache_folder("scratch")
    with ExitStack() as stack:
        with FileLock(cache_folder("locks") / "scratch"):
            for other in root.iterdir():
                with suppress(OSError), FileLock(other / "in-use", timeout=0):
                    shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(dir=root))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(FileLock(folder / "in-use"))
        yield folder


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Readers see the old file or the whole new one. Parquet readers skip names that start with a dot."""
    try:
        with _partial_file(path.parent) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # A failed write does not say where.
            error.filename = str(path.parent)
        raise


@contextmanager
def _partial_file(folder: Path) -> Iterator[IO[bytes]]:
    """It is locked, which tells `remove_partial_files` that its writer is alive."""
    while True:
        path = folder / f".{uuid.uuid4().hex}.partial"
        try:
            with path.open("wb") as file:
                with suppress(OSError):  # Where there are no locks, nobody gets one to remove it.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # It may have been removed before it was locked.
                    yield file
                    return
        finally:
            path.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Those that `replacing` left directly in the folder when its process was killed."""
    with suppress(OSError):
        for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):  # noqa: PTH208 - few need a `Path`.
            with suppress(OSError), (folder / name).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                (folder / name).unlink()


def file_sha256(path: Path) -> str | None:
    """None unless it is a readable, regular file: a pipe would block."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
