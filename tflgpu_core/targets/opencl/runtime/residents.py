"""What stays on the device between runs: weights and variables. The programs of one model share them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from tflgpu_core.graph.ir import Value, Variable
from tflgpu_core.targets.opencl.codegen.calls import fingerprint, same_bytes
from tflgpu_core.targets.opencl.runtime.memory import Block
from tflgpu_core.targets.opencl.runtime.storage import Place, Storage, open_storage
from tflgpu_kernels.primitives.formula import DType, NDArray, Shape
from tflgpu_kernels.schedules.kernel import DeviceTraits


@dataclass(eq=False)
class Constant:
    """It lasts for as long as a program holds it."""

    data: NDArray
    place: Place | None = None


@dataclass(frozen=True, eq=False)
class DeviceVariable:
    storage: Storage
    place: Place
    initial: NDArray

    def read(self) -> NDArray:
        values = np.empty(self.initial.shape, self.initial.dtype)
        self.storage.read([(self.place, values)])
        return values

    def write(self, values: NDArray) -> None:
        self.storage.write([(self.place, np.asarray(values, order="C"))])


class Residents:
    """`share_memory=False` gives every value a buffer of its own, so that a checker can see overruns."""

    def __init__(self, device: cl.Device, traits: DeviceTraits, share_memory: bool = True) -> None:
        self._context = cl.Context([device])  # On Intel's driver, a queue does not keep it alive.
        self.storage = open_storage(self._context, traits, share_memory)
        self._constants = weakref.WeakValueDictionary[object, Constant]()
        self._variables: dict[tuple[str, Shape, DType], DeviceVariable] = {}

    def constants(self, blocks: Iterable[Value]) -> tuple[dict[Value, Constant], int]:
        """Stores those that are not here yet, and gives their bytes as well."""
        found = {block: self._known(np.asarray(block.data)) for block in blocks}
        new = [each for each in dict.fromkeys(found.values()) if each.place is None]
        places, size = self.storage.allocate([Block(each.data.nbytes, 0, 0) for each in new])
        unstored = dict(zip(new, places, strict=True))
        for block, constant in reversed(
            found.items()
        ):  # The newest first, so the heap can shrink as they go.
            if place := unstored.pop(constant, None):
                constant.place, constant.data = place, self.storage.keep(place, constant.data)
            block.data = constant.data
        return found, size

    def _known(self, data: NDArray) -> Constant:
        known = self._constants.setdefault(fingerprint(data), new := Constant(data))
        return known if known is new or same_bytes(known.data, data) else new

    def variables(self, wanted: Iterable[Variable]) -> dict[str, DeviceVariable]:
        """By name. A new one has no value until it is written."""
        keyed = {(each.name, each.initial.shape, each.initial.dtype): each.initial for each in wanted}
        new = {key: initial for key, initial in keyed.items() if key not in self._variables}
        places, _ = self.storage.allocate([Block(initial.nbytes, 0, 0) for initial in new.values()])
        for (key, initial), place in zip(new.items(), places, strict=True):
            self._variables[key] = DeviceVariable(self.storage, place, initial)
        return {key[0]: self._variables[key] for key in keyed}

    @contextlib.contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Building a program runs its kernels, which must not change what other programs have left."""
        before = {variable: variable.read() for variable in self._variables.values()}
        try:
            yield
        finally:
            for variable, values in before.items():
                variable.write(values)
