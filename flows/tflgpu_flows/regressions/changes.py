"""What a comparison finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from tflgpu_flows.results.rows import Key

Kind = Literal["empty", "device", "status", "vanished", "ops", "error", "latency", "peer", "conversion"]


@dataclass(frozen=True)
class Change:
    key: Key
    kind: Kind
    before: str
    after: str
    message: str
    since: str  # The first run that showed it.
    worsened: bool = False  # Whether it stood already, and the head run is worse than the one before.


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
    starts: Mapping[str, datetime | None] = field(default_factory=dict)  # By run.

    @property
    def tripped(self) -> bool:
        return bool(self.regressions)
