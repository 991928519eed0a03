"""What tells the results of one run apart."""

from typing import NamedTuple

from tflgpu_flows._job import Row


class Key(NamedTuple):
    """A finding about a whole run or device leaves the other columns empty."""

    model: str = ""
    signature: str = ""
    profile: str = ""
    precision: str = ""
    device: str = ""
    schedule: str = ""

    @classmethod
    def of(cls, row: Row) -> "Key":
        return cls(*(row.get(name) or "" for name in cls._fields))

    @property
    def name(self) -> str:
        return f"{self.model} [{self.signature}]" if self.signature else self.model
