"""Builds an OpenCL program from the driver's binary if one is cached, and otherwise from its source."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator

import jinja2
import pyopencl as cl
from jinja2.bccache import Bucket

from tflgpu_core.targets.opencl.runtime._probe import describe
from tflgpu_core.targets.opencl.runtime.cache import Cache, cache_mode, cache_root, make_key

_PROGRAM_BYTES = 512 << 20
_TEMPLATE_BYTES = 16 << 20
# PoCL has a cache of its own, and gives a binary only after compiling every kernel a second time, for any
# work-group size. Oclgrind needs the source for its reports.
_BETTER_WITHOUT = ("Portable Computing Language", "Oclgrind")
_OPTION_VARIABLES = ("PYOPENCL_BUILD_OPTIONS", "POCL_EXTRA_BUILD_FLAGS")

# pyopencl's caches hold programs and a Python wrapper per kernel. They have no bound, and fail when their
# folder is unwritable or corrupt. Its public switch works only before it is imported.
cl._PYOPENCL_NO_CACHE = True


def identify(device: cl.Device) -> str:
    """Changes with the hardware and with the driver."""
    return make_key(describe(device), device.platform.version, device.extensions)


def build_options(device: cl.Device) -> list[str]:
    options = ["-w"]
    # A CPU is slow over denormals. A GPU is not, and Intel's would flush halves too: all below 6e-5.
    if not device.type & cl.device_type.GPU:
        options.append("-cl-denorms-are-zero")
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    return options


@contextlib.contextmanager
def built(context: cl.Context, source: str, *, cached: bool) -> Iterator[cl.Program]:
    """The block should launch each kernel, since some drivers finish compiling only then."""
    (device,) = context.devices
    options = build_options(device)
    cache = _cache_for(device) if cached else None
    key = make_key(source, options, list(map(os.environ.get, _OPTION_VARIABLES)), identify(device))
    loaded = None
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        if cache and (binary := cache.get(key)):
            with contextlib.suppress(cl.Error):  # A driver can change and keep its version.
                loaded = cl.Program(context, [device], [binary]).build(options)
        program = loaded or cl.Program(context, source).build(options)
    yield program
    if cache and not loaded:
        with contextlib.suppress(cl.Error):
            (binary,) = program.binaries
            cache.put(key, binary)


def _cache_for(device: cl.Device) -> Cache | None:
    mode = cache_mode()
    if mode == "off" or (mode == "auto" and device.platform.name in _BETTER_WITHOUT):
        return None
    return Cache(cache_root() / "programs", _PROGRAM_BYTES, holds_code=True)


class TemplateCache(jinja2.BytecodeCache):
    """Keeps the kernel templates as bytecode, since compiling them takes longer than filling them in.

    A bucket itself refuses bytecode of another source, Jinja or Python.
    """

    def load_bytecode(self, bucket: Bucket) -> None:
        if cache_mode() != "off" and (stored := _cache().get(make_key(bucket.key))):
            bucket.bytecode_from_string(stored)

    def dump_bytecode(self, bucket: Bucket) -> None:
        if cache_mode() != "off":
            _cache().put(make_key(bucket.key), bucket.bytecode_to_string())


def _cache() -> Cache:
    return Cache(cache_root() / "templates", _TEMPLATE_BYTES, holds_code=True)
