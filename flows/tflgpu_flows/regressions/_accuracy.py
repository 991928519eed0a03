"""Errors that grew, in models that still pass."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tflgpu_flows.config.settings import GateSettings
from tflgpu_flows.regressions.changes import Finding
from tflgpu_flows.regressions.history import History, tuples
from tflgpu_flows.results.rows import Key
from tflgpu_flows.results.statuses import AGREEING_STATUSES

_STRIDE = 16  # `accuracy` is large, so of the runs before the last few, only one in so many is read.
_RECENT = 4
_TENSOR = (*Key._fields, "role", "tensor", "part")
_Tensor = tuple[str, str, str | None]  # Its role, its name and the part.


class _Error(NamedTuple):
    l2: float
    share: float  # Of the allowed error.


_ByStep = dict[int, _Error]


def _worst(errors: _ByStep, steps: Iterable[int]) -> _Error:
    return max((errors[step] for step in steps), key=lambda error: error.share)


def error_findings(history: History, settings: GateSettings) -> Iterator[Finding]:
    if history.base is not None:
        yield from _Errors(history, settings).findings()


class _Errors:
    def __init__(self, history: History, settings: GateSettings) -> None:
        self._history, self._settings = history, settings
        self._table, self._errors = cache(self._read), cache(self._watched_errors)

    def findings(self) -> Iterator[Finding]:
        history = self._history
        for key in self._watched:
            *earlier, head = positions = self._comparable(key)
            if not earlier:
                continue
            if grown := self._grown(key, earlier, head):
                tensor, reference = grown
                later = positions[positions.index(reference) + 1 :]
                first = bisect.bisect(later, False, key=lambda at: self._grew(key, tensor, reference, at))
                since = later[min(first, len(later) - 1)]
                again = any(self._grew(key, each, earlier[-1], head) for each in self._watched[key])
                yield history.regression(
                    key, "error", self._texts(key, tensor, reference, head), since, again
                )
            elif earlier[-1] not in history.accepted.get((key, "error"), ()):
                stood = self._grown(key, earlier[:-1], earlier[-1])
                if stood and self._pair(key, stood[0], earlier[-1], head):
                    yield history.fix(key, "error", self._texts(key, stood[0], earlier[-1], head))

    @cached_property
    def _watched(self) -> dict[Key, set[_Tensor]]:
        """The tensors that are or just were above the floor. If there is none, no other run is read."""
        history, watched = self._history, defaultdict(set)
        for position in (history.head - 1, history.head):
            rows = self._table(position) if position >= 0 else self._table(history.head)
            large = rows.filter(pc.greater_equal(rows["share"], self._settings.error_floor))
            for *columns, role, tensor, part in tuples(large, _TENSOR):
                seen = history.models[history.head].get(key := Key(*columns))
                if seen and seen.status in AGREEING_STATUSES:
                    watched[key].add((role, tensor, part))
        return dict(watched)

    def _comparable(self, key: Key) -> list[int]:
        """The runs that gave the head's file the head's inputs."""
        history, track = self._history, self._history.tracks[key]
        inputs = {
            at: (seen.sha256, seen.input_shapes, history.runs[at]["seed"]) for at, seen in track.items()
        }
        return [
            position
            for position, seen in track.items()
            if seen.status in AGREEING_STATUSES and inputs[position] == inputs[history.head]
        ]

    def _grown(self, key: Key, earlier: list[int], now: int) -> tuple[_Tensor, int] | None:
        """The worst tensor that is well above what it once was, and the latest run that shows so."""
        accepted = self._history.accepted.get((key, "error"), set())
        start = max((position for position in earlier if position in accepted), default=0)
        earlier = [position for position in earlier if position >= start]
        if self._history.pinned:
            references = earlier[:1]
        else:
            references = [*earlier[:1], *(at for at in earlier if at % _STRIDE == 0), *earlier[-_RECENT:]]
        shares = {tensor: _worst(steps, steps).share for tensor, steps in self._errors(now)[key].items()}
        for tensor in sorted(shares, key=lambda each: -shares[each]):
            if shares[tensor] < self._settings.error_floor:
                break
            for reference in sorted(references, reverse=True):
                if self._grew(key, tensor, reference, now):
                    return tensor, reference
        return None

    def _grew(self, key: Key, tensor: _Tensor, reference: int, now: int) -> bool:
        """A tighter tolerance raises only the share, and a larger input only the norm."""
        if not (pair := self._pair(key, tensor, reference, now)):
            return False
        (old, new), ratio = pair, self._settings.error_ratio
        return (
            new.share >= self._settings.error_floor
            and new.l2 > ratio * old.l2
            and new.share > ratio * old.share
        )

    def _pair(self, key: Key, tensor: _Tensor, before: int, now: int) -> list[_Error]:
        """The tensor's worst error in each run, over the steps that both have; empty if there are none.

        Where the earlier run compared it whole, that error bounds the error of each of its parts.
        """
        earlier, new = self._errors(before)[key], self._errors(now)[key].get(tensor, {})
        old = earlier.get(tensor) or earlier.get((tensor[0], tensor[1], None), {})
        steps = old.keys() & new.keys()
        return [_worst(old, steps), _worst(new, steps)] if steps else []

    def _texts(self, key: Key, tensor: _Tensor, before: int, now: int) -> tuple[str, str, str]:
        old, new = (f"{100 * error.share:.3g}%" for error in self._pair(key, tensor, before, now))
        name = f"{tensor[1]} ({tensor[2]})" if tensor[2] else tensor[1]
        return old, new, f"the error of {name} went from {old} to {new} of what is allowed"

    def _watched_errors(self, position: int) -> dict[Key, dict[_Tensor, _ByStep]]:
        rows = self._table(position)
        names = {name for tensors in self._watched.values() for _, name, _ in tensors}
        rows = rows.filter(pc.is_in(rows["tensor"], pa.array(names, pa.string())))
        rows = rows.sort_by("share")  # Of a step's iterations, the worst comes last and stays.
        errors: dict[Key, dict[_Tensor, _ByStep]] = defaultdict(dict)
        for *columns, role, name, part, step, l2, share in tuples(
            rows, (*_TENSOR, "step", "error_l2", "share")
        ):
            errors[Key(*columns)].setdefault((role, name, part), {})[step or 0] = _Error(l2, share)
        return errors

    def _read(self, position: int) -> pa.Table:
        columns = [*_TENSOR, "step", "error_l2", "allowed_l2", "max_error_steps"]
        rows = self._history.store.read("accuracy", runs=[self._history.ids[position]], columns=columns)
        # Any change in the order of a sum can flip a rounding, so one quantisation step counts as none.
        flipped = pc.fill_null(pc.less(rows["max_error_steps"], 1.5), False)
        rows = rows.append_column(
            "share", pc.if_else(flipped, 0.0, pc.divide(rows["error_l2"], rows["allowed_l2"]))
        )
        return rows.filter(pc.is_finite(rows["share"]))
