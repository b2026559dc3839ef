"""What the commands that give a report do with it: accept known findings, write its files, print it."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.client.cli.outputs import FailedWrites, check_outputs, check_repro_folder, output_path
from opscope.client.errors import CLEAN, CLUSTER_AT_FAULT, FINDINGS, USER_AT_FAULT, OpscopeError
from opscope.hooks.files import has_content, is_stream, partial_name
from opscope.hooks.printable import printable
from opscope.hooks.ranks import rank_path

if TYPE_CHECKING:
    from opscope.client.report.report import Report


def add_report_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("the report")
    group.add_argument("--json", metavar="FILE", type=output_path, help="write the report as JSON")
    group.add_argument("--html", metavar="FILE", type=output_path, help="write it as one self-contained page")
    group.add_argument(
        "--accept",
        metavar="FILE",
        type=os.path.expanduser,
        help="an earlier JSON report: its findings are listed as known, and only new ones exit with 1",
    )
    return group


class ReportFiles:
    """Made before the work, so that a wrong path is refused at once. It overwrites none of `inputs`."""

    def __init__(
        self, arguments: argparse.Namespace, inputs: Iterable[str | None], repro: Path | None = None
    ) -> None:
        from opscope.client.report.baseline import Accepted

        self._json: Path | None = arguments.json
        self._html: Path | None = arguments.html
        self._repro, self._folder = repro, Path.cwd()
        self._baseline: str | None = arguments.accept
        self._accepted = None if self._baseline is None else Accepted(self._baseline)
        check_outputs([self._json, self._html], inputs)
        check_outputs([self._html], [self._baseline])
        check_repro_folder(repro)

    @contextlib.contextmanager
    def keeping_findings(self) -> Iterator[None]:
        """Delivers the report that an error or an interrupt carries, and lets the exception go on."""
        try:
            yield
        except (OpscopeError, KeyboardInterrupt) as error:
            if report := getattr(error, "report", None):
                try:
                    self.deliver(report)
                except OSError as failure:  # What stopped the run matters more, and sets the status.
                    print(f"opscope: {failure}", file=sys.stderr)
            raise

    def deliver(self, report: Report, *, strict: bool = False) -> int:
        """Gives the exit status."""
        from rich.text import Text

        from opscope.client.cli.console import console

        if self._accepted:
            report = report.accept(self._accepted)
        failed = FailedWrites()
        remarks = self._write(report, failed)  # The files come first, since a pipe's reader may have left.
        lines = [Text(printable(remark), "dim") for remark in remarks]
        # That a report is incomplete must be the last thing said.
        for part in (report, *lines) if report.complete else (*lines, report):
            console().print(part)
        failed.check()
        return self.status(report, strict=strict)

    def keep(self, report: Report) -> None:
        """Writes the report of a run that goes on, in case the run is killed. `deliver` says what fails."""
        report = report.accept(self._accepted) if self._accepted else report
        for path, save in ((self._html, report.save_html), (self._json, report.save_json)):
            if path and not is_stream(path := self._folder / path) and not self._is_baseline(path):
                with contextlib.suppress(OSError):
                    save(path)

    def name_for_rank(self, rank: int) -> None:
        self._json, self._html, self._repro = (
            path and (path if is_stream(path) else Path(rank_path(path, rank)))
            for path in (self._json, self._html, self._repro)
        )

    def status(self, report: Report, *, strict: bool = False) -> int:
        if (report.accept(self._accepted) if self._accepted else report).new:
            return FINDINGS
        if report.lost:
            return CLUSTER_AT_FAULT
        return USER_AT_FAULT if report.stopped or (strict and not report.complete) else CLEAN

    def _write(self, report: Report, failed: FailedWrites) -> list[str]:
        """Gives lines that say what was written, and what was left alone."""
        from opscope.client.report.wording import listing

        remarks: list[str] = []
        written: list[Path] = []
        repros: list[Path] = []
        if self._repro:
            with failed.noted():
                repros = report.save_repros(self._repro)
        for path, save in ((self._html, report.save_html), (self._json, report.save_json)):
            if path is None:
                continue
            if report.stopped and not (report.checked or report.findings) and has_content(path):
                remarks.append(f"Left {path} as it was, since this run checked nothing")
                continue
            if (report.stopped or report.lost) and self._is_baseline(path):
                remarks.append(f"Left the baseline {path} as it was, since this run is not whole")
                path = Path(partial_name(path))
            with failed.noted():
                save(path)
                written.append(path)
        if written or repros:
            remarks.append(f"Wrote {listing([*map(str, written + repros)])}")
        return remarks

    def _is_baseline(self, path: Path) -> bool:
        return self._baseline is not None and os.path.realpath(path) == os.path.realpath(
            self._folder / self._baseline
        )
