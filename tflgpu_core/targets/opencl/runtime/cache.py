"""Folders of bytes by key, for what is slow to make again. No fault of a folder is ever an error."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import re
import stat
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from tflgpu_core.options import check_choice, expand_home

Bytes = bytes | memoryview | mmap.mmap

_DIGEST_BYTES = hashlib.sha256().digest_size
_CHUNK_BYTES = 4 << 20  # What one thread hashes at a time.
_BLOCK_BYTES = 4096  # The least room that a file takes.
# Nothing else in a folder is ever removed. A partial file is a writer's, which may have been killed.
_OURS = re.compile(r"[0-9a-f]{64}\.entry|[0-9a-f]{32}\.partial")


def cache_mode() -> str:
    mode = os.environ.get("TFLGPU_CACHE") or "auto"
    check_choice("TFLGPU_CACHE setting", mode, ("auto", "always", "off"))
    return mode


def cache_root() -> Path:
    named = os.environ.get("TFLGPU_CACHE_DIR")
    return expand_home(named).absolute() if named else platformdirs.user_cache_path("tflgpu")


def default_tuning_folder() -> Path:
    return cache_root() / "tuning"


def make_key(*parts: object) -> str:
    """The parts must have the same `repr` in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def digest(pieces: Sequence[Bytes]) -> bytes:
    """The SHA-256 of those of the chunks of the joined pieces, which lets all cores work on it."""
    return _sha256(_map(_sha256, _chunks(pieces)))


@dataclass(frozen=True)
class Cache:
    """Needs no lock: an entry appears whole by a rename, and ends with a digest of its content and key.

    A cache that `holds_code` is used only if the folder and the entry are the user's alone to write.
    """

    folder: Path
    limit_bytes: int
    holds_code: bool = False

    def get(self, key: str) -> bytes | None:
        content = self.view(key)
        return None if content is None else bytes(content)

    def view(self, key: str) -> memoryview | None:
        """Maps the entry. The view outlasts its removal or replacement."""
        path = self._path(key)
        try:
            with self._opened(self.folder) as folder, self._opened(path.name, folder) as file:
                stored = memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # An empty file cannot be mapped.
            return None
        content = stored[:-_DIGEST_BYTES]
        if stored[-_DIGEST_BYTES:] != _seal(key, [content]):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return content

    def put(self, key: str, *pieces: Bytes) -> None:
        """Stores the pieces as one content."""
        if _DIGEST_BYTES + sum(map(len, pieces)) > self.limit_bytes:
            return
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        with contextlib.suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            try:
                with self._opened(self.folder):
                    partial.touch(0o600 if self.holds_code else 0o666)
                with partial.open("wb") as file:
                    file.writelines([*pieces, _seal(key, pieces)])
                partial.replace(self._path(key))
            finally:
                partial.unlink(missing_ok=True)
            self._trim()

    def digests(self) -> list[bytes]:
        """Changes whenever an entry does. It reads them all, so it is for small ones."""
        found = []
        for path in sorted(self.folder.glob("*.entry")):
            with contextlib.suppress(OSError):
                found.append(_sha256([path.read_bytes()]))
        return found

    @contextlib.contextmanager
    def _opened(self, path: Path | str, folder: int | None = None) -> Iterator[int]:
        """Checks what it has opened, so that nobody can swap it after the check."""
        flags = os.O_RDONLY | os.O_NONBLOCK | (os.O_NOFOLLOW if self.holds_code else 0)
        descriptor = os.open(path, flags, dir_fd=folder)
        try:
            status = os.fstat(descriptor)
            is_private = status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if self.holds_code and not is_private:
                raise PermissionError(f"others can write to {path}")
            yield descriptor
        finally:
            os.close(descriptor)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.entry"

    def _trim(self) -> None:
        """Keeps the most recently used entries that fit."""
        files = []
        for path in self.folder.iterdir():
            if _OURS.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    status = path.stat()
                    files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > self.limit_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()


def _seal(key: str, pieces: Sequence[Bytes]) -> bytes:
    """Only has to show damage, so for a large content it rests on checksums, which are much faster."""
    chunks = _chunks(pieces)
    return _sha256([key.encode(), *_map(_crc32 if len(chunks) > 1 else _sha256, chunks)])


def _chunks(pieces: Sequence[Bytes]) -> list[list[memoryview]]:
    chunks: list[list[memoryview]] = [[]]
    room = _CHUNK_BYTES
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) > room:
            chunks[-1].append(rest[:room])
            chunks.append([])
            rest, room = rest[room:], _CHUNK_BYTES
        chunks[-1].append(rest)
        room -= len(rest)
    return chunks


def _map(function: Callable[[Sequence[Bytes]], bytes], chunks: Sequence[Sequence[Bytes]]) -> list[bytes]:
    if len(chunks) > 1:
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor() as threads:  # At a limit on threads.
            return list(threads.map(function, chunks))
    return list(map(function, chunks))


def _sha256(pieces: Sequence[Bytes]) -> bytes:
    state = hashlib.sha256()
    for piece in pieces:
        state.update(piece)
    return state.digest()


def _crc32(pieces: Sequence[Bytes]) -> bytes:
    value = size = 0
    for piece in pieces:
        value, size = zlib.crc32(piece, value), size + len(piece)
    return value.to_bytes(4) + size.to_bytes(4)
