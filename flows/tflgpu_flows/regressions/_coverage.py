"""Ops that left the GPU."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Literal

import pyarrow.compute as pc

from tflgpu_flows.regressions.changes import Finding
from tflgpu_flows.regressions.history import History, Seen
from tflgpu_flows.results.reasons import KNOCK_ON
from tflgpu_flows.results.rows import Key, OpRow

_NAMED_OPS = 5
_Plan = tuple[int, Seen, Key]  # With the position of a run, and the key, that have its rows in `ops`.


def coverage_findings(history: History) -> Iterator[Finding]:
    coverage = _Coverage(history)
    for key in history.models[history.head]:
        observed: list[tuple[int, _Plan]] = []
        if forerunner := history.forerunner(key, same_profile=True):
            at, other = forerunner
            if (seen := history.tracks[other][at]).gpu_ops is not None:
                observed.append((at, (at, seen, other)))
        for seen, steps in itertools.groupby(history.tracks[key].items(), lambda step: step[1]):
            if seen.total_ops is not None and seen.gpu_ops is not None:
                positions = [position for position, _ in steps]
                observed += zip(positions, itertools.repeat((positions[-1], seen, key)))
        yield from history.follow(key, "ops", observed, coverage.is_worse, coverage.texts)


class _Coverage:
    def __init__(self, history: History) -> None:
        self._history = history
        self._cpu_ops = cache(self._read_cpu_ops)

    def is_worse(self, before: _Plan, now: _Plan) -> bool:
        old, new = before[1], now[1]
        if _on_cpu(new) > _on_cpu(old):
            return True
        # One op may leave as another arrives. The plan's path is a hash of its content.
        may_hide_a_loss = _on_cpu(new) > 0 and old.sha256 == new.sha256 and old.plan_path != new.plan_path
        return may_hide_a_loss and bool(self._left(before, now))

    def texts(self, before: _Plan, now: _Plan) -> tuple[str, str, str]:
        old, new = (f"{seen.gpu_ops}/{seen.total_ops}" for _, seen, _ in (before, now))
        message = f"ops on the GPU went from {old} to {new}"
        if before[1].sha256 != now[1].sha256:
            message += ", with another model file"
        left = sorted(self._left(before, now), key=_is_knock_on) if _on_cpu(now[1]) else []
        named = [
            f"{op['op']} #{op['op_index']} ({'; '.join(op['reasons'] or ['no reason given'])})"
            for op in left[:_NAMED_OPS]
        ]
        if len(left) > _NAMED_OPS:
            named.append(f"and {len(left) - _NAMED_OPS} more")
        return old, new, message + (f"; now on the CPU: {', '.join(named)}" if named else "")

    def _left(self, before: _Plan, now: _Plan) -> list[OpRow]:
        """In another file the indices mean nothing, so its ops are matched by name."""
        column: Literal["op_index", "op"] = "op_index" if before[1].sha256 == now[1].sha256 else "op"
        earlier = [op[column] for op in self._cpu_ops(before[0])[before[2]]] if _on_cpu(before[1]) else []
        left = []
        for op in self._cpu_ops(now[0])[now[2]]:
            if op[column] in earlier:
                earlier.remove(op[column])
            else:
                left.append(op)
        return left

    def _read_cpu_ops(self, position: int) -> dict[Key, list[OpRow]]:
        columns = [*Key._fields, "op_index", "op", "on_gpu", "reasons"]
        rows = self._history.store.read("ops", runs=[self._history.ids[position]], columns=columns)
        found = defaultdict(list)
        for row in rows.filter(pc.invert(rows["on_gpu"])).sort_by("op_index").to_pylist():
            found[Key.of(row)].append(row)
        return found


def _is_knock_on(op: OpRow) -> bool:
    return all(map(KNOCK_ON.match, op["reasons"] or ()))


def _on_cpu(seen: Seen) -> int:
    return (seen.total_ops or 0) - (seen.gpu_ops or 0)
