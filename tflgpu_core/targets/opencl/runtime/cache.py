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
from collections.abc import Callable, Iterator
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


def digest(content: Bytes) -> str:
    """The SHA-256 of those of its chunks, which lets all cores work on it."""
    return make_key(_by_chunks(lambda chunk: hashlib.sha256(chunk).digest(), content))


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
                stored = _mapped(file)
        except OSError:
            return None
        content = stored[:-_DIGEST_BYTES]
        if stored[-_DIGEST_BYTES:] != _seal(key, content):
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
                with partial.open("w+b") as file:
                    file.writelines(pieces)
                    file.flush()
                    file.write(_seal(key, _mapped(file.fileno())))
                partial.replace(self._path(key))
            finally:
                partial.unlink(missing_ok=True)
            self._trim()

    def digests(self) -> list[str]:
        """Changes whenever an entry does. It reads them all, so it is for small ones."""
        found = []
        for path in sorted(self.folder.glob("*.entry")):
            with contextlib.suppress(OSError):
                found.append(digest(path.read_bytes()))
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


def _mapped(descriptor: int) -> memoryview:
    is_empty = not os.fstat(descriptor).st_size
    return memoryview(b"" if is_empty else mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))


def _seal(key: str, content: Bytes) -> bytes:
    """Only has to show damage, so it rests on checksums, which are much faster than a digest."""
    return bytes.fromhex(make_key(key, len(content), _by_chunks(zlib.crc32, content)))


def _by_chunks(function: Callable[[memoryview], object], content: Bytes) -> list[object]:
    chunks = [memoryview(content)[at : at + _CHUNK_BYTES] for at in range(0, len(content), _CHUNK_BYTES)]
    if len(chunks) > 1:
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor() as threads:  # At a limit on threads.
            return list(threads.map(function, chunks))
    return list(map(function, chunks))
