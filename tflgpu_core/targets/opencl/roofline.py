"""The two ceilings of a device, float multiply-adds and memory traffic, and how near a kernel comes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyopencl as cl

from tflgpu_core.targets.opencl.executable import KernelProfile
from tflgpu_core.targets.opencl.runtime.devices import Device, open_device
from tflgpu_core.targets.opencl.runtime.program import device_errors, traits_of

_CHAINS, _ROUNDS, _LAUNCHES = 12, 2048, 6
_COPIED_BYTES = 1 << 27  # Read and written, which no cache holds.
_SOURCE = """
__kernel void copy(__global const float4 *from, __global float4 *to) {
  to[get_global_id(0)] = from[get_global_id(0)];
}
__kernel void multiply_add(__global const float *from, __global float *to) {
  const V a = from[get_global_id(0) % 2], b = from[2];
  V acc[CHAINS];
  #pragma unroll
  for (int j = 0; j < CHAINS; ++j) acc[j] = ((__global const V *)from)[j];
  #pragma unroll 16
  for (int i = 0; i < ROUNDS; ++i) {
    #pragma unroll
    for (int j = 0; j < CHAINS; ++j) acc[j] = acc[j] * a + b;
  }
  #pragma unroll
  for (int j = 1; j < CHAINS; ++j) acc[0] += acc[j];
  ((__global V *)to)[get_global_id(0)] = acc[0];
}
"""


class Roofline(NamedTuple):
    flops_per_s: float
    bytes_per_s: float

    def least_seconds(self, kernel: KernelProfile) -> float:
        return max(kernel.flops / self.flops_per_s, kernel.bytes_moved / self.bytes_per_s)


class KernelRates(NamedTuple):
    """All None for a kernel that never ran, or too briefly for the driver's clock."""

    gflop_per_s: float | None
    gb_per_s: float | None
    roofline_share: float | None  # Above 1 if the operands came from a cache.


def kernel_rates(kernel: KernelProfile, roofline: Roofline) -> KernelRates:
    if kernel.seconds <= 0:
        return KernelRates(None, None, None)
    amounts = kernel.flops / 1e9, kernel.bytes_moved / 1e9, roofline.least_seconds(kernel)
    return KernelRates(*(amount / kernel.seconds for amount in amounts))


def measure_roofline(device: Device) -> Roofline:
    """Each ceiling is the best of several launches. Loads the drivers into this process."""
    opened = open_device(device)
    is_cpu = traits_of(opened, None).schedule == "cpu"
    # A compiler that does not know the processor's widest registers spills vectors of that width.
    widths = {opened.native_vector_width_float, min(opened.native_vector_width_float, 8)} if is_cpu else {1}
    return Roofline(*map(max, zip(*(_measure(opened, lanes, is_cpu) for lanes in widths), strict=True)))


def _measure(opened: cl.Device, lanes: int, is_cpu: bool) -> Roofline:
    size = min(_COPIED_BYTES, opened.max_mem_alloc_size // 64 * 32)
    items = min(opened.max_compute_units * (512 if is_cpu else 16384), size // (4 * lanes))
    options = [f"-DV=float{lanes if lanes > 1 else ''}", f"-DCHAINS={_CHAINS}", f"-DROUNDS={_ROUNDS}", "-w"]
    with device_errors("measuring the roofline"):
        context = cl.Context([opened])
        queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        program = cl.Program(context, _SOURCE).build(options)
        # A GPU may compress zeros.
        data = np.resize(np.random.default_rng(0).random(1 << 16, np.float32), size // 4)
        source = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
        result = cl.Buffer(context, cl.mem_flags.READ_WRITE, size)

        def best(name: str, count: int, local: tuple[int] | None) -> float:
            kernel = cl.Kernel(program, name)
            events = [kernel(queue, (count,), local, source, result) for _ in range(_LAUNCHES)]
            queue.finish()
            return max(min(event.profile.end - event.profile.start for event in events), 1) * 1e-9

        return Roofline(
            2 * _CHAINS * _ROUNDS * lanes * items / best("multiply_add", items, (1,) if is_cpu else None),
            2 * size / best("copy", size // 16, None),
        )
