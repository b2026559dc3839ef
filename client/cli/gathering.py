"""What `test` and `sweep` share: each result goes into the journal as it arrives, however the run ends."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from opscope.client.cases.journal import Journal, K, R
from opscope.client.cases.result import Result
from opscope.client.cli.console import progress
from opscope.client.cli.outputs import FailedWrites
from opscope.client.errors import CLEAN, OpscopeError
from opscope.client.sweep.support import Support
from opscope.hooks.auditing.results import Finding

T = TypeVar("T", Result, Support)


def gather(
    journal: Journal[K, R],
    arrivals: Iterable[tuple[K, R, OpscopeError | None]],
    expected: int,
    action: str,
    totals: Callable[[Mapping[str, int]], str],
    conclude: Callable[[bool], None],
    failed: FailedWrites,
) -> int:
    """Gives the exit status that the requests' errors call for. `conclude` is told whether all arrived."""
    blame, complete = CLEAN, False
    journal.begin()
    try:
        with progress(action, journal.counts.total() + expected) as show:
            for row, result, error in arrivals:
                journal.add(row, result)
                if error:
                    blame = max(blame, error.exit_status)
                show(journal.counts.total(), totals(journal.counts))
        complete = True
    finally:
        for failure in journal.finish(complete=complete, keep_earlier=blame != CLEAN or not complete):
            failed.add(failure)
        conclude(complete)
        if not complete and journal.resumable:
            print("Add --resume to carry on.", file=sys.stderr)
        if not complete and failed.message:
            print(f"opscope: {failed.message}", file=sys.stderr)
    failed.check()
    return blame


def with_repro(
    result: T, finding: Finding | None, init: str | None, folder: Path | None, stem: str, failed: FailedWrites
) -> T:
    """Writes the finding's repro, if one is wanted. The result then names it, or says why there is none."""
    if not (folder and finding):
        return result
    from opscope.client.report.repro import NoRepro, write_repro

    try:
        path = write_repro(finding, folder, stem, device=str(result.device), init=init)
    except (NoRepro, OSError) as reason:
        if isinstance(reason, OSError):
            failed.add(reason)
        return replace(result, message=f"{result.message}\nIt has no repro: {reason}.")
    return replace(result, repro=str(path))
