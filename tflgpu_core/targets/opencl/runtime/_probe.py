"""Talks to OpenCL drivers that nobody trusts yet, so call it in a worker first."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p

import numpy as np
import pyopencl as cl

from tflgpu_core.targets.opencl.runtime._drivers import offering

_SOURCE = """
kernel void probe(global float *x) {
    const int i = get_global_id(0);
    vstore8(sqrt(vload8(i, x)) * 2.0f + 1.0f, i, x);
}
"""
_KINDS = ("gpu", "cpu", "other")
_GET_PLATFORMS = CFUNCTYPE(c_int, c_uint, c_void_p, POINTER(c_uint))
_GET_DEVICES = CFUNCTYPE(c_int, c_void_p, c_uint64, c_uint, c_void_p, POINTER(c_uint))
_GET_DEVICES_SLOT = 2  # In the table of functions to which a platform's first field points.
_ANY_TYPE = 0xFFFFFFFF
_MOST_PLATFORMS = 16
_HINT = "is its hardware there, its kernel module loaded, and its device file open to you?"


def _kind(device: cl.Device) -> str:
    if device.type & cl.device_type.GPU:
        return "gpu"
    return "cpu" if device.type & cl.device_type.CPU else "other"


def all_devices(unregistered: Sequence[str] = ()) -> list[cl.Device]:
    """GPUs first, and otherwise in the drivers' order."""
    try:
        with offering(unregistered):
            platforms = cl.get_platforms()
    except cl.Error:  # The loader reports the absence of any driver as an error.
        return []
    devices: list[cl.Device] = []
    for platform in dict.fromkeys(platforms):  # The loader lists a library as often as it is named.
        try:
            devices += platform.get_devices()
        except cl.Error:  # A driver is installed, but its hardware is not.
            continue
    return sorted(devices, key=lambda device: _KINDS.index(_kind(device)))


def describe(device: cl.Device) -> dict[str, str | int]:
    return {
        "name": device.name.strip(),
        "platform": device.platform.name.strip(),
        "vendor": device.vendor.strip(),
        "driver": device.driver_version.strip(),
        "version": device.version.strip(),
        "kind": _kind(device),
        "compute_units": device.max_compute_units,
    }


def listing(unregistered: Sequence[str]) -> list[dict[str, str | int]]:
    return [
        describe(device) | {"max_allocation_bytes": device.max_mem_alloc_size}
        for device in all_devices(unregistered)
    ]


def kernel_fault(index: int, unregistered: Sequence[str]) -> str | None:
    """Builds and runs a tiny kernel."""
    cl._PYOPENCL_NO_CACHE = True  # Its cache folder may be unwritable.
    roots = np.arange(64, dtype=np.float32)
    values = roots * roots
    try:
        context = cl.Context([all_devices(unregistered)[index]])
        queue = cl.CommandQueue(context)
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
        cl.Kernel(cl.Program(context, _SOURCE).build(), "probe")(queue, (values.size // 8,), None, buffer)
        cl.enqueue_copy(queue, values, buffer)
    except IndexError:
        return "it is no longer listed"
    except cl.Error as error:
        return " ".join(str(error).split())[:400]
    return None if np.allclose(values, 2 * roots + 1) else "it computed a test kernel wrongly"


def driver_fault(library: str) -> str | None:
    """Why it offers no device. The OpenCL loader skips it in silence, so this takes the loader's steps."""
    try:
        look_up = ctypes.CDLL(library).clGetExtensionFunctionAddress
    except (OSError, AttributeError) as error:
        return f"it does not load: {error}"
    look_up.argtypes, look_up.restype = [c_char_p], c_void_p
    if not (address := look_up(b"clIcdGetPlatformIDsKHR")):
        return "it has no clIcdGetPlatformIDsKHR"
    platforms, count = (c_void_p * _MOST_PLATFORMS)(), c_uint()
    if (code := _GET_PLATFORMS(address)(_MOST_PLATFORMS, platforms, byref(count))) or not count.value:
        return f"it finds no platform (OpenCL status {code}); {_HINT}"
    for platform in filter(None, platforms[: count.value]):
        functions = ctypes.cast(platform, POINTER(POINTER(c_void_p)))[0]
        code = _GET_DEVICES(functions[_GET_DEVICES_SLOT])(platform, _ANY_TYPE, 0, None, byref(count))
        if not code and count.value:
            return None
    return f"it finds no device (OpenCL status {code}); {_HINT}"
