"""The result of comparing two traces."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from opscope.client.comparison.divergence import Pair, Status
from opscope.client.comparison.findings import verdict_of
from opscope.client.comparison.operands import VISIBLE
from opscope.client.report import wording
from opscope.client.report.report import Report
from opscope.client.report.view import Row, State, View
from opscope.hooks.auditing.results import Finding, Outcome, Unchecked
from opscope.hooks.ops.record import Record


class Difference(NamedTuple):
    """How one record of A differs from its partner in B, in the result that differs most."""

    record: str
    partner: str
    step: int
    module: str
    status: Status
    error: float | None = None
    """The norm of the difference over the larger norm. Infinite if they differ in shape, NaN or Inf."""
    cosine: float | None = None
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    estimated: bool = False
    """Whether the figures are from summaries. The largest errors are then lower bounds."""


class Unmatched(NamedTuple):
    record: str
    side: str
    """`A` or `B`: the trace that has it."""
    op: str
    step: int
    module: str
    file: str
    line: int


class Comparison(Report):
    """A report whose findings are the places where two traces begin to differ."""

    def __init__(
        self,
        names: tuple[str, str],
        findings: list[Finding],
        pairs: list[Pair],
        unmatched: list[tuple[int, str, Record]],
        notes: list[str],
        unseen: dict[str, str],
        stopped: str | None,
        module_types: dict[str, str],
    ) -> None:
        """Each unmatched record comes with the number of pairs that ran before it, and its side."""
        self.records: list[Difference] = [_difference(pair) for pair in pairs]
        """One for each pair of records, in A's execution order."""
        self.unmatched: list[Unmatched] = [
            Unmatched(r.name, side, r.op, r.step, r.module, r.file, r.line) for _, side, r in unmatched
        ]
        verdicts = [verdict_of(pair.a, row.error) for pair, row in zip(pairs, self.records, strict=True)]
        unchecked = [
            Unchecked(pair.a.name, pair.a.op, pair.remark) for pair in pairs if pair.status == "unchecked"
        ]
        outcome = Outcome(findings, verdicts, unchecked, notes, unseen=unseen, module_types=module_types)
        super().__init__(outcome, stopped=stopped)
        self._names = names
        self._remarks = [pair.remark for pair in pairs]
        self._unmatched = [
            (order - 0.5, Row(verdict_of(record), "unmatched", f"only in {side}"))
            for order, side, record in unmatched
        ]

    def _json(self) -> dict[str, Any]:
        shared = super()._json()
        kept = "complete", "checked", "findings", "notes", "stopped", "unseen", "unchecked"
        return {
            "a": self._names[0],
            "b": self._names[1],
            **{key: shared[key] for key in kept},
            "unmatched": [record._asdict() for record in self.unmatched],
            "records": [record._asdict() for record in self.records],
        }

    def _view(self) -> View:
        remarks = []
        for side in "AB":
            if ops := [record.op for record in self.unmatched if record.side == side]:
                remarks.append((f"Only in {side}", wording.tally(ops)))
        statuses = Counter(record.status for record in self.records)
        if first := next((record for record in self.records if record.status == "amplifies"), None):
            grown = f"past {VISIBLE:.0%} in {wording.count(statuses['amplifies'], 'record')}"
            where = f"{first.record} in {first.module}" if first.module else first.record
            remarks.append(("Amplified", f"rounding differences grow {grown}, first in {where}"))
        scope = f"{wording.count(self.checked, 'record')} compared"
        for count, what in (
            (statuses["inherits"], "inherit a difference"),
            (statuses["amplifies"], "amplify rounding"),
            (len(self.unmatched), "unmatched"),
        ):
            if count:
                scope += f", {count:,} {what}"
        shared = super()._view()
        return View(
            title=f"A: {self._names[0]} · B: {self._names[1]}",
            headline=f"{self._sum_of_findings()}; {scope}",
            tone="partial" if remarks and shared.tone == "good" else shared.tone,
            findings=shared.findings,
            remarks=[*remarks, *shared.remarks],
            rows=self._rows,
            score="relative error",
            figures=("cosine", "max abs", "max rel"),
            lower_bounds=("max abs", "max rel"),
            has_steps=shared.has_steps,
            module_types=shared.module_types,
        )

    def _rows(self) -> Iterator[Row]:
        rows = list(self._unmatched)
        for order, (verdict, record) in enumerate(zip(self._outcome.verdicts, self.records, strict=True)):
            state, text = _SHOWN[record.status]
            figures = record.cosine, record.max_abs_error, record.max_rel_error
            row = Row(verdict, state, text + self._remarks[order], figures, record.status, record.estimated)
            rows.append((order, row))
        return (row for _, row in sorted(rows, key=lambda item: item[0]))


_SHOWN: dict[Status, tuple[State, str]] = {
    "agrees": ("fine", ""),
    "amplifies": ("fine", "amplifies rounding"),
    "begins": ("finding", "the difference begins here"),
    "inherits": ("inherits", "inherits from "),
    "unchecked": ("unchecked", ""),
}


def _difference(pair: Pair) -> Difference:
    names = pair.a.name, pair.b.name, pair.a.step, pair.a.module, pair.status
    if pair.result is None:
        return Difference(*names)
    apart = pair.result.distance
    return Difference(*names, apart.error, apart.cosine, apart.max_abs, apart.max_rel, apart.estimated)
