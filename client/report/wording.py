"""The sentences of a report, which the terminal, the HTML page and a repro share."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from pathlib import Path

from opscope.client.report.explanation import explanation_facts
from opscope.hooks.auditing.results import Finding, Location, Unchecked, Worst
from opscope.hooks.ops.input_names import with_names
from opscope.hooks.printable import printable

_ROLES = {
    "output": "output {}",
    "changed": "input {} afterwards",
    "grad_input": "gradient of input {}",
    "memory": "memory of input {}",
}
_LISTED = 4


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def figure(value: float) -> str:
    """A multiple or a ratio, to three digits."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def percent(share: float, *, estimated: bool = False) -> str:
    """An estimate deserves one digit."""
    if estimated:
        return f"about {percent(float(f'{share:.1g}'))}"
    return f"{figure(100 * share)}%" if share >= 1e-4 else f"{share:.1e}"


def listing(words: Sequence[str], most: int = _LISTED, separator: str = ", ") -> str:
    return separator.join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def tally(ops: Iterable[str]) -> str:
    """Each op with how often it occurs, the commonest first."""
    return listing([f"{op} ({times:,})" for op, times in Counter(ops).most_common()], most=6)


def by_reason(unchecked: Iterable[Unchecked]) -> dict[str, list[Unchecked]]:
    groups = defaultdict(list)
    for record in unchecked:
        groups[record.reason].append(record)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def records_of(finding: Finding) -> list[tuple[Location, int | None]]:
    """Those that show the finding, its own first, each with its rank."""
    own = [(record, finding.rank) for record in (finding, *finding.repeats)]
    return [*own, *((record, record.rank) for record in finding.also_in)]


def title(record: Location, *, with_step: bool = False) -> str:
    """The record, its module and its step. Step 0 is named only `with_step`."""
    text = record.record + (f" in {record.module}" if record.module else "")
    if isinstance(record, Finding) and record.module and record.module_type:
        text += f" ({record.module_type})"
    return text + (f", step {record.step}" if record.step or with_step else "")


def place(record: Location) -> str:
    return f"{short_path(record.file)}:{record.line}" if record.file else ""


def short_path(file: str) -> str:
    """From the working directory if the file is under it."""
    path = Path(file)
    return str(path.relative_to(os.getcwd()) if path.is_relative_to(os.getcwd()) else path)


def source_line(finding: Finding) -> str:
    return dict(finding.source).get(finding.line, "").strip()


def dedented(source: Sequence[tuple[int, str]]) -> list[tuple[int, str]]:
    """Numbered lines without the indentation that they share, or the blank ones at their ends."""
    indents = {number: len(text) - len(text.lstrip()) for number, text in source if text.strip()}
    kept = range(min(indents), max(indents) + 1) if indents else ()
    return [(number, text[min(indents.values()) :]) for number, text in source if number in kept]


def message(finding: Finding) -> str:
    return with_names(finding.message, finding.input_names)


def facts(finding: Finding) -> list[tuple[str, str]]:
    """The details of a finding, each with a label."""
    rows = []
    if finding.inputs or finding.outputs:
        rows.append(("tensors", _tensors(finding)))
    if finding.worst:
        rows.append(("worst", with_names(_element(finding.worst, finding.kind), finding.input_names)))
    if finding.rule:
        rows.append(("rule", finding.rule))
    if finding.excess is not None:
        rows.append(("error", f"{figure(finding.excess)} times its allowance"))
    if len(finding.lines) > 1:
        rows.append(("lines", listing(list(map(str, finding.lines)), most=8)))
    if finding.stage:
        rows.append(("stage", finding.stage))
    if finding.kernels:
        rows.append(("kernel", listing(finding.kernels)))
    rows += [("fixed by", remedy) for remedy in finding.remedies]
    rows += explanation_facts(finding)
    if len(finding.ranks) > 1:
        rows.append(
            ("ranks", f"{listing([*map(str, finding.ranks)], most=8)}; shown for rank {finding.rank}")
        )
    elif finding.ranks:
        rows.append(("rank", str(finding.rank)))
    if repeats := finding.repeats:
        titles = listing([title(each) for each in repeats], most=2, separator="; ")
        rows.append(("repeats", f"{len(repeats):,}: {titles}"))
    return rows


def describe(finding: Finding) -> str:
    """A finding as plain text."""
    lines = [f"{finding.kind}: {title(finding)}", message(finding)]
    if finding.file:
        lines.append(f"{place(finding)}  {source_line(finding)}")
    lines += [f"{label:8} {text}" for label, text in facts(finding)]
    return "\n  ".join(printable(line.rstrip()) for line in lines)


def _tensors(finding: Finding) -> str:
    taken, given = (
        [f"{dtype}{list(shape)}" for shape, dtype in tensors] for tensors in (finding.inputs, finding.outputs)
    )
    if 1 < len(taken) <= _LISTED:
        names = chain(finding.input_names, repeat(""))
        taken = [f"{name}: {text}" if name else text for text, name in zip(taken, names, strict=False)]
    arrow = "-> gradients" if finding.phase == "backward" else "->"
    return f"{listing(taken) or 'none'} {arrow} {listing(given) or 'none'}"


def _element(worst: Worst, kind: str) -> str:
    got, expected = _told_apart(worst.got, worst.expected)
    values = f"A has {expected}, B has {got}" if kind == "diverged" else f"got {got}, expected {expected}"
    if kind == "nonfinite" and not math.isfinite(worst.expected):
        values = got
    at = f" at {list(worst.index)}" if worst.index else ""
    return f"{_ROLES[worst.role].format(worst.position)}{at}: {values}"


def _told_apart(first: float, second: float) -> tuple[str, str]:
    """Both numbers, with two digits past the first one in which they differ."""
    same = next((n for n in range(1, 16) if f"{first:.{n}g}" != f"{second:.{n}g}"), 4)
    digits = max(6, same + 2)
    return f"{first:.{digits}g}", f"{second:.{digits}g}"
