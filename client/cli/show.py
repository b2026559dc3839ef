"""`opscope show`: prints a trace file as a table."""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase

from opscope.client.cli.console import console
from opscope.client.errors import CLEAN, UsageError
from opscope.hooks.ops.record import Record
from opscope.hooks.trace import table
from opscope.hooks.trace.trace import Trace

_SAMPLE = 5000  # Columns fit this many rows, so that a vast trace starts to print at once.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a trace file")
    parser.add_argument(
        "pattern",
        metavar="PATTERN",
        nargs="?",
        help="only records whose name, op or module matches, such as 'linear.0.*', gelu or blocks.1",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="show inputs and other arguments too")
    parser.add_argument(
        "--nonfinite", action="store_true", help="only records that give a NaN or Inf; with -v, or take one"
    )


def run(arguments: argparse.Namespace) -> int:
    trace = Trace.load(os.path.expanduser(arguments.file))
    records = _matching(trace, arguments.pattern)
    first = list(itertools.islice(records, 1))
    if not first and arguments.pattern is not None:
        raise UsageError(f"no record of {arguments.file} has a name, op or module like {arguments.pattern!r}")
    rows = (
        row
        for record in itertools.chain(first, records)
        if not arguments.nonfinite or _has_nonfinite(record, inputs_too=arguments.verbose)
        for row in table.rows(record, everything=arguments.verbose)
    )
    sample = list(itertools.islice(rows, _SAMPLE))
    out = console()
    widths = table.widths(sample, keep_all=len(sample) == _SAMPLE)
    out.print(table.title(trace), soft_wrap=True)
    if sample:
        out.print(table.line(table.HEADINGS, widths), style="bold", soft_wrap=True)
    elif arguments.nonfinite:
        print("No NaN or Inf was recorded in the records that were asked for.")
    for row in itertools.chain(sample, rows):
        print(table.line(row, widths))
    for line in table.note_lines(trace):
        out.print(line, style="yellow", soft_wrap=True)
    return CLEAN


def _has_nonfinite(record: Record, *, inputs_too: bool) -> bool:
    entries = [*record.outputs, *record.changed.values(), *record.grad_inputs]
    if inputs_too:
        entries += [*record.inputs, *record.grad_outputs]
    return any(entry and (entry.nan_count or entry.inf_count) for entry in entries)


def _matching(trace: Trace, pattern: str | None) -> Iterator[Record]:
    """A pattern matches whole dotted parts from the start, so `linear.1` is not `linear.10`."""
    for record in trace:
        texts = (record.name, record.module)
        if pattern is None or any(fnmatchcase(f"{text}.", f"{pattern}.*") for text in texts):
            yield record
