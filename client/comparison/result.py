"""The result of comparing two runs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from opscope.client.comparison.generation import Parting
from opscope.client.comparison.operands import VISIBLE
from opscope.client.report import wording
from opscope.client.report.report import Report
from opscope.client.report.view import Row, State, View
from opscope.hooks.auditing.results import Finding, Outcome, Unchecked, Verdict
from opscope.hooks.ops.record import Record

Status = Literal["agrees", "begins", "inherits", "amplifies", "unchecked"]
_WORTH_SHARING = 1e-3
"""A smaller error is no cost that anyone would want to cut."""


class Difference(NamedTuple):
    """How one record of A differs from its partner in B, in the result that differs most."""

    record: str
    partner: str
    """Empty where the runs split the work differently, so that no one record is."""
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


class Judged(NamedTuple):
    verdict: Verdict
    difference: Difference
    remark: str
    """The origin that it inherits from, or why it is unchecked."""


class Lone(NamedTuple):
    """A record that only one run has."""

    order: int
    """How many pairs ran before it."""
    side: str
    verdict: Verdict


@dataclass
class Compared:
    """A comparison so far."""

    names: tuple[str, str]
    module_types: dict[str, str]
    findings: list[Finding] = field(default_factory=list)
    records: list[Judged] = field(default_factory=list)
    unmatched: list[Lone] = field(default_factory=list)
    remarks: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unseen: dict[str, str] = field(default_factory=dict)
    stopped: str | None = None
    parting: Parting | None = None
    is_portioned: bool | None = None
    """Whether the first op to be blamed for a shape was asked for another. None if none was."""
    has_every_row: bool = False
    """Whether modules' results were compared, and the split run has every row of each."""
    added: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By module, the squared error that it adds to what it is handed."""
    _orders: dict[tuple[str, int], int] = field(default_factory=dict)
    """How many pairs came before each one at which a difference begins, on its rank."""

    def add_error(self, module: str, error: float, handed: float) -> None:
        """Independent errors add as squares."""
        if handed < error < float("inf"):
            self.added[module] += error**2 - handed**2

    def shares(self) -> dict[str, float]:
        """The largest first."""
        total = sum(self.added.values())
        return {module: part / total for module, part in Counter(self.added).most_common() if part}

    def has_paired(self, side: str, record: Record) -> bool:
        lone = ((each.side, each.verdict.record, each.verdict.step) for each in self.unmatched)
        is_by_op = any(each.difference.partner for each in self.records[:1])
        return is_by_op and (side, record.name, record.step) not in lone

    @contextmanager
    def of_rank(self, rank: int | None) -> Iterator[Compared]:
        """Gives one for a rank to fill, which then joins this. A finding that ranks share is folded."""
        own = self if rank is None else Compared(self.names, self.module_types, added=self.added)
        try:
            yield own
        finally:
            if rank is not None:
                self._join(own, rank)

    def _join(self, own: Compared, rank: int) -> None:
        known = {(each.record, each.step): each for each in self.findings}
        for finding in own.findings:
            first = known.get((finding.record, finding.step)) or replace(finding, rank=rank)
            known[finding.record, finding.step] = replace(first, ranks=(*first.ranks, rank))
        self._orders |= {
            (each.verdict.record, each.verdict.step): order
            for order, each in enumerate(own.records)
            if each.difference.status == "begins"
        }
        self.findings = sorted(known.values(), key=lambda each: self._orders.get((each.record, each.step), 0))
        self.unmatched += [each._replace(order=each.order + len(self.records)) for each in own.unmatched]
        self.records += [each._replace(verdict=replace(each.verdict, rank=rank)) for each in own.records]
        self.is_portioned = self.is_portioned or own.is_portioned


class Comparison(Report):
    """A report whose findings are the places where two runs begin to differ."""

    def __init__(self, compared: Compared) -> None:
        self.records: list[Difference] = [each.difference for each in compared.records]
        """One for each pair of records, or each tensor between modules, in execution order."""
        self.unmatched: list[Unmatched] = [
            Unmatched(r.record, side, r.op, r.step, r.module, r.file, r.line)
            for _, side, r in compared.unmatched
        ]
        self.shares: dict[str, float] = compared.shares()
        """Each module's share of the error that the forward passes add, the largest first."""
        verdicts = [each.verdict for each in compared.records]
        unchecked = [
            Unchecked(verdict.record, verdict.op, remark)
            for verdict, difference, remark in compared.records
            if difference.status == "unchecked"
        ]
        notes = list(dict.fromkeys(compared.notes))
        outcome = Outcome(
            compared.findings,
            verdicts,
            unchecked,
            notes,
            unseen=compared.unseen,
            module_types=compared.module_types,
        )
        super().__init__(outcome, stopped=compared.stopped)
        self._compared, self._names = compared, compared.names

    def _json(self) -> dict[str, Any]:
        shared = super()._json()
        parting = self._compared.parting
        kept = "complete", "checked", "findings", "notes", "stopped", "unseen", "unchecked"
        return {
            "a": self._names[0],
            "b": self._names[1],
            **{key: shared[key] for key in kept},
            "tokens": parting and parting.as_json(has_findings=bool(self.findings)),
            "shares": [{"module": module, "share": share} for module, share in self.shares.items()],
            "unmatched": (record._asdict() for record in self.unmatched),
            "records": (record._asdict() for record in self.records),
        }

    def _view(self) -> View:
        remarks = list(self._compared.remarks)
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
        tone = "partial" if remarks and shared.tone == "good" else shared.tone
        if len(self.shares) > 1 and sum(self._compared.added.values()) > _WORTH_SHARING**2:
            shares = [f"{module or 'the root'} ({share:.1%})" for module, share in self.shares.items()]
            shares = shares[: max(2, sum(share >= 0.01 for share in self.shares.values()))]
            remarks.append(("Shares of the error", wording.listing(shares, most=6)))
        return View(
            title=f"A: {self._names[0]} · B: {self._names[1]}",
            headline=f"{self._sum_of_findings()}; {scope}",
            tone=tone,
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
        rows = [
            (order - 0.5, Row(verdict, "unmatched", f"only in {side}"))
            for order, side, verdict in self._compared.unmatched
        ]
        for order, (verdict, record, remark) in enumerate(self._compared.records):
            state, text = _SHOWN[record.status]
            figures = record.cosine, record.max_abs_error, record.max_rel_error
            rows.append((order, Row(verdict, state, text + remark, figures, record.status, record.estimated)))
        return (row for _, row in sorted(rows, key=lambda item: item[0]))


_SHOWN: dict[Status, tuple[State, str]] = {
    "agrees": ("fine", ""),
    "amplifies": ("fine", "amplifies rounding"),
    "begins": ("finding", "the difference begins here"),
    "inherits": ("inherits", "inherits from "),
    "unchecked": ("unchecked", ""),
}
