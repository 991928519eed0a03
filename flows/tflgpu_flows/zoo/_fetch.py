"""Brings the models of a source onto this machine's disk."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from tflgpu_core.errors import InvalidModelError
from tflgpu_core.limits import Limits
from tflgpu_core.tflite.synthetic import recurrent_model
from tflgpu_flows.addresses import public
from tflgpu_flows.config.faults import suggest
from tflgpu_flows.config.spelling import (
    is_pattern,
    matches,
    names_a_model,
    names_an_archive,
    without_suffixes,
)
from tflgpu_flows.config.zoo_file import HubFiles, Synthetic, Wheel
from tflgpu_flows.paths import file_sha256
from tflgpu_flows.zoo._cache import Blob, Cache, is_model
from tflgpu_flows.zoo.archives import Archive
from tflgpu_flows.zoo.http import Downloader, FetchError, Request, download_wheel

if TYPE_CHECKING:
    from tflgpu_flows.zoo._hub import Hub

_FAILURES = (FetchError, InvalidModelError, OSError)
_NOWHERE = Path("/nonexistent")


@dataclass(frozen=True)
class Source:
    file: Path | str | HubFiles | Wheel | Synthetic  # Text is a URL.
    member: str | None = None
    sha256: str | None = None  # Of the file, or of its one member.
    keeps_bundles: bool = False  # Whether a `.task` file stays whole, unless a member is asked for.

    @property
    def file_name(self) -> str:
        if isinstance(self.file, str):
            name = unquote(urlsplit(self.file).path).rstrip("/").rpartition("/")[2]
            # In an address of several readings it could be a piece of the password.
            is_safe = name in unquote(self.origin) or names_a_model(name) or names_an_archive(name)
            return name if is_safe else ""
        if isinstance(self.file, HubFiles):
            return self.file.file or ""
        return self.file.name if isinstance(self.file, Path) else ""

    @property
    def origin(self) -> str:
        """How tables and messages name the file."""
        if isinstance(self.file, Wheel):
            return self.file.requirement
        return public(self.file) if isinstance(self.file, str) else str(self.file)

    @property
    def is_local(self) -> bool:
        return isinstance(self.file, Path | Synthetic)

    @property
    def is_archive(self) -> bool:
        return self.member is not None or (names_an_archive(self.file_name) and not self.is_whole_bundle)

    @property
    def is_whole_bundle(self) -> bool:
        return self.keeps_bundles and self.member is None and self.file_name.lower().endswith(".task")

    @property
    def is_plural(self) -> bool:
        """Whether only fetching tells which models there are."""
        if isinstance(self.file, HubFiles) and self.file.is_plural:
            return True
        return self.is_archive and (self.member is None or is_pattern(self.member))


@dataclass(frozen=True)
class Fetched:
    path: Path
    sha256: str | None = None
    origin: str | None = None
    problem: tuple[str, str] | None = None
    part: str = ""  # Tells the models of a plural source apart.
    may_be_bundle: bool = False


class Fetcher:
    """Whatever goes wrong with one model becomes its `problem`."""

    def __init__(self, stack: ExitStack, model_folder: Path | None = None) -> None:
        self._cache = Cache(stack, model_folder)
        self._downloader = Downloader(stack, self._cache)
        self._downloads: dict[object, Blob | Exception] = {}
        self._hashes: dict[Path, str | None] = {}
        # The last archive stays open, since the entries of its members tend to follow each other.
        self._archive_stack = ExitStack()
        self._archive: tuple[Path, Limits, Archive | Exception] | None = None
        stack.callback(self._archive_stack.close)

    @cached_property
    def _hub(self) -> "Hub":
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The library reads it when it is imported.
        from tflgpu_flows.zoo._hub import Hub

        return Hub(self._downloader)

    def fetch(
        self, source: Source, limits: Limits, wants: Callable[[str], bool] = lambda part: True
    ) -> list[Fetched]:
        """`wants` is asked about each file of a repository before it is downloaded."""
        file = source.file
        if isinstance(file, Path) and not source.is_archive:
            return [Fetched(file, source.sha256, may_be_bundle=source.is_whole_bundle)]
        if isinstance(file, Synthetic):
            blob = self._cache.keep(self._cache.receive([recurrent_model(**file.model_dump())]))
            return [Fetched(blob.path, source.sha256)]
        if isinstance(file, HubFiles):
            return list(self._from_hub(source, file, limits, wants))
        return self._from_file(source, limits)

    def _from_hub(
        self, source: Source, files: HubFiles, limits: Limits, wants: Callable[[str], bool]
    ) -> Iterator[Fetched]:
        hub = self._hub
        try:
            url = hub.url(files.repo, files.revision, files.file or "")
        except FetchError as error:
            yield _failed(files.repo, error)
            return
        if source.sha256 and not files.is_plural:
            yield from self._from_file(replace(source, file=url), limits, hub.request)
            return
        try:
            commit, hashes = hub.files(files)
            chosen = _choose(files, hashes)
        except _FAILURES as error:
            yield _failed(unquote(public(url)).rstrip("/"), error)
            return
        for name in chosen:
            part = without_suffixes(name) if files.is_plural else ""
            if part and not wants(part):
                continue
            url = hub.url(files.repo, commit, name)
            each = replace(source, file=url, sha256=source.sha256 or hashes[name] or hub.recall(url))
            for found in self._from_file(each, limits, hub.request):
                yield replace(found, part="/".join(filter(None, (part, found.part))))
            if each.sha256 is None and isinstance(blob := self._downloads.get(url), Blob):
                hub.remember(url, blob.sha256)

    def _from_file(self, source: Source, limits: Limits, request: Request | None = None) -> list[Fetched]:
        file, member, pinned = source.file, source.member, source.sha256
        origin = source.origin
        one_member = member is not None and not is_pattern(member)
        whole = f"{origin}!{member}" if one_member else origin
        try:
            if isinstance(file, Path):
                path, found = file, self._hash(file) if pinned else None
            elif pinned and (held := self._cache.find(pinned)):
                path, found = held
                if one_member and is_model(path):
                    return [Fetched(path, found, whole)]
            else:
                path, found = self._download(source, limits, request)
            if found and not one_member:
                _check_hash(origin, found, pinned)
            if not source.is_archive or (member is None and path.is_file() and is_model(path)):
                copied_from = None if path == file else origin
                return [Fetched(path, found, copied_from, may_be_bundle=source.is_whole_bundle)]
            try:
                archive = self._open(path, limits)
                if member is None or not one_member:
                    return _members(archive, origin, member)
                blob = archive.take(member)
            except InvalidModelError as error:
                raise InvalidModelError(f"{origin}: {error}") from error
            if found != pinned:
                _check_hash(whole, blob.sha256, pinned, "" if isinstance(file, Wheel) else found)
            return [Fetched(*blob, whole)]
        except _FAILURES as error:
            return [_failed(whole, error, file if isinstance(file, Path) else _NOWHERE)]

    def _download(self, source: Source, limits: Limits, request: Request | None) -> Blob:
        """Once, however many members come from it. Only a file that is as expected enters the cache."""
        file = source.file
        if file not in self._downloads:
            try:
                if isinstance(file, Wheel):
                    path = download_wheel(file, self._cache.temporary())
                    self._downloads[file] = Blob(path, file_sha256(path) or "")
                else:
                    self._downloads[file] = self._downloader.get(str(file), limits.file_bytes, request)
            except _FAILURES as error:
                self._downloads[file] = error
        if isinstance(blob := self._downloads[file], Exception):
            raise blob
        if source.sha256 in (None, blob.sha256):
            self._downloads[file] = blob = self._cache.find(blob.sha256) or self._cache.keep(blob)
        return blob

    def _hash(self, path: Path) -> str | None:
        if path not in self._hashes:
            self._hashes[path] = file_sha256(path)
        return self._hashes[path]

    def _open(self, path: Path, limits: Limits) -> Archive:
        if self._archive is None or self._archive[:2] != (path, limits):
            self._archive_stack.close()
            try:
                self._archive = path, limits, Archive(path, limits, self._cache, self._archive_stack)
            except _FAILURES as error:
                self._archive = path, limits, error
        if isinstance(archive := self._archive[2], Exception):
            raise archive
        return archive


def _choose(files: HubFiles, present: Mapping[str, object]) -> list[str]:
    pattern = files.file or "*"
    chosen = [pattern] if pattern in present else sorted(name for name in present if matches(name, pattern))
    if pattern.endswith("*"):
        chosen = list(filter(names_a_model, chosen))
    if not chosen:
        advice = suggest(pattern, filter(names_a_model, present))
        raise InvalidModelError(f"{files.repo} has no model {pattern!r} at {files.revision}; {advice}")
    return chosen


def _members(archive: Archive, origin: str, pattern: str | None) -> list[Fetched]:
    found = []
    for name, blob in archive.models(pattern):
        whole = f"{origin}!{name}"
        if isinstance(blob, Blob):
            found.append(Fetched(*blob, whole, part=without_suffixes(name)))
        else:
            found.append(
                Fetched(_NOWHERE, None, whole, ("invalid", f"{whole}: {blob}"), without_suffixes(name))
            )
    if not found:
        raise InvalidModelError(f"no member matches {pattern!r}" if pattern else "it holds no .tflite file")
    return found


def _check_hash(what: str, found: str, pinned: str | None, of_archive: str | None = None) -> None:
    if pinned not in (None, found):
        also = f" and its archive {of_archive}" if of_archive else ""
        raise InvalidModelError(f"{what} has the sha256 {found}{also}, but the zoo expects {pinned}")


def _failed(origin: str, error: Exception, path: Path = _NOWHERE) -> Fetched:
    if isinstance(error, OSError):
        return Fetched(path, None, origin, ("error", f"cannot fetch {origin}: {error}"))
    return Fetched(path, None, origin, ("error" if isinstance(error, FetchError) else "invalid", str(error)))
