"""Turns a run's models, archives, URLs, folders and zoo files into uniquely named models on disk."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from tflgpu_core.errors import InvalidModelError, UsageError
from tflgpu_core.inputs.steps import check_specs
from tflgpu_core.options import PlanOptions
from tflgpu_core.tflite.reader import peek_signatures, read_model
from tflgpu_core.validation.tolerances import resolve_tolerances
from tflgpu_flows.config.arguments import path_or_url
from tflgpu_flows.config.settings import InputShapes, Timetable
from tflgpu_flows.config.zoo_file import Synthetic, read_zoo_file
from tflgpu_flows.zoo._baselines import Baselines
from tflgpu_flows.zoo._fetch import Fetcher
from tflgpu_flows.zoo._paths import locate
from tflgpu_flows.zoo._selection import Selection
from tflgpu_flows.zoo._shapes import ShapeOverrides, provisional_shapes
from tflgpu_flows.zoo.entry import Entry
from tflgpu_flows.zoo.listing import Request, blaming, list_path, list_url, list_zoo


@dataclass(frozen=True)
class Zoo:
    name: str | None  # Only a run over exactly one zoo file has one.
    is_local: bool  # Whether its entries can be had without a download.
    fetch: Callable[[], tuple[Entry, ...]]
    local_files: tuple[Path, ...] = ()  # The models and archives that it names, picked or not.
    timetable: Timetable | None = None  # Of the file that names it.

    @property
    def entries(self) -> tuple[Entry, ...]:
        """Downloads are tasks if this is first read inside a flow."""
        return self.fetch()


def starter_zoo() -> Path:
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "configs", package.parent.parent / "configs"
    return (in_wheel if in_wheel.is_dir() else in_checkout) / "starter.toml"


def open_zoo(
    paths: Sequence[Path | str],
    *,
    names: Sequence[str] = (),
    tags: Sequence[str] = (),
    model_folder: Path | None = None,
    input_shapes: InputShapes | None = None,
    whole_bundles: bool = False,
    without: Collection[Path] = (),
    with_baselines: bool = False,
) -> Zoo:
    """A model that cannot be had is an entry with a `problem`; a mistake in a zoo file is a `UsageError`.

    All models are named before `names` and `tags` pick among them, and only those picked are fetched.
    Files in `model_folder` stand in for downloads that have the same sha256.
    Each of `input_shapes` goes to the models that have an input of that name.
    With `whole_bundles`, a `.task` file is one entry. A folder is taken without the files in `without`.
    Only `with_baselines` are the float originals fetched that entries name.
    """
    if model_folder is not None and not os.path.isdir(model_folder := locate(model_folder)):  # noqa: PTH112
        raise UsageError(f"the model folder {model_folder} is not a folder")
    name, timetable, requests = _list(paths or [starter_zoo()], set(map(locate, without)))
    requests = [replace(each, source=replace(each.source, keeps_bundles=whole_bundles)) for each in requests]
    if not with_baselines:
        requests = [replace(each, baseline=None) for each in requests]
    files = tuple(each.source.file for each in requests if isinstance(each.source.file, Path))
    taken = _Names()
    listed, requests = requests, list(_name_uniquely(requests, taken))
    baselines = Baselines(listed, requests)
    selection = Selection(names, tags)
    selection.check_tags([request.entry for request in requests])
    requests = [request for request in requests if selection.has_tag(request.entry)]
    is_local = all(request.source.is_local and baselines.is_local(request) for request in requests)
    shapes = ShapeOverrides(input_shapes or {})
    fetch = partial(_fetch_all, requests, selection, taken, shapes, baselines, model_folder)
    if len(paths) > 1:
        name, timetable = None, None
    return Zoo(name, is_local, cache(fetch), files, timetable)


def _fetch_all(
    requests: list[Request],
    selection: Selection,
    taken: "_Names",
    shapes: ShapeOverrides,
    baselines: Baselines,
    model_folder: Path | None,
) -> tuple[Entry, ...]:
    entries, known, matched = [], [request.entry.name for request in requests], []
    with ExitStack() as stack:
        fetcher = Fetcher(stack, model_folder)
        for request in requests:
            base = request.entry.name
            if not (selection.may_take_from if request.source.is_plural else selection.takes)(base):
                continue
            for entry in _fetch(request, fetcher, selection, taken):
                known.append(entry.name)
                # What could not be listed may hold the very model that is asked for.
                unlisted = request.source.is_plural and entry.problem and entry.name == base
                if unlisted or selection.takes(base) or selection.takes(entry.name):
                    matched += [base, entry.name, *(selection.names if unlisted else ())]
                    entries.append(replace(shapes.apply(entry), baseline=baselines.fetch(request, fetcher)))
                    with blaming(request.place):
                        _check_against_model(entries[-1])
    selection.check_names(matched, known)
    shapes.check_all_used()
    return tuple(entries)


def _list(
    paths: Sequence[Path | str], without: Collection[Path]
) -> tuple[str | None, Timetable | None, list[Request]]:
    """A path that is neither a folder nor a zoo file counts as a model, so that a bad one gets its row."""
    name, timetable, requests = None, None, list[Request]()
    for given in map(path_or_url, paths):
        if isinstance(given, str):
            requests.append(list_url(given))
        elif (path := locate(given)).suffix.lower() == ".toml" and not os.path.isdir(path):  # noqa: PTH112
            file = read_zoo_file(path)
            name, timetable = file.name or path.stem, file.schedule
            requests += list_zoo(file, path)
        else:
            requests += list_path(path, without)
    distinct: dict[str, Request] = {}
    for request in requests:
        entries = [request.entry]
        if isinstance(request.source.file, Path) and not request.source.is_archive:
            entries = _per_signature(request.entry, request.source.file)
        for entry in entries:
            key = repr((replace(entry, problem=None), request.source, request.baseline))
            distinct.setdefault(key, replace(request, entry=entry))
    return name, timetable, list(distinct.values())


def _per_signature(entry: Entry, path: Path) -> list[Entry]:
    """A model with several signatures runs each, unless the entry picks one or binds one's inputs."""
    names = (
        [] if entry.signature or entry.input_shapes or entry.inputs else peek_signatures(path, entry.limits)
    )
    return [entry.with_options(PlanOptions(signature=name)) for name in names] if len(names) > 1 else [entry]


class _Names:
    """Hands out each name once per signature, and after that with a number."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[str, str | None, bool]]()

    def claim(self, name: str, signature: str | None, plural: bool = False) -> str:
        wanted = key = name, signature, plural
        while self._counts[key]:
            self._counts[wanted] += 1
            key = f"{name}#{self._counts[wanted]}", signature, plural
        self._counts[key] = 1
        return key[0]


def _name_uniquely(requests: list[Request], taken: _Names) -> Iterator[Request]:
    """Models of one name get as many of their folders in front as tell them apart, and else a number."""
    rivals = defaultdict(set)
    for request in requests:
        rivals[request.entry.name, request.source.is_plural].add(request.folders)
    depths = dict.fromkeys(rivals, 0)
    for key, folders in rivals.items():
        while len({_last(each, depths[key]) for each in folders}) < len(folders):
            depths[key] += 1
    for request in requests:
        entry, plural = request.entry, request.source.is_plural
        name = "/".join([*_last(request.folders, depths[entry.name, plural]), entry.name])
        yield replace(request, entry=replace(entry, name=taken.claim(name, entry.signature, plural)))


def _last(folders: tuple[str, ...], count: int) -> tuple[str, ...]:
    return folders[-count:] if count else ()


def _fetch(request: Request, fetcher: Fetcher, selection: Selection, taken: _Names) -> Iterator[Entry]:
    wanted, source = request.entry, request.source

    def wants(part: str) -> bool:
        return selection.takes(wanted.name) or selection.may_take_from(f"{wanted.name}/{part}")

    with blaming(request.place + (".synthetic" if isinstance(source.file, Synthetic) else "")):
        fetched = fetcher.fetch(source, wanted.limits, wants)
    for found in fetched:
        name = f"{wanted.name}/{found.part}" if found.part else wanted.name
        entry = replace(wanted, name=name, path=found.path, sha256=found.sha256, origin=found.origin)
        entry = replace(entry, problem=wanted.problem or found.problem, may_be_bundle=found.may_be_bundle)
        split = entry.problem is None and (found.origin is not None or source.is_plural)
        for each in _per_signature(entry, entry.path) if split else [entry]:
            is_new = source.is_plural or each.signature != wanted.signature
            yield replace(each, name=taken.claim(name, each.signature)) if is_new else each


def _check_against_model(entry: Entry) -> None:
    """A mistake in the zoo file stops the run at once, but a bad model only gets its row later."""
    names_outputs = any(each.output is not None for each in entry.tolerances)
    if entry.problem or not (entry.inputs or names_outputs):
        return
    with suppress(InvalidModelError):
        model = read_model(entry.path, entry.limits)
        check_specs(model, model.entry(entry.signature), provisional_shapes(model, entry), entry.inputs)
        resolve_tolerances("fp32", entry.tolerances, model.output_names(model.entry(entry.signature)))
