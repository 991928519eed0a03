"""Measures the two ceilings of an OpenCL device: float multiply-adds and memory traffic."""

from __future__ import annotations

import numpy as np
import pyopencl as cl

_CHAINS, _ROUNDS = 12, 2048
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


def measure_roofline(device: cl.Device) -> tuple[float, float]:
    """Gives FLOP/s and bytes/s, each the best of several launches."""
    context = cl.Context([device])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    is_gpu = bool(device.type & cl.device_type.GPU)
    lanes = 1 if is_gpu else device.native_vector_width_float
    options = [f"-DV=float{lanes if lanes > 1 else ''}", f"-DCHAINS={_CHAINS}", f"-DROUNDS={_ROUNDS}", "-w"]
    program = cl.Program(context, _SOURCE).build(options)
    data = np.random.default_rng(0).random(min(1 << 26, device.max_mem_alloc_size // 64 * 8), np.float32)
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data) for _ in range(2)]

    def best(name: str, items: int, local: tuple[int] | None) -> float:
        kernel = cl.Kernel(program, name)
        events = [kernel(queue, (items,), local, *buffers) for _ in range(8)]
        queue.finish()
        return min(event.profile.end - event.profile.start for event in events) * 1e-9

    items = device.max_compute_units * (16384 if is_gpu else 512)
    flops = 2 * _CHAINS * _ROUNDS * lanes * items / best("multiply_add", items, None if is_gpu else (1,))
    return flops, 2 * data.nbytes / best("copy", data.size // 4, None)
