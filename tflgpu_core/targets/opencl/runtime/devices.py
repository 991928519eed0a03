"""Finds OpenCL devices. Drivers crash and hang, so each is tried in a child process before it is used."""

from __future__ import annotations

import functools
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tflgpu_core.errors import DeviceError, StageError
from tflgpu_core.limits import ALIGNMENT, MAX_BUFFER
from tflgpu_core.targets.opencl.runtime._drivers import registered_drivers, unregistered_drivers
from tflgpu_core.workers.worker import call_in_worker

if TYPE_CHECKING:
    import pyopencl as cl

INSTALL_COMMAND = "sudo apt-get install pocl-opencl-icd"
DEADLINE_SECONDS = 60.0


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    platform: str
    vendor: str
    driver: str
    version: str
    kind: Literal["gpu", "cpu", "other"]
    compute_units: int
    max_allocation_bytes: int  # Of one tensor.
    # The drivers without an ICD file that were loaded to list it.
    unregistered: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        return f"device {self.index} ({self.name})"


class Choice(NamedTuple):
    device: Device
    passed_over: tuple[str, ...]  # A sentence for each device or driver that would have come first.


def list_devices() -> list[Device]:
    """Every device that a driver offers, working or not, GPUs first."""
    unregistered = tuple(library for library in unregistered_drivers() if not _driver_fault(library))
    try:
        listed = _ask("listing", unregistered)
    except StageError as error:
        raise DeviceError(
            "; ".join([f"cannot list the OpenCL devices: {error}", *broken_drivers()])
        ) from None
    for fields in listed:
        # The buffer that holds a tensor is rounded up.
        fields["max_allocation_bytes"] = min(fields["max_allocation_bytes"], MAX_BUFFER) - ALIGNMENT
    return [Device(index, **fields, unregistered=unregistered) for index, fields in enumerate(listed)]


def broken_drivers() -> list[str]:
    """Names each installed driver that offers no device, and says why."""
    drivers = registered_drivers() | dict.fromkeys(unregistered_drivers(), "it has no ICD file")
    return [
        f"the OpenCL driver {library} ({source}): {fault}"
        for library, source in drivers.items()
        if (fault := _driver_fault(library))
    ]


def _driver_fault(library: str) -> str | None:
    try:
        fault: str | None = _ask("driver_fault", library) if library else "it names no library"
    except StageError as error:
        return str(error)
    return fault


def probe(device: Device) -> str | None:
    """What is wrong with the device, or None if it builds and runs a kernel correctly."""
    try:
        fault: str | None = _ask("kernel_fault", device.index, device.unregistered)
    except StageError as error:
        return str(error)
    return fault


def choose_device(wanted: str | int | None = None) -> Device:
    """Finds a device as `find_device` does, and warns of those that were passed over."""
    device, passed_over = find_device(wanted)
    for sentence in passed_over:
        warnings.warn(sentence, RuntimeWarning, stacklevel=3)
    return device


@functools.cache
def find_device(wanted: str | int | None = None) -> Choice:
    """The first working device that `wanted` describes: an index, a kind, or part of a name."""
    devices = list_devices()
    matching = [device for device in devices if _matches(device, wanted)]
    faults = []
    for device in matching:
        if (fault := probe(device)) is None:
            if wanted is None and device.kind != "gpu":
                faults += broken_drivers()
            return Choice(device, tuple(f"using {device} in place of {each}" for each in faults))
        faults.append(f"{device}: {fault}")
    faults += broken_drivers()
    causes = f" ({'; '.join(faults)})" if faults else ""
    if devices and not matching:
        listed = ", ".join(f"{device.index} ({device.kind}, {device.name})" for device in devices)
        raise DeviceError(f"no OpenCL device matches {wanted!r}{causes}; the devices are {listed}")
    problem = "no OpenCL device works" if devices else "there is no OpenCL device"
    raise DeviceError(
        f"{problem}{causes}; install your GPU's OpenCL driver, or get a CPU device with `{INSTALL_COMMAND}`"
    )


def open_device(device: Device) -> cl.Device:
    """Loads the drivers into this process."""
    from tflgpu_core.targets.opencl.runtime._probe import all_devices, describe

    handles = all_devices(device.unregistered)
    # The same index first, which tells identical cards apart. Another machine may number them differently.
    for handle in (*handles[device.index : device.index + 1], *handles):
        found = describe(handle)
        if (found["name"], found["platform"]) == (device.name, device.platform):
            return handle
    advice = f"; if it uses OpenCL before tflgpu does, set OCL_ICD_FILENAMES={':'.join(device.unregistered)}"
    raise DeviceError(f"{device} is not available to this process{advice if device.unregistered else ''}")


def _matches(device: Device, wanted: str | int | None) -> bool:
    if wanted is None:
        return True
    text = str(wanted).strip().lower()
    if text.removeprefix("-").isdecimal():
        return device.index == int(text)
    if text in ("gpu", "cpu"):
        return device.kind == text
    return text in device.name.lower() or text in device.platform.lower()


def _ask(question: str, *arguments: object) -> Any:
    return call_in_worker(DEADLINE_SECONDS, _answer, question, *arguments)


def _answer(question: str, *arguments: object) -> Any:
    """Only the worker imports pyopencl."""
    from tflgpu_core.targets.opencl.runtime import _probe

    return getattr(_probe, question)(*arguments)
