"""`opscope capture`: runs a target and writes every op to a trace file."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from pathlib import Path

from rich.filesize import decimal

from opscope.client.cli.console import progress
from opscope.client.cli.filters import add_filter_arguments, filter_options
from opscope.client.cli.target import add_target_arguments, connect, target_of
from opscope.client.errors import CLEAN, USER_AT_FAULT, OpscopeError, UsageError
from opscope.client.request import Request, Script
from opscope.hooks.printable import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the trace file to write")
    parser.add_argument("--tensors", action="store_true", help="keep every value, not only summaries")
    add_filter_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from opscope.client.jobs.capture import capture
    from opscope.hooks.recording.filters import Filters
    from opscope.hooks.trace.writer import check_writable

    target, filters = target_of(arguments), Filters.of(**filter_options(arguments))
    path = os.path.expanduser(arguments.output)
    if path.endswith(".py"):
        raise UsageError(f"-o {path} would write a trace over a Python file; name it FILE.opscope")
    check_writable(path)
    if "TORCHELASTIC_RUN_ID" in os.environ and not (arguments.address or arguments.devices or arguments.init):
        return _run_as_rank(target, path, arguments)

    with connect(arguments) as client, progress("capturing") as show:

        def moved(records: int, size: int) -> None:
            show(records, f"{records:,} records, {decimal(size)}")

        request = Request("capture", target)
        try:
            capture(
                client._send,
                request,
                filters,
                tensors=arguments.tensors,
                path=path,
                value=False,
                on_progress=moved,
            )
        except OpscopeError as error:
            if error.trace:
                print(f"The {len(error.trace):,} records so far are in {printable(path)}", file=sys.stderr)
            raise
    return _conclude(path)


def _run_as_rank(target: str | Script, path: str, arguments: argparse.Namespace) -> int:
    """torchrun has given this process its device and its peers, so the script runs here and on no worker."""
    from opscope.hooks import capture

    if not isinstance(target, Script):
        raise UsageError("under torchrun, TARGET is the script that torchrun would run")
    rank = int(os.environ["RANK"])
    path = str(Path(path).with_suffix(f".rank{rank}{Path(path).suffix}"))
    sys.argv = [target.path, *target.argv]
    sys.path.insert(0, os.getcwd() if target.module else os.path.dirname(os.path.abspath(target.path)))
    if arguments.ranks is not None and rank not in arguments.ranks:
        return _run_script(target)
    with capture(tensors=arguments.tensors, path=path, **filter_options(arguments)):
        status = _run_script(target)
    return status or _conclude(path)


def _run_script(script: Script) -> int:
    from opscope.worker.execution.runner import Runner

    try:
        if script.module:
            runpy.run_module(script.path, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script.path), run_name="__main__")
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            print(Runner.describe(error)[2], end="", file=sys.stderr)
            return USER_AT_FAULT
    return CLEAN


def _conclude(path: str) -> int:
    from opscope.hooks import Trace
    from opscope.hooks.trace import table

    trace = Trace.load(path)
    print(f"{table.title(trace)}: {printable(path)}, {decimal(os.path.getsize(path))}")
    for line in table.note_lines(trace):
        print(line)
    if not trace:
        raise UsageError("no op was recorded. Check the filters, and that TARGET runs the model.")
    return CLEAN
