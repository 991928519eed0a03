"""Prints docs/reference/ops.md from the support rules."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from tflgpu_core.ops.classic.table import COMMON_CHECKS, COMMON_NEEDS, STOCK_OPS
from tflgpu_core.ops.cpu_only import CPU_ONLY
from tflgpu_core.ops.registry import DEFINITIONS, OpDefinition
from tflgpu_core.ops.rules import COMMON_RULES, Rule

_PAGE = """\
# Supported ops

This page is generated from the support rules. To update it, run
`python -m tflgpu_core.planning.ops_page > docs/reference/ops.md`.

`full` runs {full} builtin ops. The stock delegate has {stock}, and `classic` runs {classic} of them.
A rule's sentence here is the reason that `tflgpu inspect` gives when the rule refuses an op.
[Profiles](profiles.md) explains the two columns and the partitioning that follows these rules.

## Rules for every op

Under both profiles:

{common}
- the shape of every input must be known at compile time

Under `classic` also:

{classic_common}

## Builtin ops

The rules under `classic` come on top of those under `full`. The stock delegate checks a rule marked *build*
only after it has taken the op, and then fails. A *hazard* refuses nothing: it marks where the stock delegate
may compute something else. An *exact* op [gives LiteRT's very bits](profiles.md#quantised-ops) on int8 and
uint8.

{builtin}

## Custom ops

You can [add your own](api.md#custom-ops).

{custom}

## Builtin ops that stay on the CPU

| Ops | Reason |
| --- | --- |
{cpu_only}
"""


def format_page() -> str:
    ours, stock = ({name for is_custom, name in table if not is_custom} for table in (DEFINITIONS, STOCK_OPS))
    return _PAGE.format(
        full=len(ours),
        stock=len(stock),
        classic=len(ours & stock),
        common="\n".join(_lines(COMMON_RULES, "- ")),
        classic_common="\n".join(_lines(COMMON_CHECKS, "- ") + _lines(COMMON_NEEDS, "- *build:* ")),
        builtin=_table(custom=False),
        custom=_table(custom=True),
        cpu_only="\n".join(f"| {_quoted(names)} | {reason} |" for reason, names in CPU_ONLY.items()),
    )


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _lines(rules: Iterable[Rule], prefix: str = "") -> list[str]:
    return [prefix + rule.sentence for rule in rules]


def _yes(definition: OpDefinition) -> str:
    return "**yes**, *exact*" if definition.exactly or definition.moves_data else "**yes**"


def _table(custom: bool) -> str:
    rows = ["| Op | `full` | `classic` |", "| --- | --- | --- |"]
    for key in sorted(key for key in {*DEFINITIONS, *STOCK_OPS} if key[0] == custom):
        definition, stock = DEFINITIONS.get(key), STOCK_OPS.get(key)
        full = [_yes(definition), *_lines(definition.rules)] if definition else ["no"]
        classic = ["no"]
        if stock:
            classic = ["**yes**" if definition else "no, for lack of a kernel", *_lines(stock.checks)]
            classic += _lines(stock.needs, "*build:* ") + _lines(stock.hazards, "*hazard:* ")
        rows.append(f"| `{key[1]}` | {'<br>'.join(full)} | {'<br>'.join(classic)} |")
    return "\n".join(rows)


if __name__ == "__main__":
    sys.stdout.buffer.write(format_page().encode())
