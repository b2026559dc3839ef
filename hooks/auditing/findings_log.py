"""An audit's verdicts and findings, on their way to the client. Only the findings are kept here."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable

from opscope.hooks.auditing.results import Finding, Unchecked, Update, Verdict
from opscope.hooks.ops.record import Record

_MARGINAL = 1.5
"""A result that is wrong by less than this many allowances seldom explains anything else."""


class FindingsLog:
    def __init__(self, emit: Callable[[Update], None]) -> None:
        self._emit = emit
        self._update = Update()
        self._numbers = itertools.count()
        self._standing: dict[int, bool] = {}  # Whether each is marginal.
        self._folded: dict[Hashable, int] = {}
        self._notes: set[str] = set()

    def verdict(self, record: Record, score: float | None, reason: str = "", detail: str = "") -> Verdict:
        verdict = Verdict(
            record.name, record.op, record.phase, record.step, record.module, record.file, record.line, score
        )
        self._update.verdicts.append(verdict)
        if score is None:
            self._update.unchecked.append(Unchecked(record.name, record.op, reason, detail))
        return verdict

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._update.notes.append(text)

    def fold(self, key: Hashable, verdict: Verdict, finding: Callable[[], Finding]) -> None:
        """Reports a finding the first time that `key` is met, and `verdict` as a repeat of it afterwards."""
        if key in self._folded:
            self.repeat(self._folded[key], verdict)
        else:
            self._folded[key] = self.new_number()
            self.report(self._folded[key], finding())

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

    def flush(self, latest: Record | None = None) -> None:
        update, self._update = self._update, Update()
        update.last_op = f"{latest.name} at {latest.file}:{latest.line}" if latest else ""
        self._emit(update)

    def _reorder(self) -> None:
        """Each op is judged from its own inputs, so no finding is the victim of a later one."""
        self._update.standing = sorted(self._standing, key=lambda number: (self._standing[number], number))
