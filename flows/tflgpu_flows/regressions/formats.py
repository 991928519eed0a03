"""A comparison as text. Names and messages come from files, so each format disarms them in its own way."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from xml.etree import ElementTree

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tflgpu_flows.progress import plain
from tflgpu_flows.regressions.changes import Change, Comparison
from tflgpu_flows.regressions.groups import Group, Groups, counted
from tflgpu_flows.results.rows import Key

_JSON_VERSION = 1
_Cell = Sequence[str]  # Its lines.
_Section = tuple[str, Sequence[str], list[Sequence[_Cell]]]  # A title, the columns and the rows.


def as_json(comparison: Comparison) -> str:
    """`regressions` has an item for each key. `new` and `standing` have the same items, in groups."""
    groups = Groups(comparison)
    fields = {
        "version": _JSON_VERSION,
        "tripped": comparison.tripped,
        "summary": groups.summary,
        "series": comparison.series,
        "head": comparison.head,
        "base": comparison.base,
        "new": list(map(_group_fields, groups.new)),
        "standing": list(map(_group_fields, groups.standing)),
        "regressions": [_change_fields(change) for group in groups.regressions for change in group.changes],
        "fixes": list(map(_change_fields, comparison.fixes)),
        "accepted": list(map(_change_fields, comparison.accepted)),
        "context": list(map(asdict, comparison.context)),
        "notes": comparison.notes,
        "pinned": comparison.pinned,
    }
    return json.dumps(fields, indent=1)


def _change_fields(change: Change) -> dict[str, str]:
    return change.key._asdict() | {
        name: getattr(change, name) for name in ("kind", "before", "after", "message", "since")
    }


def _group_fields(group: Group) -> dict[str, object]:
    key = group.changes[0].key
    return {
        "model": key.model,
        "signature": key.signature,
        "kind": group.kind,
        "variants": group.variants,
        "since": group.since,
        "worsened": group.worsened,
        "changes": list(map(_change_fields, group.changes)),
    }


def as_table(comparison: Comparison, width: int = 200) -> str:
    console = Console(file=(text := io.StringIO()), width=width, color_system=None, force_jupyter=False)
    for line in (headline(comparison), *comparison.notes):
        console.print(Text(plain(line)), soft_wrap=True)
    for title, names, rows in _sections(comparison):
        columns = (Column(name, overflow="fold", no_wrap=name == "kind") for name in names)
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*(Text("\n".join(map(plain, cell))) for cell in row))
        console.print(f"\n{title}", table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def as_markdown(comparison: Comparison) -> str:
    blocks = [f"## {headline(comparison, code_span)}", *map(code_span, comparison.notes)]
    for title, names, rows in _sections(comparison):
        cells = (["<br>".join(map(_cell, cell)) for cell in row] for row in rows)
        lines = (f"| {' | '.join(row)} |" for row in (names, ["---"] * len(names), *cells))
        blocks += [f"### {title}", "\n".join(lines)]
    return "\n\n".join(blocks)


def as_junit(comparison: Comparison) -> str:
    """One test case per key, so that a CI server can follow a model from night to night."""
    failed, accepted = _by_key(comparison.regressions), _by_key(comparison.accepted)
    keys = sorted({*comparison.keys, *failed, *accepted})
    counts = {
        "tests": len(keys),
        "failures": len(failed),
        "errors": 0,
        "skipped": len(accepted.keys() - failed),
    }
    attributes = {"name": plain(comparison.series)} | {name: str(count) for name, count in counts.items()}
    suites = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(suites, "testsuite", attributes)
    for key in keys:
        name = plain(_case_name(key))
        case = ElementTree.SubElement(suite, "testcase", classname=attributes["name"], name=name)
        if changes := failed.get(key) or accepted.get(key):
            message = plain("; ".join(change.message for change in changes))
            result = ElementTree.SubElement(case, "failure" if key in failed else "skipped", message=message)
            if key in failed:
                result.set("type", ",".join(change.kind for change in changes))
            result.text = "\n".join(
                plain(f"{each.kind}, since {each.since}: {each.message}") for each in changes
            )
    ElementTree.SubElement(suite, "system-out").text = as_table(comparison)
    ElementTree.indent(suites)
    content: bytes = ElementTree.tostring(suites, "us-ascii", xml_declaration=True)  # Fits any locale.
    return content.decode()


def headline(comparison: Comparison, quote: Callable[[str], str] = str) -> str:
    groups, series, head = Groups(comparison), quote(comparison.series), quote(comparison.head)
    if comparison.base is None and not comparison.tripped:
        return f"{series}: {head} is the first complete run, so there is nothing to compare it with"
    counts = [groups.summary]
    if groups.fixes:
        counts.append(counted(len(groups.fixes), "fix", "fixes"))
    if groups.accepted:
        counts.append(f"{len(groups.accepted)} accepted")
    base = f", against {'the pinned ' * comparison.pinned}{quote(comparison.base)}" if comparison.base else ""
    return f"{series}: {'; '.join(counts)} (run {head}{base})"


def _sections(comparison: Comparison) -> Iterator[_Section]:
    def model(group: Group) -> _Cell:
        return [group.name, *(f"({each})" for each in group.variants.split("; ") if each)]

    def since(group: Group) -> _Cell:
        if group.worsened:
            return [group.since, "worse in this run"]
        return ["this run" if group.is_new else group.since]

    groups = Groups(comparison)
    listed = {
        "New regressions": groups.new,
        "Standing regressions": groups.standing,
        "Accepted": groups.accepted,
        "Fixes": groups.fixes,
    }
    for title, own in listed.items():
        if own:
            rows: list[Sequence[_Cell]] = [
                (model(each), [each.kind], list(map(str, each.details)), since(each)) for each in own
            ]
            yield title, ("model", "kind", "change", "since"), rows
    if comparison.context:
        rows = [
            ([f"{each.model}: {each.what}".removeprefix(": ")], [each.before], [each.after])
            for each in comparison.context
        ]
        yield "What else changed", ("what", "before", "after"), rows


def _case_name(key: Key) -> str:
    if not key.model:
        return key.device or "(the run)"
    details = ", ".join(filter(None, key[1:]))
    return f"{key.model} ({details})" if details else key.model


def code_span(text: str) -> str:
    """Only a code span keeps a forge from making links and mentions."""
    text = plain(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def _cell(text: str) -> str:
    """A backslash of the text must not cancel the one that escapes a bar."""
    return code_span(text).replace(r"\|", r"\x5c|").replace("|", r"\|")


def _by_key(changes: Iterable[Change]) -> dict[Key, list[Change]]:
    grouped = defaultdict(list)
    for change in changes:
        grouped[change.key].append(change)
    return grouped
