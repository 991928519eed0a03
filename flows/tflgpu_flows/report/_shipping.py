"""The front page's first question: which models can ship on each target, as they are or once converted?"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tflgpu_core.options import LITERT_GPU, LITERT_PROFILE, OPENCL
from tflgpu_flows.regressions.variants import variant_order
from tflgpu_flows.report._results import Results
from tflgpu_flows.report.widgets import Widget
from tflgpu_flows.results.rows import ConversionRow, Key, ModelRow, varying_parts
from tflgpu_flows.results.statuses import AGREEING_STATUSES, WHOLE_STATUSES

_CORRECT = ("passed", "disputed")  # An inconclusive comparison shows nothing.
_Models = Mapping[str, Sequence[Key]]  # By name, with a key for each signature.


def shipping_section(results: Results) -> dict[str, Any]:
    """A tally for each setup of each target, since a model may be right in one and wrong in another."""
    setups = defaultdict[Key, dict[str, list[Key]]](dict)
    for key in results.models:
        setups[key._replace(model="", signature="")].setdefault(key.model, []).append(key)
    tallies: dict[str, list[Widget]] = {LITERT_GPU: [], OPENCL: []}
    for setup in sorted(setups, key=variant_order):
        siblings = [other for other in setups if other.target == setup.target]
        parts = {"precision", *varying_parts(siblings, ("profile", "device", "schedule"))}
        parts |= {"profile"} if setup.profile not in ("full", LITERT_PROFILE) else set()
        label = ", ".join(value for part, value in setup._asdict().items() if part in parts and value)
        tallies[setup.target].append(_tally(results, setup, setups[setup]) | {"label": label})
    tallies[LITERT_GPU] = tallies[LITERT_GPU] or list(_tallies_of_conversions(results))
    devices = {
        target: sorted({key.device for key in results.models if key.target == target} - {""})
        for target in tallies
    }
    return {"tallies": tallies, "devices": devices, "converted": bool(results.conversions)}


def _tally(results: Results, setup: Key, models: _Models) -> Widget:
    faults = {
        name: next(((key, fault) for key in keys if (fault := _fault(results.models[key]))), None)
        for name, keys in models.items()
    }
    short = {name: found for name, found in faults.items() if found}
    tally = {"total": len(models), "whole": len(models) - len(short), "precision": setup.precision}
    return tally | _after_convert(results, short, setup.precision if setup.target == LITERT_GPU else None)


def _tallies_of_conversions(results: Results) -> Iterator[Widget]:
    """In a run without `litert-gpu`. The converter tries each original there, if it has an adapter."""
    for precision in sorted({precision for _, precision in results.conversions}, reverse=True):
        models = {name: rows for (name, own), rows in results.conversions.items() if own == precision}
        measured = any(row["before_measured"] for rows in models.values() for row in rows)
        short = {
            name: (Key.of(rows[0])._replace(device=""), _fault_before(rows))
            for name, rows in models.items()
            if _fault_before(rows)
        }
        tally = {"total": len(models), "whole": len(models) - len(short) if measured else None}
        yield tally | _after_convert(results, short, precision) | {"label": precision, "precision": precision}


def _after_convert(results: Results, short: Mapping[str, tuple[Key, str]], precision: str | None) -> Widget:
    """Sorts the models that fall short by what their conversions in that precision came to."""
    found: dict[str, list[Widget]] = {"proved": [], "predicted": [], "left": []}
    for name, (key, fault) in short.items():
        rows = results.conversions.get((name, precision or ""), [])
        statuses = {row["status"] for row in rows}
        model = results.link(key) | {"value": name}
        if "converted" in statuses and statuses <= {*WHOLE_STATUSES}:
            is_proved = all(row["after_measured"] and row["after_outcome"] == "right" for row in rows)
            files = list(dict.fromkeys(file for row in rows for file in results.converted_files(row)))
            found["proved" if is_proved else "predicted"].append(model | {"files": files})
        else:
            after = ", ".join(sorted(filter(None, statuses)))
            found["left"].append(model | {"note": fault + f"; conversion: {after}" * bool(after)})
    return dict(found)


def _fault(model: ModelRow) -> str:
    """Why it does not count as running wholly and correctly; empty if it does."""
    if model["status"] not in AGREEING_STATUSES:
        return model["status"] or "unknown"
    if model["gpu_ops"] is None or model["gpu_ops"] != model["total_ops"]:
        on_gpu = "some" if model["gpu_ops"] is None else model["gpu_ops"]
        return f"{on_gpu} of {model['total_ops']} ops on the GPU"
    return "" if model["status"] in _CORRECT else model["status"]


def _fault_before(rows: Sequence[ConversionRow]) -> str:
    for row in rows:
        if not row["before_measured"]:
            return "not measured"
        if row["before_outcome"] != "right":
            return row["before_outcome"] or "not measured"
        if row["before_gpu_ops"] != row["before_total_ops"]:
            return f"{row['before_gpu_ops']} of {row['before_total_ops']} ops on the GPU"
    return ""
