"""Keeps what was generated for a model, so that loading it again needs no reading, planning or passes.

Only `compile_model` and the bench of it come here. Validation and diagnosis always generate afresh.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import os
import pickle
import struct
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tflgpu_core.errors import UsageError
from tflgpu_core.limits import Limits
from tflgpu_core.ops.custom import any_defined_by_user
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import Plan
from tflgpu_core.targets.opencl.runtime.cache import (
    Bytes,
    Cache,
    cache_mode,
    cache_root,
    default_tuning_folder,
    digest,
    make_key,
)
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.model import Content
from tflgpu_core.tflite.reader import OP_NAMES

if TYPE_CHECKING:
    from tflgpu_core.targets.opencl.executable import Executable, Generated

_DEFAULT_MIB = 4096
_LEAST_ENTRIES = 4  # No entry may take more than its share, so that one model cannot push out all others.
_PACKAGES = ("tflgpu_core", "tflgpu_kernels")
_LIBRARIES = ("numpy", "ml_dtypes", "jinja2", "flatbuffers", "ai_edge_litert")
_LARGE_BYTES = 1 << 16  # Such an array lies outside the pickle, and is used where the entry is mapped.
_ALIGNMENT = 64


class _Entry(NamedTuple):
    custom_ops: set[str]  # The names for which a user's definition would change the result.
    generated: Generated


def load_cached(
    target: OpenCl, content: Content, limits: Limits, options: PlanOptions, plan: Callable[[], Plan]
) -> Executable:
    """Loads the model from the cache, or else from `plan()`, which must follow from the other arguments."""
    cache = Cache(cache_root() / "generated", _limit_bytes(), holds_code=True)
    largest = cache.limit_bytes // _LEAST_ENTRIES
    setting = _setting(target, limits, options) if len(content) <= largest else None
    if setting is None:
        return target.load(plan())
    key = make_key(setting, digest(content))
    if stored := cache.view(key):
        entry = _unpack(stored)
        if not any_defined_by_user(entry.custom_ops) and (restored := target.restore(entry.generated)):
            return restored
    executable = target.load(planned := plan())
    entry = _Entry(_custom_ops(planned), executable.generated)
    # The mapped file, the source or the tuner's records may have changed in the meantime.
    is_current = key == make_key(_setting(target, limits, options), digest(content))
    if is_current and not any_defined_by_user(entry.custom_ops):
        pieces = _pack(entry)
        if sum(map(len, pieces)) <= largest:
            cache.put(key, *pieces)
    return executable


def _limit_bytes() -> int:
    text = os.environ.get("TFLGPU_MODEL_CACHE_MIB") or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise UsageError(f"TFLGPU_MODEL_CACHE_MIB must be a whole number, not {text!r}")
    return 0 if cache_mode() == "off" else int(text) << 20


def _setting(target: OpenCl, limits: Limits, options: PlanOptions) -> str | None:
    """A key of all but the file, or None if the result must not be cached."""
    build = target.options
    if build.tune_seconds or not (source := _source_key()):
        return None
    try:
        arguments = _plain((target, limits, options))
    except TypeError:
        return None
    records = Cache(build.tuning_folder or default_tuning_folder(), 0)
    versions = [import_module(name).__version__ for name in _LIBRARIES]
    winners = None if build.tune_seconds is None else records.digests()
    return make_key(source, sys.version, os.uname().machine, versions, arguments, winners)


def _plain(value: object) -> object:
    """A form whose `repr` says all about it. Raises TypeError if, like an iterator, it has none."""
    if value is None or isinstance(value, str | int | float | np.integer | range | Path):
        return value
    if dataclasses.is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, dict):
        return dict, _plain(list(value.items()))
    if isinstance(value, set | frozenset):
        return set, sorted(repr(_plain(each)) for each in value)
    if isinstance(value, list | tuple | np.ndarray):
        return type(value), [_plain(each) for each in value]
    raise TypeError(type(value))


def _source_key() -> str | None:
    """None if a file has changed since the import, since this process may then run either version."""
    imported_at = import_module("tflgpu_core").IMPORTED_AT_NS
    try:
        files = [file for package in _PACKAGES for file in _source_files(import_module(package).__path__[0])]
        if not files or any(file.stat().st_ctime_ns >= imported_at for file in files):
            return None
        return _key_of_files(tuple(sorted(file.path for file in files)))
    except OSError:
        return None


def _source_files(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith((".py", ".cl")):
            yield entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _source_files(entry.path)


@functools.cache
def _key_of_files(paths: tuple[str, ...]) -> str:
    pieces = []
    for path in paths:
        with io.FileIO(path) as file:  # Three times as fast as pathlib, which shows in a small model's load.
            pieces += [os.fsencode(f"\0{path.rpartition('/')[2]}\0"), file.readall()]
    return digest(b"".join(pieces))


def _custom_ops(plan: Plan) -> set[str]:
    used = {op.name for graph in plan.model.subgraphs for op in graph.operators if op.is_custom}
    named = {op for op in (*plan.options.keep_on_cpu, *plan.options.keep_fp32) if isinstance(op, str)}
    return used | named.difference(OP_NAMES.values())


def _pack(entry: _Entry) -> list[Bytes]:
    """The number of parts and the size of each, then the pickle and the large arrays, each aligned."""
    large: list[Bytes] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := len(raw := buffer.raw()) >= _LARGE_BYTES:
            large.append(raw)
        return not is_large

    parts = [pickle.dumps(entry, protocol=5, buffer_callback=stays_inside), *large]
    header = struct.pack(f"<{1 + len(parts)}Q", len(parts), *map(len, parts))
    return [piece for part in (header, *parts) for piece in (part, bytes(-len(part) % _ALIGNMENT))]


def _unpack(stored: memoryview) -> _Entry:
    (count,) = struct.unpack_from("<Q", stored)
    parts, end = [], 8 * (1 + count)
    for size in struct.unpack_from(f"<{count}Q", stored, 8):
        start = end + -end % _ALIGNMENT
        parts.append(stored[start : (end := start + size)])
    entry: _Entry = pickle.loads(parts[0], buffers=parts[1:])
    return entry
