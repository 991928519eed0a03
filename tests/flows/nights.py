"""Writes made-up runs into a real results folder."""

import json
from datetime import UTC, datetime, timedelta

from tflgpu_flows.regressions.compare import compare_runs
from tflgpu_flows.results.store import Store

OPS = ("CONV_2D", "ADD", "SOFTMAX", "RESHAPE")
ON_LITERT_GPU = {"target": "litert-gpu", "profile": "litert", "device": "llvmpipe", "schedule": ""}


def timed(ms, cpu_ms=1.0, *, least=None, cpu_least=None, **columns):
    return {
        "median_ms": ms,
        "min_ms": least or 0.9 * ms,
        "cpu_median_ms": cpu_ms,
        "cpu_min_ms": cpu_least or 0.9 * cpu_ms,
        "cpu_kernel_set": "xnnpack",
        "cpu_threads": 2,
    } | columns


class Nights:
    def __init__(self, folder):
        self.folder, self.store, self.ids = folder, Store(folder), []

    def add(self, models=None, *, config=None, **run):
        """A model is its columns, and any of `on_cpu` (op indices), `error` (of 1 allowed) and `latency`.

        In place of `error`, `parts` has the error and the allowed error of each part. `peer` is the same
        again, for the peer's row. `conversion` has the columns of that table.
        """
        started = datetime(2026, 1, 1, 2, tzinfo=UTC) + timedelta(days=len(self.ids))
        run_id = f"{started:%Y%m%dT%H%M%SZ}-{len(self.ids):06x}"
        self.ids.append(run_id)
        config = {"profiles": ["full"], "precisions": ["fp32"], "devices": [], "schedule": None} | (
            config or {}
        )
        run = {
            "run_id": run_id,
            "series": "zoo",
            "started_at": started,
            "complete": True,
            "seed": 0,
            "config_json": json.dumps(config),
            "device": "Mali",
            "device_kind": "gpu",
        } | run
        tables = {"models": [], "ops": [], "accuracy": [], "latency": [], "conversions": [], "runs": [run]}
        for name, columns in ({"m": {}} if models is None else models).items():
            for precision in config["precisions"]:
                key = {
                    "run_id": run_id,
                    "model": name,
                    "signature": "",
                    "profile": "full",
                    "precision": precision,
                }
                key |= {"device": run["device"], "schedule": config["schedule"] or run["device_kind"]}
                sides = [(key, {n: value for n, value in columns.items() if n not in ("peer", "conversion")})]
                if "conversion" in columns:
                    tables["conversions"].append(key | ON_LITERT_GPU | columns["conversion"])
                if "peer" in columns:
                    sides.append((key | ON_LITERT_GPU, columns["peer"] | {"advisory": True}))
                for own_key, own in sides:
                    for table, rows in _rows(**own).items():
                        tables[table] += [own_key | row for row in rows]
        for table, rows in tables.items():
            self.store.write(table, run_id, rows)
        return run_id

    def compare(self, **choice):
        return compare_runs(self.store, **choice)

    def raised(self, models=None, **run):
        """Adds a run, and gives its regressions as models and kinds."""
        head = self.add(models, **run)
        return [(change.key.model, change.kind) for change in self.compare(head=head).regressions]


def _rows(on_cpu=(), error=0.001, steps=None, parts=None, second_error=None, latency=None, **columns):
    reasons = {at: [f"rule {at}"] for at in on_cpu} | columns.pop("reasons", {})
    model = {"status": "passed", "sha256": "a" * 64, "total_ops": len(OPS), "gpu_ops": len(OPS) - len(on_cpu)}
    return {
        "models": [model | {"plan_path": str(on_cpu)} | columns],
        "ops": [
            {"op_index": at, "op": op, "on_gpu": at not in on_cpu, "reasons": reasons.get(at, [])}
            for at, op in enumerate(OPS)
        ],
        "accuracy": [
            {"role": "output", "tensor": "y", "part": part, "max_error_steps": steps}
            | {"error_l2": l2, "allowed_l2": allowed}
            for part, (l2, allowed) in (parts or {None: (error, 1.0)}).items()
        ]
        + [{"role": "output", "tensor": "y", "step": 1, "error_l2": second_error, "allowed_l2": 1.0}]
        * (second_error is not None),
        "latency": [latency] if latency else [],
    }
