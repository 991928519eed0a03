"""The page that answers: what can ship, and is anything worse than last time?"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from tflgpu_core.options import LITERT_PROFILE, OPENCL
from tflgpu_flows.regressions.variants import Variants, variant_order
from tflgpu_flows.report._changes import changes_table
from tflgpu_flows.report._results import Results
from tflgpu_flows.report._shipping import shipping_section
from tflgpu_flows.report.widgets import Column, Widget, status, table, tone
from tflgpu_flows.results.rows import Key, ModelRow, setup_of
from tflgpu_flows.results.statuses import STATUSES, explain_status, fails, falls_short, severity

_SPARK_POINTS, _MESSAGE_LENGTH = 30, 400


def overview_page(results: Results) -> dict[str, Any]:
    run, comparison = results.run, results.comparison
    groups = results.groups
    started, finished = run["started_at"], run["finished_at"]
    return {
        "base": next((other for other in results.series.runs if other["run_id"] == comparison.base), None),
        "comparison": comparison,
        "shipping": shipping_section(results),
        "groups": groups,
        # No new one is left for a second page.
        "regressions": changes_table(results, "regressions", groups.regressions, max(10, len(groups.new))),
        "fixes": changes_table(results, "fixes", groups.fixes),
        "accepted": changes_table(results, "accepted", groups.accepted),
        "context": table(
            "context",
            [
                Column("What"),
                Column("Model", optional=True),
                Column("Before", "prose"),
                Column("After", "prose"),
            ],
            ([one.what, one.model, one.before, one.after] for one in comparison.context),
            page=10,
        ),
        "failures": _failures(results, "failures", results.models),
        "unfinished": _unfinished(results),
        "statuses": _statuses(results),
        "failing": sum(map(fails, results.models.values())),
        "of_peer": sum(falls_short(model) and not fails(model) for model in results.models.values()),
        "total": sum(not model["advisory"] for model in results.models.values()),
        "passed": {
            target: [
                model["status"] == "passed" for key, model in results.models.items() if key.target == target
            ]
            for target in results.targets
        },
        **_figures(results),
        "devices": _devices(results),
        "libraries": run["libraries"],
        "minutes": (finished - started).total_seconds() / 60 if started and finished else None,
    }


def _failures(results: Results, name: str, models: Mapping[Key, ModelRow]) -> Widget:
    """A row for each model and way of failing. Those of another run have no page to link to."""

    def row(keys: list[Key]) -> list[Any]:
        first, link = models[keys[0]], results.link(keys[0]) if models is results.models else {}
        lines = (
            str(detail)[:_MESSAGE_LENGTH]
            for detail in variants.details((key, _cause(models[key])) for key in keys)
        )
        return [
            link | {"value": keys[0].name, "note": variants.name(keys)},
            status(first),
            first["stage"],
            "\n".join(lines),
        ]

    variants, alike = Variants(models), defaultdict(list)
    for key, model in models.items():
        if falls_short(model):
            alike[key.name, model["stage"], *status(model).values()].append(key)
    columns = [Column("Model", "name"), Column("Status", "badge", facet=True), Column("Stage")]
    rows = (row(sorted(keys, key=variant_order)) for keys in alike.values())
    return table(name, [*columns, Column("Cause", "prose")], rows, page=10)


def _cause(model: ModelRow) -> str:
    return (model["diagnosis_message"] if model["diagnosis_cause"] else explain_status(model)) or ""


def _unfinished(results: Results) -> dict[str, Any] | None:
    if not (run := results.series.unfinished):
        return None
    models = results.store.by_key(ModelRow, run["run_id"])
    return {
        "stored": len(models),
        "pending": sum(bool(model["pending"]) for model in models.values()),
        "failing": sum(map(falls_short, models.values())),
        "failures": _failures(results, "failures-so-far", models),
    }


def _statuses(results: Results) -> Widget:
    def kind(model: ModelRow) -> tuple[str, str, bool]:
        name = model["status"] or ""
        return name, tone(model), name == model["expected_status"] != "passed"

    counts = Counter((kind(model), key.profile) for key, model in results.models.items())
    kinds = sorted({one for one, _ in counts}, key=lambda one: (one[1] != "bad", severity(one[0]), one))
    rows = (
        [
            {"value": name, "tone": own, "note": "As the zoo expects" if expected else _meaning(name)},
            *(counts[(name, own, expected), profile] for profile in results.profiles),
        ]
        for name, own, expected in kinds
    )
    columns = [Column(setup_of(profile), "count", "results") for profile in results.profiles]
    return table("statuses", [Column("Status", "badge"), *columns], rows)


def _meaning(name: str) -> str:
    return STATUSES.get(name, "").partition(";")[0]


def _figures(results: Results) -> dict[str, Any]:
    """Each figure's latest values. The last is the shown run's, and is None if that has none."""
    last = len(results.history.runs) - 1
    recent = range(max(0, last + 1 - _SPARK_POINTS), last + 1)

    def values(rows: Any, column: str) -> list[float | None]:
        known = rows.set_index("position")[column].dropna().to_dict()
        return [known.get(position) for position in recent]

    by_target, by_profile, by_device = map(
        results.history.summary, (["target"], ["profile"], ["device", "profile"])
    )
    leading = {*results.profiles[:1], LITERT_PROFILE}  # A mean over several would describe none of them.
    places = {
        (key.target != OPENCL, key.device, key.profile) for key in results.models if key.profile in leading
    }
    of_device = {
        (device, profile): by_device[(by_device.device == device) & (by_device.profile == profile)]
        for _, device, profile in sorted(places)
    }
    return {
        "pass_rate": {t: values(by_target[by_target.target == t], "pass_rate") for t in results.targets},
        "over_cpu": {
            device: (values(rows, "over_cpu"), values(rows, "beside_cpu")[-1])
            for device, rows in of_device.items()
        },
        "coverage": {p: values(by_profile[by_profile.profile == p], "coverage") for p in results.profiles},
    }


def _devices(results: Results) -> list[tuple[str, str]]:
    return [
        (
            "Device",
            f"{name} ({row['device_kind'] or 'unknown kind'}), driver {row['driver_version'] or 'unknown'}",
        )
        for name, row in results.devices.items()
    ]
