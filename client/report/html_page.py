"""The page of an audit, a comparison or a watch: its findings, its own sections, and its records."""

from __future__ import annotations

from collections.abc import Sequence

from opscope.client.report import wording
from opscope.client.report.explanation import next_step
from opscope.client.report.frame import Card, Heading, framed
from opscope.client.report.records_data import packed, rows_of_findings
from opscope.client.report.view import View

_MOST_CARDS = 200
_UNFOLDED = 3
_ASSETS = (
    "styles/records.css",
    "scripts/records.js",
    "scripts/search.js",
    "scripts/tree.js",
    "scripts/plot_scales.js",
    "scripts/plot_drawing.js",
    "scripts/plot.js",
    "scripts/plot_input.js",
    "scripts/selection.js",
    "scripts/explorer.js",
)


def page(view: View) -> str:
    rows, findings = list(view.rows()), [finding for finding, _ in view.findings]
    shown_in = rows_of_findings(findings, rows)
    cards = [_card(view, index, positions) for index, positions in enumerate(shown_in[:_MOST_CARDS])]
    records = packed(view, rows)
    records["findings"] = [
        {"kind": finding.kind, "card": cards[index].id if index < len(cards) else None, "rows": positions}
        for index, (finding, positions) in enumerate(zip(findings, shown_in, strict=True))
    ]
    left_out = len(findings) - len(cards)
    return framed(
        "report.html",
        Heading(view.title, view.headline, view.tone, view.remarks, view.aside),
        cards,
        [*_ASSETS, *(name for section in view.sections for name in section.assets)],
        view=view,
        records=records,
        left_out=wording.count(left_out, "finding") if left_out else "",
    )


def _card(view: View, index: int, rows: Sequence[int]) -> Card:
    (finding, known), number = view.findings[index], index + 1
    links = [("Show among the records", f"record={rows[0]}")] if rows else []
    if len(rows) > 1:
        links.append((f"Show its {len(rows):,} records", f"search=finding+{number}"))
    return Card(
        id=f"finding-{number}",
        kind=finding.kind,
        label=f"{number} · {finding.kind}",
        title=wording.title(finding, with_step=view.has_steps),
        message=wording.message(finding),
        facts=wording.facts(finding) + next_step(finding),
        links=links,
        known=known,
        unfolded=index < _UNFOLDED and not known,
        place=wording.place(finding),
        source=wording.dedented(finding.source),
        blamed={finding.line, *finding.lines},
    )
