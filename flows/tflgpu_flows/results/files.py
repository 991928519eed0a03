"""A folder of files, on disk or at any fsspec address. Each file appears whole or not at all."""

import contextlib
import mimetypes
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tflgpu_core.errors import UsageError
from tflgpu_core.extras import require_extra
from tflgpu_core.options import expand_home
from tflgpu_flows.addresses import conceal_password, explain, public, redact
from tflgpu_flows.paths import replacing

# Readers take a folder's schema from its first file by name. This one has no rows and sorts first, so an
# empty table reads, and a column that was added later reads as null in older files.
SCHEMA_FILE = "0-schema.parquet"


class _Disk:
    def __init__(self, root: Path) -> None:
        self._root = root

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self._root / folder)  # noqa: PTH208 - a year's files need no `Path` each.
        except (FileNotFoundError, NotADirectoryError):
            return []

    def exists(self, name: str) -> bool:
        return (self._root / name).exists()

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def write(self, name: str, source: IO[bytes]) -> None:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._root / name) as file:
            shutil.copyfileobj(source, file)

    def rename(self, name: str, new_name: str) -> None:
        (self._root / new_name).parent.mkdir(parents=True, exist_ok=True)
        (self._root / name).replace(self._root / new_name)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)


class _Remote:
    """Relies on what object stores promise: an upload that fails leaves nothing."""

    def __init__(self, address: str) -> None:
        self._address, self._shown = address, public(address)
        self._of_thread = threading.local()  # Threads cannot share an FTP connection.

    def _mount(self) -> tuple[Any, str]:
        import fsspec

        if self._address.startswith(("s3://", "s3a://")):
            require_extra("s3", "s3fs", "An S3 address")
        try:
            system, root = fsspec.url_to_fs(self._address, use_listings_cache=False)
        except Exception as error:  # Some back ends log in at once.
            conceal_password(self._address, error)
            raise UsageError(f"cannot use the address {self._shown}: {explain(error)}") from error
        return system, root.rstrip("/")

    @contextlib.contextmanager
    def _at(self, name: str) -> Iterator[tuple[Any, str]]:
        """Each back end has errors of its own, such as for missing credentials, which may quote a login."""
        if not hasattr(self._of_thread, "mount"):
            self._of_thread.mount = self._mount()
        system, root = self._of_thread.mount
        try:
            yield system, f"{root}/{name}"
        except FileNotFoundError as error:
            raise FileNotFoundError(redact(str(error))) from error
        except Exception as error:
            conceal_password(self._address, error)
            raise OSError(f"{self._shown}: {explain(error)}") from error

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self._at(folder) as (system, path):
            return [found.rstrip("/").rpartition("/")[2] for found in system.ls(path, detail=False)]
        return []

    def exists(self, name: str) -> bool:
        with self._at(name) as (system, path):
            return bool(system.exists(path))

    def read(self, name: str) -> bytes:
        with self._at(name) as (system, path):
            return bytes(system.cat_file(path))

    def write(self, name: str, source: IO[bytes]) -> None:
        with self._at(name) as (system, path):
            if "s3" in system.protocol:  # `makedirs` would create a mistyped bucket. Browsers need the type.
                kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
                system.pipe_file(path, source.read(), ContentType=kind)
            else:
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
                system.pipe_file(path, source.read())

    def rename(self, name: str, new_name: str) -> None:
        with self._at(name) as (system, path):
            new_path = path.removesuffix(name) + new_name
            if "s3" not in system.protocol:
                system.makedirs(new_path.rpartition("/")[0], exist_ok=True)
            system.mv(path, new_path)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError), self._at(name) as (system, path):
                system.rm_file(path)


Files = _Disk | _Remote


def local_path(address: str) -> Path | None:
    """None if the address is not on this machine's disk."""
    address = address.removeprefix("file://")
    return None if "://" in address else expand_home(address)


def open_files(address: str) -> Files:
    path = local_path(address)
    return _Remote(address) if path is None else _Disk(path)
