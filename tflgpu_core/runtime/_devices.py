"""Finds OpenCL devices. Drivers crash and hang, so each is tried in a child process before it is used."""

from __future__ import annotations

import functools
import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tflgpu_core._errors import DeviceError

if TYPE_CHECKING:
    import pyopencl as cl

INSTALL_COMMAND = "sudo apt-get install pocl-opencl-icd"
DEADLINE_SECONDS = 60.0
_PROBE = Path(__file__).with_name("_probe.py")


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

    def __str__(self) -> str:
        return f"device {self.index} ({self.name})"


def list_devices() -> list[Device]:
    """Every device that a driver offers, working or not, GPUs first."""
    try:
        return [Device(index, **fields) for index, fields in enumerate(_ask_child())]
    except DeviceError as error:
        raise DeviceError(f"cannot list the OpenCL devices: {error}") from None


def probe(device: Device) -> str | None:
    """What is wrong with the device, or None if it builds and runs a kernel correctly."""
    try:
        fault: str | None = _ask_child(str(device.index))
    except DeviceError as error:
        return str(error)
    return fault


@functools.cache
def choose_device(wanted: str | int | None = None) -> Device:
    """The first working device that `wanted` describes: an index, a kind, or part of a name."""
    devices = list_devices()
    advice = f"install your GPU's OpenCL driver, or get a CPU device with `{INSTALL_COMMAND}`"
    if not devices:
        raise DeviceError(f"there is no OpenCL device; {advice}")
    matching = [device for device in devices if _matches(device, wanted)]
    if not matching:
        listed = ", ".join(f"{device.index} ({device.kind}, {device.name})" for device in devices)
        raise DeviceError(f"no OpenCL device matches {wanted!r}; the devices are {listed}")
    faults = []
    for device in matching:
        if (fault := probe(device)) is None:
            return device
        faults.append(f"{device}: {fault}")
    raise DeviceError(f"no OpenCL device works ({'; '.join(faults)}); {advice}")


def open_device(device: Device) -> cl.Device:
    """Loads the drivers into this process."""
    from tflgpu_core.runtime._probe import all_devices, describe

    handles = all_devices()
    # The same index first, which tells identical cards apart. Another machine may number them differently.
    for handle in (*handles[device.index : device.index + 1], *handles):
        found = describe(handle)
        if (found["name"], found["platform"]) == (device.name, device.platform):
            return handle
    raise DeviceError(f"{device} is not available to this process")


def _matches(device: Device, wanted: str | int | None) -> bool:
    if wanted is None:
        return True
    text = str(wanted).strip().lower()
    if text.removeprefix("-").isdecimal():
        return device.index == int(text)
    if text in ("gpu", "cpu"):
        return device.kind == text
    return text in device.name.lower() or text in device.platform.lower()


def _ask_child(*arguments: str) -> Any:
    command = [sys.executable, "-P", str(_PROBE), *arguments]
    try:
        child = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=DEADLINE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"the driver gave no answer within {DEADLINE_SECONDS:g} s") from None
    answers = [line for line in child.stdout.splitlines() if line.startswith('{"answer"')]
    if child.returncode == 0 and answers:
        return json.loads(answers[-1])["answer"]
    if child.returncode < 0:
        ending = f"the driver crashed ({signal.strsignal(-child.returncode)})"
    else:
        ending = f"the driver ended the process with status {child.returncode}"
    raise DeviceError(": ".join([ending, *child.stderr.strip().splitlines()[-1:]]))
