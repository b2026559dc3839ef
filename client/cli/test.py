"""`opscope test`."""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich.text import Text

from opscope.client.cases.dispatch import Arrival, dispatch
from opscope.client.cases.journal import Journal
from opscope.client.cases.result import Result
from opscope.client.cases.selection import chosen
from opscope.client.cases.summary import summary, totals
from opscope.client.cases.table import Row, read_table
from opscope.client.cli.console import console, progress
from opscope.client.cli.target import add_cluster_arguments, connect
from opscope.client.errors import CLEAN, FINDINGS, USER_AT_FAULT, UsageError
from opscope.client.report.wording import count
from opscope.worker.cases.case import Options

_TIMEOUT_SECONDS = 300.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tables", metavar="TABLE", nargs="+", type=Path, help="a CSV or xlsx file of cases")
    parser.add_argument(
        "--sheet", metavar="NAME", help="the workbook's sheet (default: the first with cases)"
    )
    parser.add_argument(
        "-k", metavar="PATTERN", help="run the cases whose names match, as in 'add and not f16'"
    )
    parser.add_argument("--backward", action="store_true", help="check the gradients too")
    parser.add_argument("--time", action="store_true", help="time each case that does not fail")
    parser.add_argument(
        "--repeat", metavar="N", type=int, default=1, help="run each case N times, and expect the same bits"
    )
    results = parser.add_argument_group("results")
    for flag, form in (("--json", "JSON"), ("--csv", "CSV"), ("--junit", "JUnit XML")):
        results.add_argument(flag, metavar="FILE", type=Path, help=f"write them as {form}, as they arrive")
    results.add_argument("--repro", metavar="DIR", type=Path, help="write a standalone script per failure")
    results.add_argument("--resume", action="store_true", help="keep the results of the run before this one")
    add_cluster_arguments(parser)
    parser.set_defaults(timeout=_TIMEOUT_SECONDS)


def run(arguments: argparse.Namespace) -> int:
    began = time.monotonic()
    if arguments.repeat < 1:
        raise UsageError(f"--repeat {arguments.repeat} would run nothing; give 1 or more")
    options = Options(
        arguments.backward, arguments.time, arguments.repeat, bool(arguments.repro), arguments.timeout
    )
    rows = [
        row
        for table in dict.fromkeys(arguments.tables)
        for row in read_table(table, arguments.sheet, partial(_warn, table))
    ]
    wanted = [row for row in rows if arguments.k is None or chosen(row.name, arguments.k)]
    if not wanted:
        raise UsageError(
            f"-k {arguments.k!r} matches none of the {len(rows)} names, such as {rows[0].name!r}"
        )
    journal = Journal(rows, arguments.json, arguments.csv, arguments.junit)
    if arguments.resume:
        journal.resume(options)
        print(f"Resuming after {count(journal.counts.total(), 'earlier result')}.", file=sys.stderr)
    waiting = [row for row in wanted if row not in journal]
    stems = _repro_stems(rows)
    blame = USER_AT_FAULT
    with connect(arguments) as client, progress("testing", journal.counts.total() + len(waiting)) as show:
        journal.begin()
        try:
            for arrival in dispatch(client, waiting, options):
                journal.add(arrival.row, _with_repro(arrival, arguments, stems[arrival.row]))
                blame = max(blame, arrival.error.exit_status if arrival.error else blame)
                show(journal.counts.total(), totals(journal.counts))
        except KeyboardInterrupt:
            print(f"{totals(journal.counts)} so far. Add --resume to carry on.", file=sys.stderr)
            raise
        journal.finish()
    console().print(Text("\n").join(summary(journal.results, time.monotonic() - began)))
    return _exit_status(journal.results, blame)


def _warn(table: Path, message: str) -> None:
    print(f"opscope: warning: {table}: {message}", file=sys.stderr)


def _repro_stems(rows: Sequence[Row]) -> dict[Row, str]:
    """A file name for each row. A case called `torch` must not hide the real module from its script."""
    uses: Counter[str] = Counter()
    stems = {}
    for row in rows:
        stem = "repro_" + re.sub(r"\W+", "_", row.name)[:60]
        uses[stem.lower()] += 1
        stems[row] = stem if uses[stem.lower()] == 1 else f"{stem}-{uses[stem.lower()]}"
    return stems


def _with_repro(arrival: Arrival, arguments: argparse.Namespace, stem: str) -> Result:
    result = arrival.result
    if not (arguments.repro and arrival.finding):
        return result
    from opscope.client.report.repro import NoRepro, write_repro

    try:
        path = write_repro(
            arrival.finding, arguments.repro, stem, device=str(result.device), init=arguments.init
        )
    except NoRepro as reason:
        return replace(result, message=f"{result.message}\nIt has no repro: {reason}.")
    return replace(result, repro=str(path))


def _exit_status(results: Sequence[Result], blame: int) -> int:
    statuses = {result.status for result in results}
    if statuses == {"skip"}:
        raise UsageError("every case was skipped, so nothing was checked; the reasons are above")
    return FINDINGS if "fail" in statuses else blame if "error" in statuses else CLEAN
