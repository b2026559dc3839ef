"""The result of an audit."""

from __future__ import annotations

import copy
import html
import os
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from opscope.client.report import json_form, wording
from opscope.client.report.baseline import Accepted
from opscope.client.report.view import Row, View
from opscope.hooks.auditing.results import Finding, Outcome, Unchecked

if TYPE_CHECKING:
    from rich.console import RenderableType

R = TypeVar("R", bound="Report")


class Report:
    """What was found, what was checked and what could not be. It prints as the command's verdict.

    report = client.audit(train_step).accept("known.json")
    report.save_html("audit.html")
    assert not report.new, report
    """

    def __init__(self, outcome: Outcome, *, stopped: str | None = None) -> None:
        self.findings: list[Finding] = outcome.findings
        """The likeliest root cause first, known ones included."""
        self.checked: int = outcome.checked
        """How many records were judged."""
        self.unchecked: list[Unchecked] = outcome.unchecked
        """The others, each with its reason."""
        self.notes: list[str] = outcome.notes
        self.device: str = outcome.device
        self.stopped = stopped
        """Why the run ended early, if it did."""
        self._verdicts = outcome.verdicts
        self._last_op = outcome.last_op
        self._known: frozenset[int] = frozenset()

    @property
    def new(self) -> list[Finding]:
        """The findings that no accepted report lists."""
        return [finding for finding, known in self._marked() if not known]

    def accept(self: R, earlier: str | os.PathLike[str] | Accepted) -> R:
        """A copy in which the findings that an `earlier` JSON report lists too are known."""
        accepted = earlier if isinstance(earlier, Accepted) else Accepted(earlier)
        known = accepted.among(self.findings)
        report = copy.copy(self)
        report._known |= known
        if (gone := accepted.count - len(known)) and not self.stopped:
            report.notes = [*self.notes, f"{wording.count(gone, 'accepted finding')} did not occur."]
        return report

    def save_json(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json_form.dumps(self._json()), encoding="utf-8")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no other file and no network."""
        Path(path).write_text(self._page(), encoding="utf-8", errors="backslashreplace")

    def save_repros(self, folder: str | os.PathLike[str], *, init: str | None = None) -> list[Path]:
        """Writes a standalone script for each finding, and gives their paths. A note names any that has none.

        The scripts first run the file `init`, as the worker did.
        """
        from opscope.client.report.repro import NoRepro, can_import, write_repro

        paths = []
        for number, finding in enumerate(self.findings, 1):
            stem = re.sub(r"\W+", "_", f"repro_{number}_{finding.record}", flags=re.ASCII)[:100]
            try:
                paths.append(write_repro(finding, Path(folder), stem, device=self.device or "cpu", init=init))
            except NoRepro as reason:
                self.notes = [*self.notes, f"Finding {number} has no repro: {reason}."]
            else:
                if finding.evidence and not can_import(function := finding.evidence.call.function):
                    advice = "Define it at the top of a module, and name that in the script's FUNCTION."
                    self.notes = [*self.notes, f"Repro {number} can't import {function}. {advice}"]
        return paths

    def __repr__(self) -> str:
        from opscope.client.report.terminal import verdict

        return "\n".join(line.plain for line in verdict(self._view()))

    def __rich__(self) -> RenderableType:
        from opscope.client.report.terminal import styled

        return styled(self._view())

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and script stay apart from the notebook's.
        style = "width: 100%; height: 44rem; border: 0"
        return (
            f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self._page())}"></iframe>'
        )

    def _page(self) -> str:
        from opscope.client.report.html_page import page

        return page(self._view())

    def _marked(self) -> list[tuple[Finding, bool]]:
        return [(finding, position in self._known) for position, finding in enumerate(self.findings)]

    def _json(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "stopped": self.stopped,
            "last_op": self._last_op or None,
            "checked": self.checked,
            "findings": [json_form.finding_form(*marked) for marked in self._marked()],
            "notes": self.notes,
            "unchecked": [asdict(record) for record in self.unchecked],
        }

    def _view(self) -> View:
        remarks = [
            (f"Not checked ({reason})", wording.tally(record.op for record in records))
            for reason, records in wording.by_reason(self.unchecked).items()
        ]
        remarks += [("Note", note) for note in self.notes]
        if self.stopped:
            remarks.append(("Stopped early", self.stopped))
        if self._last_op:
            remarks.append(("Last op", self._last_op))
        scope = f"{self.checked:,} of {wording.count(len(self._verdicts), 'record')} checked"
        return View(
            title="Audit",
            headline=f"{self._sum_of_findings()}; {scope}{f' on {self.device}' * bool(self.device)}",
            tone="bad" if self.new else "partial" if self.stopped or not self.checked else "good",
            findings=self._marked(),
            remarks=remarks,
            rows=self._rows,
            score="error / allowance",
            limit=1,
        )

    def _sum_of_findings(self) -> str:
        if not self.findings and not self.checked:
            return "No verdict"
        number, noun = len(self.new), "new finding" if self._known else "finding"
        text = wording.count(number, noun) if number else f"No {noun}s"
        return text + f", {len(self._known):,} known" * bool(self._known) + " so far" * bool(self.stopped)

    def _rows(self) -> Iterator[Row]:
        reasons = {
            record.record: ": ".join(filter(None, (record.reason, record.detail)))
            for record in self.unchecked
        }
        blamed = {
            (record.record, record.step): f"{finding.kind}: finding {number}"
            for number, finding in enumerate(self.findings, 1)
            for record in wording.records_of(finding)
        }
        for verdict in self._verdicts:
            if remark := blamed.get((verdict.record, verdict.step)):
                yield Row(verdict, "finding", remark)
            elif verdict.score is None:
                yield Row(verdict, "unchecked", reasons.get(verdict.record, ""))
            else:
                yield Row(verdict, "fine")
