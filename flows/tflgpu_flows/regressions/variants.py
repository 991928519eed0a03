"""Names a set of one model's results in a few words, as in `opencl, full and classic, fp16`."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tflgpu_flows.results.rows import Key, varying_parts

_PARTS = ("profile", "precision", "device", "schedule")


class Detail(NamedTuple):
    variants: str  # Empty if the message holds for all of them.
    message: str

    def __str__(self) -> str:
        return f"{self.variants}: {self.message}" if self.variants else self.message


class Variants:
    """Names the target, and those parts in which the given keys of that target differ."""

    def __init__(self, keys: Iterable[Key]) -> None:
        # The key of a conversion names no device, which would make that part seem to vary.
        placed = [key for key in keys if key.model and key.device]
        targets = {key.target for key in placed}
        self._varying = {
            target: varying_parts([key for key in placed if key.target == target], _PARTS)
            for target in targets
        }
        self._otherwise = varying_parts(placed, ["precision"])

    def name(self, keys: Iterable[Key], unsaid: Collection[str] = ()) -> str:
        by_target = defaultdict[str, list[tuple[str, ...]]](list)
        for key in keys:
            parts = ("target", *self._varying.get(key.target, self._otherwise))
            by_target[key.target].append(tuple(getattr(key, part) for part in parts if part not in unsaid))
        return "; ".join(filter(None, map(_listed, by_target.values())))

    def details(self, messages: Iterable[tuple[Key, str]]) -> tuple[Detail, ...]:
        """One for each distinct message, named by what tells its keys from the others."""
        keys = defaultdict(list)
        for key, message in messages:
            keys[message].append(key)
        every = [key for own in keys.values() for key in own]
        shared = [part for part in ("target", *_PARTS) if len({getattr(key, part) for key in every}) == 1]
        return tuple(
            Detail(self.name(own, shared) if len(keys) > 1 else "", text) for text, own in keys.items()
        )


def variant_order(key: Key) -> tuple[object, ...]:
    """The target that apps ship first, then the default profile and precision."""
    return key.target, key.profile != "full", key.profile, key.precision != "fp32", key


def _listed(variants: Collection[tuple[str, ...]]) -> str:
    """Part by part if every combination is there, and else one by one."""
    parts = [list(dict.fromkeys(values)) for values in zip(*variants, strict=True)]
    if math.prod(map(len, parts)) == len(set(variants)):
        return ", ".join(filter(None, (" and ".join(filter(None, values)) for values in parts)))
    return "; ".join(", ".join(filter(None, variant)) for variant in dict.fromkeys(variants))
