"""The page that answers: what should we fix first?"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tflgpu_core.options import LITERT_GPU, LITERT_PROFILE
from tflgpu_core.planning.analysis import KEPT_ON_CPU, SWITCHED_OFF
from tflgpu_flows.report._results import Results
from tflgpu_flows.report.widgets import Column, Widget, chart, table, trace
from tflgpu_flows.results.reasons import KNOCK_ON
from tflgpu_flows.results.rows import Key, OpRow, setup_of

Cause = tuple[str, ...]  # An op and a reason, or the op alone.
_Blocked = Mapping[Key, set[Cause]]

_UNKNOWN_SHAPE = re.compile(r"the shape of .* is known only at run time", re.DOTALL)
_PARTICULARS = (
    (_UNKNOWN_SHAPE, "the shape of a tensor is known only at run time"),
    (re.compile(r"""\btensor \d+(?: \((?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\))?"""), "a tensor"),
    (re.compile(r" of the \d+ \(see"), " (see"),
)
_BY_REQUEST = frozenset({KEPT_ON_CPU, SWITCHED_OFF})
_CHARTED = 12


def root_causes(refused: Iterable[OpRow]) -> set[Cause]:
    """Why a model is not wholly on the device, without what would pass with those causes.

    An op that the user keeps on the CPU would stay there after any fix, so it is no cause.
    """
    roots: set[Cause] = set()
    others: set[Cause] = set()
    kept = False
    for op, reasons in {(row["op"] or "", tuple(row["reasons"] or ())) for row in refused}:
        if _BY_REQUEST.intersection(reasons):
            kept = True
            continue
        starved = any(map(_UNKNOWN_SHAPE.match, reasons))
        for reason in map(_general, reasons):
            follows = KNOCK_ON.match(reason) or (starved and reason.endswith("known at compile time"))
            (others if follows else roots).add((op, reason))
    return roots if roots or kept else others


def blockers_page(results: Results) -> dict[str, Any]:
    plans: dict[tuple[str, ...], Key] = {}  # Precision and device do not change a plan.
    for key, model in results.models.items():
        if model["total_ops"] is not None and (
            results.refused[key] or model["gpu_ops"] == model["total_ops"]
        ):
            plans.setdefault(key[:3], key)
    profiles = sorted(results.profiles, key=lambda profile: profile != LITERT_PROFILE)
    setups = [
        _setup(results, name, [key for key in plans.values() if key.profile == name]) for name in profiles
    ]
    held = [{row[0]: row[1] for row in setup["by_op"]["rows"]} for setup in setups]
    top = sorted(
        {op for counts in held for op in counts}, key=lambda op: (-sum(each.get(op, 0) for each in held), op)
    )[:_CHARTED]
    bars = [
        trace(setup["name"], [counts.get(op, 0) for op in top], top, "bars")
        for setup, counts in zip(setups, held, strict=True)
        if counts
    ]
    return {
        "setups": setups,
        "predicted": _predicted(results),
        "ranking": chart({"title": "Models held back", "scale": "whole"}, {"scale": "category"}, bars),
    }


def _setup(results: Results, profile: str, keys: Sequence[Key]) -> dict[str, Any]:
    """Each target and profile has rules of its own, so it gets rankings and lists of models of its own."""
    reasons = {key: root_causes(results.refused[key]) for key in keys}
    ops = {key: {cause[:1] for cause in causes} for key, causes in reasons.items()}
    op, reason = Column("Op", "name"), Column("Reason", "prose")
    kept = [
        key
        for key in keys
        if any(_BY_REQUEST.intersection(row["reasons"] or ()) for row in results.refused[key])
    ]
    return {
        "name": setup_of(profile),
        "models": len(keys),
        "whole": sum(not results.refused[key] for key in keys),
        "kept": _links(results, kept),
        "by_op": _ranking(results, f"ops-{profile}", [op], ops),
        "by_reason": _ranking(results, f"reasons-{profile}", [op, reason], reasons),
    }


def _predicted(results: Results) -> Widget:
    """What the profile `litert` expects of the accelerator, in a run that did not measure it."""
    models = {} if LITERT_GPU in results.targets else results.models
    first = {key[:2]: key for key in reversed(models) if models[key]["litert_prediction"]}
    rows = (
        [results.link(key) | {"note": ""}, models[key]["litert_prediction"]]
        for key in reversed(first.values())
    )
    return table("predicted", [Column("Model", "name"), Column("Prediction", "prose")], rows, page=15)


def _ranking(results: Results, name: str, heads: Sequence[Column], blocked: _Blocked) -> Widget:
    held = defaultdict(list)
    for key, causes in blocked.items():
        for cause in causes:
            held[cause].append(key)
    counts = {cause: (len(keys), sum(len(blocked[key]) == 1 for key in keys)) for cause, keys in held.items()}
    columns = [Column(title, "count", "models") for title in ("Holds back", "Would complete")]
    rows = (
        [*cause, *counts[cause], _links(results, held[cause])]
        for cause in sorted(held, key=lambda cause: ([-count for count in counts[cause]], cause))
    )
    return table(name, [*heads, *columns, Column("Models", "links")], rows, page=10)


def _links(results: Results, keys: Sequence[Key]) -> list[Widget]:
    return [results.link(key) | {"note": ""} for key in sorted(keys)]


def _general(reason: str) -> str:
    for pattern, replacement in _PARTICULARS:
        reason = pattern.sub(replacement, reason)
    return reason
