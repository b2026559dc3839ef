"""What `audit` and `compare` do with a report: accept known findings, write its files, print its verdict."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.client.errors import CLEAN, FINDINGS, UsageError
from opscope.hooks.printable import printable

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


def output_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


class ReportFiles:
    """Made before the work, so that a wrong path is refused at once. It overwrites none of `inputs`."""

    def __init__(self, arguments: argparse.Namespace, inputs: list[str]) -> None:
        from opscope.client.report.baseline import Accepted

        self._json: Path | None = arguments.json
        self._html: Path | None = arguments.html
        self._accepted = None if arguments.accept is None else Accepted(arguments.accept)
        taken = {Path(path).resolve() for path in inputs}
        for path in filter(None, (self._json, self._html)):
            if path.resolve() in taken:
                raise UsageError(
                    f"{path} is named twice, and a report would overwrite it; choose another file"
                )
            if path.is_dir():
                raise UsageError(f"{path} is a folder; give the name of a file")
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                raise UsageError(f"{path} can't be written; choose another file")
            taken.add(path.resolve())

    def deliver(self, report: Report, repros: Sequence[Path] = ()) -> int:
        """Gives the exit status."""
        from opscope.client.cli.console import console
        from opscope.client.report.wording import listing

        if self._accepted:
            report = report.accept(self._accepted)
        try:  # The files come first, since the reader of a pipe may have left.
            if self._json:
                report.save_json(self._json)
            if self._html:
                report.save_html(self._html)
        finally:
            console().print(report)
        if written := [str(path) for path in (self._html, self._json, *repros) if path]:
            console().print(printable(f"Wrote {listing(written)}"), style="dim")
        return FINDINGS if report.new else CLEAN
