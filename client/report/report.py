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

from opscope.client.report import coverage, json_form, wording
from opscope.client.report.audit_rows import audit_rows
from opscope.client.report.baseline import Accepted
from opscope.client.report.view import Row, View
from opscope.hooks.auditing.results import Finding, Outcome, Unchecked
from opscope.hooks.files import replacing, write_text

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
        """The report shares the outcome's lists, so it follows an audit that is still running."""
        self.findings: list[Finding] = outcome.findings
        """The likeliest root cause first, known ones included."""
        self.unchecked: list[Unchecked] = outcome.unchecked
        """The records that were not judged, each with its reason."""
        self.unseen: dict[str, str] = outcome.unseen
        """The regions that ran and have no records, each with advice."""
        self.bypassed: list[str] = outcome.bypassed
        """The ops that ran on the host's reference. Their records are among the unchecked."""
        self.notes: list[str] = outcome.notes
        self.device: str = outcome.device
        self.stopped = stopped
        """Why the run ended early, if it did."""
        self._outcome = outcome
        self._known: frozenset[int] = frozenset()

    @property
    def checked(self) -> int:
        """How many records were judged."""
        return self._outcome.checked

    @property
    def complete(self) -> bool:
        """Whether the run ended, no region went unseen, and every op that computes something was judged."""
        return bool(self.checked) and not (self.stopped or self.unseen or self._outcome.unjudged)

    @property
    def lost(self) -> list[Unchecked]:
        """The records that opscope itself failed to judge, as for a full disk or a dead reference process."""
        return self._outcome.lost

    @property
    def sampled(self) -> dict[str, Any] | None:
        """What a quick audit left out, and what it could therefore miss. None if nothing was left out."""
        return coverage.sampled_form(self._outcome)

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
        with replacing(path) as file:
            file.writelines(piece.encode() for piece in json_form.pieces(self._json()))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no other file and no network."""
        write_text(path, self._page())

    def save_repros(self, folder: str | os.PathLike[str], *, init: str | None = None) -> list[Path]:
        """Writes a standalone script for each finding, and gives their paths. A note names any that has none.

        The scripts first run the file `init`, which by default is the one that the worker ran. If one cannot
        be written, the others still are.
        """
        from opscope.client.report.repro import NoRepro, can_import, smallest_of, write_repro

        init = init or self._outcome.init
        paths, failures = [], []
        for number, finding in enumerate(self.findings, 1):
            stem = re.sub(r"\W+", "_", f"repro_{number}_{finding.record}", flags=re.ASCII)[:100]
            try:
                paths.append(write_repro(finding, Path(folder), stem, device=self.device or "cpu", init=init))
            except NoRepro as reason:
                self.notes = [*self.notes, f"Finding {number} has no repro: {reason}."]
            except OSError as error:
                failures.append(error)
            else:
                if finding.explanation and not smallest_of(finding):
                    self.notes = [
                        *self.notes,
                        f"Repro {number} holds the run's own tensors: no other call failed.",
                    ]
                if finding.evidence and not can_import(function := finding.evidence.call.function):
                    advice = "Define it at the top of a module, and name that in the script's FUNCTION."
                    self.notes = [*self.notes, f"Repro {number} can't import {function}. {advice}"]
        if failures:
            raise failures[0]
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
            "complete": self.complete,
            "stopped": self.stopped,
            "last_op": self._outcome.last_op or None,
            "checked": self.checked,
            "sampled": self.sampled,
            "findings": [json_form.finding_form(*marked) for marked in self._marked()],
            "bypassed": self.bypassed,
            "notes": self.notes,
            "unseen": [{"what": what, "advice": advice} for what, advice in self.unseen.items()],
            "unchecked": [asdict(record) for record in self.unchecked],
        }

    def _view(self) -> View:
        outcome = self._outcome
        remarks = coverage.gap_remarks(outcome)
        remarks += [("Note", note) for note in self.notes if note not in self.unseen]
        if self.stopped:
            remarks.append(("Stopped early", self.stopped))
        if outcome.last_op:
            remarks.append(("Last op", outcome.last_op))
        scope = f"{self.checked:,} of {wording.count(len(outcome.verdicts), 'record')} checked"
        if (ranks := len({verdict.rank for verdict in self._outcome.verdicts})) > 1:
            scope += f" on {ranks} ranks"
        elif self.device:
            scope += f" on {self.device}"
        return View(
            title="Audit",
            headline=f"{self._sum_of_findings()}; {scope}",
            tone="bad" if self.new else "good" if self.complete else "partial",
            findings=self._marked(),
            remarks=remarks,
            rows=self._rows,
            score="error / allowance",
            limit=1,
            aside=coverage.quiet_line(outcome),
            has_steps=any(verdict.step for verdict in outcome.verdicts),
            module_types=outcome.module_types,
        )

    def _sum_of_findings(self) -> str:
        number, noun = len(self.new), "new finding" if self._known else "finding"
        text = wording.count(number, noun) if number else f"No {noun}s"
        if self.sampled:
            text += " in a sample"
        if self._known:
            text += f", {len(self._known):,} known"
        if self.stopped:
            text += " so far"
        if not self.findings and not self.checked:
            text = "No verdict"
        if self.complete:
            return text
        gaps = coverage.gaps_in_short(self._outcome)
        return f"{text}, incomplete ({gaps})" if gaps else f"{text}, incomplete"

    def _rows(self) -> Iterator[Row]:
        return audit_rows(self._outcome, self.findings)
