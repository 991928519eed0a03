"""Runs many kernels in one launch, on PoCL's x86 CPU device.

There each kernel costs a tenth of a second to link, and each launch puts the threads to sleep and wakes
them. So the kernels become functions of one entry point, which works through a table of commands.

The table is a list of phases. Each worker starts on its own share of a phase's work-items, then helps with
the others' shares, and spins until all are done. It waits only for work that a running worker has claimed,
so nothing hangs if the driver starts the workers late or one by one. The counters for this are the board.

If the host has counted up the board's bell, a lone worker copies the count when it is through the table. It
then stands by for a moment, and goes through the table again each time that the bell rings.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tflgpu_kernels.primitives.formula import INT32, NDArray, Shape
from tflgpu_kernels.schedules.kernel import DeviceTraits, Kernel
from tflgpu_kernels.schedules.render import fill, link

ENTRY_POINT = "dispatch"
BUFFERS = 48
COPY = -1
_LINE = 32  # Integers between two counters, so that they share no cache line.
BELL, SERVED = 2 * _LINE, 3 * _LINE  # Places on the board.
# The driver deals work-groups out in runs, so it takes several per thread for each thread to get one.
_GROUPS_PER_WORKER = 4
_SPINS = 1024  # Before a waiting worker starts to yield: some tens of microseconds.
_STANDBY_SPINS = 2 * _SPINS


class Command(NamedTuple):
    """A copy has its count of bytes as its size."""

    function: int
    size: Shape
    arguments: Sequence[tuple[int, int]]  # Buffers, and offsets in bytes.

    @property
    def items(self) -> int:
        return 1 if self.function == COPY else math.prod(self.size)


def link_dispatched(kernels: Sequence[Kernel], traits: DeviceTraits) -> tuple[str, list[str]]:
    """Like `link`. Functions are numbered in the order in which their names first appear."""
    source, names = link(kernels, traits, dispatched=True)
    functions = {name: kernel.pointers for name, kernel in zip(names, kernels, strict=True)}
    entry = fill(
        "dispatch.cl",
        functions=functions.items(),
        copy=COPY,
        buffers=BUFFERS,
        workers=traits.compute_units,
        line=_LINE,
        spins=_SPINS,
        bell=BELL,
        served=SERVED,
        standby=_STANDBY_SPINS,
    )
    return f"{source}\n{entry}", names


def work_groups(table: NDArray, traits: DeviceTraits) -> int:
    shared = (table[3 : 1 + 3 * table[0] : 3] > 1).any()
    return _GROUPS_PER_WORKER * traits.compute_units if shared else 1


def empty_board(traits: DeviceTraits) -> NDArray:
    """Each launch leaves the workers' counters as it found them."""
    return np.zeros((4 + traits.compute_units) * _LINE, INT32)


def encode(commands: Sequence[Command], apart: bool = False) -> NDArray:
    """Neighbouring commands of one work-item share a phase, unless they are to be timed `apart`.

    The table holds the number of phases, then the start, end and work-items of each, then the commands.
    """
    phases: list[list[int]] = []
    words: list[int] = []
    for command in commands:
        if apart or not phases or max(phases[-1][2], command.items) > 1:
            phases.append([len(words), 0, command.items])
        words += (4 + 2 * len(command.arguments), command.function, *(*command.size, 1)[:2])
        words += (number for argument in command.arguments for number in argument)
        phases[-1][1] = len(words)
    start = 1 + 3 * len(phases)
    header = np.array(phases, INT32).reshape(-1, 3) + np.array([start, start, 0])
    return np.concatenate([[len(phases)], header.ravel(), words]).astype(INT32)
