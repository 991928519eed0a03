"""The page that answers: how is each model doing?"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tflgpu_core.options import LITERT_PROFILE
from tflgpu_flows.report._changes import state
from tflgpu_flows.report._results import Results
from tflgpu_flows.report.widgets import Column, Widget, latency_note, ratio, status, table
from tflgpu_flows.results.rows import Key
from tflgpu_flows.results.statuses import falls_short

_SPARK_POINTS = 30


def models_page(results: Results) -> dict[str, Any]:
    groups = defaultdict(list)
    for key in results.models:
        groups[key._replace(profile="")].append(key)
    setups = [name for name in results.varying if name != "profile"]
    # A column of coverage for each profile, unless every row has just one. `litert-gpu` shares the first.
    ours = [name for name in results.profiles if name != LITERT_PROFILE]
    profiles = ["", *ours[1:]] if len(ours) > 1 else [""]
    columns = [
        Column("Model", "name"),
        *(Column(name.capitalize(), facet=True) for name in setups),
        Column("Status", "badge", facet=True),
        Column("Regression", "badge", optional=True),
        *(Column("Ops on GPU", "share", name and f"{name} profile") for name in profiles),
        Column("Error", "error", "relative L2"),
        Column("Latency", "number", "ms"),
        Column("CPU", "number", "ms"),
        Column("Ratio", "number", "× CPU", optional=True),
        Column("History", "spark", "latency, ms", optional=True),
    ]

    def is_failing(keys: list[Key]) -> bool:
        return any(falls_short(results.models[key]) for key in keys)

    def urgency(keys: list[Key]) -> tuple[bool, ...]:
        regressions = results.regressions(*keys)
        return any(group.is_new for group in regressions), is_failing(keys), bool(regressions)

    ordered = sorted(groups.values(), key=urgency, reverse=True)
    tests: dict[str, Callable[[list[Key]], object]] = {
        "failing": is_failing,
        "regressed": lambda keys: results.regressions(*keys),
    }
    subsets = {name: [at for at, keys in enumerate(ordered) if test(keys)] for name, test in tests.items()}
    rows = (_row(results, keys, setups, profiles) for keys in ordered)
    return {"models": table("models", columns, rows, page=100, subsets=subsets)}


def _row(results: Results, keys: list[Key], setups: list[str], profiles: list[str]) -> list[Any]:
    """The first profile speaks for the model, unless only another fails or has regressed."""
    key = max(keys, key=lambda key: (falls_short(results.models[key]), bool(results.regressions(key))))
    regressions = results.regressions(*keys)
    kinds = ", ".join(dict.fromkeys(group.kind for group in regressions))
    model, latency = results.models[key], results.latency.get(key, {})
    badge = status(model)
    if key.profile not in (results.profiles[0], LITERT_PROFILE):
        badge["note"] = f"under {key.profile} {badge['note']}".strip()
    by_profile = {other.profile: other for other in keys} | {"": keys[0]}
    error, role = results.errors.get(key, (None, "output"))
    kernels = latency.get("cpu_kernel_set") or "xnnpack"
    points = results.history.comparable_latencies(key)[-_SPARK_POINTS:]
    return [
        results.link(key) | {"note": ", ".join(filter(None, model["tags"] or []))},
        *(getattr(key, name) for name in setups),
        badge,
        (regressed := state(regressions)) and regressed | {"note": kinds},
        *(_coverage(results, by_profile.get(name)) for name in profiles),
        {"value": error, "note": "" if role == "output" else "worst op"},
        {"value": latency.get("median_ms"), "note": latency_note(key, model) if latency else None},
        {"value": latency.get("cpu_median_ms"), "note": "" if kernels.endswith("xnnpack") else kernels},
        latency.get("median_over_cpu"),
        {"value": points[-1] / points[0], "points": points} if len(points) > 1 else None,
    ]


def _coverage(results: Results, key: Key | None) -> Widget | None:
    if key is None or (model := results.models[key])["gpu_ops"] is None:
        return None
    share = ratio(model["gpu_ops"], model["total_ops"])
    return results.link(key) | {"value": share, "note": f"{model['gpu_ops']} of {model['total_ops']}"}
