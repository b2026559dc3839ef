"""`opscope test`."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from opscope.broker.address import home
from opscope.client.cases.dispatch import Arrival, dispatch
from opscope.client.cases.formats import Csv, Format, Json, JUnit
from opscope.client.cases.result import Result, fingerprint, tally
from opscope.client.cases.result_file import ResultFile
from opscope.client.cases.selection import chosen
from opscope.client.cases.summary import summary, totals
from opscope.client.cases.table import Row, read_table
from opscope.client.cli.console import console, progress
from opscope.client.cli.exits import CLEAN, FINDINGS, USER_AT_FAULT, UsageError
from opscope.client.cli.target import add_cluster_arguments, connect
from opscope.worker.cases.case import Options

_TIMEOUT_SECONDS = 300.0
_OVERHEAD_SECONDS = 600.0
"""What a case may take beyond its timeout: for imports, the reference and --time."""
_REQUESTS_PER_WORKER = 4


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
    journal = arguments.json or _private_journal(arguments.tables)
    formats = [(journal, Json()), (arguments.csv, Csv(rows)), (arguments.junit, JUnit())]
    outputs = [(path, form) for path, form in formats if path]
    _refuse_clashes(arguments.tables, [path for path, _ in outputs])

    results = _earlier_results(journal, rows, options) if arguments.resume else {}
    blame = _run_rows(
        arguments, options, [row for row in wanted if row not in results], results, outputs, rows
    )
    final = [results[row] for row in rows if row in results]
    terminal = console()
    for line in summary(final, time.monotonic() - began):
        terminal.print(line)
    return _exit_status(final, blame)


def _run_rows(
    arguments: argparse.Namespace,
    options: Options,
    waiting: list[Row],
    results: dict[Row, Result],
    outputs: Sequence[tuple[Path, Format]],
    rows: list[Row],
) -> int:
    """Adds to `results` and to the files, and gives the exit status that the errors call for."""
    blame = USER_AT_FAULT
    counts = tally(results.values())
    stems = _repro_stems(rows)
    with connect(arguments) as client, progress("testing", len(results) + len(waiting)) as show:
        send = client.options(timeout=options.timeout * options.repeat + _OVERHEAD_SECONDS)._send
        window = _REQUESTS_PER_WORKER * max(2, len(client.workers()))
        files = [ResultFile(path, form, list(results.values())) for path, form in outputs]
        with contextlib.closing(dispatch(send, waiting, options, window)) as arrivals:
            try:
                for arrival in arrivals:
                    result = results[arrival.row] = _with_repro(arrival, arguments, stems[arrival.row])
                    for file in files:
                        file.add(result)
                    blame = max(blame, arrival.error.exit_status if arrival.error else blame)
                    counts += tally([result])
                    show(len(results), totals(counts))
            except KeyboardInterrupt:
                print(f"{totals(counts)} so far. Add --resume to carry on.", file=sys.stderr)
                raise
    for file in files:
        file.finish([results[row] for row in rows if row in results])
    return blame


def _warn(table: Path, message: str) -> None:
    print(f"opscope: warning: {table}: {message}", file=sys.stderr)


def _private_journal(tables: Sequence[Path]) -> Path:
    """Where results go without --json, so that any run can be resumed."""
    key = hashlib.sha256(b"\0".join(os.fsencode(table.resolve()) for table in tables)).hexdigest()
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    return home() / "results" / f"{key[:16]}.json"


def _refuse_clashes(tables: Sequence[Path], outputs: Sequence[Path]) -> None:
    taken = {table.resolve() for table in tables}
    for path in outputs:
        if path.resolve() in taken:
            raise UsageError(f"writing results to {path} would overwrite a table or other results; rename it")
        taken.add(path.resolve())


def _earlier_results(journal: Path, rows: Sequence[Row], options: Options) -> dict[Row, Result]:
    """Errors are left out: they say nothing about the kernel, and their cause may be gone."""
    earlier = {
        (os.path.realpath(result.table), result.fingerprint): result
        for result in (Json.read(journal) if journal.exists() else [])
        if result.status != "error"
    }
    kept = {
        row: replace(result, row=row.number, columns=row.carried)
        for row in rows
        if row.case and (result := earlier.get((os.path.realpath(row.table), fingerprint(row, options))))
    }
    print(f"Resuming: {len(kept):,} earlier results still stand.", file=sys.stderr)
    return kept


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
