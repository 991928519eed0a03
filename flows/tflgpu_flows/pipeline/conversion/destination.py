"""Puts a converted file on this machine's disk: whole, with its state, and never over an original."""

import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tflgpu_core.errors import UsageError
from tflgpu_flows.config.spelling import fold
from tflgpu_flows.paths import remove_partial_files, replacing, write_atomically
from tflgpu_flows.results.schemas import SCHEMAS

_NAME_BYTES = 200  # Leaves room for a number and a suffix.


def state_name(name: str) -> str:
    """`a/b.tflite` gives `a/b.state.npz`."""
    return f"{posixpath.splitext(name)[0]}.state.npz"


def check_destinations(paths: Iterable[Path], originals: Iterable[Path]) -> None:
    """Fails unless each file and its state can be written without harm. Creates nothing."""
    protected = {identity: path for path in originals if (identity := _identity(path))}
    for path in paths:
        for each in (path, Path(state_name(str(path)))):
            if (identity := _identity(each)) in protected:
                raise UsageError(
                    f"writing {each} would overwrite the original {protected[identity]}; choose another --out"
                )
            _check_writable(each)


def write_files(path: Path, content: bytes, state: bytes | None) -> None:
    """Both are on the disk before either gets its name, so a full disk leaves the earlier pair as it was."""
    state_path = Path(state_name(str(path)))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_partial_files(path.parent)
        with replacing(path) as file:
            file.write(content)
            file.flush()
            if state is not None:
                write_atomically(state_path, state)
        if state is None:
            state_path.unlink(missing_ok=True)  # It would be an earlier model's.
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


class FileNames:
    """Turns the names of models into paths inside one folder, which differ on any file system."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claim(self, name: str) -> str:
        """The path without a suffix, which is shared by a file and its state."""
        *folders, last = map(_harmless, name.split("/"))
        # A folder must not take the place of a table or of another model's file.
        folders = [
            f"{each}_" if fold(each) in SCHEMAS or fold(each).endswith((".tflite", ".task", ".npz")) else each
            for each in folders
        ]
        wanted = stem = "/".join([*folders, last])
        number = 1
        while fold(stem) in self._taken:
            stem = f"{wanted}#{(number := number + 1)}"
        self._taken.add(fold(stem))
        return stem


def _harmless(part: str) -> str:
    part = re.sub(r'^\.|[\\:*?"<>|]', "_", "".join(char if char.isprintable() else "_" for char in part))
    return part.encode()[:_NAME_BYTES].decode(errors="ignore") or "_"


def _identity(path: Path) -> tuple[int, int] | None:
    """The same through any link, and through a `..` behind a folder that is yet to be made."""
    with suppress(OSError):
        found = Path(os.path.realpath(path)).stat()
        return found.st_dev, found.st_ino
    return None


def _check_writable(path: Path) -> None:
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise UsageError(f"cannot write {path}: it exists, and is not a regular file")
        nearest = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
