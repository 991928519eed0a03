"""A profile narrows what the engine can run to what some delegate would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tflgpu_core.ops._op import Op


@dataclass(frozen=True)
class Profile:
    refusals: Callable[[Op], Sequence[str]] = lambda op: ()
    hazards: Callable[[Op], Sequence[str]] = lambda op: ()


PROFILES = {"full": Profile()}
