"""Finds and fetches the float originals that the entries of a zoo name as their `baseline`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tflgpu_core.errors import InvalidModelError, UsageError
from tflgpu_core.limits import Limits
from tflgpu_core.tflite.reader import read_model
from tflgpu_flows.addresses import is_address, public
from tflgpu_flows.config.arguments import path_or_url
from tflgpu_flows.config.faults import closest, some
from tflgpu_flows.config.spelling import fold, split_member, split_url
from tflgpu_flows.paths import file_sha256
from tflgpu_flows.zoo._fetch import Fetched, Fetcher, Source
from tflgpu_flows.zoo._paths import Finder
from tflgpu_flows.zoo.entry import Baseline
from tflgpu_flows.zoo.listing import Request


@dataclass(frozen=True)
class _Wanted:
    source: Source
    part: str = ""  # Which of a plural source's models; empty for its only one.


class Baselines:
    """Whatever is wrong with one becomes its `problem`."""

    def __init__(self, listed: Sequence[Request], named: Sequence[Request]) -> None:
        """Takes all of a run's requests, picked or not, before and after their names were made unique."""
        self._listed, self._named = listed, named
        self._finder = Finder()
        self._fetched: dict[_Wanted, Baseline] = {}

    def is_local(self, request: Request) -> bool:
        """Whether its baseline needs no download."""
        try:
            return request.baseline is None or self._find(request).source.is_local
        except UsageError:
            return True

    def fetch(self, request: Request, fetcher: Fetcher) -> Baseline | None:
        if (text := request.baseline) is None:
            return None
        try:
            if (wanted := self._find(request)) not in self._fetched:
                self._fetched[wanted] = _fetch(wanted, fetcher, request.entry.limits)
        except UsageError as error:
            problem = "invalid", f"{error} ({request.place}.baseline)"
            return Baseline(public(text) if is_address(text) else text, problem=problem)
        return self._fetched[wanted]

    def _find(self, request: Request) -> _Wanted:
        text, zoo_file = request.baseline, request.zoo_file
        assert text is not None and zoo_file is not None
        if is_address(text):
            given = path_or_url(text)
            return _Wanted(Source(*(split_url(given) if isinstance(given, str) else split_member(given))))
        path, member = split_member(self._finder.file(text, zoo_file.parent))
        neighbours = [each for each in self._listed if each.zoo_file == zoo_file]
        for candidates in (neighbours, self._named):
            if called := [each for each in candidates if fold(each.entry.name) == fold(text)]:
                return _Wanted(_only_source(text, called, request.entry.signature))
        if os.path.lexists(path):
            return _Wanted(Source(path, member))
        for each in self._named:
            if each.source.is_plural and text.startswith(folder := f"{each.entry.name}/"):
                return _Wanted(each.source, text.removeprefix(folder))
        close = closest(text, (each.entry.name for each in self._named), cutoff=0.8)
        is_name = close and not Path(text).suffix
        advice = f"did you mean {close!r}?" if is_name else self._finder.advice(path)
        raise UsageError(f"no model of the zoo is named {text!r}, and there is no file {path}; {advice}")


def _only_source(name: str, called: Sequence[Request], signature: str | None) -> Source:
    """Entries may share a name if their signatures differ."""
    fitting = [each for each in called if each.entry.signature == signature] or called
    first, *others = sources = list(dict.fromkeys(each.source for each in fitting))
    if others:
        raise UsageError(
            f"{name!r} could be any of {some([each.origin for each in sources])}; name one of them"
        )
    return first


def _fetch(wanted: _Wanted, fetcher: Fetcher, limits: Limits) -> Baseline:
    source, part = wanted.source, wanted.part
    found = fetcher.fetch(source, limits, lambda file: not part or f"{part}/".startswith(f"{file}/"))
    chosen = [each for each in found if not part or each.part in (part, "")]
    if not chosen:
        raise UsageError(f"{source.origin} holds no model {part!r}")
    if len(chosen) > 1:
        raise UsageError(
            f"{source.origin} holds several models, so pick one: {some([each.part for each in chosen])}"
        )
    return _checked(chosen[0], limits)


def _checked(found: Fetched, limits: Limits) -> Baseline:
    baseline = Baseline(found.origin or str(found.path), problem=found.problem)
    if found.problem:
        return baseline
    try:
        read_model(found.path, limits)
        if found.sha256 not in (None, sha256 := file_sha256(found.path)):
            raise InvalidModelError(f"the file's sha256 is {sha256}, but {found.sha256} was expected")
    except InvalidModelError as error:
        return replace(baseline, problem=("invalid", f"{baseline.origin}: {error}"))
    return replace(baseline, path=found.path, sha256=sha256)
