"""What the terminal shows of a run of cases."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from opscope.client.cases.result import Result, table_label, tally
from opscope.client.jobs.measure import duration
from opscope.client.report.explanation import ADVICE
from opscope.client.report.glossary import Glossary
from opscope.client.report.terminal import term_lines
from opscope.client.report.wording import count, listing
from opscope.hooks.printable import printable

_STYLES = {"pass": "green", "fail": "bold red", "error": "bold magenta", "skip": "yellow"}
_STYLES["unchecked"] = "yellow"
_MOST_GROUPS = 25
_MOST_LINES = 4


def summary(results: Sequence[Result], seconds: float, complete: bool) -> Iterator[Text]:
    """The times, then what did not pass with the worst last, where the eye lands, then the totals."""
    several_tables = len({result.table for result in results}) > 1
    names = {
        id(result): printable(f"{table_label(result)}: {result.name}" if several_tables else result.name)
        for result in results
    }
    timed = [result for result in results if result.median is not None]
    width = max((len(names[id(result)]) for result in timed), default=0)
    for result in timed:
        times = f"{duration(result.median or 0):>8}  IQR {duration(result.iqr or 0):>8}"
        yield Text(f"{names[id(result)]:{width}}  {times}  {printable(result.device or '')}")

    groups: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.message:
            groups["unchecked" if result.unchecked else result.status][result.message].append(result)
    glossary = Glossary()
    for status in ("pass", "skip", "unchecked", "error", "fail"):
        for message, alike in list(groups[status].items())[:_MOST_GROUPS]:
            who = listing([names[id(result)] for result in alike])
            yield Text.assemble((f"{status.upper():5}", _STYLES[status]), " ", (who, "bold"))
            most = None if alike[0].explanation else _MOST_LINES
            lines = message.splitlines()[:most] + [f"repro: {r.repro}" for r in alike if r.repro]
            yield from (Text(f"      {printable(line)}") for line in lines)
            if status == "fail":
                yield from term_lines(glossary.new_in(*lines), " " * 6)
        if rest := sum(map(len, list(groups[status].values())[_MOST_GROUPS:])):
            yield Text(f"{status.upper():5} and {rest:,} more: --json, --csv and --junit list them all")

    if any(result.status == "fail" and not result.explanation for result in results):
        yield Text(ADVICE, "dim")
    counts = tally(results)
    devices = len({(result.host, result.device) for result in results if result.device})
    tone = next((status for status in ("fail", "error", "pass") if counts[status]), "skip")
    line = f"{totals(counts)} in {seconds:.1f} s on {count(devices, 'device')}"
    yield Text(line, _STYLES[tone]) if complete else Text(f"Stopped early: {line} so far", _STYLES["skip"])


def totals(counts: Mapping[str, int]) -> str:
    words = {"pass": "passed", "fail": "failed", "skip": "skipped", "unchecked": "ran unchecked"}
    parts = [f"{counts[key]:,} {word}" for key, word in words.items() if counts[key] or key == "pass"]
    if counts["error"]:
        parts.append(count(counts["error"], "error"))
    return ", ".join(parts)
