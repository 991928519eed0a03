"""Latency against a model's own history on the same device.

A sample is four logarithms: of our median and minimum, and of each over the CPU's. The last two are NaN
unless the device is itself a CPU. All keys walk through the runs together, as rows of arrays.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tflgpu_flows.config.settings import GateSettings
from tflgpu_flows.regressions.changes import Finding
from tflgpu_flows.regressions.decisions import read_decisions
from tflgpu_flows.regressions.history import History, tuples, values
from tflgpu_flows.regressions.runs import complete_runs, read_runs
from tflgpu_flows.results.rows import Key, LatencyRow
from tflgpu_flows.results.store import Store

_Reals = NDArray[np.float64]
_TIMES = ("median_ms", "min_ms", "cpu_median_ms", "cpu_min_ms")
_MEDIAN, _MINIMUM, _RELATIVE_MEDIAN, _RELATIVE_MINIMUM = range(4)
# The judged median must rise by its margin. The others only have to agree, by these shares of the least one.
_AGREEMENT = np.array([0.5, 0.8, 1.0, 0.8])
# Or the judged minimum rises by its own margin, which is narrower where only the medians are noisy.
_BY_MINIMA = np.array([0.5, 1.0, 0.5, 1.0])
_DEVIATIONS = 3 * 1.4826  # Three standard deviations, in median absolute ones.
_WIDEST_MARGIN = 1.5  # Of the least one, so that no history is noisy enough to hide everything.
_LEAST_CORE_SHARE = 0.5  # With less, even the fastest inference waits for other programs.


@dataclass(frozen=True)
class LatencyLimit:
    centre: tuple[float, ...]
    margin: tuple[float, ...]  # For each figure, the logarithm of the factor that it may rise by if judged.
    ratio: float
    floor_ms: float
    cpu_kernel_set: str | None

    def suspects(self, latency: LatencyRow) -> bool:
        """Whether it should be measured again."""
        return bool(self._excess(latency)[0] > 0)

    def score(self, latency: LatencyRow) -> float:
        """Above 1 if that would be a regression even after further measurements."""
        excess = float(self._excess(latency)[1])
        return math.inf if math.isnan(excess) else math.exp(excess)

    def _excess(self, latency: LatencyRow) -> tuple[_Reals, _Reals]:
        times = np.array([latency.get(name) for name in _TIMES], np.float64)
        sample = _samples(times, np.array(latency.get("cpu_kernel_set") == self.cpu_kernel_set))
        return _excess(sample, np.array(self.centre), np.array(self.margin), self.ratio, self.floor_ms)


def latency_limits(store: Store, series: str, settings: GateSettings) -> dict[Key, LatencyLimit]:
    """For the series' next run. A key that was never timed has none."""
    history = History(store, complete_runs(read_runs(store), series), read_decisions(store, series))
    walk = _Walk(history, settings)
    for position in range(len(history.runs)):
        walk.judge(position)
        walk.learn(position)
    return walk.limits()


def latency_findings(history: History, settings: GateSettings) -> Iterator[Finding]:
    walk = _Walk(history, settings)
    for position in range(history.head):
        walk.judge(position)
        walk.learn(position)
    stood, previous = walk.since >= 0, walk.latest.copy()
    walk.judge(history.head)
    slower = walk.is_slower_than(previous)
    for index in np.flatnonzero((walk.row_at[history.head] >= 0) & (stood | (walk.since >= 0))).tolist():
        key, since = walk.keys[index], int(walk.since[index])
        if since < 0:
            if walk.admitted[index] >= 0:  # Or else its shapes changed, which mends nothing.
                yield history.fix(key, "latency", _texts(walk.sample[previous[index]], walk.judged[index]))
            continue
        old, new, message = _texts(walk.centre[index], walk.judged[index])
        count = walk.measurements[walk.latest[index]]
        message += f"; the best of {count} measurements" if count > 1 else "; measured once"
        if history.tracks[key][history.head].sha256 != walk.sha256[walk.admitted[index]]:
            message += "; with another model file"
        yield history.regression(key, "latency", (old, new, message), since, bool(slower[index]))


def latency_notes(history: History) -> Iterator[str]:
    rows = history.store.rows(LatencyRow, runs=history.ids[-1:], columns=[*Key._fields, "core_share"])
    crowded = {Key.of(row).model for row in rows if (row["core_share"] or 1) < _LEAST_CORE_SHARE}
    if crowded:
        names = ", ".join(sorted(crowded)[:5]) + f" and {len(crowded) - 5} more" * (len(crowded) > 5)
        yield f"Other programs kept the machine too busy to judge the latency of {names}."


class _Walk:
    """Arrays are by row of `latency`, or by key. Their last row is blank, and stands for none as row -1."""

    def __init__(self, history: History, settings: GateSettings) -> None:
        self._history, self._settings = history, settings
        self.keys = list(history.tracks)
        self._read()
        count = len(self.keys)
        self._window = np.full(
            (count, 4, settings.latency_history), np.nan
        )  # The latest samples that passed.
        self._best = np.full((count, 4), np.nan)  # The lowest centre of any full window.
        self._margin = np.full((count, 4), math.log(settings.latency_ratio))
        self._suspect = np.zeros(count, np.bool_)
        self.centre, self.judged = self._best.copy(), self._best.copy()
        self.admitted = np.full(count, -1)  # The last row that entered the baseline.
        self.latest = np.full(count, -1)
        self.since = np.full(count, -1)
        self._accepted: dict[int, list[int]] = {}
        for index, key in enumerate(self.keys):
            for position in history.accepted.get((key, "latency"), ()):
                self._accepted.setdefault(position, []).append(index)

    def judge(self, position: int) -> None:
        at = np.flatnonzero(self._fresh[self.row_at[position]])
        rows = self.latest[at] = self.row_at[position, at]
        self._forget(at[self._is_resized(rows, self.admitted[at])])
        sample = self.sample[rows]
        sample[self._kernel_set[rows] != self._kernel_set[self.admitted[at]], _RELATIVE_MEDIAN:] = np.nan
        ratio, floor_ms = self._settings.latency_ratio, self._settings.latency_floor_ms
        suspicion, proof = _excess(sample, self.centre[at], self._margin[at], ratio, floor_ms)
        slow = np.where(self.measurements[rows] > 1, proof, suspicion) > 0
        self.since[at] = np.where(slow, np.where(self.since[at] < 0, position, self.since[at]), -1)
        self.judged[at], self._suspect[at] = sample, suspicion > 0

    def is_slower_than(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """For each key, whether what was last judged would be a regression with that row as its baseline."""
        ratio, floor_ms = self._settings.latency_ratio, self._settings.latency_floor_ms
        return _excess(self.judged, self.sample[rows], self._margin, ratio, floor_ms)[1] > 0

    def _is_resized(self, rows: NDArray[np.int64], baseline: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether the model was bound to other shapes, so that its earlier times say nothing."""
        files, shapes = self.sha256, self._shapes
        asked = (files[rows] == files[baseline]) | self._has_open_dimensions[rows]
        return np.asarray(asked & (shapes[rows] != shapes[baseline]) & (baseline >= 0))

    def _forget(self, at: NDArray[np.intp]) -> None:
        self._window[at], self._best[at], self.centre[at] = np.nan, np.nan, np.nan
        self.admitted[at], self.since[at] = -1, -1

    def learn(self, position: int) -> None:
        """No suspect enters a baseline. Another file or yardstick that passes may begin a new one."""
        passed = self._fresh[self.row_at[position]] & ~self._suspect
        if self._history.pinned:
            passed &= self.admitted < 0
        rise = ((self.judged - self.centre) / self._margin)[:, [_MEDIAN, _RELATIVE_MEDIAN]]
        unlike = ((rise < -0.5) | (rise > 1)).any(axis=1)
        changed = self._conditions[self.latest] != self._conditions[self.admitted]
        unfit = (self.admitted < 0) | (self._kernel_set[self.latest] != self._kernel_set[self.admitted])
        restart = passed & changed & (unlike | unfit)
        restart[self._accepted.get(position, [])] = True
        self._window[restart], self._best[restart], self.since[restart] = np.nan, np.nan, -1

        at = np.flatnonzero(restart | passed)
        self.admitted[at] = self.latest[at]
        window = np.concatenate([self._window[at, :, 1:], self.sample[self.latest[at], :, None]], axis=-1)
        centre = _low_median(window)
        self._window[at], self.centre[at] = window, np.fmin(centre, self._best[at])
        self._best[at] = np.where(np.isnan(window[..., 0]), self._best[at], self.centre[at])
        spread = np.nan_to_num(_low_median(np.abs(window - centre[..., None])))
        least = math.log(self._settings.latency_ratio)
        self._margin[at] = np.clip(_DEVIATIONS * spread, least, _WIDEST_MARGIN * least)

    def limits(self) -> dict[Key, LatencyLimit]:
        ratio, floor_ms = self._settings.latency_ratio, self._settings.latency_floor_ms
        return {
            key: LatencyLimit(tuple(centre), tuple(margin), ratio, floor_ms, self._kernel_set[row])
            for key, centre, margin, row in zip(
                self.keys, self.centre.tolist(), self._margin.tolist(), self.admitted, strict=True
            )
            if row >= 0
        }

    def _read(self) -> None:
        history = self._history
        columns = ["run_id", *Key._fields, *_TIMES, "cpu_kernel_set", "cpu_threads", "measurements"]
        columns.append("core_share")
        table = history.store.read("latency", runs=history.ids, columns=columns)
        indices: dict[tuple[str, ...], int] = {key: index for index, key in enumerate(self.keys)}
        count = len(table) + 1
        row_at = [[-1] * len(self.keys) for _ in history.runs]
        fresh, on_cpu, conditions = [False] * count, [False] * count, [-1] * count
        self.sha256, self._shapes = np.full(count, None, object), np.full(count, None, object)
        self._has_open_dimensions = np.zeros(count, np.bool_)
        known: dict[tuple[object, ...], int] = {}
        carried = set()
        rows = zip(
            values(table["run_id"]),
            tuples(table, Key._fields),
            tuples(table, ["cpu_kernel_set", "cpu_threads"]),
            strict=True,
        )
        for row, (run_id, key, cpu) in enumerate(rows):
            position = history.positions[run_id]
            run, seen = history.runs[position], history.models[position].get(key)  # type: ignore[call-overload]
            if seen is None:
                continue
            row_at[position][indices[key]], self.sha256[row] = row, seen.sha256
            self._shapes[row], self._has_open_dimensions[row] = seen.input_shapes, bool(seen.bound_dimensions)
            on_cpu[row] = (seen.device_kind or run["device_kind"]) == "cpu"
            yardstick = (cpu, run["libraries"].get("ai-edge-litert")) if on_cpu[row] else None
            conditions[row] = known.setdefault((seen.sha256, seen.input_shapes, yardstick), len(known))
            if seen.carried_from is None:
                fresh[row] = True
            elif seen.carried_from not in history.positions and (key, seen.carried_from) not in carried:
                carried.add((key, seen.carried_from))  # It was measured in a run that is not looked at.
                fresh[row] = True
        times = np.stack([np.append(table[name].to_numpy(), np.nan) for name in _TIMES], axis=-1)
        self.sample = _samples(times, np.array(on_cpu))
        self.row_at = np.array(row_at, np.int64)
        self.measurements = np.append(table["measurements"].fill_null(1).to_numpy(), 1)
        crowded = np.append(table["core_share"].fill_null(1).to_numpy(), 1) < _LEAST_CORE_SHARE
        self._fresh = np.array(fresh) & ~np.isnan(self.sample[:, _MEDIAN]) & ~crowded
        self._conditions = np.array(conditions)
        self._kernel_set = np.array([*values(table["cpu_kernel_set"]), None], object)


def _samples(times: _Reals, over_cpu: NDArray[np.bool_]) -> _Reals:
    logs = np.log(np.where(np.isfinite(times) & (times > 0), times, np.nan))
    ours, cpu = logs[..., :2], logs[..., 2:]
    return np.concatenate([ours, np.where(over_cpu[..., None], ours - cpu, np.nan)], axis=-1)


def _excess(
    sample: _Reals, centre: _Reals, margin: _Reals, ratio: float, floor_ms: float
) -> tuple[_Reals, _Reals]:
    """Above 0 if the sample is suspect, and above 0 if all four of its figures confirm that."""
    rise = sample - centre
    judged = np.where(np.isnan(rise[..., _RELATIVE_MEDIAN, None]), _MEDIAN, _RELATIVE_MEDIAN)
    allowed = np.where(np.arange(4) == judged, margin, _AGREEMENT * math.log(ratio))
    floor = np.zeros_like(rise)
    floor[..., :2] = np.log1p(floor_ms / np.exp(centre[..., :2]))
    excess = rise - np.maximum(allowed, floor)
    allowed = np.where(np.arange(4) == judged + _MINIMUM, margin, _BY_MINIMA * math.log(ratio))
    by_minima = np.fmin.reduce(rise - np.maximum(allowed, floor), axis=-1)
    by_minima = np.where(np.isnan(rise[..., _MINIMUM]), np.nan, by_minima)
    by_medians = np.fmin(excess[..., _MEDIAN], excess[..., _RELATIVE_MEDIAN])
    return np.fmax(by_medians, by_minima), np.fmax(np.fmin.reduce(excess, axis=-1), by_minima)


def _low_median(samples: _Reals) -> _Reals:
    """Of the last axis, without its NaNs. Of two middle ones the lower counts, as load only adds time."""
    middle = np.maximum(np.count_nonzero(~np.isnan(samples), axis=-1, keepdims=True) - 1, 0) // 2
    return np.take_along_axis(np.sort(samples, axis=-1), middle, axis=-1)[..., 0]


def _texts(before: _Reals, now: _Reals) -> tuple[str, str, str]:
    old, new = (f"{math.exp(sample[_MEDIAN]):.4g} ms" for sample in (before, now))
    rise = np.exp(now - before)
    if np.isnan(rise[_RELATIVE_MEDIAN]):
        return old, new, f"the median went from {old} to {new} ({rise[_MEDIAN]:.2f}×)"
    relative = " to ".join(f"{math.exp(sample[_RELATIVE_MEDIAN]):.2f}" for sample in (before, now))
    factor = f"{rise[_RELATIVE_MEDIAN]:.2f}×"
    return old, new, f"the median went from {old} to {new}, and from {relative} of the CPU's ({factor})"
