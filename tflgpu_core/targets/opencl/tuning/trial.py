"""Runs the candidate kernels of one problem on random data, to check them and to time them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from time import perf_counter

import numpy as np
import pyopencl as cl

from tflgpu_core.errors import DeviceError
from tflgpu_core.graph.ir import Value
from tflgpu_core.targets.opencl.codegen.code import Call, Code, Ref
from tflgpu_core.targets.opencl.runtime.executor import Executor
from tflgpu_core.targets.opencl.runtime.program import Assembly, Linked, device_errors
from tflgpu_core.targets.opencl.runtime.residents import Residents
from tflgpu_kernels.primitives.formula import FLOAT16, DType, NDArray
from tflgpu_kernels.primitives.kinds import Conv, Depthwise, Fused, MatMul, Primitive
from tflgpu_kernels.schedules.problem import Problem

_CLEARLY_FASTER = 0.95
_LEAST_ROUNDS, _MOST_ROUNDS, _RACE_SECONDS = 5, 41, 0.2
_LAUNCHES_PER_TURN = 3


class Trial:
    """Has a context of its own, which a failing candidate may spoil."""

    def __init__(self, problem: Problem, device: cl.Device) -> None:
        self._problem = problem
        with device_errors("tuning"):
            self._residents = Residents(device, problem.traits)
        rng = np.random.default_rng(0)
        self._operands = [Value((each.size,), each.dtype, each.data) for each in problem.operands]
        shape = problem.primitive.shape
        span = problem.store and problem.store.span(shape)
        self._result = Value((span[1] + 1,) if span else shape, problem.result)
        # The result starts as noise too, so that an element which a kernel skips is seen.
        blocks = [*(each for each in self._operands if each.data is None), self._result]
        self._inputs = {block: _noise(rng, block.size, block.dtype) for block in blocks}
        self._executors: dict[int, Executor] = {}

    def fastest(self, holder: int, challengers: Sequence[int]) -> int:
        """Gives `holder`, unless a challenger has the default's result and is clearly faster."""
        self._executors = {choice: each for choice, each in self._executors.items() if choice in (0, holder)}
        self._build(sorted({0, holder, *challengers} - self._executors.keys()))
        expected = self._run(0)
        if expected is None or holder not in self._executors:
            raise DeviceError("the kernel to compare with failed, so the candidates stay untried")
        correct = [choice for choice in challengers if self._is_correct(choice, expected)]
        if not correct:
            return holder
        best = correct[int(np.median(self._race([holder, *correct])[:, 1:], axis=0).argmin())]
        # The best of several is partly the luckiest, so it has to win a race of its own.
        held, challenged = self._race([holder, best]).T
        clearly = np.mean(challenged < _CLEARLY_FASTER * held) > 0.5 and np.mean(challenged < held) >= 0.75
        return best if clearly else holder

    def _build(self, choices: Sequence[int]) -> None:
        """In one program if that works, since each program has a price. Leaves out those that fail."""
        try:
            codes = [self._code(choice) for choice in choices]
            assembly = Assembly.of(codes, self._problem.traits, self._residents.storage)
            executors = Linked(assembly, self._residents, cached=False).executors
        except DeviceError:
            if len(choices) > 1:
                for choice in choices:
                    self._build([choice])
        else:
            self._executors.update(zip(choices, executors, strict=True))

    def _code(self, choice: int) -> Code:
        kernel = self._problem.kernel(choice)
        blocks = [
            self._operands[item] if isinstance(item, int) else Value(item.shape, item.dtype, item)
            for item in kernel.arguments
        ]
        call = Call(kernel, tuple(map(Ref, [*blocks, self._result])), frozenset(), 0, 0)
        return Code(list(self._inputs), [call], [self._result], {})

    def _run(self, choice: int) -> NDArray | None:
        if choice in self._executors:
            with contextlib.suppress(cl.Error):
                return self._executors[choice].run(list(self._inputs.values()))[0]
        return None

    def _is_correct(self, choice: int, expected: NDArray) -> bool:
        if (found := self._run(choice)) is None:
            return False
        if _sums_integers(self._problem.primitive) and expected.dtype.kind != "f":
            return bool(np.array_equal(found, expected) and expected.min() < expected.max())
        calls = (call for each in (0, choice) for call in self._executors[each].code.calls)
        in_half = expected.dtype == FLOAT16 or any(call.kernel.computes_in_half for call in calls)
        return agrees(found, expected, 1e-2 if in_half else 1e-4)

    def _race(self, choices: Sequence[int]) -> NDArray:
        """Seconds by round and choice."""
        inputs, deadline = list(self._inputs.values()), perf_counter() + _RACE_SECONDS
        rounds: list[list[float]] = []
        with device_errors("tuning"):
            while len(rounds) < (_MOST_ROUNDS if perf_counter() < deadline else _LEAST_ROUNDS):
                turns = (self._executors[each].time_kernels(inputs, _LAUNCHES_PER_TURN) for each in choices)
                rounds.append([sum(timed.seconds for timed in turn.values()) for turn in turns])
        return np.array(rounds)


def _sums_integers(primitive: Primitive) -> bool:
    """Such sums are the same in any order."""
    head = primitive.head if isinstance(primitive, Fused) else primitive
    return isinstance(head, Conv | Depthwise | MatMul) and head.zero_points is not None


def agrees(found: NDArray, expected: NDArray, tolerance: float) -> bool:
    """Whether they differ only as sums in another order do. A result with one value proves nothing."""
    if expected.dtype.kind == "c":
        found, expected = (np.stack([each.real, each.imag]) for each in (found, expected))
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not finite.any() or not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return False
    found, expected = found[finite], expected[finite]
    error, spread = np.abs(found - expected), np.ptp(expected)
    off = ~(error <= tolerance * (np.abs(expected) + np.abs(expected).mean()))
    # A quantised result lands on the next step of its grid now and then.
    return bool(spread > 0 and off.mean() <= 1e-3 and np.all(error[off] <= spread / 100))


def _noise(rng: np.random.Generator, size: int, dtype: DType) -> NDArray:
    if dtype.kind in "fc":
        return rng.uniform(-1, 1, size).astype(dtype)
    low, high = {"b": (0, 2), "u": (0, 256), "i": (-128, 128)}[dtype.kind]
    return rng.integers(low, high, size).astype(dtype)
