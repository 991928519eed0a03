"""Hugging Face repositories. `huggingface_hub` finds the login, makes the requests and waits out rate limits.

They go through its `http_stream_backoff`: `model_info` fails at a rate limit, and `hf_hub_download` has no
bound on size or slowness. The files then share the cache, the bounds and the retries of every download.
"""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from huggingface_hub import constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, httpx
from pydantic import BaseModel, Field, ValidationError

from tflgpu_core.errors import UsageError
from tflgpu_flows.addresses import explain, public, redact
from tflgpu_flows.config.arguments import check_url
from tflgpu_flows.config.zoo_file import HubFiles
from tflgpu_flows.paths import cache_folder, remove_partial_files, write_atomically
from tflgpu_flows.progress import plain
from tflgpu_flows.zoo import http
from tflgpu_flows.zoo.http import Downloader, FetchError

_LISTING_BYTES = 64 << 20
_COMMIT = r"^[0-9a-f]{40}$"
_LOG_IN = "log in with `hf auth login` or HF_TOKEN"
_ADVICE = {
    errors.GatedRepoError: f"the repository is gated; ask for access on its page, and {_LOG_IN}",
    errors.RepositoryNotFoundError: f"the repository is missing or private; check its name, or {_LOG_IN}",
    errors.RevisionNotFoundError: "the repository has no such revision",
    errors.RemoteEntryNotFoundError: "the repository has no such file",
    errors.DisabledRepoError: "the repository is disabled",
}


class _LargeFile(BaseModel):
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _File(BaseModel):
    rfilename: str
    lfs: _LargeFile | None = None


class _Listing(BaseModel):
    sha: Annotated[str, Field(pattern=_COMMIT)]
    siblings: list[_File]


class _Announcer(logging.Handler):
    """Shows the library's warnings, such as a wait, without secrets, in commands with no progress bar too."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"Hugging Face: {plain(redact(record.getMessage()))}", file=sys.stderr)


class Hub:
    def __init__(self, downloader: Downloader) -> None:
        self._downloader = downloader
        self._listings: dict[str, _Listing] = {}
        try:
            self._endpoint = check_url(os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        except ValueError as error:
            raise UsageError(f"HF_ENDPOINT: {error}") from error
        logging.getLogger("huggingface_hub").handlers = [_Announcer()]
        remove_partial_files(cache_folder("hub"))

    def url(self, repo: str, revision: str, file: str) -> str:
        try:
            return hf_hub_url(repo, file, revision=revision, endpoint=self._endpoint)
        except errors.HFValidationError as error:
            raise FetchError(explain(error)) from error

    @contextmanager
    def request(self, url: str) -> Iterator[Any]:
        """The library asks again after a 429, and the downloader after any other passing fault."""
        headers = build_hf_headers(library_name="tflgpu", headers=http.UNENCODED)
        if not re.fullmatch(r"(Bearer [!-~]+)?", headers.get("authorization", "")):  # httpx would quote it.
            raise UsageError("HF_TOKEN or the saved login holds a space, or a character that no token has")
        with http.checking_proxies(httpx):
            get_session()
        timeout = httpx.Timeout(http.SILENCE_SECONDS, connect=http.CONNECT_SECONDS)
        with http.as_fetch_errors(httpx), ExitStack() as stack:
            try:
                response = stack.enter_context(
                    http_stream_backoff(
                        "GET",
                        url,
                        headers=headers,
                        timeout=timeout,
                        retry_on_status_codes=429,
                        retry_on_exceptions=(),
                    )
                )
                if response.status_code in (401, 403, 404):
                    hf_raise_for_status(response)
            except errors.HfHubHTTPError as error:  # Its own words span lines, and quote the server.
                status = error.response.status_code
                other = "the rate limit lasts" if status == 429 else "check the names"
                advice = _ADVICE.get(type(error), f"{other}, or {_LOG_IN}")
                raise FetchError(f"HTTP {status}: {advice}") from None
            yield response

    def files(self, wanted: HubFiles) -> tuple[str, dict[str, str | None]]:
        """The revision's commit, and its files with their sha256, where that is known."""
        url = f"{self._endpoint}/api/models/{wanted.repo}/revision/{quote(wanted.revision, safe='')}"
        if url not in self._listings:
            self._listings[url] = self._list(url, pinned=bool(re.match(_COMMIT, wanted.revision)))
        listing = self._listings[url]
        return listing.sha, {
            file.rfilename: file.lfs.sha256 if file.lfs else None for file in listing.siblings
        }

    def recall(self, url: str) -> str | None:
        """The sha256 of an earlier download. The hub gives none for a file that is kept in git itself."""
        with suppress(OSError, ValueError):
            return _LargeFile(sha256=_note(url).read_text()).sha256
        return None

    def remember(self, url: str, sha256: str) -> None:
        write_atomically(_note(url), sha256.encode())

    def _list(self, url: str, pinned: bool) -> _Listing:
        if pinned:
            with suppress(OSError, ValidationError):
                return _Listing.model_validate_json(_note(url).read_bytes())
        try:
            content = self._downloader.get(
                f"{url}?blobs=true", _LISTING_BYTES, self.request
            ).path.read_bytes()
            listing = _Listing.model_validate_json(content)
        except ValidationError as error:
            raise FetchError(f"{public(url)} did not answer with a list of files") from error
        if pinned:
            write_atomically(_note(url), content)
        return listing


def _note(url: str) -> Path:
    """Only for addresses with a commit in them, whose content never changes."""
    return cache_folder("hub") / hashlib.sha256(url.encode()).hexdigest()
