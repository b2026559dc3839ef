"""An audit's verdicts and findings as a stream of updates, and the outcome that those add up to.

The two ends may be in different processes. The writing end keeps next to nothing, so a crash loses nothing.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from opscope.hooks.auditing.digests import Contribution, Snapshot
from opscope.hooks.auditing.results import Finding, Outcome, Unchecked, Verdict
from opscope.hooks.ops.record import Record

_MARGINAL = 1.5
"""A result that is wrong by less than this many allowances seldom explains anything else."""


@dataclass(slots=True)
class Update:
    """What has changed in an `Outcome`. Findings go by a number, since a later op may clear one."""

    verdicts: list[Verdict] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unseen: dict[str, str] = field(default_factory=dict)
    bypassed: list[str] = field(default_factory=list)
    module_types: dict[str, str] = field(default_factory=dict)
    findings: dict[int, Finding] = field(default_factory=dict)
    repeats: list[tuple[int, Verdict]] = field(default_factory=list)
    standing: list[int] | None = None
    """The findings that hold now, in order. None if they are the same as before."""
    last_op: str = ""
    activity: str | None = None
    init: str | None = None
    contributions: list[Contribution] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)


class FindingsLog:
    def __init__(self, emit: Callable[[Update], None]) -> None:
        self._emit = emit
        self._update = Update()
        self._numbers = itertools.count()
        self._standing: dict[int, bool] = {}  # Whether each is marginal.
        self._folded: dict[Hashable, int] = {}
        self._notes: set[str] = set()
        self.checked = self.verdicts = 0

    def verdict(
        self, record: Record, score: float | None, reason: str = "", detail: str = "", share: float = 1
    ) -> Verdict:
        verdict = Verdict.at(record, score, share=share)
        self._update.verdicts.append(verdict)
        self.verdicts += 1
        if score is None:
            self._update.unchecked.append(Unchecked(record.name, record.op, reason, detail))
        else:
            self.checked += 1
        return verdict

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._update.notes.append(text)

    def unseen(self, what: str, advice: str) -> None:
        self.note(what)
        self._update.unseen[what] = advice

    def bypassed(self, op: str) -> None:
        self._update.bypassed.append(op)

    def module_types(self, types: dict[str, str]) -> None:
        self._update.module_types |= types

    def contribution(self, contribution: Contribution) -> None:
        self._update.contributions.append(contribution)

    def snapshot(self, snapshot: Snapshot) -> None:
        self._update.snapshots.append(snapshot)

    def fold(self, key: Hashable, verdict: Verdict, finding: Callable[[], Finding]) -> int:
        """Reports a finding the first time that `key` is met, and a repeat afterwards. Gives its number."""
        if key in self._folded:
            self.repeat(self._folded[key], verdict)
        else:
            self._folded[key] = self.new_number()
            self.report(self._folded[key], finding())
        return self._folded[key]

    def new_number(self) -> int:
        return next(self._numbers)

    def report(self, number: int, finding: Finding) -> None:
        self._update.findings[number] = finding
        self._standing[number] = finding.excess is not None and finding.excess < _MARGINAL
        self._reorder()

    def repeat(self, number: int, verdict: Verdict) -> None:
        self._update.repeats.append((number, verdict))

    def withdraw(self, number: int) -> None:
        self._update.findings.pop(number, None)
        del self._standing[number]
        self._reorder()

    def show(self, activity: str) -> None:
        """Tells at once what the audit is busy with, and all that it has found so far."""
        self._update.activity = activity
        self.flush()

    def flush(self, latest: Record | None = None) -> None:
        update, self._update = self._update, Update()
        update.last_op = f"{latest.name} at {latest.file}:{latest.line}" if latest else ""
        self._emit(update)

    def _reorder(self) -> None:
        """Each op is judged from its own inputs, so no finding is the victim of a later one."""
        self._update.standing = sorted(self._standing, key=lambda number: (self._standing[number], number))


class OutcomeBuilder:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.outcome = Outcome()
        """It grows in place. Its findings do not list their repeats yet."""
        self._findings: dict[int, Finding] = {}
        self._repeats: dict[int, list[Verdict]] = defaultdict(list)

    def apply(self, update: Update) -> None:
        outcome = self.outcome
        outcome.verdicts += update.verdicts
        outcome.unchecked += update.unchecked
        outcome.notes += update.notes
        outcome.unseen |= update.unseen
        outcome.module_types |= update.module_types
        outcome.bypassed += update.bypassed
        outcome.contributions += update.contributions
        outcome.snapshots += update.snapshots
        outcome.last_op = update.last_op or outcome.last_op
        outcome.init = update.init or outcome.init
        if update.activity is not None:
            outcome.activity = update.activity
        for number, verdict in update.repeats:
            self._repeats[number].append(verdict)
        if update.standing is not None:
            known = self._findings | update.findings
            self._findings = {number: known[number] for number in update.standing}
            outcome.findings[:] = self._findings.values()

    def finish(self) -> Outcome:
        """Gives each finding its repeats."""
        self.outcome.findings[:] = [
            replace(finding, repeats=tuple(self._repeats[n])) for n, finding in self._findings.items()
        ]
        return self.outcome
