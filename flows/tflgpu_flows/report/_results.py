"""What the pages of one series read from the tables."""

from collections import defaultdict
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tflgpu_core.options import OPENCL, TARGETS
from tflgpu_flows.report.history import Timeline
from tflgpu_flows.report.series import Series, profile_order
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
        conversions = store.by_key(ConversionRow, self.run["run_id"]).items()
        self._conversions = {(key.model, key.signature, key.precision): row for key, row in conversions}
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
        found = self._conversions.get
        return found((key.model, key.signature, key.precision)) or found((key.model, "", key.precision))

    def variant(self, key: Key) -> str:
        return " · ".join(filter(None, (getattr(key, name) for name in self.varying)))

    def link(self, key: Key) -> dict[str, Any]:
        """A cell that names a model. One that has left the zoo has no page."""
        shown = key
        if not key.device:  # The key of a conversion, which each page of its model shows.
            same = (
                each for each in self.models if (each.model, each.precision) == (key.model, key.precision)
            )
            shown = next((each for each in same if key.signature in ("", each.signature)), key)
        href = self.series.page_of(shown) if shown in self.models else None
        return {"value": key.name, "href": href, "note": self.variant(key)}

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
