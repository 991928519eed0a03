"""What the pages of one series read from the tables."""

from collections import defaultdict
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tflgpu_core.errors import UsageError
from tflgpu_core.options import LITERT_PROFILE, OPENCL, TARGETS
from tflgpu_flows.regressions.changes import Comparison
from tflgpu_flows.regressions.compare import compare_runs
from tflgpu_flows.regressions.groups import Group, Groups
from tflgpu_flows.regressions.variants import variant_order
from tflgpu_flows.report.cadence import Cadence
from tflgpu_flows.report.history import Timeline
from tflgpu_flows.report.series import Series, profile_order
from tflgpu_flows.report.widgets import result_link
from tflgpu_flows.results.rows import (
    BASELINE_ROLE,
    AccuracyRow,
    ConversionRow,
    KernelRow,
    Key,
    LatencyRow,
    ModelRow,
    OpRow,
    PassRow,
    Row,
    RunRow,
    varying_parts,
)
from tflgpu_flows.results.store import Store

_OF_OPS = "op_index op op_version on_gpu partition reasons hazards"
_OF_PASSES = "pass_name rewrites nodes_before nodes_after duration_ms"
_OF_KERNELS = "kernel kind op_indices flop_count moved_bytes duration_ms gflop_per_s gb_per_s roofline_share"
_OF_ACCURACY = """role subgraph op_index output_index tensor part step after_reset relative_l2 reference_l2
    allowed_l2 max_abs_error passed fault"""
_Row = TypeVar("_Row", bound=Row)


class Download(NamedTuple):
    label: str
    href: str
    address: str  # In a remote store, whose pages may be read from a copy or through a signed link.


class ByKey(Generic[_Row]):
    """A table that stays in Arrow's form but for the rows of the key at hand."""

    def __init__(self, table: pa.Table) -> None:
        numbered = table.select(Key._fields).append_column("row", pa.array(np.arange(len(table))))
        groups = numbered.group_by(Key._fields, use_threads=False).aggregate([("row", "list")])
        keys = map(Key.of, groups.select(Key._fields).to_pylist())
        self._positions = {key: rows.values for key, rows in zip(keys, groups["row_list"], strict=True)}
        self._table = table.drop_columns(list(Key._fields)).combine_chunks()

    def __getitem__(self, key: Key) -> list[_Row]:
        return self._table.take(self._positions[key]).to_pylist() if key in self._positions else []


class Results:
    def __init__(self, store: Store, series: Series) -> None:
        self.store, self.series, self.run = store, series, series.shown
        rows = store.by_key(ModelRow, self.run["run_id"])
        self.models = {key: rows[key] for key in sorted(rows, key=_order)}
        self.latency = store.by_key(LatencyRow, self.run["run_id"])
        self.conversions: dict[tuple[str, str], list[ConversionRow]] = {}  # By model and precision.
        for key, row in sorted(store.by_key(ConversionRow, self.run["run_id"]).items()):
            self.conversions.setdefault((key.model, key.precision), []).append(row)
        self.comparison = self._compare()
        self.groups, self.cadence = Groups(self.comparison), Cadence(series.history)
        self.profiles = sorted({key.profile for key in rows}, key=profile_order)
        self.targets = [target for target in TARGETS if any(key.target == target for key in rows)]
        self.history = Timeline(store, series.history)
        ops, accuracy = self._read("ops", _OF_OPS), self._read("accuracy", _OF_ACCURACY)
        accuracy = accuracy.filter(~pc.field("role").isin([BASELINE_ROLE]))
        self.ops, self.refused = ByKey[OpRow](ops), ByKey[OpRow](ops.filter(~pc.field("on_gpu")))
        self.accuracy, self.errors = ByKey[AccuracyRow](accuracy), _largest_errors(accuracy)
        self.passes = ByKey[PassRow](self._read("passes", _OF_PASSES))
        self.kernels = ByKey[KernelRow](self._read("kernels", _OF_KERNELS))

    @cached_property
    def varying(self) -> list[str]:
        """The parts of the key that tell one model's rows apart, and always the target."""
        return ["target", *varying_parts(self.models, Key._fields[2:])]

    @cached_property
    def variants(self) -> dict[tuple[str, str], list[Key]]:
        found = defaultdict(list)
        for key in self.models:
            found[key.model, key.signature].append(key)
        return found

    @cached_property
    def devices(self) -> dict[str, RunRow | ModelRow]:
        """For each device, the run's own first, a row with its kind and its driver."""
        found: dict[str, RunRow | ModelRow] = {self.run["device"]: self.run}
        for key in sorted(self.models, key=lambda key: key.device):
            found.setdefault(key.device, self.models[key])
        return {name: row for name, row in found.items() if name}

    @cached_property
    def cpu_devices(self) -> list[str]:
        return sorted(name for name, row in self.devices.items() if row["device_kind"] == "cpu")

    def conversion(self, key: Key) -> ConversionRow | None:
        """One conversion serves all of a model's targets and, as a rule, all of its signatures."""
        rows = {Key.of(row).signature: row for row in self.conversions.get((key.model, key.precision), ())}
        return rows.get(key.signature) or rows.get("")

    def converted_files(self, row: ConversionRow) -> list[Download]:
        """Those of its files that are still there."""
        paths = {"Converted model": row["converted_path"], "Initial state": row["state_path"]}
        return [
            Download(label, link, "" if self.store.folder else self.store.locate(path))
            for label, path in paths.items()
            if path in self._converted and (link := result_link(path))
        ]

    def regressions(self, *keys: Key) -> list[Group]:
        """Those that any of these results of one model is part of, the latest first."""
        return [
            group
            for group in self._regressions.get(keys[0].model, ())
            if any(key in keys for change in group.changes for key in self._pages_for(change.key))
        ]

    def variant(self, key: Key) -> str:
        parts = (part for part in self.varying if (part, key.profile) != ("profile", LITERT_PROFILE))
        return " · ".join(filter(None, (getattr(key, part) for part in parts)))

    def link(self, key: Key) -> dict[str, Any]:
        """A cell that names a model. One that has left the zoo has no page."""
        href = next(map(self.series.page_of, self._pages_for(key)), None)
        return {"value": key.name, "href": href, "note": self.variant(key)}

    def _pages_for(self, key: Key) -> list[Key]:
        """A conversion's key names no device. It belongs to the results of its target, or else to all."""
        if key.device or key in self.models:
            return [key] * (key in self.models)
        same = [
            each
            for each in self._by_model.get(key.model, ())
            if each.precision == key.precision and key.signature in ("", each.signature)
        ]
        return [each for each in same if each.target == key.target] or same

    @cached_property
    def _by_model(self) -> dict[str, list[Key]]:
        found = defaultdict(list)
        for key in sorted(self.models, key=variant_order):
            found[key.model].append(key)
        return found

    @cached_property
    def _regressions(self) -> dict[str, list[Group]]:
        found = defaultdict(list)
        for group in self.groups.regressions:
            found[group.changes[0].key.model].append(group)
        return found

    @cached_property
    def _converted(self) -> set[str]:
        return {f"converted/{name}" for name in self.store.list_files("converted")}

    def _compare(self) -> Comparison:
        """A fault in the gate's own files should not take the dashboard with it."""
        series, head = self.series.name, self.run["run_id"]
        if not self.run["complete"]:
            return Comparison(series, head, None)
        try:
            return compare_runs(self.store, head=head)
        except UsageError as error:
            return Comparison(series, head, None, notes=(f"The runs could not be compared: {error}",))

    def _read(self, table: str, columns: str) -> pa.Table:
        return self.store.read(table, runs=[self.run["run_id"]], columns=[*Key._fields, *columns.split()])


def _order(key: Key) -> tuple[object, ...]:
    return (
        key.model.lower(),
        key[:2],
        key.precision != "fp32",
        key.target != OPENCL,
        key[3:],
        profile_order(key.profile),
    )


def _largest_errors(accuracy: pa.Table) -> dict[Key, tuple[float, str]]:
    """Of the outputs or, where they were not compared, of the ops; and which of the two."""
    found: dict[Key, tuple[float, str]] = {}
    errors = pc.if_else(pc.is_nan(accuracy["relative_l2"]), float("inf"), accuracy["relative_l2"])
    table = accuracy.select([*Key._fields, "role"]).append_column("error", errors)
    largest = table.group_by([*Key._fields, "role"]).aggregate([("error", "max")]).to_pylist()
    for role in ("kernel", "op_in_float", "op", "output"):
        found |= {
            Key.of(row): (row["error_max"], role)
            for row in largest
            if row["role"] == role and row["error_max"] is not None
        }
    return found
