"""`opscope capture`: runs a target and writes every op to a trace file."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

from opscope.client.cli import launcher
from opscope.client.cli.console import progress
from opscope.client.cli.filters import add_bypass_argument, add_filter_arguments, filter_options
from opscope.client.cli.outputs import check_outputs
from opscope.client.cli.target import add_target_arguments, connect, target_files, target_of
from opscope.client.errors import CLEAN, USER_AT_FAULT, UsageError
from opscope.client.request import Script
from opscope.hooks.files import check_writable, is_stream
from opscope.hooks.printable import printable
from opscope.hooks.ranks import rank_path

if TYPE_CHECKING:
    from opscope.hooks.trace.trace import Trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser, ranks=True)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the trace file to write")
    parser.add_argument("--tensors", action="store_true", help="keep every value, not only summaries")
    add_bypass_argument(parser)
    add_filter_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    target, path = target_of(arguments), os.path.expanduser(arguments.output)
    _check_output(path, arguments)
    if place := launcher.own_rank(arguments):
        return _run_as_rank(target, rank_path(path, place.rank), place.rank, arguments)
    with connect(arguments) as client:
        try:
            with progress("capturing") as show:
                traces = client.capture(
                    target,
                    tensors=arguments.tensors,
                    path=path,
                    value=False,
                    bypass=arguments.bypass,
                    on_progress=lambda records, size: show(records, f"{records:,} records, {decimal(size)}"),
                    **filter_options(arguments),
                )
        except BaseException as error:
            _point_to(getattr(error, "trace", None))
            raise
    if not isinstance(traces, list):
        return _conclude({path: traces})
    kept = [rank for rank in range(len(traces)) if arguments.ranks is None or rank in arguments.ranks]
    return _conclude({rank_path(path, rank): traces[rank] for rank in kept})


def _check_output(path: str, arguments: argparse.Namespace) -> None:
    if path.endswith(".py"):
        raise UsageError(f"-o {path} would write a trace over a Python file; name it FILE.opscope")
    if is_stream(path):
        raise UsageError(f"-o {path} is a pipe or a device, and a trace is read in place; name a file")
    check_writable(path)
    check_outputs([Path(path)], target_files(arguments))


def _run_as_rank(target: str | Script, path: str, rank: int, arguments: argparse.Namespace) -> int:
    from opscope.hooks import capture

    wanted = arguments.ranks is None or rank in arguments.ranks
    recording = capture(
        tensors=arguments.tensors, path=path, bypass=arguments.bypass, **filter_options(arguments)
    )
    trace = None
    try:
        launcher.run_init(arguments)
        with recording if wanted else contextlib.nullcontext() as trace:
            launcher.run_here(target)
    except KeyboardInterrupt:
        _point_to(trace)
        raise
    except (Exception, SystemExit) as error:
        launcher.print_error(error)
        _point_to(trace)
        return USER_AT_FAULT
    return CLEAN if trace is None else _conclude({path: trace})


def _point_to(trace: Trace | None) -> None:
    from opscope.client.report.wording import short_path

    if trace and trace.path:
        where = printable(short_path(trace.path))
        print(f"The {len(trace):,} records so far are in {where}", file=sys.stderr)


def _conclude(traces: dict[str, Trace]) -> int:
    from opscope.hooks.trace import table

    for path, trace in traces.items():
        if trace.path:
            print(f"{table.title(trace)}: {printable(path)}, {decimal(os.path.getsize(path))}")
    for line in dict.fromkeys(line for trace in traces.values() for line in table.note_lines(trace)):
        print(line)
    if not any(traces.values()):
        raise UsageError("no op was recorded. Check the filters, and that TARGET runs the model.")
    return CLEAN
