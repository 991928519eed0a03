"""What the executables of one model share: its signatures, and each at several shapes."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import pyopencl as cl

from tflgpu_core.errors import OperandError
from tflgpu_core.targets.opencl.runtime.program import device_errors
from tflgpu_core.targets.opencl.runtime.residents import Residents
from tflgpu_kernels.primitives.formula import NDArray
from tflgpu_kernels.schedules.kernel import DeviceTraits


class Source(Protocol):
    def read(self) -> NDArray | None: ...


class Initial(NamedTuple):
    values: NDArray

    def read(self) -> NDArray:
        return self.values


class Holder(Source, Protocol):
    """A place for a variable: on the device, or in an interpreter."""

    def write(self, values: NDArray) -> None: ...


class Use(NamedTuple):
    """How a segment has a variable."""

    holder: Holder
    initial: NDArray | None = None  # On the device, where it also fixes the shape and the type.
    is_read: bool = True


class Sharing:
    """A variable has one place on the device. It is copied only to or from ops that run on the CPU."""

    def __init__(self, device: cl.Device, traits: DeviceTraits) -> None:
        with device_errors("compiling"):
            self.residents = Residents(device, traits)
        self.lock = threading.RLock()
        self._latest: dict[str, Source] = {}
        self._initialised: set[int] = set()

    def initialise(self, initialisers: Mapping[int, Mapping[str, Source]]) -> None:
        """Each subgraph of a CALL_ONCE takes effect once, when the first signature that calls it runs."""
        for subgraph, sources in initialisers.items():
            if subgraph not in self._initialised:
                self._initialised.add(subgraph)
                self._latest.update(sources)

    def hand_over(self, uses: Mapping[str, Use]) -> None:
        """Gives a segment that is about to run the latest values of its variables."""
        for name, (holder, initial, is_read) in uses.items():
            latest = self._latest.get(name)
            if latest is not holder and is_read:
                values = latest.read() if latest else None
                if values is None:
                    values = initial
                elif initial is not None and (values.shape, values.dtype) != (initial.shape, initial.dtype):
                    raise OperandError(
                        f"{name} holds {values.dtype}{list(values.shape)}, "
                        f"but is read as {initial.dtype}{list(initial.shape)}"
                    )
                if values is not None:
                    holder.write(values)
            self._latest[name] = holder

    def forget(self) -> None:
        self._latest.clear()
        self._initialised.clear()
