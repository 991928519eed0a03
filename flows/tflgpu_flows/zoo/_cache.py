"""Files by their sha256: in the cache, or in a folder of the user's."""

import hashlib
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tflgpu_flows.paths import cache_folder, file_sha256, remove_partial_files, replacing, scratch_folder
from tflgpu_flows.zoo._paths import walk

CHUNK_BYTES = 1 << 20


class Blob(NamedTuple):
    path: Path
    sha256: str


def starts_a_model(head: bytes) -> bool:
    return head[4:8] == b"TFL3"


def is_model(path: Path) -> bool:
    """By content. A model with appended metadata is a valid zip file too."""
    with path.open("rb") as file:
        return starts_a_model(file.read(8))


class Cache:
    """A file enters only whole, by a rename, and is hashed before each use. So runs need no lock."""

    def __init__(self, stack: ExitStack, model_folder: Path | None = None) -> None:
        self._stack = stack
        self._known: dict[str, Path] = {}
        self._unhashed = _files_in(model_folder)

    @cached_property
    def folder(self) -> Path:
        remove_partial_files(folder := cache_folder("models"))
        return folder

    @cached_property
    def _scratch(self) -> Path:
        return self._stack.enter_context(scratch_folder())

    def find(self, sha256: str) -> Blob | None:
        if sha256 not in self._known:
            for path in (self.folder / f"{sha256}.tflite", self.folder / sha256):
                if file_sha256(path) == sha256:
                    self._known[sha256] = path
        while sha256 not in self._known and (other := next(self._unhashed, None)):
            self._known.setdefault(file_sha256(other) or "", other)
        return Blob(self._known[sha256], sha256) if sha256 in self._known else None

    def temporary(self) -> Path:
        """A free name. What is written there is removed at the end, or by the run after a killed one."""
        return self._scratch / uuid.uuid4().hex

    def receive(self, chunks: Iterable[bytes]) -> Blob:
        """Writes a temporary file."""
        path, digest = self.temporary(), hashlib.sha256()
        try:
            with path.open("wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return Blob(path, digest.hexdigest())

    def keep(self, blob: Blob) -> Blob:
        """Moves a temporary file into the cache."""
        if blob.sha256 not in self._known:
            path = self.folder / (f"{blob.sha256}.tflite" if is_model(blob.path) else blob.sha256)
            if file_sha256(path) != blob.sha256:
                with blob.path.open("rb") as source, replacing(path) as file:  # It may be another volume.
                    shutil.copyfileobj(source, file, CHUNK_BYTES)
            self._known[blob.sha256] = path
        blob.path.unlink(missing_ok=True)
        return Blob(self._known[blob.sha256], blob.sha256)


def _files_in(folder: Path | None) -> Iterator[Path]:
    for root, names in walk(folder) if folder else ():
        yield from (root / name for name in sorted(names))
