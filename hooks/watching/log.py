"""What the audits of a watch add up to. However many there are, it keeps the records of only a few."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from opscope.hooks.auditing.ranks.merge import merged
from opscope.hooks.auditing.results import Finding, Location, Outcome, Verdict, source_around
from opscope.hooks.frameworks.training import Entry
from opscope.hooks.ops.op import Site
from opscope.hooks.ops.traits import plain_name

UNEXPLAINED = "backward"
"""The op of a finding on a NaN or Inf that no replay has traced to its op."""
_MOST_REPEATS = 1000


@dataclass(slots=True)
class Course:
    """How a watched run went, apart from what its audits found."""

    steps: int = 0
    """How many were checked."""
    audits: int = 0
    spikes: int = 0
    overflows: int = 0
    """Steps that a gradient scaler skipped."""
    nonfinite: int = 0
    """Steps with a NaN or Inf that no scaler caught."""
    halted: str = ""
    """Why the watch ended the run, if it did."""
    events: list[dict[str, Any]] = field(default_factory=list)
    """The latest spikes and faults, each with its `step` and `what` it was."""
    norms: dict[str, Any] = field(default_factory=dict)


class WatchLog:
    def __init__(self, init: str | None) -> None:
        self._own = Outcome(init=init)
        self._findings: dict[Hashable, Finding] = {}
        self._kept: list[Outcome] = []
        self._latest: list[Outcome] = []
        self._gaps: set[tuple[str, str]] = set()

    def note(self, text: str) -> None:
        if text not in self._own.notes:
            self._own.notes.append(text)

    def unseen(self, what: str, advice: str) -> None:
        self.note(what)
        self._own.unseen[what] = advice

    def add(self, audit: Outcome, first: bool = False) -> list[Finding]:
        """Gives the findings that no earlier audit had. With `first`, they are listed before those."""
        new = {key: finding for finding in audit.findings if (key := _key(finding)) not in self._findings}
        for finding in audit.findings:
            if earlier := self._findings.get(_key(finding)):
                repeats = (*earlier.repeats, _verdict(finding), *finding.repeats)[:_MOST_REPEATS]
                self._findings[_key(finding)] = replace(earlier, repeats=repeats)
        self._findings = new | self._findings if first else self._findings | new
        for what, advice in audit.unseen.items():
            self.unseen(what, advice)
        # Collectives and replicas are judged between ranks that audit the same steps, and these may not.
        records = replace(audit, findings=[], contributions=[], snapshots=[], last_op="")
        gaps = {(record.op, record.reason) for record in audit.unjudged}
        if new or gaps - self._gaps:
            self._kept.append(records)
            self._latest = []
        else:
            self._latest = [records]
        self._gaps |= gaps
        self._own.device = audit.device or self._own.device
        return list(new.values())

    def outcome(self) -> Outcome:
        whole = merged(dict(enumerate([self._own, *self._kept, *self._latest])), ranked=False)
        whole.findings = list(self._findings.values())
        return whole


def in_step(audit: Outcome, step: int) -> Outcome:
    """The recorder of a replay counts from 0."""

    def moved(verdicts: Iterable[Verdict]) -> list[Verdict]:
        return [replace(verdict, step=step) for verdict in verdicts]

    findings = [replace(each, step=step, repeats=tuple(moved(each.repeats))) for each in audit.findings]
    return replace(audit, findings=findings, verdicts=moved(audit.verdicts))


def finding_at(entry: Entry, phase: str) -> Finding:
    site: Site = entry.site
    return Finding(
        entry.op, entry.op, phase, entry.step, site.module, site.file, site.line, "nonfinite", entry.message,
        module_type=site.module_type, source=source_around(site.file, site.line),
    )  # fmt: skip


def is_explanation(finding: Finding) -> bool:
    """Whether it names an op that gave a NaN or Inf."""
    gave_one = finding.kind == "nonfinite" or (finding.kind == "wrong" and finding.excess is None)
    return gave_one and finding.op != UNEXPLAINED


def _key(finding: Finding) -> Hashable:
    where = () if finding.kind == "wrong" else (finding.file, finding.line)
    return finding.kind, plain_name(finding.op), finding.phase, where


def _verdict(finding: Finding) -> Verdict:
    return Verdict(**{each.name: getattr(finding, each.name) for each in fields(Location)})
