"""Bounds on what a model file may ask for. docs/reference/zoo.md says what each one counts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches

from tflgpu_core.errors import UnsafeModelError, UsageError

MAX_RANK = 32  # NumPy's own.
ALIGNMENT = 128  # Of a tensor in a device's buffer, in bytes.
MAX_BUFFER = 2**31 - 1  # Offsets reach kernels as 32-bit integers.
MAX_TENSOR_BYTES = MAX_BUFFER - ALIGNMENT
# What each byte of a file adds to the limits on work that is in proportion to an honest model.
_PER_FILE_BYTE = {"description_bytes": 4, "constant_bytes": 64, "constant_work": 1024}


@dataclass(frozen=True)
class Limits:
    file_bytes: int = 16 << 30
    archive_bytes: int = 16 << 30  # What an archive may expand to.
    archive_members: int = 100_000
    archive_ratio: int = 200
    ops: int = 1_000_000
    tensors: int = 4_000_000
    rank: int = MAX_RANK
    subgraph_depth: int = 64
    name_bytes: int = 1 << 20
    tensor_bytes: int = 8 << 30
    activation_bytes: int = 32 << 30
    description_bytes: int = 16 << 20
    constant_bytes: int = 2 << 30
    constant_work: int = 64 * 10**9

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise UsageError(f"limits.{key} must be a whole number from 1 up, not {value!r}")
        if self.rank > MAX_RANK:
            raise UsageError(f"limits.rank can be at most {MAX_RANK}, not {self.rank}")

    @classmethod
    def of(cls, changes: Mapping[str, int] | None) -> Limits:
        """The defaults, but for these."""
        if not isinstance(changes, Mapping | None):
            raise UsageError(f"limits must be a mapping from names to numbers, not {changes!r}")
        keys = [field.name for field in fields(cls)]
        for key in changes or ():
            if key not in keys:
                close = get_close_matches(str(key), keys, n=1)
                hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(keys)}"
                raise UsageError(f"there is no limit {key!r}; {hint}")
        return cls(**changes or {})

    def check(self, key: str, amount: int, what: object, file_bytes: int = 0) -> None:
        allowed = getattr(self, key) + _PER_FILE_BYTE.get(key, 0) * file_bytes
        if amount > allowed:
            shown = f"{amount:,}" if amount < 10**24 else "more than 10^24"
            raise UnsafeModelError(f"{what}: {shown} is past the limit of {allowed:,} (limits.{key})")


DEFAULT_LIMITS = Limits()
# For a file that has been checked already, or that was made from one.
NO_LIMITS = Limits(**dict.fromkeys(vars(DEFAULT_LIMITS), 1 << 62) | {"rank": MAX_RANK})


class Budget:
    """Running totals. Work is paid for before it is done."""

    def __init__(self, limits: Limits = DEFAULT_LIMITS, file_bytes: int = 0) -> None:
        self.limits, self._file_bytes = limits, file_bytes
        self._spent: dict[str, int] = {}

    def spend(self, key: str, amount: int, what: str) -> None:
        total = self._spent[key] = self._spent.get(key, 0) + amount
        self.limits.check(key, total, what, self._file_bytes)

    def renew(self) -> None:
        self._spent.clear()
