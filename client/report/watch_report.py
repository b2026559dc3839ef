"""The result of a watch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opscope.client.report import json_form, wording
from opscope.client.report.report import Report
from opscope.client.report.view import Section, View
from opscope.hooks.auditing.results import Outcome
from opscope.hooks.watching.log import UNEXPLAINED, Course, is_explanation

_NO_STEP = (
    "nothing was checked: no backward pass ran on this thread. A watch follows PyTorch's training steps; "
    "audit any other code"
)
_NO_OP = "the op that made a NaN or Inf is not known"
_ASSETS = ("styles/norms.css", "scripts/norms.js")


class WatchReport(Report):
    def __init__(self, outcome: Outcome, course: Course, stopped: str = "") -> None:
        """`outcome` is that of all the ranks, and `course` one rank's."""
        # A rank that was only handed a NaN has nothing to add to the rank that made it.
        origins = {finding.rank for finding in outcome.findings if is_explanation(finding)}
        findings = [
            each for each in outcome.findings if each.op != UNEXPLAINED or not origins - {None, each.rank}
        ]
        outcome = replace(outcome, findings=findings, unseen=dict(outcome.unseen))
        if any(finding.op == UNEXPLAINED for finding in findings):
            outcome.unseen[_NO_OP] = "Audit the run itself at that step, with --steps"
        stopped = stopped or course.halted or ("" if course.steps else _NO_STEP)
        super().__init__(outcome, stopped=stopped or None)
        self._course = course
        self.norms: dict[str, Any] = course.norms
        """The loss, the gradient norm and each module's norms over time."""

    @property
    def checked(self) -> int:
        """How many steps had their loss and gradients checked."""
        return self._course.steps

    def _json(self) -> dict[str, Any]:
        course = self._course
        counts = {name: getattr(course, name) for name in ("audits", "spikes", "overflows", "nonfinite")}
        return {**super()._json(), "counts": counts, "events": course.events, "norms": self.norms}

    def _view(self) -> View:
        course, view = self._course, super()._view()
        summary = self._sum_of_findings()
        if course.halted and not (self.unseen or self._outcome.unjudged):  # Stopping there was the aim.
            summary = summary.removesuffix(", incomplete").removesuffix(" so far")
        scope = f"{wording.count(course.steps, 'step')} watched, {course.audits:,} audited"
        asides = (
            course.spikes and wording.count(course.spikes, "spike"),
            course.overflows and f"{wording.count(course.overflows, 'step')} skipped by a gradient scaler",
            course.nonfinite > 1 and f"{course.nonfinite:,} steps with a NaN or Inf",
        )
        content = json_form.strict({**self.norms, "events": course.events})
        return replace(
            view,
            title="Watch",
            headline=f"{summary}; {scope}",
            aside=", ".join(each for each in asides if each),
            has_steps=True,
            sections=[Section("norms.html", content, _ASSETS)] if self.norms.get("steps") else [],
        )
