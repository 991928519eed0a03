"""What a comparison finds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tflgpu_flows._key import Key

Kind = Literal["empty", "device", "status", "vanished", "ops", "error", "latency", "peer"]


@dataclass(frozen=True)
class Change:
    model: str
    signature: str
    profile: str
    precision: str
    device: str
    schedule: str
    kind: Kind
    before: str
    after: str
    message: str
    since: str  # The first run that showed it.

    @property
    def key(self) -> Key:
        return Key(self.model, self.signature, self.profile, self.precision, self.device, self.schedule)


class Finding(NamedTuple):
    state: Literal["regression", "accepted", "fix"]
    change: Change


@dataclass(frozen=True)
class Difference:
    """Something else that changed, and may be a cause."""

    what: str
    before: str
    after: str
    model: str = ""


@dataclass(frozen=True)
class Comparison:
    series: str
    head: str
    base: str | None  # None for a series' first run.
    regressions: tuple[Change, ...] = ()
    fixes: tuple[Change, ...] = ()
    accepted: tuple[Change, ...] = ()
    context: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()
    pinned: bool = False
    keys: tuple[Key, ...] = ()  # Those of the head run.

    @property
    def tripped(self) -> bool:
        return bool(self.regressions)
