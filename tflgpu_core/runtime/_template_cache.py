"""Keeps the kernel templates as bytecode. Compiling them would be a third of a warm load."""

from __future__ import annotations

import jinja2
from jinja2.bccache import Bucket

from tflgpu_core.runtime._cache import Cache, cache_mode, cache_root, make_key

_LIMIT_BYTES = 16 << 20


class TemplateCache(jinja2.BytecodeCache):
    """A bucket itself refuses bytecode of another source, Jinja or Python."""

    def load_bytecode(self, bucket: Bucket) -> None:
        if cache_mode() != "off" and (stored := _cache().get(make_key(bucket.key))):
            bucket.bytecode_from_string(stored)

    def dump_bytecode(self, bucket: Bucket) -> None:
        if cache_mode() != "off":
            _cache().put(make_key(bucket.key), bucket.bytecode_to_string())


def _cache() -> Cache:
    return Cache(cache_root() / "templates", _LIMIT_BYTES)
