"""Records launches once and replays them with one call, through `cl_khr_command_buffer`.

PyOpenCL does not wrap that extension. Only launches are recorded, since the call for a copy differs
between its revisions.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tflgpu_core.targets.opencl.runtime.binaries import built
from tflgpu_kernels.primitives.formula import Shape

_EXTENSION = "cl_khr_command_buffer"
_VERSION = (0, 9)  # It is provisional, so another may have other calls.
_P = c_void_p
_SIGNATURES = {
    "clCreateCommandBufferKHR": CFUNCTYPE(_P, c_uint, _P, _P, _P),
    "clCommandNDRangeKernelKHR": CFUNCTYPE(c_int, _P, _P, _P, _P, c_uint, _P, _P, _P, c_uint, _P, _P, _P),
    "clFinalizeCommandBufferKHR": CFUNCTYPE(c_int, _P),
    "clEnqueueCommandBufferKHR": CFUNCTYPE(c_int, c_uint, _P, _P, c_uint, _P, _P),
    "clReleaseCommandBufferKHR": CFUNCTYPE(c_int, _P),
}
_TRIAL = """
__kernel void trial(__global int *x, int digit) { x[get_global_id(0)] = 10 * x[get_global_id(0)] + digit; }
"""
# It takes positions and bytes in turn. `set_arg` spends 11 µs on finding out that a value is a scalar.
set_scalars: Callable[[cl.Kernel, tuple[int | bytes, ...]], None] = vars(cl.Kernel)["_set_arg_buf_multi"]


class Launch(NamedTuple):
    kernel: cl.Kernel
    arguments: tuple[int | bytes, ...]  # The position and the value of each scalar that must be set first.
    global_size: Shape
    local_size: Shape
    offset: Shape | None
    is_long: bool = False

    def bound(self) -> cl.Kernel:
        set_scalars(self.kernel, self.arguments)
        return self.kernel


class _Api(NamedTuple):
    create: Any
    launch: Any
    finalize: Any
    enqueue: Any
    release: Any


def record(launches: Sequence[Launch], queue: cl.CommandQueue) -> Callable[[], bool] | None:
    """Gives a function that enqueues them all and says whether it did, or None if the driver cannot."""
    api = _working_api(queue.device)
    return api and _record(api, launches, queue)


def _record(api: _Api, launches: Sequence[Launch], queue: cl.CommandQueue) -> Callable[[], bool] | None:
    if not (handle := api.create(1, byref(c_void_p(queue.int_ptr)), None, None)):
        return None

    def replay() -> bool:
        return not api.enqueue(0, None, handle, 0, None, None)

    weakref.finalize(replay, api.release, handle).atexit = False
    after: tuple[int, object] = 0, None
    for each in launches:
        rank, done = len(each.global_size), c_uint()
        ranges = (
            sizes and (c_size_t * rank)(*sizes) for sizes in (each.offset, each.global_size, each.local_size)
        )
        if api.launch(handle, None, None, each.bound().int_ptr, rank, *ranges, *after, byref(done), None):
            return None
        after = 1, byref(done)
    return None if api.finalize(handle) else replay


@functools.cache
def _working_api(device: cl.Device) -> _Api | None:
    if _EXTENSION not in device.extensions.split():
        return None
    try:
        versions = {each.name: each.version for each in device.extensions_with_version}
        if divmod(versions.get(_EXTENSION, 0) >> 12, 1 << 10) != _VERSION:
            return None
        look_up = ctypes.CDLL(cl._cl.__file__).clGetExtensionFunctionAddressForPlatform  # Of its own loader.
        look_up.argtypes, look_up.restype = [c_void_p, c_char_p], c_void_p
        addresses = [look_up(device.platform.int_ptr, name.encode()) for name in _SIGNATURES]
        if not all(addresses):
            return None
        api = _Api(*(signature(at) for signature, at in zip(_SIGNATURES.values(), addresses, strict=True)))
        return api if _replays_rightly(api, device) else None
    except cl.Error:
        return None


def _replays_rightly(api: _Api, device: cl.Device) -> bool:
    """In order, more than once, and each launch with the arguments and range that it was recorded with."""
    context, values = cl.Context([device]), np.zeros(2, np.int32)
    queue = cl.CommandQueue(context)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    with built(context, _TRIAL, cached=True) as program:
        kernel = cl.Kernel(program, "trial")
        kernel.set_arg(0, buffer)
        launches = [
            Launch(kernel, (1, np.int32(digit).tobytes()), (2 - first,), (1,), (first,))
            for digit, first in ((1, 0), (2, 1), (3, 0))
        ]
        replay = _record(api, launches, queue)
        for _ in range(2):
            if not (replay and replay()):
                return False
            queue.finish()
        cl.enqueue_copy(queue, values, buffer)
    return values.tolist() == [1313, 123123]
