"""The host's instruction sets. PoCL's compiler may be older than the processor, so Linux is asked."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

from tflgpu_kernels.schedules.kernel import ByteDot

_VNNI: dict[ByteDot, set[str]] = {"avx512_vnni": {"avx512_vnni", "avx512vl"}, "avx_vnni": {"avx_vnni"}}


@functools.cache
def _flags() -> frozenset[str]:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return frozenset(next((line for line in lines if line.startswith("flags")), "").split())
    return frozenset()


def has_avx512() -> bool:
    return {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= _flags()


def vnni_form() -> ByteDot | None:
    return next((dot for dot, needed in _VNNI.items() if needed <= _flags()), None)
