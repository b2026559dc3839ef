"""A report's records as data, from which the page's script draws only what is in view."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import starmap
from typing import Any

from opscope.client.report import wording
from opscope.client.report.view import Row, View
from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.results import Finding, Location


def rows_of_findings(findings: Sequence[Finding], rows: Sequence[Row]) -> list[list[int]]:
    """For each finding, the positions of the rows that show it, its own first."""
    named: dict[tuple[str, int], list[int]] = defaultdict(list)
    for position, row in enumerate(rows):
        named[row.verdict.record, row.verdict.step].append(position)

    def row_of(record: Location, rank: int | None) -> int | None:
        # The two sides of a comparison use the same names for different records.
        def likeness(position: int) -> tuple[bool, bool]:
            verdict, state = rows[position].verdict, rows[position].state
            return (verdict.module, verdict.line) == (record.module, record.line), state != "fine"

        namesakes = named.get((record.record, record.step), ())
        return max((n for n in namesakes if rows[n].verdict.rank in (None, rank)), key=likeness, default=None)

    found = (dict.fromkeys(starmap(row_of, wording.records_of(finding))) for finding in findings)
    return [[position for position in positions if position is not None] for positions in found]


def packed(view: View, rows: Sequence[Row]) -> dict[str, Any]:
    """What `scripts/records.js` unpacks. Each text that repeats is replaced by its position in `texts`."""
    texts: dict[str, int] = {}
    places: dict[tuple[str, int], str] = {}
    table = []
    for row in rows:
        verdict = row.verdict
        if (verdict.file, verdict.line) not in places:
            places[verdict.file, verdict.line] = wording.place(verdict)
        place = places[verdict.file, verdict.line]
        shared = verdict.module, verdict.module_type, place, row.state, row.status, row.remark
        score = math.inf if (verdict.score or 0) >= HIGHEST_SCORE else verdict.score
        table.append(
            [
                verdict.record,
                verdict.step,
                verdict.rank,
                *(texts.setdefault(text, len(texts)) for text in shared),
                int(row.estimated),
                *map(_short, (score, *row.figures)),
            ]
        )
    return {
        "score": view.score,
        "limit": view.limit,
        "figures": view.figures,
        "lower_bounds": view.lower_bounds,
        "statuses": sorted({row.status or row.state for row in rows}),
        "estimated": any(row.estimated for row in rows),
        "module_types": list(view.module_types.items()),
        "texts": list(texts),
        "rows": table,
    }


def _short(number: float | None) -> float | str | None:
    if number is None or math.isnan(number):
        return None
    # Seven digits, because a cosine is all nines before that.
    return float(f"{number:.7g}") if math.isfinite(number) else "inf"
