"""The runs that a judgement looks back on, and each key's way through them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from tflgpu_core.options import LITERT_GPU, OPENCL
from tflgpu_flows.regressions.changes import Change, Finding, Kind
from tflgpu_flows.regressions.decisions import Decision, pinned_run
from tflgpu_flows.regressions.runs import StoredRun
from tflgpu_flows.results.rows import Key, ModelRow
from tflgpu_flows.results.statuses import severity
from tflgpu_flows.results.store import Store

_Value = TypeVar("_Value")


class Seen(NamedTuple):
    """A row of `models`."""

    status: str
    expected_status: str | None
    total_ops: int | None
    gpu_ops: int | None
    plan_path: str | None
    sha256: str | None
    advisory: bool | None
    require_gpu: bool | None
    carried_from: str | None
    device_kind: str | None
    input_shapes: str | None  # As `shapes_as_text` writes them.
    bound_dimensions: str | None


class History:
    """Runs are known by their positions. If one of them is pinned, the history begins there."""

    def __init__(self, store: Store, runs: Sequence[StoredRun], decisions: Sequence[Decision] = ()) -> None:
        ids, pin = [run["run_id"] for run in runs], pinned_run(decisions)
        self.store, self.pinned = store, pin in ids
        self.runs = runs[ids.index(pin) :] if pin and self.pinned else runs
        self.ids: list[str] = [run["run_id"] for run in self.runs]
        self.positions = {run_id: position for position, run_id in enumerate(self.ids)}
        self.head = len(self.runs) - 1
        self.accepted: dict[tuple[Key, str], set[int]] = defaultdict(set)
        for decision in decisions:
            if decision.run_id in self.positions:
                for subject in decision.accepted():
                    self.accepted[subject].add(self.positions[decision.run_id])

        found: list[dict[tuple[str, ...], Seen]] = [{} for _ in self.runs]
        rows = store.read("models", runs=self.ids, columns=["run_id", *Key._fields, *Seen._fields])
        rows = shapes_as_text(rows)
        shared = _Shared(Seen._make)
        for run_id, key, seen in zip(
            values(rows["run_id"]), tuples(rows, Key._fields), tuples(rows, Seen._fields), strict=True
        ):
            found[self.positions[run_id]][key] = shared[seen]
        keys = _Shared(Key._make)
        self.models: list[dict[Key, Seen]] = [
            {keys[key]: seen for key, seen in each.items()} for each in found
        ]
        self.tracks: dict[Key, dict[int, Seen]] = {key: {} for key in sorted(keys.values())}
        for position, models in enumerate(self.models):
            for key, seen in models.items():
                self.tracks[key][position] = seen
        # Before the peer had rows of its own, its findings were accepted under the key of ours.
        for old in [key for key, kind in self.accepted if kind == "peer" and key.target == OPENCL]:
            for key in self.tracks:
                if (key[:2], key.precision, key.target) == (old[:2], old.precision, LITERT_GPU):
                    self.accepted[key, "peer"] |= self.accepted[old, "peer"]

    @cached_property
    def first(self) -> int:
        """A run without models is no baseline."""
        return next((position for position, models in enumerate(self.models) if models), self.head)

    @cached_property
    def base(self) -> int | None:
        if self.pinned:
            return 0
        return next((position for position in reversed(range(self.head)) if self.models[position]), None)

    @cached_property
    def head_rows(self) -> dict[Key, ModelRow]:
        return self.rows_of(self.head)

    def forerunner(self, key: Key, same_profile: bool) -> tuple[int, Key] | None:
        """The key that this one replaced when the matrix changed, with its last run. Of several, the best."""
        debut, earlier = min(self.tracks[key]), []
        for other in self._by_model[key.model, key.signature, key.target]:
            track = self.tracks[other]
            if min(track) < debut and (other.profile == key.profile or not same_profile):
                if debut in track:  # The matrix only grew, and that key still shows what gets worse.
                    return None
                last = max(position for position in track if position < debut)
                if not track[last].advisory:
                    earlier.append((last, -severity(track[last].status), other))
        return max(earlier)[::2] if earlier else None

    @cached_property
    def _by_model(self) -> dict[tuple[str, str, str], list[Key]]:
        keys = defaultdict(list)
        for key in self.tracks:
            keys[key.model, key.signature, key.target].append(key)
        return keys

    def rows_of(self, position: int) -> dict[Key, ModelRow]:
        return self.store.by_key(ModelRow, self.ids[position])

    def follow(
        self,
        key: Key,
        kind: Kind,
        observed: Iterable[tuple[int, _Value]],
        worse: Callable[[_Value, _Value], bool],
        describe: Callable[[_Value, _Value], tuple[str, str, str]],
    ) -> Iterator[Finding]:
        """The reference follows the observations until one is worse, then waits for a fix or an acceptance.

        Under a pin, only an acceptance moves it. `describe` gives a change's before, after and message.
        """
        accepted = self.accepted.get((key, kind), ())
        steps = iter(observed)
        if (start := next(steps, None)) is None:
            return
        reference = previous = start[1]
        since = None
        for position, now in steps:
            if now is previous and position != self.head and position not in accepted:
                continue
            stood = since is not None
            since = (position if since is None else since) if worse(reference, now) else None
            if position == self.head:
                if since is not None:
                    yield self.regression(key, kind, describe(reference, now), since, worse(previous, now))
                elif stood or worse(now, previous):
                    yield self.fix(key, kind, describe(previous, now))
            if position in accepted or (since is None and not self.pinned):
                reference, since = now, None
            previous = now

    def regression(
        self, key: Key, kind: Kind, texts: tuple[str, str, str], since: int, worse_than_last: bool
    ) -> Finding:
        accepted = self.head in self.accepted.get((key, kind), ())
        change = replace(
            self._change(key, kind, texts, since), worsened=worse_than_last and since < self.head
        )
        return Finding("accepted" if accepted else "regression", change)

    def fix(self, key: Key, kind: Kind, texts: tuple[str, str, str]) -> Finding:
        return Finding("fix", self._change(key, kind, texts, self.head))

    def _change(self, key: Key, kind: Kind, texts: tuple[str, str, str], since: int) -> Change:
        before, after, message = texts
        return Change(key, kind, before, after, " ".join(message.split()), self.ids[since])


class _Shared(dict[Any, Any]):
    """Makes one object for all equal rows, which saves memory and lets `is` find the unchanged ones."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    def __missing__(self, row: Any) -> Any:
        self[row] = made = self._make(row)
        return made


def shapes_as_text(models: pa.Table) -> pa.Table:
    """With `input_shapes` as in `1,8;2`, since Arrow can neither group nor join rows that hold lists."""
    shapes = models["input_shapes"].combine_chunks()
    each = pc.binary_join(shapes.values.cast(pa.list_(pa.string())), ",")
    text = pc.binary_join(pa.ListArray.from_arrays(shapes.offsets, each), ";")
    return models.set_column(models.schema.get_field_index("input_shapes"), "input_shapes", text)


def values(column: pa.ChunkedArray) -> list[Any]:
    """As `to_pylist`, but converts each distinct value once."""
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return list(map(encoded.dictionary.to_pylist().__getitem__, memoryview(encoded.indices.to_numpy())))


def tuples(table: pa.Table, columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    return zip(*(values(table[name]) for name in columns), strict=True)
