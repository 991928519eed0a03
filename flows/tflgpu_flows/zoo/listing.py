"""Lists what the paths of a run ask for, without fetching anything."""

# ruff: noqa: PTH112 - `Path.is_dir` raises where it may not look.
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from tflgpu_core.errors import UsageError
from tflgpu_core.inputs.spec import InputSpec
from tflgpu_core.limits import Limits
from tflgpu_core.options import PlanOptions
from tflgpu_core.validation.tolerances import ToleranceOverride
from tflgpu_flows.config.spelling import is_pattern, split_member, split_url, stem, without_suffixes
from tflgpu_flows.config.zoo_file import ZooFile, ZooInput, ZooModel, read_zoo_file
from tflgpu_flows.zoo._fetch import Source
from tflgpu_flows.zoo._paths import Finder, models_in
from tflgpu_flows.zoo.entry import Entry

_DEEPEST_INCLUDE = 50


@dataclass(frozen=True)
class Request:
    """A model, or for a plural source the name and settings that its models share."""

    entry: Entry  # Still without its file.
    source: Source
    folders: tuple[str, ...] = ()  # These tell it from others of its name.
    place: str = ""  # Where a zoo file asks for it.
    zoo_file: Path | None = None
    baseline: str | None = field(default=None, repr=False)  # As that file has it, with any secret.


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error


def list_path(path: Path, without: Collection[Path] = ()) -> list[Request]:
    """A folder, a model or an archive. A folder is taken `without` those files, unless it has no others."""
    if not os.path.isdir(path):
        return [_local(Entry("", Path()), Source(*split_member(path)))]
    found = models_in(path)
    files = [file for file in found if file not in without] or found
    return [_local(Entry("", Path()), Source(file)) for file in files]


def list_url(url: str) -> Request:
    """A model or an archive. Having no sha256, it is downloaded anew for each run."""
    return _at_url(Entry("", Path()), Source(*split_url(url)))


def list_zoo(file: ZooFile, path: Path) -> list[Request]:
    return list(_Lister(Limits(**file.limits.model_dump())).zoo(file, path, ()))


class _Lister:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._finder = Finder()
        self._included: set[str] = set()

    def zoo(self, file: ZooFile, path: Path, outer: tuple[Path, ...]) -> Iterator[Request]:
        chain = (*outer, path)
        for number, text in enumerate(file.include):
            other = self._finder.file(text, path.parent)
            place, real = f"{path}: include[{number}]", os.path.realpath(other)
            if real in map(os.path.realpath, chain):
                circle = " -> ".join(each.name for each in (*chain, other))
                raise UsageError(f"{place}: the files include each other ({circle}); remove one include")
            if len(chain) > _DEEPEST_INCLUDE:
                raise UsageError(f"{place}: includes are nested over {_DEEPEST_INCLUDE} deep")
            if not os.path.lexists(other):
                raise UsageError(f"{place}: {other} does not exist; {self._finder.advice(other)}")
            if real not in self._included:
                self._included.add(real)
                with blaming(place):
                    included = read_zoo_file(other)
                yield from self.zoo(included, other, chain)
        for number, model in enumerate(file.models):
            place = f"{path}: models[{number}]"
            entry = self._settings(model, path.parent, place)
            if model.path and model.wheel is None:
                with blaming(f"{place}.path"):
                    requests = self._on_disk(entry, model, path.parent, place)
            else:
                requests = [_elsewhere(entry, model, file)]
            for request in requests:
                yield replace(request, place=place, zoo_file=path, baseline=model.baseline)

    def _on_disk(self, entry: Entry, model: ZooModel, base: Path, place: str) -> list[Request]:
        path, member = split_member(self._finder.file(model.path, base))
        source = Source(path, model.member or member, model.sha256)
        if os.path.isdir(path):
            files = models_in(path)
        elif os.path.lexists(path):
            return [_local(entry, source)]
        elif not (files := self._finder.glob(model.path, base) if set("*?[") & set(model.path) else []):
            if is_pattern(model.path):
                raise UsageError(f"no model matches {model.path!r}, starting from {base}")
            message = f"the file does not exist: {path} ({place}.path); {self._finder.advice(path)}"
            return [_local(replace(entry, problem=("invalid", message)), source)]
        requests = [_local(replace(entry, name=""), replace(source, file=file)) for file in files]
        return [
            _renamed(each, f"{entry.name}/{each.entry.name}") if entry.name else each for each in requests
        ]

    def _settings(self, model: ZooModel, base: Path, place: str) -> Entry:
        specs = []
        for key, described in [(None, model.input), *model.inputs.items()]:
            if described is not None:
                with blaming(f"{place}.input" if key is None else f"{place}.inputs.{key}"):
                    specs.append(self._input_spec(key, described, base))
        return Entry(
            name=model.name or "",
            path=Path(),
            options=PlanOptions(
                signature=model.signature,
                input_shapes=model.input_shapes,
                keep_on_cpu=tuple(model.keep_on_cpu),
                max_partitions=model.max_partitions,
                quantized_ops=model.quantized_ops,
                keep_fp32=tuple(model.keep_fp32),
            ),
            inputs=tuple(specs),
            tolerances=tuple(ToleranceOverride(**each.model_dump()) for each in model.tolerances),
            tags=tuple(dict.fromkeys(model.tags)),
            expected_status=model.expected_status,
            require_gpu=model.require_gpu,
            limits=self._limits,
        )

    def _input_spec(self, key: str | None, described: ZooInput, base: Path) -> InputSpec:
        return InputSpec(
            input=key,
            files=tuple(self._finder.file(file, base) for file in described.file),
            range=(described.range[0], described.range[1]) if described.range else None,
            mean=tuple(described.mean),
            std=tuple(described.std),
            resize=described.resize,
            bgr=described.bgr,
            sample_rate=described.sample_rate,
        )


def _local(entry: Entry, source: Source) -> Request:
    assert isinstance(source.file, Path)
    return _request(entry, source, stem(source.file.name), source.file.parent.parts[1:])


def _elsewhere(entry: Entry, model: ZooModel, file: ZooFile) -> Request:
    if model.synthetic:
        return _request(
            entry, Source(model.synthetic, None, model.sha256), f"synthetic_{model.synthetic.cell}"
        )
    if model.wheel is not None:
        member = PurePosixPath(model.path.replace("\\", "/"))
        source = Source(file.wheels[model.wheel], model.path, model.sha256)
        return Request(replace(entry, name=entry.name or member.stem), source, member.parent.parts)
    if hub := model.huggingface:
        *owner, name = hub.repo.split("/")
        name += "" if hub.is_plural else f"/{without_suffixes(hub.file or '')}"
        return _request(entry, Source(hub, model.member, model.sha256), name, tuple(owner))
    assert model.url is not None
    return _at_url(entry, Source(model.url, model.member, model.sha256))


def _at_url(entry: Entry, source: Source) -> Request:
    url = urlsplit(source.origin)
    folders = (url.hostname or "", *PurePosixPath(unquote(url.path)).parent.parts[1:])
    return _request(entry, source, stem(source.file_name) or folders[0], folders)


def _request(entry: Entry, source: Source, name: str, folders: tuple[str, ...] = ()) -> Request:
    if source.member is not None and not source.is_plural:
        name += "/" + without_suffixes(source.member.replace("\\", "/").replace(":", "/").removeprefix("./"))
    return Request(replace(entry, name=entry.name or name), source, folders)


def _renamed(request: Request, name: str) -> Request:
    return replace(request, entry=replace(request.entry, name=name))
