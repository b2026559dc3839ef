"""A report as a short verdict for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.text import Text

from opscope.client.report import wording
from opscope.client.report.explanation import next_step
from opscope.client.report.glossary import Glossary
from opscope.client.report.view import View
from opscope.hooks.auditing.results import Finding
from opscope.hooks.printable import printable

_STYLES = {"bad": "bold red", "partial": "bold yellow", "good": "bold green"}
_IN_FULL = 8
"""Later findings take one line each."""
_MOST = 40


def verdict(view: View) -> list[Text]:
    """The lines of the verdict. The last one sums it up, because that is where the eye lands."""
    lines: list[Text] = []
    glossary = Glossary()
    new_first = sorted(enumerate(view.findings, 1), key=lambda item: item[1][1])
    advised = next((finding for _, (finding, _) in new_first if next_step(finding)), None)
    for shown, (number, (finding, known)) in enumerate(new_first[:_MOST]):
        kind = (f"{finding.kind} (known)", "bold yellow") if known else (finding.kind, "bold red")
        heading = _line(f"{number}. ", kind, ": ", (wording.title(finding, with_step=view.has_steps), "bold"))
        if known or shown >= _IN_FULL:
            lines.append(heading + _line("  ", (wording.place(finding), "cyan")))
        else:
            lines += [heading, *_details(finding, glossary, finding is advised), Text()]
    if len(new_first) > _MOST:
        lines.append(_line(f"... and {wording.count(len(new_first) - _MOST, 'more finding')}, in the JSON"))
    if view.aside:
        lines.append(_line((view.aside, "dim")))
    lines += [_line((f"{label}: ", "yellow"), text) for label, text in view.remarks]
    if view.findings:
        lines += term_lines(glossary.new_in(*(text for _, text in view.remarks), view.headline))
    return [*lines, _line((view.headline, _STYLES[view.tone]))]


def styled(view: View) -> Text:
    return Text("\n").join(verdict(view))


def term_lines(terms: Iterable[tuple[str, str]], indent: str = "") -> Iterator[Text]:
    return (Text(f"{indent}({term}: {meaning})", "dim") for term, meaning in terms)


def _details(finding: Finding, glossary: Glossary, advises: bool) -> Iterator[Text]:
    message, facts = (
        wording.message(finding),
        wording.facts(finding) + (next_step(finding) if advises else []),
    )
    yield _line("   ", message)
    if finding.file:
        code = wording.source_line(finding)
        yield _line("   ", (wording.place(finding), "cyan"), f"  {code}" if code else "")
    for label, text in facts:
        yield _line("   ", (f"{label:8} ", "dim"), text)
    yield from term_lines(glossary.of_finding(finding.kind, message, facts), "   ")


def _line(*parts: str | tuple[str, str]) -> Text:
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((printable(text), style) for text, style in styled))
