"""`opscope test`."""

from __future__ import annotations

import argparse
import os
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
from opscope.client.cases.formats import CASES_JSON, Csv, Format, JUnit
from opscope.client.cases.journal import Journal
from opscope.client.cases.result import Result, fingerprint
from opscope.client.cases.selection import chosen
from opscope.client.cases.summary import summary, totals
from opscope.client.cases.table import Row, read_table
from opscope.client.cli.console import console
from opscope.client.cli.filters import add_explain_argument
from opscope.client.cli.gathering import gather, with_repro
from opscope.client.cli.outputs import FailedWrites, check_outputs, check_repro_folder, output_path
from opscope.client.cli.target import add_cluster_arguments, cluster_files, connect
from opscope.client.errors import CLEAN, FINDINGS, USER_AT_FAULT, UsageError
from opscope.client.jobs.explain import budget_seconds
from opscope.client.report.wording import count
from opscope.worker.cases.case import Options

_TIMEOUT_SECONDS = 300.0
_MOST_REPEATS = 1_000_000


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
    add_explain_argument(parser)
    results = parser.add_argument_group("results")
    for flag, form in (("--json", "JSON"), ("--csv", "CSV"), ("--junit", "JUnit XML")):
        results.add_argument(
            flag, metavar="FILE", type=output_path, help=f"write them as {form}, as they arrive"
        )
    results.add_argument(
        "--repro", metavar="DIR", type=output_path, help="write a standalone script per failure"
    )
    results.add_argument("--resume", action="store_true", help="keep the results of the run before this one")
    add_cluster_arguments(parser)
    parser.set_defaults(timeout=_TIMEOUT_SECONDS)


def run(arguments: argparse.Namespace) -> int:
    began = time.monotonic()
    if not 1 <= arguments.repeat <= _MOST_REPEATS:
        raise UsageError(f"--repeat is {arguments.repeat}; give 1 or more, up to {_MOST_REPEATS:,}")
    options = Options(
        arguments.backward,
        arguments.time,
        arguments.repeat,
        bool(arguments.repro),
        arguments.timeout,
        arguments.explain,
    )
    if options.explain:
        budget_seconds()
    rows = [
        row
        for table in {os.path.realpath(table): table for table in arguments.tables}.values()
        for row in read_table(table, arguments.sheet, partial(_warn, table))
    ]
    wanted = [row for row in rows if arguments.k is None or chosen(row.name, arguments.k)]
    if not wanted:
        raise UsageError(
            f"-k {arguments.k!r} matches none of the {len(rows)} names, such as {rows[0].name!r}"
        )
    journal = _journal(rows, options, arguments)
    waiting = [row for row in wanted if row not in journal]
    stems, failed = _repro_stems(rows), FailedWrites()

    def conclude(complete: bool) -> None:
        console().print(Text("\n").join(summary(journal.results, time.monotonic() - began, complete)))

    with connect(arguments) as client:
        arrivals = (
            (arrival.row, _with_repro(arrival, arguments.repro, stems[arrival.row], failed), arrival.error)
            for arrival in dispatch(client, waiting, options)
        )
        blame = gather(journal, arrivals, len(waiting), "testing", totals, conclude, failed)
    return _exit_status(journal.results, blame or USER_AT_FAULT)


def _journal(rows: Sequence[Row], options: Options, arguments: argparse.Namespace) -> Journal[Row, Result]:
    formats = (
        (arguments.json, CASES_JSON),
        (arguments.csv, Csv(rows)),
        (arguments.junit, JUnit(arguments.sheet)),
    )
    outputs: list[tuple[Path, Format[Result]]] = [(path, format) for path, format in formats if path]
    names = sorted(map(os.path.realpath, {row.table for row in rows}))
    journal = Journal(rows, outputs, CASES_JSON, [*names, arguments.device] if arguments.device else names)
    if arguments.resume:
        _resume(journal, rows, options)
        print(f"Resuming after {count(journal.counts.total(), 'earlier result')}.", file=sys.stderr)
    check_outputs([path for path, _ in outputs], [*arguments.tables, *cluster_files(arguments)])
    check_repro_folder(arguments.repro)
    return journal


def _resume(journal: Journal[Row, Result], rows: Sequence[Row], options: Options) -> None:
    """Takes the earlier results, except errors: those say nothing of a kernel, and may not recur."""
    earlier = {
        (os.path.realpath(result.table), result.fingerprint): result
        for result in journal.earlier()
        if result.status != "error"
        and not (options.explain and result.status == "fail" and not result.explanation)
    }
    for row in rows:
        if row.case and (result := earlier.get((os.path.realpath(row.table), fingerprint(row, options)))):
            journal.add(row, replace(result, row=row.number, columns=row.carried), ran_now=False)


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


def _with_repro(arrival: Arrival, folder: Path | None, stem: str, failed: FailedWrites) -> Result:
    return with_repro(arrival.result, arrival.finding, arrival.init, folder, stem, failed)


def _exit_status(results: Sequence[Result], blame: int) -> int:
    statuses = {result.status for result in results}
    if statuses == {"skip"}:
        raise UsageError("every case was skipped, so nothing was checked; the reasons are above")
    return FINDINGS if "fail" in statuses else blame if "error" in statuses else CLEAN
