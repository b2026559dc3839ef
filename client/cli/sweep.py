"""`opscope sweep`."""

from __future__ import annotations

import argparse
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.text import Text

from opscope.client.cases.formats import Format
from opscope.client.cases.journal import Journal
from opscope.client.cli.console import console
from opscope.client.cli.filters import add_explain_argument
from opscope.client.cli.gathering import gather, with_repro
from opscope.client.cli.outputs import FailedWrites, check_outputs, check_repro_folder, output_path
from opscope.client.cli.target import add_cluster_arguments, cluster_files, connect
from opscope.client.client import Client
from opscope.client.errors import FINDINGS, UsageError
from opscope.client.jobs.explain import budget_seconds
from opscope.client.report.wording import count
from opscope.client.sweep.baseline import Baseline
from opscope.client.sweep.dispatch import Arrival, dispatch
from opscope.client.sweep.like import cells_like
from opscope.client.sweep.matrix import Matrix, totals
from opscope.client.sweep.page import page
from opscope.client.sweep.plan import DTYPES, cells_of, chosen_ops, dtypes_named
from opscope.client.sweep.support import SWEEP_JSON, Support, SweepJUnit, fingerprint
from opscope.hooks.files import replacing
from opscope.hooks.trace.trace import Trace
from opscope.worker.sweep.cell import Cell

_TIMEOUT_SECONDS = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, what in (
        ("--ops", "named as in a trace: softmax,sub"),
        ("--dtypes", "such as float32,bfloat16"),
    ):
        parser.add_argument(
            flag, metavar="LIST", type=_words, action="extend", default=[], help=f"only these, {what}"
        )
    parser.add_argument(
        "--like", metavar="TRACE", type=output_path, help="run the calls that this trace holds, not OpInfo's"
    )
    add_explain_argument(parser)
    results = parser.add_argument_group("results")
    for flag, form in (("--json", "JSON"), ("--html", "one self-contained page"), ("--junit", "JUnit XML")):
        results.add_argument(flag, metavar="FILE", type=output_path, help=f"write them as {form}")
    results.add_argument(
        "--repro", metavar="DIR", type=output_path, help="write a standalone script per failure"
    )
    results.add_argument(
        "--accept",
        metavar="FILE",
        type=output_path,
        help="an earlier sweep's JSON: only new failures exit with 1",
    )
    results.add_argument("--resume", action="store_true", help="keep the results of the run before this one")
    add_cluster_arguments(parser)
    parser.set_defaults(timeout=_TIMEOUT_SECONDS)


def run(arguments: argparse.Namespace) -> int:
    began = time.monotonic()
    dtypes, baseline, failed = dtypes_named(arguments.dtypes), Baseline(arguments.accept), FailedWrites()
    inputs = [arguments.like, arguments.accept, *cluster_files(arguments)]
    check_outputs([arguments.json, arguments.html, arguments.junit], inputs)
    check_repro_folder(arguments.repro)
    if arguments.explain:
        budget_seconds()
    recorded = _recorded_cells(arguments, dtypes) if arguments.like else []

    def finished(arrival: Arrival) -> Support:
        stem = re.sub(r"\W+", "_", f"repro_{arrival.cell.op[:60]}_{arrival.cell.dtype[:20]}")
        support = with_repro(arrival.support, arrival.finding, arrival.init, arguments.repro, stem, failed)
        return baseline.marked(support)

    def conclude(complete: bool) -> None:
        matrix = Matrix(journal.results, complete)
        if arguments.html and matrix.devices:
            with failed.noted(), replacing(arguments.html) as file:
                file.write(page(matrix, versions).encode(errors="backslashreplace"))
        console().print(Text("\n").join(matrix.lines(time.monotonic() - began)))

    with connect(arguments) as client:
        cells, versions = _plan(client, arguments, dtypes, recorded)
        marks = {cell: fingerprint(cell, versions) for cell in cells}
        journal = _journal(marks, baseline, arguments)
        waiting = {cell: mark for cell, mark in marks.items() if cell not in journal}
        arrivals = (
            (each.cell, finished(each), each.error)
            for each in dispatch(client, waiting, arguments.timeout, arguments.explain)
        )
        blame = gather(journal, arrivals, len(waiting), "sweeping", totals, conclude, failed)
    return FINDINGS if any(result.is_new_failure for result in journal.results) else blame


def _words(text: str) -> list[str]:
    if words := text.replace(",", " ").split():
        return words
    raise argparse.ArgumentTypeError("the list is empty")


def _recorded_cells(arguments: argparse.Namespace, dtypes: Sequence[str]) -> list[Cell]:
    trace = Trace.load(arguments.like)
    if trace.cut:
        print(f"opscope: warning: {arguments.like} is cut short, so ops may be missing", file=sys.stderr)
    if not (cells := cells_like(trace, dtypes)):
        where = f" in {', '.join(dtypes)}" if dtypes else ""
        raise UsageError(f"{arguments.like} holds no forward op of PyTorch{where}; capture with --level op")
    ops = chosen_ops([cell.op for cell in cells], arguments.ops, str(arguments.like))
    return [cell for cell in cells if cell.op in ops]


def _plan(
    client: Client, arguments: argparse.Namespace, dtypes: Sequence[str], recorded: list[Cell]
) -> tuple[list[Cell], dict[str, str]]:
    """The cells, and the versions of the software on a worker."""
    plan = client.options(timeout=None).submit_sweep_plan(lists_ops=not recorded).result()
    if problem := plan.get("problem"):
        raise UsageError(problem)
    if recorded:
        return recorded, plan["versions"]
    ops = chosen_ops(list(plan["ops"]), arguments.ops, "OpInfo")
    if not (cells := cells_of({op: plan["ops"][op] for op in sorted(ops)}, dtypes or DTYPES)):
        raise UsageError(f"PyTorch defines none of these ops for {', '.join(dtypes)}; choose other --dtypes")
    return cells, plan["versions"]


def _journal(
    marks: Mapping[Cell, str], baseline: Baseline, arguments: argparse.Namespace
) -> Journal[Cell, Support]:
    formats = (arguments.json, SWEEP_JSON), (arguments.junit, SweepJUnit())
    outputs: list[tuple[Path, Format[Support]]] = [(path, format) for path, format in formats if path]
    files = [os.path.realpath(path) if path else "" for path in (arguments.like, *cluster_files(arguments))]
    names = ["sweep", *files, arguments.device or "", arguments.devices or ""]
    journal = Journal(list(marks), outputs, SWEEP_JSON, names)
    if arguments.resume:
        earlier = {
            result.fingerprint: result
            for result in journal.earlier()
            if not (arguments.explain and result.lacks_explanation)
        }
        for cell, mark in marks.items():
            if mark in earlier:
                journal.add(cell, baseline.marked(earlier[mark]), ran_now=False)
        print(f"Resuming after {count(journal.counts.total(), 'earlier result')}.", file=sys.stderr)
    return journal
