"""The gate's findings as people count them: a change once, however many of a model's variants show it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tflgpu_flows.regressions.changes import Change, Comparison, Kind
from tflgpu_flows.regressions.variants import Detail, Variants, variant_order


@dataclass(frozen=True)
class Group:
    """The changes of one kind that began in one run, in one model."""

    name: str
    variants: str  # As in `opencl, full and classic, fp16`.
    kind: Kind
    since: str
    is_new: bool  # Whether it began in the head run, or got worse there.
    worsened: bool
    details: tuple[Detail, ...]  # One for each distinct message.
    changes: tuple[Change, ...]

    @property
    def label(self) -> str:
        return f"{self.name} ({self.variants})" if self.variants else self.name


class Groups:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        changes = (*comparison.regressions, *comparison.fixes, *comparison.accepted)
        self.variants = Variants({*comparison.keys, *(change.key for change in changes)})
        regressions = self._grouped(comparison.regressions)
        self.new = [group for group in regressions if group.is_new]
        standing = (group for group in regressions if not group.is_new)
        self.standing = sorted(standing, key=lambda group: group.since, reverse=True)
        self.accepted, self.fixes = self._grouped(comparison.accepted), self._grouped(comparison.fixes)

    @property
    def regressions(self) -> list[Group]:
        """The latest first."""
        return self.new + self.standing

    @property
    def summary(self) -> str:
        """As in `nothing new; 4 still stand since 2026-01-02`."""
        new = counted(len(self.new), "new regression")
        if not self.standing:
            return new if self.new else "no regressions"
        days = [self._start(group.since, "%Y-%m-%d") for group in self.standing]
        stand = f"{len(days)} still stand{'s' * (len(days) == 1)}{', the oldest' * (days[0] != days[-1])}"
        return f"{new if self.new else 'nothing new'}; {stand} since {days[-1]}"

    def began(self, group: Group) -> str:
        """The start of the first run that showed it, in UTC."""
        return self._start(group.since, "%Y-%m-%d %H:%M")

    def _grouped(self, changes: Iterable[Change]) -> list[Group]:
        alike = defaultdict(list)
        for change in changes:
            subject = change.key[:2] if change.key.model else change.key
            alike[subject, change.kind, change.since, change.worsened].append(change)
        return [self._group(sorted(own, key=lambda each: variant_order(each.key))) for own in alike.values()]

    def _group(self, changes: Sequence[Change]) -> Group:
        first = changes[0]
        return Group(
            name=first.key.name or first.key.device or "(the run)",
            variants=self.variants.name(change.key for change in changes if change.key.model),
            kind=first.kind,
            since=first.since,
            is_new=first.worsened or first.since == self._comparison.head,
            worsened=first.worsened,
            details=self.variants.details((change.key, change.message) for change in changes),
            changes=tuple(changes),
        )

    def _start(self, run_id: str, form: str) -> str:
        start = self._comparison.starts.get(run_id)
        return format(start, form) if start else run_id


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
