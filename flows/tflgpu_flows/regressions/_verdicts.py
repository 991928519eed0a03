"""Regressions of a model's status and of the peer's."""

from collections.abc import Iterator
from functools import partial
from typing import cast

from tflgpu_flows.regressions.changes import Finding
from tflgpu_flows.regressions.history import History, Seen
from tflgpu_flows.results.rows import Key, ModelRow
from tflgpu_flows.results.statuses import AGREEING_STATUSES, FAILING_STATUSES, explain_status, fails, severity


def status_findings(history: History) -> Iterator[Finding]:
    debuts: dict[tuple[str, ...], int] = {}  # When each model first had each status on each target.
    for key, track in history.tracks.items():
        position, seen = next(iter(track.items()))
        subject = key.model, key.signature, key.target, seen.status
        debuts[subject] = min(position, debuts.get(subject, position))
    for key, row in history.head_rows.items():
        observed: list[tuple[int, Seen | None]] = list(history.tracks[key].items())
        position, seen = next(iter(history.tracks[key].items()))
        if before := _verified_before(history, key, seen):
            observed.insert(0, before)
        elif history.first < position == debuts[key.model, key.signature, key.target, seen.status]:
            observed.insert(0, (history.first, None))
        for finding in history.follow(key, "status", observed, _status_is_worse, partial(_status_texts, row)):
            if finding.state != "fix" or _is_mended(finding, row):
                yield finding


def _verified_before(history: History, key: Key, first: Seen) -> tuple[int, Seen] | None:
    """No other precision or device explains these statuses, and only for `cpu_only` another profile."""
    if first.status not in ("no_reference", "cpu_only"):
        return None
    position, other = history.forerunner(key, same_profile=first.status == "cpu_only") or (0, None)
    seen = other and history.tracks[other][position]
    return (position, seen) if seen and seen.status in AGREEING_STATUSES else None


def peer_findings(history: History) -> Iterator[Finding]:
    """Of the peer, only a worse status, the first op on the CPU and a lost device count."""
    for key, row in history.head_rows.items():
        if row["advisory"]:
            observed = history.tracks[key].items()
            yield from history.follow(key, "peer", observed, _peer_is_worse, partial(_peer_texts, row))
    ran = [
        (position, any(key.target == run["config"]["peer"] for key in models) or bool(run["adapter"]))
        for position, (run, models) in enumerate(zip(history.runs, history.models, strict=True))
        if models and run["config"].get("peer")
    ]
    yield from history.follow(Key(), "peer", ran, lambda before, now: before and not now, _adapter_texts)


def _status_is_worse(before: Seen | None, now: Seen | None) -> bool:
    """None stands for the time before a model was added."""
    if now is not None and before is None:
        return fails(cast(ModelRow, now._asdict()))
    if now is None or before is None or now.status == now.expected_status:
        return False
    moved = now.status in FAILING_STATUSES and now.status != before.status
    return moved or severity(now.status) > severity(before.status)


def _is_mended(finding: Finding, row: ModelRow) -> bool:
    """A return to an earlier way of failing is no fix."""
    return not fails(row) and finding.change.before != finding.change.after


def _status_texts(row: ModelRow, before: Seen | None, _: Seen | None) -> tuple[str, str, str]:
    cause = (
        ""
        if (row["status"] == "passed" and not fails(row)) or not row["message"]
        else f": {explain_status(row)}"
    )
    if before is None:
        return "absent", row["status"], f"a new model, with the status {row['status']}{cause}"
    return before.status, row["status"], f"went from {before.status} to {row['status']}{cause}"


def _peer_rank(seen: Seen) -> tuple[int, bool]:
    """An op on the CPU weighs the same whether or not others are on the GPU."""
    status = "passed" if seen.status in ("cpu_only", "no_reference") else seen.status
    return severity(status), status not in FAILING_STATUSES and seen.gpu_ops != seen.total_ops


def _peer_is_worse(before: Seen, now: Seen) -> bool:
    return _peer_rank(now) > _peer_rank(before)


def _peer_texts(row: ModelRow, before: Seen, now: Seen) -> tuple[str, str, str]:
    old, new = (f"{seen.status}{' with ops on the CPU' * _peer_rank(seen)[1]}" for seen in (before, now))
    cause = f"{now.gpu_ops} of {now.total_ops} ops on the GPU" if now.status == "passed" else row["message"]
    return old, new, f"the peer went from {old} to {new}" + (f": {cause}" if cause else "")


def _adapter_texts(_: bool, ran: bool) -> tuple[str, str, str]:
    if ran:
        return "no adapter", "ran", "the peer has an adapter again"
    return "ran", "no adapter", "the peer was asked for, but found no adapter"
