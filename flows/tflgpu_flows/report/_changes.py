"""The gate's findings, as the pages list them."""

from collections.abc import Iterable, Sequence

from tflgpu_flows.regressions.groups import Group
from tflgpu_flows.report._results import Results
from tflgpu_flows.report.widgets import Column, Widget, table

_MESSAGE_LENGTH = 400


def changes_table(results: Results, name: str, groups: Iterable[Group], page: int = 5) -> Widget:
    states = name == "regressions"

    def row(group: Group) -> list[object]:
        since = {"value": results.groups.began(group), "note": "worse in this run" * group.worsened}
        model = results.link(group.changes[0].key) | {"value": group.name, "note": group.variants}
        lines = (str(detail)[:_MESSAGE_LENGTH] for detail in group.details)
        return [model, state([group]) if states else None, group.kind, "\n".join(lines), since]

    columns = [
        Column("Model", "name"),
        Column("State", "badge", facet=True, optional=True),
        Column("Kind", facet=True),
        Column("What changed", "prose"),
        Column("Since", "time", "UTC"),
    ]
    return table(name, columns, map(row, groups), page=page)


def state(regressions: Sequence[Group]) -> Widget | None:
    """A badge for the most pressing of them."""
    if any(group.is_new for group in regressions):
        return {"value": "new", "tone": "bad"}
    return {"value": "standing", "tone": "caution"} if regressions else None
