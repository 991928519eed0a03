"""Finds the instruction with which a device multiplies four pairs of bytes and adds them up."""

from __future__ import annotations

import functools

import numpy as np
import pyopencl as cl

from tflgpu_core.targets.opencl.runtime.binaries import built
from tflgpu_kernels.schedules.kernel import ByteDot
from tflgpu_kernels.schedules.render import fill

# An extension that suggests each form. Whether a vendor's compiler takes it depends on the chip as well.
_BY_EXTENSION: dict[ByteDot, str] = {
    "khr": "cl_khr_integer_dot_product",
    "arm": "cl_arm_integer_dot_product_int8",
    "nvidia": "cl_nv_device_attribute_query",
    "amd": "cl_amd_device_attribute_query",
}
_TRIAL = """
__kernel void trial(__global int *x) {
  const int i = get_global_id(0);
  x[3 * i] = dot_bytes1(x[3 * i], x[3 * i + 1], x[3 * i + 2]);
}
"""


@functools.cache
def byte_dot_of(device: cl.Device) -> ByteDot | None:
    """The first form that the device builds and computes correctly."""
    suggested = (dot for dot, extension in _BY_EXTENSION.items() if extension in device.extensions.split())
    return next((dot for dot in suggested if computes(device, dot)), None)


def computes(device: cl.Device, dot: ByteDot | None) -> bool:
    quads = np.random.default_rng(0).choice(np.array([-128, -1, 3, 127], np.int8), (256, 3, 4))
    words = quads.view(np.int32)[..., 0]
    expected = words[:, 0] + quads[:, 1:].prod(axis=1, dtype=np.int32).sum(axis=1, dtype=np.int32)
    source = fill("dots.cl", is_cpu=False, byte_dot=dot, lanes=()) + _TRIAL
    try:
        context = cl.Context([device])
        queue = cl.CommandQueue(context)
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=words)
        with built(context, source, cached=True) as program:
            cl.Kernel(program, "trial")(queue, (len(words),), None, buffer)
            cl.enqueue_copy(queue, words, buffer)
    except cl.Error:
        return False
    return np.array_equal(words[:, 0], expected)
